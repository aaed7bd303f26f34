"""The code that only a TPU takes, run on XLA's CPU devices."""

import os
import re
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import nn

import rankwise
from rankwise.collectives.xla import reduce_over_tpus
from rankwise.strategies import XLA
from tests.processes import run_script
from tests.strategies.xla.test_training import QUIET, Tied, launch, loader, rows, sgd

pytestmark = pytest.mark.xla


class RecordsTPUGraphs(XLA):
    """Each process emits a TPU's all-reduces, which here reach nobody, and saves every graph that it runs."""

    def open_collective(self, seat):
        os.environ.update(XLA_ALWAYS_ALLREDUCE="1", XLA_SAVE_TENSORS_FMT="hlo", XLA_SAVE_TENSORS_FILE=f"hlo{self.rank}")
        return super().open_collective(seat)

    def _graph_reduce(self, seat):
        import torch_xla.core.xla_model as xm

        xm.all_reduce = partial(xm.all_reduce, groups=[[rank] for rank in range(self.world_size)])
        return reduce_over_tpus


def all_reduces_of(rank):
    """For each graph that the rank ran with all-reduces in it, their types, as in "f32[3,2,4]"."""
    (path,) = Path().glob(f"hlo{rank}*")
    graphs = [re.findall(r"= (.*) all-reduce\(", graph) for graph in path.read_text().split("## BEGIN_GRAPH")]
    return [[re.findall(r"\w+\[[\d,]*\]", each)[0] for each in graph] for graph in graphs if graph]


def all_reduces_of_every_rank():
    first, *others = (all_reduces_of(rank) for rank in range(3))
    assert others == [first, first]
    assert not re.search(r"64\[.* all-reduce\(", next(Path().glob("hlo0*")).read_text())
    return first


class UsesResultsOnRankZero(Tied):
    def __init__(self):
        super().__init__()
        self.register_buffer("wide", torch.ones(5, dtype=torch.float64))

    def training_step(self, batch):
        gathered = self.all_gather(batch[0][:, :3])
        self.kept = gathered.sum() if self.trainer.is_global_zero else None
        return super().training_step(batch)

    def validation_step(self, batch):
        self.all_gather(batch[0].double())
        gathered = self.all_gather(batch[0])
        if self.trainer.is_global_zero:
            gathered.sum().item()
        self.log("mean", self.all_gather(batch[0][:, :2]).mean())


def test_all_ranks_run_the_same_collectives_under_the_trainer():
    strategy = RecordsTPUGraphs(timeout=60, check_replicas=False)  # its gradients reach no other rank
    trainer = rankwise.Trainer(
        strategy=strategy, accelerator="xla", devices=3, max_epochs=1, enable_checkpointing=False, **QUIET
    )

    trainer.fit(UsesResultsOnRankZero(), loader(12), loader(4, 1))  # two ranks end validation with a filler

    graphs = all_reduces_of_every_rank()
    assert sum("f32[3,2,3]" in graph for graph in graphs) == 2
    assert graphs[-4:] == [["f32[3,1,4]"], ["f32[3,1,2]"]] * 2


def _drop_results_on_some_ranks(strategy):
    model, optimizer = strategy.setup(lambda: nn.Linear(4, 1), sgd)

    def step(x):
        outputs = model.module(x)
        total = strategy.reduce(x, "sum")
        kept.append(total if strategy.is_rank_zero else total.zero_())
        return outputs.sum()

    def evaluate(x):
        gathered = strategy.all_gather(x)
        if not strategy.is_filler:
            kept.append(gathered)

    kept = []
    strategy.backward(strategy.forward(step, rows(2).to(strategy.device)))
    strategy.step(optimizer)
    with torch.no_grad():
        for (x,) in strategy.shard(loader(4, 1), train=False):
            strategy.forward(evaluate, x)


def test_all_ranks_run_the_same_collectives_in_a_plain_loop():
    rankwise.connect(strategy=RecordsTPUGraphs(timeout=60), accelerator="xla", devices=3).launch(
        _drop_results_on_some_ranks
    )

    training, *evaluation = all_reduces_of_every_rank()
    assert len(training) == 2 and "f32[2,4]" in training
    assert evaluation == [["f32[3,1,4]"]] * 2


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.wide, self.narrow = nn.Parameter(torch.zeros(2, dtype=torch.float64)), nn.Parameter(torch.zeros(3))
        self.register_buffer("seen", torch.zeros(1, dtype=torch.float64))

    def forward(self, strategy, x):
        self.seen += x
        return (self.wide.sum() * x).float() + self.narrow.sum() * x.float(), strategy.all_gather(x)


def _step_in_float64(strategy):
    model, optimizer = strategy.setup(Mixed, sgd)
    x = torch.tensor(strategy.rank + 1 + 2**-40, dtype=torch.float64).to(strategy.device)
    loss, gathered = model(strategy, x)
    strategy.backward(loss)
    strategy.step(optimizer)
    return {**model.state_dict(), "gathered": gathered}


def test_float64_keeps_its_digits_beside_xlas_all_reduce():
    first = 1 + 2**-40

    for found in launch(_step_in_float64, threads=True):
        assert (found["seen"].tolist(), found["gathered"].tolist()) == ([first], [first, first + 1])
        assert found["wide"].tolist() == pytest.approx([-0.1 * (first + 0.5)] * 2, rel=1e-14, abs=0)
        assert found["narrow"].tolist() == pytest.approx([-0.15] * 3)


def test_a_process_that_has_opened_a_chip_starts_no_ranks_and_opens_no_other():
    source = """
        import os, pytest, rankwise
        from torch_xla._internal import pjrt, tpu
        from rankwise.accelerators import xla

        def open_one_chip():  # torch-xla's own steps, which end on its CPU device
            tpu.configure_one_chip_topology()
            opened.append(os.environ["TPU_VISIBLE_CHIPS"])
            pjrt.torch_xla.device()

        def connect(**flags):
            return rankwise.connect(accelerator=xla.TPU({**os.environ, "PJRT_DEVICE": "TPU"}), **flags)

        opened, xla.tpu_chips, pjrt.initialize_singleprocess = [], lambda folder: (1, 1, 1, 1), open_one_chip
        planned_before = connect()
        for _ in range(2):
            connect(devices=[2]).launch(rankwise.Strategy.barrier)

        assert opened == ["2"]
        for start in (connect, lambda: planned_before.launch(rankwise.Strategy.barrier)):
            with pytest.raises(rankwise.ConfigurationError, match="'tpu_spawn' starts new processes"):
                start()
        with pytest.raises(rankwise.ConfigurationError, match="has opened the TPU chip of device 2"):
            connect(devices=[1])
        print("refused")
    """
    assert "refused" in run_script(source).stdout
