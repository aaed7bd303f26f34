"""One pair of ranks that runs many small programs, since starting ranks costs more than the programs do."""

import traceback
import warnings

import lightning.pytorch as pl
import torch
from torch.utils.data import DataLoader

import rankwise
from tests import tasks
from tests.flags import ON_CPU, TWO_RANKS

ROWS = tasks.ROWS[:16]


def network(seed=0):
    return tasks.network(seed, outputs=5)


def sgd(model):
    return torch.optim.SGD([each for each in model.parameters() if each.requires_grad], lr=0.1, momentum=0.9)


def loader(ranks, rows=ROWS):
    return DataLoader(rows, 4 // ranks)


class Task(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = network()

    def training_step(self, batch):
        return self.net(batch).square().mean()

    def configure_optimizers(self):
        return sgd(self)


def trainer(strategy, **flags):
    """Stock Lightning's, in one process, if ``strategy`` is None."""
    flags = ON_CPU | {"max_epochs": 2, "num_sanity_val_steps": 0} | flags
    return pl.Trainer(**flags) if strategy is None else rankwise.Trainer(strategy=strategy, devices=2, **flags)


def plain(function, strategy, **flags):
    """On one device if ``strategy`` is None."""
    flags |= {} if strategy is None else {"strategy": strategy, "devices": 2}
    return rankwise.connect(accelerator="cpu", **flags).launch(function)


class Outcomes:
    """Runs each ``(program, *arguments)`` on two ranks. Indexing gives both ranks' results, or raises their error."""

    def __init__(self, calls):
        job = rankwise.connect(**TWO_RANKS)
        self._found = dict(zip(calls, job.launch(_run_all, list(calls)), strict=True))

    def __getitem__(self, call):
        for result, _ in self._found[call]:
            if isinstance(result, Exception):
                raise result
        return [result for result, _ in self._found[call]]

    def warnings(self, *call):
        return "\n".join(self._found[call][0][1])


def _run_all(job, calls):
    return [job.gather_objects(_attempt(*call)) for call in calls]


def _attempt(program, *arguments):
    with warnings.catch_warnings(record=True) as heard:
        warnings.simplefilter("always")
        try:
            result = program(*arguments)
        except rankwise.ConfigurationError as error:
            result = error
        except Exception:
            result = AssertionError(traceback.format_exc())
    return result, [str(each.message) for each in heard]
