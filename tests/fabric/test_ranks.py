"""The patterns of Fabric scripts on two ranks, beside one plain process. Each engine runs all in one launch."""

import copy
import gc
import math
import warnings
from itertools import chain, islice
from pathlib import Path

import pytest
import torch
import torchmetrics
from lightning.fabric.strategies import FSDPStrategy, ModelParallelStrategy
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.multiprocessing import ProcessRaisedException
from torch.testing import assert_close
from torch.utils.data import DataLoader

from rankwise import ConfigurationError, Fabric, RankFailedError
from tests.estimation import problem as large
from tests.estimation.test_auto_fit import limit_for
from tests.fabric.problem import ROWS, loader, loss_of, plain, set_up, sgd, train
from tests.flags import TWO_RANKS
from tests.tasks import network


def fabric_for(strategy, **options):
    return Fabric(strategy=strategy, **TWO_RANKS, **options)


def an_optimizer_that_is_built_first_and_set_up_last(fabric):
    model = network()
    optimizer = sgd(model.parameters())
    model = fabric.setup_module(model)
    optimizer = fabric.setup_optimizers(optimizer)
    assert_close(train(model, optimizer, fabric.setup_dataloaders(loader(2)), fabric.backward), plain())


def a_teacher_that_is_set_up_after_its_student(fabric):
    def distil(student, optimizer, teacher, batches, backward):
        for inputs, _ in batches:
            with torch.no_grad():
                targets = teacher(inputs)
            train(student, optimizer, [(inputs, targets)], backward)
        return student.state_dict()

    alone = network()
    expected = distil(alone, sgd(alone.parameters()), network(1), loader(), torch.Tensor.backward)
    found = distil(*set_up(fabric), fabric.setup(network(1)), fabric.setup_dataloaders(loader(2)), fabric.backward)
    assert_close(found, expected)


def mean_over_weighs_unequal_ranks_and_batches(fabric):
    (model, optimizer), alone, (inputs, targets) = set_up(fabric), network(), ROWS.tensors
    for index, rows in enumerate([(slice(0, 1), slice(1, 4)), (slice(4, 13), slice(13, 24))][fabric.global_rank]):
        with fabric.no_backward_sync(model, index == 0):
            fabric.backward(loss_of(model, (inputs[rows], targets[rows])), mean_over=len(inputs[rows]))
    optimizer.step()
    assert_close(model.state_dict(), train(alone, sgd(alone.parameters()), [ROWS.tensors]))


def clipping_returns_the_whole_norm_of_any_order(fabric):
    (model, optimizer), alone = set_up(fabric), network()
    plain_optimizer = sgd(alone.parameters())
    for order, own, whole in zip((2, 1, math.inf, 3), fabric.setup_dataloaders(loader(2)), loader(), strict=True):
        fabric.backward(loss_of(model, own))
        loss_of(alone, whole).backward()
        norm = fabric.clip_gradients(model, optimizer, max_norm=0.1, norm_type=order)
        assert_close(norm, nn.utils.clip_grad_norm_(alone.parameters(), 0.1, order))
        for each in (optimizer, plain_optimizer):
            each.step()
            each.zero_grad()
    assert_close(model.state_dict(), alone.state_dict())
    assert_close(optimizer.state_dict()["state"], plain_optimizer.state_dict()["state"])
    fabric.backward(loss_of(model, own) * (math.nan if fabric.global_rank else 1))
    with pytest.raises(RuntimeError, match="non-finite"):
        fabric.clip_gradients(model, optimizer, max_norm=0.1)


def an_empty_model_takes_bare_weights(fabric):
    with fabric.rank_zero_first():
        if fabric.is_global_zero:
            torch.save(network(3).state_dict(), "bare.pt")
        assert Path("bare.pt").exists()
    with fabric.init_module(empty_init=True):
        model = network()
    assert model[0].weight.is_meta == (fabric.strategy.plan.strategy == "fsdp")
    model = fabric.setup(model)
    fabric.load_raw("bare.pt", model)
    assert_close(copy.deepcopy(model).state_dict(), network(3).state_dict())
    fabric.save("part.ckpt", {"last": model.module[2]})
    assert_close(torch.load("part.ckpt")["last"], network(3)[2].state_dict())
    model.load_state_dict(network(4).state_dict())
    fabric.load("part.ckpt", {"last": model.module[2]})
    assert_close(model.state_dict()["2.bias"], network(3)[2].bias)
    assert_close(model.state_dict()["0.bias"], network(4)[0].bias)


