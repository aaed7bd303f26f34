"""The CUDA paths, for ``make test-gpu``. Without a GPU they fail: they do not skip."""

import lightning.pytorch as pl
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import rankwise
from rankwise.collectives.by_name import Contribution, NamedReducer
from rankwise.strategies import DeepSpeed, fusion
from rankwise.testing import check_strategy

pytestmark = pytest.mark.gpu

ENGINES = ["ddp", "deepspeed_stage_2", "deepspeed_stage_3", "fsdp"]
OFFLOADED = ["deepspeed_stage_2_offload", "deepspeed_stage_3_offload", "fsdp_cpu_offload"]
TOLERANCES = {"64-true": 1e-5, "16-mixed": 5e-3, "16-true": 2e-2, "bf16-mixed": 3e-2, "bf16-true": 1e-1}
# A scale that the first step does not overflow, since the reference skips no step.
GENTLE_FP16 = rankwise.Precision("16-mixed", autocast="float16", scale_loss=True, scaler_options={"init_scale": 256.0})


def in_float16(name):
    if name.startswith("deepspeed"):  # it scales the loss itself
        return {"strategy": DeepSpeed(stage=int(name[-1]), initial_scale_power=8), "precision": "16-mixed"}
    return {"strategy": name, "precision": GENTLE_FP16}


def gpus():
    return min(2, torch.cuda.device_count())


@pytest.mark.parametrize("name", [*ENGINES, *OFFLOADED, "deepspeed_stage_1", "ddp_sharded", "dp"])
def test_over_nccl_each_engine_gives_the_result_of_one_process(name):
    assert not check_strategy(name, accelerator="cuda", devices=gpus()).failures


def test_two_ranks_share_one_card_over_gloo():
    flags = {"devices": [0, 0], "process_group_backend": "gloo", "gpu_memory_limit": 0.4}

    assert not check_strategy("ddp", accelerator="cuda", **flags).failures


@pytest.mark.parametrize(
    ("name", "precision"),
    [
        *(("ddp", precision) for precision in TOLERANCES),
        *((name, each) for name in ENGINES[1:] for each in ("16-mixed", "bf16-mixed")),
    ],
)
def test_each_precision_stays_near_float32(name, precision):
    flags = in_float16(name) if precision == "16-mixed" else {"strategy": name, "precision": precision}
    report = check_strategy(
        flags["strategy"],
        accelerator="cuda",
        devices=gpus(),
        precision=flags["precision"],
        tolerance=TOLERANCES[precision],
        only=["same weights", "clipping by norm"],
    )

    assert not report.failures


def overflow_then_recover(strategy):
    model, optimizer = strategy.setup(lambda: nn.Linear(4, 4), lambda model: torch.optim.SGD(model.parameters(), 0.1))
    history = []
    for factor in (1e9, 1e9, 1.0):
        before = model.state_dict()["weight"].clone()
        strategy.backward(model(torch.ones(2, 4, device=strategy.device)).float().square().mean() * factor)
        strategy.step(optimizer)
        history.append((not torch.equal(before, model.state_dict()["weight"]), strategy.scaler.state_dict()["scale"]))
    return history


@pytest.mark.parametrize("name", ENGINES)
def test_float16_skips_overflowing_steps_and_recovers(name):
    flags = {"accelerator": "cuda", "devices": gpus(), "launcher": "spawn", **in_float16(name)}

    moved, scales = zip(*rankwise.connect(**flags).launch(overflow_then_recover), strict=True)

    assert moved == (False, False, True)
    assert scales[-1] < 256


class RefusesToWait(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(8, 8)

    def on_train_batch_start(self, batch, index):
        torch.cuda.set_sync_debug_mode("error" if 3 <= index < 7 else "default")

    def training_step(self, batch):
        loss = self.layer(batch).square().mean()
        self.log_dict({f"metric{index}": loss + index for index in range(10)}, sync_dist=True)
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


def test_a_step_never_makes_the_host_wait_for_the_device():
    flags = {"logger": False, "enable_progress_bar": False, "enable_checkpointing": False}
    trainer = rankwise.Trainer(
        strategy="ddp_spawn", accelerator="cuda", devices=gpus(), precision="bf16-mixed", max_steps=8, **flags
    )

    trainer.fit(RefusesToWait(), DataLoader(torch.randn(64, 8), 2, pin_memory=True))

    assert trainer.global_step == 8


def steps_that_refuse_to_wait(strategy):
    """On one card the plan neither fuses nor exchanges metrics, so this loop asks for both itself."""
    model, optimizer = strategy.setup(lambda: nn.Linear(8, 8), lambda model: torch.optim.AdamW(model.parameters()))
    metrics = NamedReducer(strategy.collective)
    for index, batch in enumerate(strategy.shard(DataLoader(torch.randn(32, 8), 2, pin_memory=True))):
        torch.cuda.set_sync_debug_mode("error" if 3 <= index < 7 else "default")
        loss = model(batch).square().mean()
        strategy.backward(loss)
        fused = fusion.fuse(optimizer)
        strategy.step(optimizer, clip_norm=1.0)
        fusion.unfuse(fused)
        reduced = metrics.reduce({op: Contribution(loss, op) for op in ("mean", "max")})
        means = strategy.reduce({"loss": loss, "double": 2 * loss})
    return len(fused), reduced["mean"].item(), means["loss"].item()


def test_nor_does_a_plain_loop_the_fused_kernel_or_the_metric_exchange():
    strategy = rankwise.connect(strategy="ddp_spawn", accelerator="cuda", devices=gpus(), precision="bf16-mixed")

    fused_groups, by_name, in_a_dict = strategy.launch(steps_that_refuse_to_wait)

    assert fused_groups == 1
    assert by_name == pytest.approx(in_a_dict, rel=1e-2)
