"""Directories that Lightning's own sharded strategies write, and the commands that our refusal gives for them."""

import runpy
import shlex

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch import strategies
from lightning.pytorch.plugins.environments import TorchElasticEnvironment
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

import rankwise
from tests.flags import QUIET
from tests.lightning.projects import Model, assert_same_weights, loader, on_two_ranks, trained_by_stock


class DeepSpeedOnCPU(strategies.DeepSpeedStrategy):
    root_device = torch.device("cpu", 0)  # DeepSpeed is given its index

    def setup_environment(self):
        import deepspeed

        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # would compile for minutes
        strategies.DDPStrategy.setup_environment(self)

    def setup_distributed(self):
        self.set_world_ranks()


class FSDPOnCPU(strategies.FSDPStrategy):
    def _setup_model(self, model):
        return FullyShardedDataParallel(model, device_id=torch.device("cpu"), use_orig_params=True)


class Sharded(Model):
    def configure_model(self):
        fully_shard(self.backbone, mesh=self.device_mesh["data_parallel"])
        fully_shard(self.head, mesh=self.device_mesh["data_parallel"])


def save_with_stock(kind):
    model, strategy = {
        "deepspeed": lambda: (Model(), DeepSpeedOnCPU(stage=2, reduce_bucket_size=1000, allgather_bucket_size=1000)),
        "fsdp": lambda: (Model(), FSDPOnCPU(state_dict_type="sharded")),
        "model_parallel": lambda: (Sharded(), strategies.ModelParallelStrategy(2, 1)),
    }[kind]()
    flags = {"accelerator": "cpu", "devices": 2, "plugins": TorchElasticEnvironment(), "use_distributed_sampler": False}
    trainer = pl.Trainer(strategy=strategy, max_epochs=1, **flags, **QUIET)
    trainer.fit(model, loader())
    trainer.save_checkpoint("stock's.ckpt")


def convert(kind, command_index, monkeypatch):
    """Follows the error's advice in this process, which has paid for the imports. Returns the new file's path."""
    on_two_ranks(save_with_stock, kind)
    with pytest.raises(rankwise.CheckpointError) as refusal:
        resume_from("stock's.ckpt")
    commands = [line for line in str(refusal.value).splitlines() if line.startswith("  python ")]
    _, option, program, *arguments = shlex.split(commands[command_index])
    monkeypatch.setattr("sys.argv", [option, *arguments])
    if option == "-c":
        exec(program, {})
    else:
        runpy.run_module(program, run_name="__main__")
    return arguments[-1]


def resume_from(path):
    model = Model()
    rankwise.Trainer(accelerator="cpu", devices=1, max_epochs=2, **QUIET).fit(model, loader(), ckpt_path=path)
    return model


@pytest.mark.parametrize(("kind", "command_index"), [("deepspeed", 0), ("model_parallel", 1)])
def test_the_command_gives_a_file_with_the_trained_weights(kind, command_index, monkeypatch):
    file = convert(kind, command_index, monkeypatch)
    assert_same_weights(Model.load_from_checkpoint(file), trained_by_stock(max_epochs=1))


def test_a_converted_fsdp_directory_resumes_with_its_optimizer(monkeypatch):
    assert_same_weights(resume_from(convert("fsdp", 0, monkeypatch)), trained_by_stock(max_epochs=2))