def evaluation_counts_each_row_once(fabric):
    model, rows = fabric.setup(network()).eval(), torch.utils.data.Subset(ROWS, range(23))
    batches, metric = fabric.setup_dataloaders(DataLoader(rows, 4)), torchmetrics.MeanSquaredError()
    with torch.no_grad():
        for inputs, targets in batches:
            metric.update(model(inputs).contiguous(), targets.contiguous())
        count = sum(len(batch[0]) for batch in batches if not fabric.strategy.is_filler)
    assert fabric.all_reduce(count, reduce_op="sum") == 23
    assert_close(metric.compute(), loss_of(network(), ROWS[:23]).detach())


def seven_rows(fabric):
    return fabric.setup_dataloaders(DataLoader(torch.utils.data.Subset(ROWS, range(7)), 3))


def training_goes_on_after_an_evaluation_that_stays_open(fabric):
    (model, optimizer), evaluation = set_up(fabric), iter(seven_rows(fabric))
    rows, batches = torchmetrics.SumMetric(), iter(fabric.setup_dataloaders(loader(2)))
    fetched_ahead = next(batches)
    with torch.no_grad():
        model(next(evaluation)[0]), model(next(evaluation)[0])
    assert fabric.strategy.is_filler == (fabric.global_rank == 1)
    for batch in chain([fetched_ahead], batches):
        loss = loss_of(model, batch)
        rows.update(len(batch[0]))
        fabric.backward(loss)
        optimizer.step()
    assert rows.compute() == len(ROWS)


def an_evaluation_that_was_split_as_training_is_warned_of(fabric):
    model, optimizer = set_up(fabric)
    with warnings.catch_warnings(record=True) as given:
        warnings.simplefilter("always")
        train(model, optimizer, seven_rows(fabric), fabric.backward)
        assert not given
        for inputs, _ in seven_rows(fabric):
            with torch.no_grad():
                model(inputs)
    assert ["some rows were counted twice" in str(each.message) for each in given] == [True] * fabric.is_global_zero


class Exportable(nn.Sequential):
    from_pretrained = None

    def save_pretrained(self, folder):
        torch.save({name: each.clone() for name, each in self.state_dict().items()}, Path(folder, "weights.pt"))


def a_model_is_exported_whole(fabric):
    model = Exportable(*network())
    model, optimizer = fabric.setup(model, sgd(model.parameters()))
    train(model, optimizer, fabric.setup_dataloaders(loader(2)), fabric.backward)
    fabric.strategy.save_pretrained("export", model)
    assert_close(torch.load("export/weights.pt"), plain())


class Layers(nn.Sequential):
    def forward(self, rows):  # dynamo starts a graph only in code that is not torch's
        return self[2](self[1](self[0](rows)))


def a_compiled_model_trains(fabric):
    graphs = []
    model = torch.compile(Layers(*network()), backend=lambda graph, _: graphs.append(graph) or graph)
    model, optimizer = fabric.setup(model, sgd(model.parameters()))
    assert_close(train(model, optimizer, fabric.setup_dataloaders(loader(2)), fabric.backward), plain())
    assert graphs


def two_models_with_an_optimizer_each(fabric):
    def alternate(models, optimizers, batches, backward):
        for inputs, targets in batches:
            for index, optimizer in enumerate(optimizers):
                for each in optimizers:
                    each.zero_grad()
                backward((models[0](inputs) * models[1](inputs) - targets * (index + 1)).square().mean())
                optimizer.step()
        return [model.state_dict() for model in models]

    alone = [network(0), network(1)]
    expected = alternate(alone, [sgd(each.parameters()) for each in alone], loader(), torch.Tensor.backward)
    models, optimizers = zip(set_up(fabric, 0), set_up(fabric, 1), strict=True)
    assert_close(alternate(models, optimizers, fabric.setup_dataloaders(loader(2)), fabric.backward), expected)


