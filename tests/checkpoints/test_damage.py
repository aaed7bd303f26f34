"""Damage is named with its file and tensor on every rank, and ranks never go on from different checkpoints."""

import io
import itertools
import os
import shutil
import struct
import zipfile
from contextlib import suppress
from pathlib import Path

import pytest
import torch
from torch import nn

from rankwise import CheckpointError
from rankwise.checkpoints import archive, storage, wait_for_saves
from rankwise.checkpoints.deferred import fetch_all
from rankwise.checkpoints.failures import DamagedCheckpointError
from rankwise.checkpoints.files import Location
from tests.checkpoints.problem import Module, loader, plain_loop
from tests.checkpoints.runs import FORMATS, connect, contents, fit, flip_a_bit, message_of, trainer

STORED = Path(__file__).parent / "stored"


def wide_model():
    """Its weights are large enough for the fast checksum, and its biases are not."""
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(40, 40), nn.Linear(40, 40))


def set_up(strategy):
    model, optimizer = strategy.setup(wide_model, lambda net: torch.optim.Adam(net.parameters()))
    return {"model": model, "optimizer": optimizer}


def save_two_steps(strategy):
    items = set_up(strategy)
    for name in ("old", "new"):
        strategy.backward(items["model"](torch.ones(2, 40)).square().mean())
        strategy.step(items["optimizer"])
        strategy.save(f"{strategy.plan.options.checkpoint_format}-{name}", **items)
    wait_for_saves(strategy)


def load_each(strategy, paths):
    items = set_up(strategy)
    messages = {path: message_of(lambda path=path: strategy.load(path, **items)) for path in paths}
    return strategy.gather_objects(messages), strategy.state.weights()


def damaged_copies(checkpoint_format):
    """What the error must say, by path."""
    good = f"{checkpoint_format}-new"
    saved, causes = contents(good), {}
    for name, tensor in {
        "state_dict.1.weight": saved["state_dict"]["1.weight"],
        "state_dict.0.bias": saved["state_dict"]["0.bias"],
        "optimizer_states.0.state.2.exp_avg": saved["optimizer_states"][0]["state"][2]["exp_avg"],
    }.items():
        path = (shutil.copytree if checkpoint_format == "sharded" else shutil.copy)(good, f"{good}-{len(causes)}")
        file = flip_a_bit(path, tensor).relative_to(path)
        causes[path] = f"the tensor {name}" + (f" in {file}" if checkpoint_format == "sharded" else "")
    if checkpoint_format == "sharded":
        shutil.copytree(good, "stale")
        shutil.copy(*(next(Path(each).glob("*/rank1/*.distcp")) for each in ("sharded-old", "stale")))
        causes["stale"] = "rank1/__0_0.distcp"
    return causes


