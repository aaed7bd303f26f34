"""Ranks that drift apart are stopped, ranks that are meant to differ are not, and decisions are the same on all."""

import math
import os
from functools import partial

import lightning.pytorch as pl
import pytest
import torch
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.post_localSGD_hook import PostLocalSGDState, post_localSGD_hook
from torch.optim.lr_scheduler import ReduceLROnPlateau
from torch.utils.data import DataLoader

import rankwise
from rankwise.checkpoints.checksums import checksums
from rankwise.strategies import DDP, FSDP
from tests.strategies.jobs import ROWS, Outcomes, Task, loader, network, plain, sgd, trainer


def meddling(meddle, strategy, *, at=1, saves_at=None, make_model=network):
    """Three epochs of four steps. Before the step ``at``, ``meddle(model, optimizer, rank)`` runs."""
    model, optimizer = strategy.setup(make_model, sgd)
    for epoch in range(3):
        for step, batch in enumerate(strategy.shard(loader(strategy.world_size)), 4 * epoch + 1):
            if step == at:
                meddle(model, optimizer, strategy.rank)
            strategy.backward(model(batch).square().mean())
            strategy.step(optimizer)
            if step == saves_at:
                strategy.save("drifted.ckpt", model=model)
    return "finished"


def shift(model, optimizer, rank):
    model[2].bias.data.add_(0.01 * rank)


def round_differently(model, optimizer, rank):
    model[2].bias.data.mul_(1 + 2e-7 * rank)


def spoil(model, optimizer, rank):
    model[2].bias.data.fill_(math.nan if rank else -math.nan)


def change_momentum(model, optimizer, rank):
    optimizer.param_groups[0]["momentum"] = 0.5 if rank else 0.9


def with_own_bias():
    model = network()
    model._ddp_params_and_buffers_to_ignore = ["2.bias"]
    return model


class Halves(rankwise.Strategy):
    """Both ranks read the same rows, and hold different parts of the model."""

    @property
    def data_replica(self):
        return 0, 1


def follow_an_own_metric(strategy):
    model, optimizer = strategy.setup(network, sgd)
    scheduler = ReduceLROnPlateau(optimizer, patience=0)
    for epoch in range(3):
        for batch in strategy.shard(loader(2)):
            strategy.backward(model(batch).square().mean())
            strategy.step(optimizer)
        scheduler.step(10 + (epoch if strategy.rank else -epoch))


def save_while_failing(strategy):
    model, _ = strategy.setup(network, sgd)
    shift(model, None, strategy.rank)
    try:
        raise MemoryError
    except MemoryError:
        strategy.save("failing.ckpt", model=model)
    return "finished"


class Drifting(Task):
    def on_train_batch_start(self, *_):
        if self.global_step == 5:
            shift(self.net, None, self.global_rank)


def fit_drifting(**flags):
    trainer("ddp", **flags).fit(Drifting(), loader(2))
    return "finished"


def fit_and_save_each_step(layout):
    saving = pl.callbacks.ModelCheckpoint(layout, "{step}", every_n_train_steps=1, save_top_k=-1)
    fit_drifting(enable_checkpointing=True, callbacks=[saving], checkpoint_format=layout)


class Tuned(Task):
    def __init__(self, rate):
        super().__init__()
        self.rate = rate

    def training_step(self, batch):
        loss = super().training_step(batch)
        self.log("loss", loss, on_step=False, on_epoch=True, sync_dist=True)
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.rate)


def search(strategy, seed):
    import optuna

    def objective(trial):
        run = trainer(strategy, max_epochs=1)
        run.fit(Tuned(trial.suggest_float("rate", 1e-3, 0.3)), loader(run.world_size))
        return run.callback_metrics["loss"].item()

    study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=seed))
    study.optimize(objective, n_trials=2)
    return [(trial.params["rate"], trial.value) for trial in study.trials]


def loop(meddle, strategy, flags=None, **options):
    return partial(plain, partial(meddling, meddle, **options), strategy, **flags or {})


def fsdp_with_whole_layers():
    return plain(partial(meddling, shift), FSDP(ignored_modules=[nn.Linear]))


def local_sgd():
    state = PostLocalSGDState(
        process_group=None, subgroup=None, start_localSGD_iter=9, post_local_gradient_allreduce=False
    )
    return plain(partial(meddling, lambda *_: None), DDP(comm_hook=post_localSGD_hook, comm_state=state))


def build_unlike(strategy):
    strategy.setup(lambda: nn.Linear(5, 3 + strategy.rank), sgd)


