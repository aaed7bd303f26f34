from types import SimpleNamespace

import pytest
import torch

import rankwise
from rankwise.checkpoints import ray_storage, wait_for_saves
from tests.ray import problem

pytestmark = pytest.mark.ray


@pytest.fixture
def run_folder(tmp_path, monkeypatch):
    """A run's storage that only pyarrow knows how to reach, as a bucket with credentials is."""
    from pyarrow.fs import LocalFileSystem, SubTreeFileSystem

    files = SubTreeFileSystem(str(tmp_path), LocalFileSystem())
    storage = SimpleNamespace(storage_filesystem=files, experiment_fs_path="bucket/run")
    monkeypatch.setattr(ray_storage, "run_storage", lambda: storage)
    return tmp_path / "bucket/run"


@pytest.mark.parametrize("checkpoint_format", ["single", "sharded"])
def test_a_checkpoint_comes_back_from_any_pyarrow_file_system(run_folder, checkpoint_format):
    def save_and_load(strategy):
        model, _ = strategy.setup(problem.one_process)
        strategy.save(url := ray_storage.url_of("bucket/run/first/checkpoint.ckpt"), model=model)
        wait_for_saves(strategy)
        model, _ = strategy.setup(problem.Net)
        strategy.load(url, model=model)
        return model.state_dict()

    run_folder.mkdir(parents=True)
    weights = rankwise.connect(accelerator="cpu", checkpoint_format=checkpoint_format).launch(save_and_load)

    torch.testing.assert_close(weights, problem.one_process().state_dict(), rtol=0, atol=0)
    assert (run_folder / "first/checkpoint.ckpt").is_dir() == (checkpoint_format == "sharded")


def test_a_node_without_the_runs_folder_is_an_error(run_folder):
    with pytest.raises(rankwise.CheckpointError, match="storage_path that all nodes share"):
        ray_storage.url_of("bucket/run/first/checkpoint.ckpt")
