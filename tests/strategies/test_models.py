"""Whole weights, moving averages and several models, under each engine, against plain PyTorch in one process."""

import copy
import gc
import weakref
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.utils.checkpoint import checkpoint

import rankwise
from rankwise.strategies import FSDP, Needs
from rankwise.strategies.outputs import OutputRecorder
from tests.strategies.jobs import ROWS, Outcomes, Task, loader, network, plain, sgd, trainer

ENGINES = ["ddp", "fsdp", "ddp_sharded", "deepspeed_stage_2", "deepspeed_stage_3"]


class Torch:
    """The strategy's calls, in plain PyTorch."""

    rank, world_size = 0, 1

    def setup(self, make_model, make_optimizer=lambda model: None):
        return (model := make_model()), make_optimizer(model)

    def shard(self, batches):
        return batches

    def backward(self, loss, mean_over=None):
        loss.backward()

    def step(self, optimizer):
        optimizer.step()
        optimizer.zero_grad()

    def whole_weights(self, module=None):
        return nullcontext()


def weights(*models):
    return [copy.deepcopy(dict(model.state_dict())) for model in models]


def train(strategy, model, optimizer):
    for batch in strategy.shard(loader(strategy.world_size)):
        strategy.backward(model(batch).square().mean())
        strategy.step(optimizer)


def read_and_edit(strategy):
    model, optimizer = strategy.setup(network, sgd)
    train(strategy, model, optimizer)
    with strategy.whole_weights():
        read = {name: each.clone() for name, each in getattr(model, "module", model).state_dict().items()}
        with strategy.whole_weights(model[0]):
            model[0].weight.data.clamp_(-0.2, 0.2)
        if strategy.rank == strategy.world_size - 1:
            model[2].load_state_dict(network(seed=1)[2].state_dict())
    twin = copy.deepcopy(model)
    train(strategy, model, optimizer)
    return read, twin(ROWS).detach(), weights(model)


def distil_and_average(strategy):
    student, optimizer = strategy.setup(network, sgd)
    teacher, _ = strategy.setup(lambda: network(seed=1).requires_grad_(False))
    average, _ = strategy.setup(lambda: AveragedModel(student, multi_avg_fn=get_ema_multi_avg_fn(0.7)))
    for batch in strategy.shard(loader(strategy.world_size)):
        with torch.no_grad():
            target = teacher(batch)
        strategy.backward((student(batch) - target).square().mean())
        strategy.step(optimizer)
        with strategy.whole_weights():
            average.update_parameters(student)
    with torch.no_grad():
        return weights(student, teacher, average), average(ROWS)


def train_two(strategy):
    generator, for_generator = strategy.setup(network, sgd)
    critic, for_critic = strategy.setup(partial(network, seed=1), sgd)
    for batch in strategy.shard(loader(strategy.world_size)):
        for_critic.zero_grad()
        strategy.backward(critic(batch).square().mean())
        strategy.step(for_critic)
        strategy.backward((critic(generator(batch)) - 1).square().mean())
        strategy.step(for_generator)
    return weights(generator, critic)


def start_over(strategy):
    modules = []
    for seed in range(3):
        model, optimizer = strategy.setup(partial(network, seed), sgd)
        modules.append(weakref.ref(getattr(model, "module", model)))
        train(strategy, model, optimizer)
    gc.collect()
    return weights(model), [module() is not None for module in modules]


def second_phase(strategy):
    first, optimizer = strategy.setup(network, sgd)
    train(strategy, first, optimizer)
    first(ROWS)  # an evaluation without no_grad
    with strategy.whole_weights():
        state = first[0].state_dict()

    def build():
        net = network(seed=1)
        net[0].load_state_dict(state if isinstance(strategy, FSDP) else first[0].state_dict())
        return net

    second, optimizer = strategy.setup(build, sgd)
    for batch in strategy.shard(loader(strategy.world_size)):
        strategy.backward(second(batch).square().mean(), mean_over=len(batch))
        strategy.step(optimizer)
    return weights(first, second)


