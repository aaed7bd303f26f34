"""What a step costs in host synchronisations and device bytes, beside the same step without rankwise."""

import gc
from collections import Counter
from contextlib import ExitStack

import lightning.pytorch as pl
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import rankwise
from rankwise.collectives.by_name import Contribution, NamedReducer
from rankwise.strategies import DeepSpeed, fusion
from tests.flags import QUIET
from tests.gpu.jobs import cards, engines, on_every_rank
from tests.gpu.measuring import host_synchronisations

pytestmark = pytest.mark.gpu

WIDTH, STEPS, MEASURED = 8, 8, range(3, 7)


def network(width=WIDTH):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(width, width), nn.Tanh(), nn.Linear(width, width))


def adamw(model):
    return torch.optim.AdamW(model.parameters())


def loader(ranks, width=WIDTH):
    return DataLoader(torch.randn(2 * ranks * STEPS, width), 2, pin_memory=True)


def loss_of(output):
    return output.float().square().mean()


class Waits:
    """Ticked at the start of each step, so that the work between steps counts too."""

    def __init__(self):
        self._listening = ExitStack()

    def tick(self, index):
        if index == MEASURED.start:
            self._places = self._listening.enter_context(host_synchronisations())
        if index == MEASURED.stop:
            self._listening.close()
            self.by_place = Counter(self._places)


class Task(pl.LightningModule):
    def __init__(self, width=WIDTH):
        super().__init__()
        self.network, self.waits = network(width), Waits()

    def training_step(self, batch, index):
        self.waits.tick(index)
        loss = loss_of(self.network(batch))
        self.log_dict({f"metric{number}": loss + number for number in range(3)}, sync_dist=True)
        return loss

    def configure_optimizers(self):
        return adamw(self)


def fit(kind, flags, width=WIDTH, **options):
    task = Task(width)
    trainer = kind(accelerator="cuda", devices=flags["devices"], max_epochs=1, **QUIET, **options)
    trainer.fit(task, loader(flags["devices"], width))
    return trainer


def waits_in_a_trainer(kind, flags, **options):
    return fit(kind, flags, gradient_clip_val=1.0, **options).lightning_module.waits.by_place


def waits_in_a_plain_loop(strategy):
    (model, optimizer), waits = strategy.setup(network, adamw), Waits()
    for index, batch in enumerate(strategy.shard(loader(strategy.world_size))):
        waits.tick(index)
        strategy.backward(loss_of(model(batch)))
        strategy.step(optimizer, clip_norm=1.0)
    return waits.by_place


def our_waits(flags, **options):
    plain = rankwise.connect(**flags, **options).launch(waits_in_a_plain_loop)
    return {"plain": plain, "trainer": waits_in_a_trainer(rankwise.Trainer, flags, **options)}


def beside_lightning(flags, precision):
    options = {"strategy": "ddp", "precision": precision}
    return our_waits(flags, **options), waits_in_a_trainer(pl.Trainer, flags, **options)


@pytest.mark.parametrize("precision", ["bf16-mixed", pytest.param("16-mixed", marks=pytest.mark.short)])
def test_a_ddp_step_has_no_synchronisation_that_lightning_lacks(precision):
    ours, lightning = on_every_rank(beside_lightning, precision)

    assert {loop: waits - lightning for loop, waits in ours.items()} == {"plain": {}, "trainer": {}}
    if precision == "16-mixed":  # GradScaler asks whether to skip the step, which shows that the count works
        assert lightning.total() >= len(MEASURED)


def waits_in_deepspeed(stage, precision):
    import deepspeed

    model, waits = network(), Waits()
    config = {"train_micro_batch_size_per_gpu": 2, "gradient_clipping": 1.0, "zero_optimization": {"stage": stage}}
    if precision != "32-true":
        config |= {"bf16": {"enabled": True}} if "bf16" in precision else {"fp16": {"enabled": True, "loss_scale": 8}}
    engine, *_ = deepspeed.initialize(model=model, optimizer=adamw(model), config=config)
    for index, batch in enumerate(loader(1)):
        waits.tick(index)
        engine.backward(loss_of(engine(batch.to(engine.device, non_blocking=True).to(model[0].bias.dtype))))
        engine.step()
    engine.destroy()
    return waits.by_place