MOMENTUM = r"momentum of group 0 in optimizer 0: it is 0\.9 on rank 0 and 0\.5 on rank 1"
CAUGHT = {
    "first step": (loop(shift, "ddp"), r"values of 2\.bias\. That is at step 1, the first"),
    "epoch's end": (loop(shift, "ddp", at=6), r"2\.bias\. That is at step 8, and they last agreed at step 4"),
    "checkpoint": (loop(shift, "ddp", at=2, saves_at=3), "at step 3, and they last agreed at step 1"),
    "kept whole by fsdp": (fsdp_with_whole_layers, r"values of 2\.bias\."),
    "setting under fsdp": (loop(change_momentum, "fsdp"), MOMENTUM),
    "setting under zero": (loop(change_momentum, "deepspeed_stage_3"), MOMENTUM),
    "plateau": (partial(plain, follow_an_own_metric, "ddp"), r"learning rate .* agreed at step 8\..*strategy\.reduce"),
    "sizes": (partial(plain, build_unlike, "ddp"), r"weight of shape \[3, 5\] where rank 1 has weight of shape \[4"),
    "trainer": (fit_drifting, r"net\.2\.bias\. That is at step 8, and they last agreed at step 4"),
    "trainer's checkpoint": (partial(fit_and_save_each_step, "single"), "at step 6, and they last agreed at step 5"),
    "trainer's sharded checkpoint": (partial(fit_and_save_each_step, "sharded"), "at step 6, and they last agreed"),
    "search": (partial(search, "ddp", None), "learning rate .* hyperparameter search"),
}
LET_PASS = {
    "turned off": loop(shift, "ddp", {"check_replicas": False}),
    "turned off in a trainer": partial(fit_drifting, check_replicas=False),
    "rounding": loop(round_differently, "ddp"),
    "nan": loop(spoil, "ddp"),
    "ignored": loop(shift, "ddp", make_model=with_own_bias),
    "parts": loop(shift, Halves()),
    "local sgd": local_sgd,
    "failing": partial(plain, save_while_failing, "ddp"),
}


def run(name):
    return (LET_PASS.get(name) or CAUGHT[name][0])()


class Watched(Task):
    """The mean error improves for three epochs, while that of the second rank's rows only gets worse."""

    def validation_step(self, batch):
        slope = torch.where(batch % 2 == 0, -3.0, 1.0) if self.current_epoch < 3 else torch.ones(len(batch))
        self.log("error", (10 + self.current_epoch * slope).mean())

    def configure_optimizers(self):
        optimizer = sgd(self)
        scheduler = {"scheduler": ReduceLROnPlateau(optimizer, patience=0), "monitor": "error"}
        return {"optimizer": optimizer, "lr_scheduler": scheduler}


def decide(strategy):
    best = pl.callbacks.ModelCheckpoint("best", monitor="error")
    callbacks = [best, pl.callbacks.EarlyStopping("error", patience=2)]
    run = trainer(strategy, max_epochs=9, limit_train_batches=1, enable_checkpointing=True, callbacks=callbacks)
    run.fit(Watched(), loader(run.world_size), DataLoader(torch.arange(4), 1))
    rate = run.optimizers[0].param_groups[0]["lr"]
    return run.current_epoch, rate, os.path.basename(best.best_model_path), best.best_model_score.item()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("replicas")


@pytest.fixture(scope="module")
def outcomes(folder):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        return Outcomes([*((run, name) for name in CAUGHT | LET_PASS), (decide, "ddp"), (search, "ddp", 0)])


@pytest.mark.parametrize("name", CAUGHT)
def test_a_difference_is_named_with_the_last_step_of_agreement(outcomes, name):
    with pytest.raises(rankwise.ConfigurationError, match=CAUGHT[name][1]):
        outcomes[run, name]


@pytest.mark.parametrize("name", LET_PASS)
def test_there_is_no_false_alarm(outcomes, name):
    assert outcomes[run, name] == ["finished"] * 2


def test_replicas_that_differ_are_not_saved(outcomes, folder):
    for layout in ("single", "sharded"):
        assert sorted(os.listdir(folder / layout)) == [f"step={step}.ckpt" for step in range(1, 6)]
    assert not (folder / "drifted.ckpt").exists()


def test_a_monitored_value_decides_as_in_one_process_without_sync_dist(outcomes):
    assert outcomes[decide, "ddp"] == [decide(None)] * 2


def test_a_search_that_is_seeded_alike_finds_what_one_process_does(outcomes):
    torch.testing.assert_close(outcomes[search, "ddp", 0], [search(None, 0)] * 2, atol=1e-6, rtol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.complex64])
def test_a_checksum_notices_edits_that_keep_the_sum(dtype):
    values = torch.randn(200, 200, generator=torch.Generator().manual_seed(0)).to(dtype)
    edited = [values, -values, values.T, values.flip(0), values.roll(1), ROWS, ROWS.flip(0)]

    assert len(set(checksums(edited))) == len(edited)
    assert checksums([values.T]) == checksums([values.T.contiguous()])