def one_optimizer_over_two_models(fabric):
    first, _, last = network()
    model = nn.Sequential(fabric.setup_module(first), nn.Tanh(), fabric.setup_module(last))
    optimizer = sgd(model.parameters())
    if fabric.strategy.plan.strategy != "ddp":
        with pytest.raises(ConfigurationError, match="not all in one model"):
            fabric.setup_optimizers(optimizer)
        return
    train(model, fabric.setup_optimizers(optimizer), fabric.setup_dataloaders(loader(2)), fabric.backward)
    assert_close(nn.Sequential(first, nn.Tanh(), last).state_dict(), plain())


def an_optimizer_that_is_never_set_up(fabric):
    first, _, last = network()
    model = nn.Sequential(fabric.setup_module(first), nn.Tanh(), fabric.setup_module(last))
    train(model, sgd(model.parameters()), fabric.setup_dataloaders(loader(2)), fabric.backward)
    assert_close(nn.Sequential(first, nn.Tanh(), last).state_dict(), plain())


def a_direct_backward_is_averaged(fabric):
    assert_close(train(*set_up(fabric), fabric.setup_dataloaders(loader(2))), plain())


def an_edit_of_shards_before_setup_is_refused(fabric):
    with fabric.init_module():
        model = network()
    for edit in (model[0].reset_parameters, model[0].weight.data.zero_):
        with pytest.raises(ConfigurationError, match="would have no effect"):
            edit()
    model = fabric.setup(model)
    assert_close(model.state_dict(), network().state_dict())
    with pytest.raises(ConfigurationError, match="no optimizer set up"):
        fabric.backward(torch.ones((), requires_grad=True))


EVERYWHERE = [
    an_optimizer_that_is_built_first_and_set_up_last,
    a_teacher_that_is_set_up_after_its_student,
    mean_over_weighs_unequal_ranks_and_batches,
    clipping_returns_the_whole_norm_of_any_order,
    an_empty_model_takes_bare_weights,
    evaluation_counts_each_row_once,
    one_optimizer_over_two_models,
    a_model_is_exported_whole,
]
PATTERNS = {
    "ddp": [
        two_models_with_an_optimizer_each,
        an_optimizer_that_is_never_set_up,
        a_direct_backward_is_averaged,
        training_goes_on_after_an_evaluation_that_stays_open,
        an_evaluation_that_was_split_as_training_is_warned_of,
    ],
    "fsdp": [two_models_with_an_optimizer_each],
    "ddp_sharded": [two_models_with_an_optimizer_each],
    "deepspeed_stage_2": [],
    "deepspeed_stage_3": [an_edit_of_shards_before_setup_is_refused],
}


def run_each(fabric, patterns):
    for pattern in patterns:
        pattern(fabric)
        fabric.strategy.teardown()
    return len(patterns)


@pytest.mark.parametrize("strategy", PATTERNS)
def test_patterns_give_the_result_of_one_process(strategy):
    patterns = EVERYWHERE + PATTERNS[strategy]

    assert fabric_for(strategy).launch(run_each, patterns) == len(patterns)


@pytest.mark.parametrize(
    "strategy", ["ddp", *(pytest.param(each, marks=pytest.mark.optional) for each in ("fsdp", "deepspeed_stage_3"))]
)
def test_a_compiled_model_gives_the_result_of_one_process(strategy):
    assert fabric_for(strategy).launch(run_each, [a_compiled_model_trains]) == 1