def beside_deepspeed(flags, stage, precision):
    strategy = lambda: DeepSpeed(stage=stage, loss_scale=8 if precision == "16-mixed" else 0)  # noqa: E731
    ours = {
        "plain": rankwise.connect(**flags, strategy=strategy(), precision=precision).launch(waits_in_a_plain_loop),
        "trainer": waits_in_a_trainer(rankwise.Trainer, flags, strategy=strategy(), precision=precision),
    }
    return ours, waits_in_deepspeed(stage, precision)


@pytest.mark.engine("deepspeed")
@pytest.mark.parametrize(
    ("stage", "precision"), [(1, "32-true"), (2, "bf16-mixed"), (3, "bf16-mixed"), (3, "16-mixed")]
)
def test_a_zero_step_has_only_the_synchronisations_of_deepspeed(stage, precision):
    ours, deepspeed = on_every_rank(beside_deepspeed, stage, precision)

    assert {loop: waits - deepspeed for loop, waits in ours.items()} == {"plain": {}, "trainer": {}}, deepspeed
    assert deepspeed.total() >= len(MEASURED)  # it reads the norm of the gradients


def waits_under_fsdp(flags):
    return our_waits(flags, strategy="fsdp", precision="bf16-mixed")


def test_an_fsdp_step_has_no_synchronisation():
    assert on_every_rank(waits_under_fsdp) == {"plain": {}, "trainer": {}}


def fuse_and_exchange(strategy):
    """On one card the plan neither fuses nor exchanges metrics, so this loop asks for both itself."""
    (model, optimizer), waits = strategy.setup(network, adamw), Waits()
    metrics = NamedReducer(strategy.collective)
    for index, batch in enumerate(strategy.shard(loader(strategy.world_size))):
        waits.tick(index)
        loss = loss_of(model(batch))
        strategy.backward(loss)
        fused = fusion.fuse(optimizer)
        strategy.step(optimizer, clip_norm=1.0)
        fusion.unfuse(fused)
        reduced = metrics.reduce({op: Contribution(loss, op) for op in ("mean", "max")})
        means = strategy.reduce({"loss": loss, "double": 2 * loss})
    return waits.by_place, len(fused), reduced["mean"].item(), means["loss"].item()


def test_nor_has_the_fused_kernel_or_the_metric_exchange():
    strategy = rankwise.connect(strategy="ddp_spawn", accelerator="cuda", devices=cards(), precision="bf16-mixed")

    waits, fused_groups, by_name, in_a_dict = strategy.launch(fuse_and_exchange)

    assert (waits, fused_groups) == ({}, 1)
    assert by_name == pytest.approx(in_a_dict, rel=1e-2)


def bytes_a_parameter(kind, flags, name):
    """At the peak of a fit, and after it while the Trainer lives."""
    gc.collect()
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    trainer = fit(kind, flags, width=512, strategy=name)
    gc.collect()
    count = sum(parameter.numel() for parameter in trainer.lightning_module.parameters())
    return [(size - before) / count for size in (torch.cuda.max_memory_allocated(), torch.cuda.memory_allocated())]


def bytes_beside_lightning(flags, name):
    return bytes_a_parameter(rankwise.Trainer, flags, name), bytes_a_parameter(pl.Trainer, flags, "ddp")


@pytest.mark.stand_in  # on a real GPU, the workspaces of cuBLAS outweigh this model
@pytest.mark.parametrize("name", engines("ddp", "ddp_sharded", "fsdp"))
def test_a_fit_takes_and_keeps_no_more_device_memory_than_lightning(name):
    (peak, kept), (lightning_peak, lightning_kept) = on_every_rank(bytes_beside_lightning, name)

    assert 8 < peak <= lightning_peak
    assert kept <= lightning_kept + 0.01