def step_by_hand(strategy):
    model, optimizer = strategy.setup(network, sgd)
    for batch in strategy.shard(loader(strategy.world_size)):
        strategy.backward(model(batch).square().mean(), mean_over=len(batch))
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)
    return weights(model)


def drift_by_hand(strategy):
    model, optimizer = strategy.setup(network, sgd)
    optimizer.param_groups[0]["lr"] *= 1 + strategy.rank
    for batch in strategy.shard(loader(strategy.world_size)):
        strategy.backward(model(batch).square().mean())
        optimizer.step()


def skip_beside_batch_norm(strategy):
    """The second half of the batch has no labels, so its loss is 0 / 0. It still counts in the statistics."""
    model, optimizer = strategy.setup(lambda: network().insert(2, nn.BatchNorm1d(7)), sgd)
    rows, labelled = (each.chunk(strategy.world_size)[strategy.rank] for each in (ROWS, torch.arange(16) < 8))
    strategy.backward((model(rows).square().mean(1) * labelled).sum() / labelled.sum(), mean_over=labelled.sum())
    strategy.step(optimizer)
    return weights(model)


def skip_beside_gather(strategy):
    model, optimizer = strategy.setup(network, sgd)
    rows, labelled = (each.chunk(strategy.world_size)[strategy.rank] for each in (ROWS, torch.arange(16) < 8))
    own = model(rows)
    everyone = own if isinstance(strategy, Torch) else strategy.all_gather(own, sync_grads=True).flatten(0, 1)
    strategy.backward(((own @ everyone.T).logsumexp(1) * labelled).sum() / labelled.sum(), mean_over=labelled.sum())
    strategy.step(optimizer)
    return weights(model)


def save_and_load(strategy):
    def set_up(seed):
        teacher, _ = strategy.setup(lambda: network(seed + 1))
        model, optimizer = strategy.setup(lambda: network(seed), sgd)
        return {"teacher": teacher, "model": model, "optimizer": optimizer}

    run = set_up(0)
    train(strategy, run["model"], run["optimizer"])
    if not isinstance(strategy, Torch):
        strategy.save("several.ckpt", **run)
        run = set_up(5)
        strategy.load("several.ckpt", teacher=run["teacher"])
        strategy.load("several.ckpt", model=run["model"], optimizer=run["optimizer"])
    train(strategy, run["model"], run["optimizer"])
    return weights(run["teacher"], run["model"])


class Averaging(Task):
    def on_train_start(self):
        with self.whole_weights():
            self.kept = [AveragedModel(self.net), copy.deepcopy(self)]

    def on_train_batch_end(self, *_):
        with self.whole_weights(), torch.no_grad():
            self.kept[0].update_parameters(self.net)
            for averaged, parameter in zip(self.kept[1].parameters(), self.parameters(), strict=True):
                averaged.lerp_(parameter, 0.3)
            self.net[2].bias.clamp_(-0.1, 0.1)

    def whole_weights(self):
        return getattr(self.trainer.strategy, "whole_weights", nullcontext)()


def average_in_a_trainer(engine):
    task, run = Averaging(), trainer(engine, max_epochs=1)
    run.fit(task, loader(run.world_size))
    return weights(task, *task.kept)


def step_inside(strategy):
    model, optimizer = strategy.setup(network, sgd)
    strategy.backward(model(ROWS).sum())
    with strategy.whole_weights():
        strategy.step(optimizer)


def train_the_copies(strategy):
    model, _ = strategy.setup(network, sgd)
    with strategy.whole_weights():
        model[0].weight.square().sum().backward()


def resize_inside(strategy):
    model, _ = strategy.setup(network, sgd)
    with strategy.whole_weights():
        model[0].bias = nn.Parameter(torch.zeros(9))