def test_damage_is_named_on_every_rank_under_every_engine():
    causes = {}
    for checkpoint_format in FORMATS:
        connect("ddp", 2, checkpoint_format).launch(save_two_steps)
        causes |= damaged_copies(checkpoint_format)
    for strategy in ("ddp", "fsdp", "deepspeed_stage_2", "ddp_sharded"):
        (first, second), weights = connect(strategy, 2).launch(load_each, list(causes))
        assert first == second
        for path, cause in causes.items():
            assert first[path].startswith(f"Could not load the checkpoint {path!r}")
            assert "it is damaged" in first[path]
            assert cause in first[path]
        if strategy == "ddp":
            torch.testing.assert_close(weights, wide_model().state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize("checkpoint_format", FORMATS)
@pytest.mark.parametrize("version", [1, 2])
def test_a_trainer_refuses_a_damaged_checkpoint_of_any_version(version, checkpoint_format):
    copy = shutil.copytree if checkpoint_format == "sharded" else shutil.copy
    copy(STORED / f"v{version}-trainer-{checkpoint_format}.ckpt", "bad.ckpt")
    flip_a_bit("bad.ckpt", contents("bad.ckpt")["state_dict"]["net.last.weight"])
    with pytest.raises(CheckpointError, match=r"'bad.ckpt'.*the tensor state_dict.net.last.weight"):
        trainer(max_steps=4).fit(Module(), loader(), ckpt_path="bad.ckpt")


def outcome_with_each_byte_changed(path, file, positions, expected):
    original, refused = file.read_bytes(), 0
    for position in positions:
        changed = original[position] ^ (1 << position % 8 if position % 3 else 0x10)
        file.write_bytes(original[:position] + bytes([changed]) + original[position + 1 :])
        try:
            found = fetch_all(storage.read(path, weights_only=True).checkpoint)["state_dict"]
        except CheckpointError:
            refused += 1
        else:
            torch.testing.assert_close(found, expected, atol=0, rtol=0)
    file.write_bytes(original)
    return refused


def test_no_changed_byte_of_a_single_file_gives_other_values():
    weights = {"large": torch.arange(1024.0), "small": torch.arange(3.0)}
    with open("one.ckpt", "wb") as stream:
        archive.save({"state_dict": weights}, stream)
    content = Path("one.ckpt").read_bytes()
    start = content.index(weights["large"].numpy().tobytes())
    table = content.index(b"PK\x01\x02")
    positions = [*range(0, start, 5), start, *range(start + 4095, table, 5), *range(table, len(content))]
    assert outcome_with_each_byte_changed("one.ckpt", Path("one.ckpt"), positions, weights) > len(positions) / 4


def test_any_changed_byte_of_a_directory_is_refused():
    connect(checkpoint_format="sharded").launch(lambda s: s.save("parts", model=s.setup(lambda: nn.Linear(2, 2))[0]))
    for file in (Path("parts/.metadata"), next(Path("parts").rglob("*.distcp"))):
        positions = range(0, file.stat().st_size, 29)
        assert outcome_with_each_byte_changed("parts", file, positions, None) == len(positions)


def test_a_whole_file_of_ours_needs_no_second_pass(monkeypatch):
    connect().launch(save_two_steps)
    sizes, crc32 = [], archive.zlib.crc32
    monkeypatch.setattr(archive.zlib, "crc32", lambda data, *start: (sizes.append(len(data)), crc32(data, *start))[1])
    storage.read("single-new", weights_only=True)
    assert 0 < max(sizes) < 40 * 40 * 4


def test_storage_that_stops_answering_is_never_taken_for_damage(monkeypatch):
    class Failing(io.BytesIO):
        def read(self, size=-1):
            self.answer()
            return super().read(size)

        def readinto(self, buffer):
            self.answer()
            return super().readinto(buffer)

        def answer(self):
            if next(reads_left, None) is None:
                raise TimeoutError("no answer")

    with open("one.ckpt", "wb") as stream:
        archive.save(wide_model().state_dict(), stream)
    monkeypatch.setattr(Location, "open", lambda *_: Failing(Path("one.ckpt").read_bytes()))
    for call in (storage.read, storage.peek):
        for count in itertools.count():
            reads_left = iter(range(count))
            with suppress(TimeoutError):
                assert call("one.ckpt", weights_only=True) is not None
                break
        assert count > 10


def test_files_that_other_tools_wrote_are_not_taken_for_damaged():
    weights = wide_model().state_dict()
    torch.save(weights, "legacy", _use_new_zipfile_serialization=False)
    with torch.utils.serialization.config.patch({"save.compute_crc32": False}):
        torch.save(weights, "no_crcs")
        with open("ours_without_crcs", "wb") as stream:
            archive.save(weights, stream)
    with open("ours", "wb") as stream:
        archive.save(weights, stream)
    with zipfile.ZipFile("ours") as original, zipfile.ZipFile("repacked", "w", zipfile.ZIP_DEFLATED) as repacked:
        repacked.comment = original.comment
        for name in original.namelist():
            repacked.writestr(name, original.read(name))
    for path in ("legacy", "no_crcs", "ours_without_crcs", "repacked"):
        torch.testing.assert_close(storage.read(path, weights_only=True).checkpoint, weights, atol=0, rtol=0)
    flip_a_bit("ours_without_crcs", weights["0.weight"])
    assert "does not match" in message_of(lambda: storage.read("ours_without_crcs", weights_only=True))


def test_a_tensor_that_starts_like_a_part_of_the_archive_is_saved_as_it_is():
    end = torch.tensor(list(b"PK\x05\x06" + bytes(18)), dtype=torch.uint8)
    tensors = {"end": end, "table": torch.tensor(struct.unpack("i", b"PK\x01\x02") * 2000, dtype=torch.int32)}
    with open("odd", "wb") as stream:
        archive.save(tensors, stream)
    torch.testing.assert_close(storage.read("odd", weights_only=True).checkpoint, tensors)


def load_from_own_disk(strategy, names):
    os.chdir(f"disk{strategy.rank}")
    model, _ = strategy.setup(Module)
    return strategy.gather_objects([message_of(lambda name=name: strategy.load(name, model=model)) for name in names])


def test_ranks_refuse_different_checkpoints_and_accept_copies():
    for checkpoint_format in FORMATS:
        connect(checkpoint_format=checkpoint_format).launch(plain_loop, None, f"disk0/{checkpoint_format}-copy", 2)
    shutil.copytree("disk0", "disk1")
    for rank, steps in enumerate((2, 1)):
        for checkpoint_format in FORMATS:
            connect(checkpoint_format=checkpoint_format).launch(
                plain_loop, None, f"disk{rank}/{checkpoint_format}", steps
            )
        torch.save({"state_dict": Module().state_dict(), "extra": torch.tensor(rank)}, f"disk{rank}/stock")
    first, second = connect("ddp", 2).launch(load_from_own_disk, ["single-copy", "sharded-copy", *FORMATS, "stock"])
    assert first == second
    assert first[:2] == ["no error"] * 2
    assert all("The ranks read different checkpoints" in message for message in first[2:])
    assert all("(step 2, saved" in message and "(step 1, saved" in message for message in first[2:4])


class OnItsOwnDisk(Module):
    def setup(self, stage):
        os.chdir(f"disk{self.global_rank}")


def test_a_trainers_ranks_refuse_different_checkpoints():
    for rank, steps in enumerate((2, 1)):
        fit("auto", 1, "single", None, f"disk{rank}/last.ckpt", steps)
    with pytest.raises(CheckpointError, match=r"The ranks read different.*step 2.*step 1"):
        trainer("ddp", 2, max_steps=3).fit(OnItsOwnDisk(), loader(2), ckpt_path="last.ckpt")


def test_whole_tensors_of_any_small_size_are_not_taken_for_damage():
    """A record's header has 30 bytes, and torch reads it as it reads a tensor."""
    saved = {size: torch.arange(size, dtype=torch.uint8) for size in range(65)}
    for save in (archive.save, torch.save):
        save(saved, stream := io.BytesIO())

        loaded, damaged = archive.Archive(stream).load(weights_only=True)

        assert damaged == []
        torch.testing.assert_close(loaded, saved)


def test_a_marker_that_claims_a_later_version_than_the_contents_is_damage():
    connect("single_device", 1, "sharded").launch(save_two_steps)
    marker = Path("sharded-new/rankwise.json")
    marker.write_text(marker.read_text().replace("2", "3"))

    with pytest.raises(DamagedCheckpointError, match=r"rankwise\.json disagrees with its contents"):
        storage.read("sharded-new", weights_only=True)
