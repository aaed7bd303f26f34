"""What offload and sharding keep off the device stays off it, and nothing stays behind after a run."""

import gc

import lightning.pytorch as pl
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import rankwise
from rankwise.strategies import FSDP, DeepSpeed
from tests.flags import QUIET

pytestmark = [pytest.mark.gpu, pytest.mark.stand_in]  # on a real GPU, cuBLAS's workspaces outweigh this model

WIDTH, DEPTH = 64, 24
SIZE = DEPTH * WIDTH * (WIDTH + 1)
BUCKETS = {"reduce_bucket_size": 5000, "allgather_bucket_size": 5000}
ZERO_3 = {"stage": 3, "stage3_param_persistence_threshold": 0, "stage3_prefetch_bucket_size": 0}
ZERO_3 |= {"stage3_max_reuse_distance": 0, "sub_group_size": 5000}
ENGINES = {
    "ddp": lambda: "ddp",
    "fsdp": lambda: "fsdp",
    "fsdp_offload": lambda: FSDP(cpu_offload=True, auto_wrap_policy={nn.Linear}),
    "fairscale": lambda: "ddp_sharded",
    "deepspeed_1": lambda: DeepSpeed(stage=1, **BUCKETS),
    "deepspeed_2_offload": lambda: DeepSpeed(stage=2, offload_optimizer=True, **BUCKETS),
    "deepspeed_3_offload": lambda: DeepSpeed(
        config={"zero_optimization": ZERO_3}, offload_optimizer=True, offload_parameters=True, **BUCKETS
    ),
}


def engine(name, *values):
    package = name.partition("_")[0]
    return pytest.param(name, *values, marks=[pytest.mark.engine(package)] * (package in ("deepspeed", "fairscale")))


class Task(pl.LightningModule):
    """Unfreezes a layer after two steps, which starts ZeRO's engine again."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(DEPTH)))
        self.layers[0].requires_grad_(False)
        self.peaks = {}

    def note(self, stage):
        self.peaks[stage] = (torch.cuda.max_memory_allocated() - self.before) / SIZE
        torch.cuda.reset_peak_memory_stats()

    def on_train_batch_start(self, batch, index):
        if index == 0:
            self.note("set-up")
        if index == 2 and "training" not in self.peaks:
            self.note("training")
            self.layers[0].requires_grad_(True)

    def training_step(self, batch):
        assert self.device == batch.device
        return self.layers(batch).float().square().mean()

    def test_step(self, batch):
        self.layers(batch)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


@pytest.mark.parametrize(
    ("name", "checkpoint_format"),
    [*(engine(name, "single") for name in ENGINES), engine("fsdp", "sharded"), engine("fairscale", "sharded")],
)
def test_no_stage_needs_more_device_memory_than_training_and_none_is_held_afterwards(name, checkpoint_format):
    def trainer(steps):
        flags = {"accelerator": "cuda", "devices": 1, "precision": "bf16-mixed", "max_steps": steps, **QUIET}
        return rankwise.Trainer(strategy=ENGINES[name](), checkpoint_format=checkpoint_format, **flags)

    def finish(stage):
        task.note(stage)
        held[stage] = torch.cuda.memory_allocated() - task.before

    task, loader, held = Task(), DataLoader(torch.randn(8, WIDTH), 2), {}
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    task.before, first = torch.cuda.memory_allocated(), trainer(4)
    first.fit(task, loader)
    finish("restart and end of fit")
    first.save_checkpoint("last.ckpt")
    finish("saving")
    first.test(task, loader, verbose=False)
    finish("test")
    second = trainer(5)
    second.fit(task, loader, ckpt_path="last.ckpt")
    finish("resumed fit")
    # Where there is room, DeepSpeed flattens the 16-bit weights on the device when it starts, and so holds them twice.
    limit = 1.1 * max(task.peaks["training"], 4 * name.startswith("deepspeed_2")) + 0.2
    assert {stage: peak for stage, peak in task.peaks.items() if peak > limit} == {}
    assert {stage: size for stage, size in held.items() if size > 0.02 * SIZE} == {}
    if "offload" in name:
        assert task.peaks["training"] < 4  # less than the weights in float32
