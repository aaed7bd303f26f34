"""Both formats through s3fs, against moto's S3 server on loopback."""

import os
from unittest import mock

import fsspec
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from rankwise.checkpoints import directory, storage
from rankwise.checkpoints.deferred import fetch_all
from tests.checkpoints.problem import Module, assert_state_after, loader, plain_loop
from tests.checkpoints.runs import FORMATS, connect, message_of, trainer

FOLDER = "s3://runs/layers=[64,64] lr=*?"


@pytest.fixture(scope="module")
def endpoint():
    from moto.server import ThreadedMotoServer

    server = ThreadedMotoServer("127.0.0.1", port=0, verbose=False)
    server.start()
    yield "http://{}:{}".format(*server.get_host_and_port())
    server.stop()


@pytest.fixture
def s3(endpoint, monkeypatch):
    """Everything is explicit, so that botocore looks for nothing elsewhere."""
    for name in [name for name in os.environ if name.startswith("AWS_") or name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    for name, value in {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ACCESS_KEY_ID": "dummy",
        "AWS_SECRET_ACCESS_KEY": "dummy",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    }.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setitem(fsspec.config.conf, "s3", {"endpoint_url": endpoint})
    store = fsspec.filesystem("s3")
    store.makedirs("runs", exist_ok=True)
    yield store
    for key in keys(store):
        store.rm_file(key)


def keys(store):
    store.invalidate_cache()
    return store.find("runs")


def contents(path):
    return fetch_all(storage.read(path, weights_only=True).checkpoint)


@pytest.mark.parametrize("checkpoint_format", FORMATS)
def test_a_requeued_trainer_resumes_and_takes_its_path_as_text(s3, checkpoint_format, monkeypatch):
    bystander = "runs/layers=6 lr=12/step=2.ckpt"  # what the folder's name matches as a pattern
    s3.pipe_file(bystander, b"kept")

    class Counts(Module):
        steps = 0

        def on_train_batch_end(self, *_):
            self.steps += 1

    for requeues, steps in enumerate((2, 4)):
        monkeypatch.setenv("SLURM_JOB_ID", "7")
        monkeypatch.setenv("SLURM_RESTART_COUNT", str(requeues))
        saver = ModelCheckpoint(FOLDER, "{step}", every_n_train_steps=2)
        flags = {"max_steps": steps, "callbacks": [saver], "enable_checkpointing": True, "default_root_dir": FOLDER}
        trainer(checkpoint_format=checkpoint_format, **flags).fit(module := Counts(), loader())
        assert module.steps == 2
    assert_state_after(contents(f"{FOLDER}/step=4.ckpt"), 4)
    assert {key.split("/")[2] for key in keys(s3) if key != bystander} == {".rankwise", "step=4.ckpt"}
    assert s3.cat_file(bystander) == b"kept"


def test_two_ranks_save_and_a_failed_save_and_damage_are_told(s3):
    path = f"{FOLDER}/last.ckpt"
    connect("fsdp", 2, "sharded").launch(plain_loop, None, path, 1)
    before = keys(s3)
    with mock.patch.object(directory.tensor_index, "encode", side_effect=OSError("gone")):
        assert "gone" in message_of(lambda: connect(checkpoint_format="sharded").launch(plain_loop, None, path, 2))
    assert keys(s3) == before
    assert_state_after(saved := contents(path), 1)

    weight = saved["state_dict"]["net.last.weight"]
    for key in (key for key in before if key.endswith(".distcp")):
        s3.pipe_file(key, s3.cat_file(key).replace(weight.numpy().tobytes(), torch.zeros(35).numpy().tobytes()))
    assert "the tensor state_dict.net.last.weight in save-" in message_of(lambda: contents(path))
