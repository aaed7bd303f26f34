"""A checkpoint resumes under any strategy, world size and format, in stock Lightning too."""

from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch

from tests.checkpoints.problem import Module, assert_state_after, loader, make_optimizer, plain_loop
from tests.checkpoints.runs import FORMATS, SaveAt, connect, contents, fit, trainer
from tests.flags import ON_CPU

# Three steps a leg, of eight an epoch, so that legs end inside epochs and on their boundary. Each engine writes one
# format and reads the other in the Trainer's ring, and the other way round in the plain loop's.
RING = [
    ("ddp", 2),
    ("deepspeed_stage_3", 3),
    ("fsdp", 2),
    ("deepspeed_stage_2", 3),
    ("ddp_sharded", 2),
    ("dp", 3),
    ("deepspeed_stage_1", 2),
    ("auto", 1),
    ("fsdp", 3),
]
HOROVOD_RING = [("ddp", 3), ("horovod", 2), ("horovod", 3), ("auto", 1)]
RINGS = [pytest.param(RING, id="engines"), pytest.param(HOROVOD_RING, id="horovod", marks=pytest.mark.horovod)]


@pytest.mark.parametrize("ring", RINGS)
def test_trainer_resumes_through_every_engine(ring):
    source = None
    for leg, (strategy, devices) in enumerate(ring, 1):
        target = f"{leg}-{strategy}.ckpt"
        fit(strategy, devices, FORMATS[leg % 2], source, target, 3 * leg)
        assert Path(target).is_dir() == (FORMATS[leg % 2] == "sharded")
        assert_state_after(contents(target), 3 * leg)
        source = target


@pytest.mark.parametrize("ring", RINGS)
def test_plain_loop_resumes_through_every_engine(ring):
    source = None
    for leg, (strategy, devices) in enumerate(ring, 1):
        target = f"{leg}-{strategy}.ckpt"
        connect(strategy, devices, FORMATS[1 - leg % 2]).launch(plain_loop, source, target, 3 * leg)
        assert_state_after(contents(target), 3 * leg)
        source = target


@pytest.mark.parametrize("checkpoint_format", FORMATS)
def test_with_nothing_changed_a_resumed_run_is_bit_equal(checkpoint_format):
    for source, target, until in ((None, "whole", 11), (None, "half", 5), ("half", "resumed", 11)):
        connect("ddp", 2, checkpoint_format).launch(plain_loop, source, target, until, dropout=0.3, shuffle=True)
    whole, resumed = contents("whole"), contents("resumed")
    torch.testing.assert_close(resumed["state_dict"], whole["state_dict"], atol=0, rtol=0)


def stock_fit(source, target, until):
    stock = pl.Trainer(max_steps=until, callbacks=[SaveAt(until, target)], **ON_CPU)
    stock.fit(Module(), loader(), ckpt_path=source)


def test_stock_lightning_and_rankwise_resume_each_other():
    stock_fit(None, "stock.ckpt", 8)
    fit("fsdp", 2, "single", "stock.ckpt", "ours.ckpt", 16)
    stock_fit("ours.ckpt", "again.ckpt", 24)

    assert_state_after(contents("again.ckpt"), 24)
    assert contents("ours.ckpt").keys() - contents("stock.ckpt").keys() == {"rankwise"}
    assert b"rankwise." not in Path("ours.ckpt").read_bytes()  # no class of ours to import
    loaded = Module.load_from_checkpoint("ours.ckpt").state_dict()
    torch.testing.assert_close(loaded, contents("ours.ckpt")["state_dict"], atol=0, rtol=0)


def test_stock_lightning_resumes_a_plain_loops_file():
    connect().launch(plain_loop, None, "plain.ckpt", 8)
    stock_fit("plain.ckpt", "stock.ckpt", 8)  # the file has no step counter, so Lightning counts from zero
    assert_state_after(contents("stock.ckpt"), 16)


def test_a_plain_loop_loads_a_trainers_file():
    def convert(strategy):
        model, optimizer = strategy.setup(Module, make_optimizer)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 100)
        rest = strategy.load("trainer.ckpt", net=model, adam=optimizer, decay=scheduler)
        strategy.save("plain.ckpt", net=model, adam=optimizer, decay=scheduler)
        return rest

    fit("auto", 1, "single", None, "trainer.ckpt", 4)
    assert connect().launch(convert)["global_step"] == 4
    assert_state_after(contents("plain.ckpt"), 4)


def scale_after_loading(strategy, source, target):
    model, optimizer = strategy.setup(Module, make_optimizer)
    strategy.load(source, model=model, optimizer=optimizer)
    strategy.save(target, model=model, optimizer=optimizer)


def test_the_loss_scale_crosses_loops_and_formats():
    fit("auto", 1, "single", None, "first.ckpt", 1, precision="16-mixed")
    checkpoint = contents("first.ckpt")
    checkpoint["MixedPrecision"] |= {"scale": 32.0, "_growth_tracker": 7}
    torch.save(checkpoint, "first.ckpt")

    connect("ddp", 2, "sharded", precision="16-mixed").launch(scale_after_loading, "first.ckpt", "plain.ckpt")
    fit("auto", 1, "single", "plain.ckpt", "last.ckpt", 2, precision="16-mixed")

    saved = contents("last.ckpt")
    assert (saved["MixedPrecision"]["scale"], saved["MixedPrecision"]["_growth_tracker"]) == (32.0, 9)
    assert {weight.dtype for weight in saved["state_dict"].values()} == {torch.float32}


def save_around_a_test(_, strategy, checkpoint_format):
    fitter = trainer(strategy, 2, checkpoint_format, max_steps=4, launcher="subprocess")
    module = Module()
    fitter.fit(module, loader(2))
    fitter.save_checkpoint("after_fit.ckpt")
    fitter.test(module, loader(2), verbose=False)
    fitter.save_checkpoint("after_test.ckpt")
    fitter.save_checkpoint("weights.ckpt", weights_only=True)


@pytest.mark.parametrize(
    ("strategy", "checkpoint_format"), [("deepspeed_stage_3", "single"), ("fsdp", "sharded"), ("ddp_sharded", "single")]
)
def test_saving_after_fit_and_after_a_later_test(strategy, checkpoint_format):
    connect("ddp", 2).launch(save_around_a_test, strategy, checkpoint_format)
    assert_state_after(contents("after_fit.ckpt"), 4)
    assert_state_after(contents("after_test.ckpt"), 4)
    assert "optimizer_states" not in contents("weights.ckpt")


@pytest.mark.parametrize("checkpoint_format", FORMATS)
def test_saving_in_the_caller_after_a_spawn(checkpoint_format):
    fit("fsdp", 2, checkpoint_format, None, "during.ckpt", 8).save_checkpoint("after.ckpt")
    assert_state_after(contents("after.ckpt"), 8)
    fit("auto", 1, "single", "after.ckpt", "resumed.ckpt", 10)
    assert_state_after(contents("resumed.ckpt"), 10)