def split_layers(model, mesh):
    if mesh["tensor_parallel"].size() > 1:
        return parallelize_module(model, mesh["tensor_parallel"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
    return fully_shard(model, mesh=mesh["data_parallel"])


def wide_network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(5, 8), nn.Tanh(), nn.Linear(8, 3))


def train_split(fabric, replicas):
    with fabric.init_module(empty_init=replicas > 1):
        model = wide_network()
    model, optimizer = fabric.setup(model, sgd(model.parameters()))
    parts = train(model, optimizer, fabric.setup_dataloaders(loader(replicas)), fabric.backward)
    fabric.save("split.ckpt", {"model": model})
    return parts["0.weight"].to_local().shape, isinstance(fabric.strategy, ModelParallelStrategy)


@pytest.mark.parametrize("replicas", [1, 2])
def test_a_model_parallel_strategy_is_translated(replicas):
    strategy = ModelParallelStrategy(split_layers, replicas, 2 // replicas, save_distributed_checkpoint=False)
    alone = wide_network()

    assert fabric_for(strategy).launch(train_split, replicas) == ((4, 5), True)
    assert_close(torch.load("split.ckpt")["model"], train(alone, sgd(alone.parameters()), loader()))


def with_a_global_batch(fabric):
    (model, optimizer), evaluation = set_up(fabric), iter(seven_rows(fabric))
    with torch.no_grad():
        next(evaluation)
    for batch in fabric.setup_dataloaders(DataLoader(ROWS, 1)):
        optimizer.zero_grad()
        fabric.backward(loss_of(model, batch))
        fabric.clip_gradients(model, optimizer, max_norm=1e3)
        optimizer.step()
        optimizer.zero_grad()
    return model.state_dict()


def test_global_batch_size_needs_no_change_in_the_loop():
    assert_close(fabric_for("ddp", global_batch_size=6).launch(with_a_global_batch), plain())


def train_large(fabric):
    with fabric.init_module():
        model = large.make_model()
    model, optimizer = fabric.setup(model, large.make_optimizer(model))
    weights = train(model, optimizer, fabric.setup_dataloaders(large.make_loader()), fabric.backward)
    return weights, isinstance(fabric.strategy, FSDPStrategy), fabric.strategy.core.catches_signals


def test_auto_fit_chooses_for_a_launched_function():
    found = fabric_for("auto_fit", memory_limit=limit_for("fsdp")).launch(train_large)

    assert_close(found, (large.in_one_process(8), True, False), rtol=0, atol=1e-6)


def fail(fabric):
    raise KeyError("from the loop")


def test_a_failure_after_a_spawn_is_torchs_error_and_ours():
    with pytest.raises(ProcessRaisedException, match="from the loop") as raised:
        fabric_for("ddp").launch(fail)

    assert isinstance(raised.value, RankFailedError)


def three_more_steps(fabric, source, target):
    model, optimizer = set_up(fabric, seed=0 if source is None else 5)
    batches = fabric.setup_dataloaders(loader(fabric.world_size, shuffle=True))
    state = {"model": model, "optimizer": optimizer, "batches": batches, "steps": 0}
    if source is not None:
        assert fabric.load(source, state) == {}
    train(model, optimizer, islice(chain(batches, batches), 3), fabric.backward)
    fabric.save(target, state | {"steps": state["steps"] + 3})


def test_a_checkpoint_moves_between_engines_formats_and_world_sizes():
    fabric_for("fsdp", checkpoint_format="sharded").launch(three_more_steps, None, "fsdp.ckpt")
    fabric_for("deepspeed_stage_3").launch(three_more_steps, "fsdp.ckpt", "zero.ckpt")
    Fabric(accelerator="cpu").launch(three_more_steps, "zero.ckpt", "last.ckpt")

    batches, last = loader(shuffle=True), torch.load("last.ckpt")
    assert (Path("fsdp.ckpt").is_dir(), last["steps"]) == (True, 9)
    assert_close(last["model"], plain(islice(chain(batches, batches, batches), 9)))


def test_a_loop_that_builds_a_loader_each_epoch_resumes_in_the_latest():
    fabric, resumed = Fabric(accelerator="cpu"), Fabric(accelerator="cpu")
    gc.disable()
    try:
        for count in (None, 3):
            list(islice(batches := fabric.setup_dataloaders(loader()), count))
        fabric.save("a.ckpt", {"batches": batches})
    finally:
        gc.enable()
    resumed.load("a.ckpt", {"batches": (batches := resumed.setup_dataloaders(loader()))})

    assert_close(list(batches), list(loader())[3:])


def test_a_loader_outside_the_state_starts_over_so_that_a_script_can_skip_ahead():
    Fabric(accelerator="cpu").launch(three_more_steps, None, "a.ckpt")
    fabric = Fabric(accelerator="cpu")
    model, optimizer = set_up(fabric)
    batches = fabric.setup_dataloaders(loader(shuffle=True))
    fabric.load("a.ckpt", {"model": model, "optimizer": optimizer})

    assert_close(list(batches), list(loader(shuffle=True)))
