"""What real models and optimizers do beyond one forward and one backward pass: exact, or refused by name."""

from contextlib import nullcontext
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from rankwise import ConfigurationError
from tests.strategies.deepspeed.support import (
    STAGES,
    PlainTorch,
    assert_all_close,
    connect,
    on_ranks,
    under_each,
)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.linear, self.act = nn.LayerNorm(5), nn.Linear(5, 5), nn.Tanh()
        self.mix = nn.Parameter(torch.randn(5, 5) / 5)

    def forward(self, x, keep_penalty=False):
        output = x + self.act(self.linear(self.norm(x))) @ self.mix
        if keep_penalty:
            self.penalty = (output @ self.mix).square().mean()
        return output


class Experts(nn.ModuleList):
    def forward(self, x, choice):
        return self[choice](x)


class Tower(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.stem, self.blocks, self.head = nn.Linear(3, 5), Experts([Block(), Block(), Block()]), nn.Linear(5, 1)

    def forward(self, x, route=(0, 1), call=lambda block, x: block(x)):
        x = self.stem(x)
        for index in route:
            x = call(self.blocks[index], x)
        return self.head(x)

    def run(self, function):
        return function(self)

    def generate(self, x, length):
        return self(x, [0, 1] * length)


def sgd(model):
    return torch.optim.SGD(model.parameters(), 0.05)


def rows(rank, step=0):
    return torch.randn(4, 3, generator=torch.Generator().manual_seed(10 * step + rank))


def trained(strategy, loss_of, *, make_model=Tower, make_optimizer=sgd, steps=4):
    """``loss_of(model, rows, rank, step)`` is one rank's loss. Four steps take stage 3 past recording its trace."""
    model, optimizer = strategy.setup(make_model, make_optimizer)
    ranks = range(2) if strategy.world_size == 1 else [strategy.rank]
    for step in range(steps):
        for rank in ranks:
            strategy.backward(loss_of(model, rows(rank, step), rank, step) / len(ranks))
        strategy.step(optimizer)
    return dict(model.state_dict())


def in_one_step(loss_of):
    return lambda model, *args: model.run(lambda own: loss_of(own, *args))


def gradient_penalty(model, x, *_):
    output = model(x.requires_grad_())
    (slope,) = torch.autograd.grad(output.sum(), x, create_graph=True)
    return output.square().mean() + slope.square().mean()


def saliency(model, x, *_):
    output = model(x.requires_grad_())
    (slope,) = torch.autograd.grad(output.sum(), x, retain_graph=True)
    return (output * slope).square().mean()


def twice(model, x, *_, **options):
    return (model(x, (0, 1, 0), **options) - model(-x, **options)).square().mean()


def unusual_passes(strategy):
    def two_losses(model, x, *_):
        output = model(x)
        strategy.backward(output.abs().mean() * strategy.world_size / 2, retain_graph=True)
        return output.square().mean()

    def activations_by_rank(model, x, rank, _):
        for _ in range(rank):
            x = model.blocks[0].act(x)
        return model(x).square().mean()

    def sampling_first(model, x, rank, step):
        with torch.no_grad():
            target = model.generate(x, 1 + (rank + step) % 2)
        return (model(x) - target / 2).square().mean()

    recomputed = partial(twice, call=partial(checkpoint, use_reentrant=False))
    passes = [gradient_penalty, saliency, twice, recomputed, activations_by_rank, sampling_first]
    return [trained(strategy, each) for each in (two_losses, *passes, *map(in_one_step, passes))]


def test_second_passes_repeated_blocks_and_sampling_match_plain_torch():
    assert_all_close(under_each(unusual_passes, STAGES), unusual_passes(PlainTorch()))


def evaluating_by_rank(strategy):
    outputs = []

    def loss_of(model, x, rank, step):
        with torch.no_grad():
            if step:
                for route in ([0, 1], [rank], [2] * rank, [0, 1] + [2, 0] * (1 - rank)):
                    outputs.append((step, rank, model(x, route)))
                outputs.append((step, rank, model.run(lambda own: sum(own.generate(x, n) for n in range(rank + 1)))))
                outputs.append((step, rank, getattr(model, "module", model).generate(x, 1 + 2 * rank)))
        return model(x).square().mean()

    weights = trained(strategy, loss_of)
    if strategy.world_size > 1:
        outputs = [each for part in strategy.gather_objects(outputs) for each in part]
    return weights, sorted(outputs, key=lambda each: each[:2])


def test_without_gradients_ranks_may_take_any_route_through_stage_3():
    assert_all_close(under_each(evaluating_by_rank, ["3", "3 offload"]), evaluating_by_rank(PlainTorch()))


def routed(strategy):
    return trained(strategy, lambda model, x, rank, step: model.run(partial(route, x=x, choice=(rank + step) % 3)))


def route(model, x, choice):
    return model.head(model.blocks(model.stem(x), choice)).square().mean()


def as_a_leaf():
    zero = {"stage": 3, "stage3_param_persistence_threshold": 0, "leaf_module": {"names": ["blocks"]}}
    return connect({"config": {"zero_optimization": zero}}).launch(routed)


def test_ranks_may_choose_different_experts_inside_a_leaf_module():
    assert_all_close({"3": on_ranks(as_a_leaf)}, routed(PlainTorch()))


class Normalised(torch.optim.SGD):
    def step(self, closure=None):
        gradients = [each.grad for each in self.param_groups[0]["params"] if each.grad is not None]
        torch._foreach_div_(gradients, sum(each.square().sum() for each in gradients).sqrt())
        return super().step(closure)


class Averaging(torch.optim.SGD):
    def eval(self):
        raise NotImplementedError


class Signs(torch.optim.Optimizer):
    def step(self, closure=None):
        for each in self.param_groups[0]["params"]:
            if each.grad is not None:
                each.detach().sub_(each.grad.sign(), alpha=0.01)


def tower_with(**members):
    tower = Tower()
    for name, member in members.items():
        setattr(tower, name, member)
    return tower


def plain(model, x, *_):
    return model(x).square().mean()


def bypassing(model, x, *_):
    model(x, call=lambda block, x: block(x, keep_penalty=True))
    return model.blocks[1].penalty


def looking_up(model, *_):
    return nn.functional.embedding(torch.tensor([1]), model.stem.weight, sparse=True).sum()


REFUSED = {
    "another block": (2, r"different layers.*blocks\.[12].*deepspeed_stage_1", {
        "loss_of": lambda model, x, rank, step: model(x, (0, 1 + rank * (step == 3))).mean()}),
    "one block less": (2, r"different layers.*deepspeed_stage_1", {
        "loss_of": lambda model, x, rank, step: model(x, (0, 1, 2)[: 3 - rank * (step == 3)]).mean()}),
    "reentrant twice": (2, r"blocks\..* got two gradients.*use_reentrant=False", {
        "loss_of": partial(twice, call=partial(checkpoint, use_reentrant=True))}),
    "bypass": (3, r"reaches blocks\.1\.mix without passing through the output", {"loss_of": bypassing}),
    "sparse layer": (1, r"table\.weight gets a sparse gradient.*'ddp'", {
        "make_model": lambda: tower_with(table=nn.Embedding(4, 2, sparse=True))}),
    "sparse call": (1, r"stem\.weight gets a sparse gradient", {"loss_of": in_one_step(looking_up)}),
    "complex": (1, r"filter is complex.*view_as_complex", {
        "make_model": lambda: tower_with(filter=nn.Parameter(torch.ones(3, dtype=torch.cfloat)))}),
    "statistic": (1, r"Normalised needs them whole: its step takes a sum", {
        "make_optimizer": lambda model: Normalised(model.parameters())}),
    "swap": (1, r"Averaging\.eval\(\) could not swap", {"make_optimizer": lambda model: Averaging(model.parameters())}),
}  # fmt: skip


def attempt(strategy, kind):
    return trained(strategy, **{"loss_of": plain} | REFUSED[kind][2])


def attempt_all():
    results = {}
    for kind, (lowest, message, _) in REFUSED.items():
        for stage in STAGES:
            refused = int(stage) >= lowest
            with pytest.raises(ConfigurationError, match=message) if refused else nullcontext():
                results.setdefault(kind, {})[stage] = connect(stage).launch(attempt, kind)
    return results


@pytest.mark.filterwarnings("ignore:.*flat slices")
def test_what_a_stage_cannot_do_is_refused_by_name_and_the_lower_stages_are_exact():
    for kind, results in on_ranks(attempt_all).items():
        assert list(results) == list(STAGES[: REFUSED[kind][0] - 1])
        if results:
            assert_all_close(results, attempt(PlainTorch(), kind))


def unknown_optimizer(strategy):
    is_warned = strategy.world_size > 1 and strategy.rank == 0
    with pytest.warns(UserWarning, match="right for Signs only if") if is_warned else nullcontext():
        return trained(strategy, plain, make_optimizer=lambda model: Signs(model.parameters(), {}))


def test_an_unknown_elementwise_optimizer_is_exact_after_a_warning():
    assert_all_close(under_each(unknown_optimizer, ["3"]), unknown_optimizer(PlainTorch()))


def with_decay(strategy):
    adamw = partial(torch.optim.AdamW, lr=0.01, eps=0.01, weight_decay=0.5)
    return trained(strategy, plain, make_optimizer=lambda model: adamw(model.parameters()))


def with_auto_values():
    values = dict.fromkeys(["lr", "betas", "eps", "weight_decay"], "auto")
    return connect({"config": {"optimizer": {"type": "AdamW", "params": values}}}).launch(with_decay)


def test_auto_in_the_configs_optimizer_comes_from_the_code():
    assert_all_close({"2": on_ranks(with_auto_values)}, with_decay(PlainTorch()))