LOOPS = [read_and_edit, distil_and_average, train_two, start_over, second_phase, save_and_load]
with_sync_batchnorm = partial(plain, sync_batchnorm=True)
COUNTED = [
    (plain, step_by_hand, "ddp"),
    *((plain, skip_beside_gather, engine) for engine in ("ddp", "deepspeed_stage_3")),
    *((with_sync_batchnorm, skip_beside_batch_norm, engine) for engine in ("ddp", "fsdp")),
]
MISTAKES = {
    step_inside: "Leave that block first",
    train_the_copies: "whose gradients no optimizer gets",
    resize_inside: r"0\.bias was removed or resized",
}


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("models"))
        calls = [(plain, loop, engine) for engine in ENGINES for loop in LOOPS]
        calls += [(average_in_a_trainer, engine) for engine in ENGINES]
        calls += [*COUNTED, (plain, drift_by_hand, "ddp")]
        return Outcomes(calls + [(plain, mistake, "fsdp") for mistake in MISTAKES])


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("loop", LOOPS)
def test_a_plain_loop_gives_the_result_of_one_process(outcomes, loop, engine):
    if loop is train_two and engine.startswith("deepspeed"):
        with pytest.raises(rankwise.ConfigurationError, match="trains one model at a time"):
            outcomes[plain, loop, engine]
    else:
        torch.testing.assert_close(outcomes[plain, loop, engine], [loop(Torch())] * 2, atol=1e-6, rtol=0)


@pytest.mark.parametrize(("run", "loop", "engine"), COUNTED)
def test_mean_over_gives_the_result_of_one_process(outcomes, run, loop, engine):
    torch.testing.assert_close(outcomes[run, loop, engine], [loop(Torch())] * 2, atol=1e-6, rtol=0)


def test_a_loop_that_steps_by_hand_has_its_replicas_checked(outcomes):
    with pytest.raises(rankwise.ConfigurationError, match="at step 4"):
        outcomes[plain, drift_by_hand, "ddp"]


def test_a_step_keeps_only_the_outputs_that_have_a_graph():
    model, recorder = network(), OutputRecorder()
    with recorder.watching(model), recorder.recording():
        with torch.no_grad():
            output = weakref.ref(model[0](ROWS))
        assert output() is None
        checkpoint(model[0], ROWS.clone().requires_grad_(), use_reentrant=True)
        recorder.zero_loss().backward()

    assert model[0].weight.grad is not None


@pytest.mark.parametrize("engine", ENGINES)
def test_hooks_average_and_clamp_as_in_stock_lightning(outcomes, engine):
    found = outcomes[average_in_a_trainer, engine]

    torch.testing.assert_close(found, [average_in_a_trainer(None)] * 2, atol=1e-6, rtol=0)


@pytest.mark.parametrize(("mistake", "message"), MISTAKES.items())
def test_what_would_be_lost_inside_whole_weights_is_refused(outcomes, mistake, message):
    with pytest.raises(rankwise.ConfigurationError, match=message):
        outcomes[plain, mistake, "fsdp"]


class Recording(rankwise.Strategy):
    def prepare(self, module, make_optimizers):
        self.calls.append("prepare")
        super().prepare(module, make_optimizers)

    def release(self, *, failed):
        self.calls.append("release")


class RecordingSeveral(Recording):
    needs = Needs(several_models=True)


@pytest.mark.parametrize(
    ("plugin", "calls"),
    [(Recording, ["prepare", "release"] * 2), (RecordingSeveral, ["prepare", "prepare", "release", "release"])],
)
def test_a_plugin_with_its_own_release_holds_one_model_unless_it_says_otherwise(plugin, calls):
    def loop(strategy):
        models = [strategy.setup(network, sgd)[0] for _ in range(2)]
        assert strategy.state.module is models[1].module

    strategy = plugin()
    strategy.calls = []
    rankwise.connect(strategy=strategy, accelerator="cpu").launch(loop)

    assert strategy.calls == calls
