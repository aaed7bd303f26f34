"""A ``mean_over`` that is on the GPU, where the host cannot read it without waiting."""

import pytest
import torch
from torch.utils.data import DataLoader

import rankwise
from tests.flags import QUIET
from tests.gpu.jobs import cards, engines, in_precision, on_every_rank
from tests.gpu.measuring import host_synchronisations
from tests.strategies import tokens
from tests.strategies.test_mean_over import accumulating_loop
from tests.strategies.tokens import CLIP, POISON, Task, assert_same, make_rows

pytestmark = pytest.mark.gpu


class Measured(Task):
    """Listens from its second step to its last."""

    def training_step(self, batch, index):
        if index == 2:
            self.listening = host_synchronisations()
            self.places = self.listening.__enter__()
        if index == 7:
            self.listening.__exit__(None, None, None)
        loss, count = tokens.mean_over_tokens(self.model, batch)
        if not self.counted:
            return loss
        self.log("loss", loss, mean_over=count, on_epoch=True)
        return {"loss": loss, "mean_over": count}


def with_and_without(flags, name, rows):
    tasks = Measured(), Measured(counted=False)
    metrics = []
    for task, data in zip(tasks, (rows, make_rows(len(rows))), strict=True):
        options = {"max_epochs": 1, "gradient_clip_val": CLIP, "accumulate_grad_batches": 2}
        trainer = rankwise.Trainer(strategy=tokens.engine(name), **flags, **options, **QUIET)
        trainer.fit(task, DataLoader(data, 4 // flags["devices"], pin_memory=True))
        metrics.append({key: float(value) for key, value in trainer.callback_metrics.items()})
    return tasks[0].state_dict(), metrics[0], [task.places for task in tasks]


@pytest.mark.parametrize("name", engines("ddp", "fsdp", "deepspeed_stage_2"))
def test_counts_on_the_gpu_are_exact_and_add_no_synchronisation(name):
    empty = [2, 3, *range(8, 12), *range(16, 24)]  # a rank, a step's first batches, a whole step
    rows = make_rows(32, empty=empty, fates=dict.fromkeys(range(24, 28), POISON))
    weights, metrics, (counted, plain) = on_every_rank(with_and_without, name, rows)

    assert_same(weights, tokens.one_process(rows, 8), tolerance=1e-5)
    assert set(counted) <= set(plain) and len(counted) <= len(plain)
    before_last_step = tokens.Tagger()
    before_last_step.load_state_dict(tokens.one_process(rows[:24], 8))
    last = tokens.mean_over_tokens(before_last_step, torch.utils.data.default_collate(rows[28:]))[0]
    assert metrics["loss_step"] == pytest.approx(last.item(), abs=1e-5)
    assert 0 < metrics["loss_epoch"] < 10


@pytest.mark.parametrize("name", engines("ddp", "deepspeed_stage_2"))
def test_large_counts_fit_float16(name):
    rows, flags = make_rows(16, empty=[0, 1]), {"accelerator": "cuda", "devices": cards()}
    weights = tokens.launch(accumulating_loop, rows, 4 // cards(), 10**8, **flags, **in_precision(name, "16-mixed"))

    assert_same(weights, tokens.one_process(rows, 8), tolerance=2e-3)


def negative_count(strategy):
    model, optimizer = strategy.setup(tokens.Tagger, tokens.sgd)
    count = torch.tensor(-1 if strategy.rank == 0 else 5, device=strategy.device)
    strategy.backward(model(torch.ones(3, device=strategy.device)).sum(), mean_over=count)
    with pytest.raises(rankwise.ConfigurationError, match="mean_over is negative"):
        strategy.step(optimizer)
    return model.state_dict()


def test_a_bad_count_is_refused_before_the_weights_change():
    weights = tokens.launch(negative_count, accelerator="cuda", devices=cards())

    assert_same(weights, tokens.Tagger().state_dict(), tolerance=0)
