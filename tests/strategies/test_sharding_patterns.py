"""What real models do besides forward, backward and step, under FSDP and FairScale."""

import copy
import io
import pickle
import warnings
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from rankwise.errors import ConfigurationError
from rankwise.launchers.spawn import preload
from rankwise.strategies import FSDP, FairScale
from tests.strategies.sharded_training import (
    Block,
    Net,
    OneProcess,
    assert_same,
    batch,
    on_ranks,
    seeded,
    sgd,
    train,
    trained_weights,
)

preload(__name__)

ENGINES = {
    "fsdp": partial(FSDP, auto_wrap_policy={Block}),
    "fairscale": FairScale,
}


def whole_weights(strategy, *module):
    return nullcontext() if isinstance(strategy, OneProcess) else strategy.whole_weights(*module)


class Scoring(Net):
    def score(self, hidden, run=lambda block, hidden: block(hidden)):
        for block in self.blocks:
            hidden = run(block, hidden)
        return self.gate(hidden)


class Siamese(Scoring):
    reentrant = True

    def forward(self, tokens, labels):
        run = partial(checkpoint, use_reentrant=self.reentrant)
        return (self.score(self.embed(tokens), run) - self.score(self.embed(labels), run) - 1).square().mean()


class NonReentrantSiamese(Siamese):
    reentrant = False


class SharedLayers(Scoring):
    def forward(self, tokens, labels):
        return self.score(self.blocks[1](self.blocks[1](self.embed(tokens)))).square().mean()


class Adversarial(Scoring):
    def forward(self, tokens, labels):
        hidden = self.embed(tokens)
        (slope,) = torch.autograd.grad(self.score(hidden).square().sum(), hidden)
        return self.score(hidden + 0.1 * slope).square().mean()


class BalancedLosses(Scoring):
    def forward(self, tokens, labels):
        score = self.score(self.embed(tokens))
        (slope,) = torch.autograd.grad(score.sum(), self.gate.bias, retain_graph=True)
        return score.square().mean() * slope.sum() / len(tokens)


class Router(Block):
    def __init__(self, penalties):
        super().__init__()
        self.router, self.penalties = nn.Linear(7, 3), penalties

    def forward(self, hidden):
        output = super().forward(hidden)
        self.penalties.append(self.router(output).square().mean())
        return output


class Auxiliary(Net):
    def __init__(self):
        super().__init__()
        self.penalties = []
        self.blocks.extend([Router(self.penalties), Router(self.penalties)])

    def forward(self, tokens, labels):
        return super().forward(tokens, labels) + self.penalties.pop() + self.penalties.pop()


class InnerFeature(Scoring):
    def forward(self, tokens, labels):
        features = []
        with self.blocks[1].up.register_forward_hook(lambda _module, _args, output: features.append(output)):
            self.score(self.embed(tokens))
        return features[0].square().mean()


class Spectral(Scoring):
    def __init__(self):
        super().__init__()
        self.filter = nn.Parameter(torch.randn(4, dtype=torch.cfloat))
        self.wide = nn.Parameter(torch.ones(7, dtype=torch.float64))

    def forward(self, tokens, labels):
        hidden = torch.fft.irfft(torch.fft.rfft(self.embed(tokens)) * self.filter, n=7)
        return self.score(hidden * self.wide.float()).square().mean()


class Regularised(Net):
    def forward(self, tokens, labels):
        return super().forward(tokens, labels) + 0.1 * sum(p.abs().sum() + p.norm() for p in self.parameters())


class Clamped(Block):
    def forward(self, hidden):
        self.down.weight.data.clamp_(-0.2, 0.2)
        return super().forward(hidden)


class EditedInTheStep(Scoring):
    """A clamp in a block, and a moving average over a list that was made before the model was sharded."""

    def __init__(self):
        super().__init__()
        self.blocks.append(Clamped())
        self.teacher = copy.deepcopy(nn.ModuleList([self.blocks[1], self.gate])).requires_grad_(False)
        students = [*self.blocks[1].parameters(), *self.gate.parameters()]
        self.pairs = list(zip(self.teacher.parameters(), students, strict=True))

    def forward(self, tokens, labels):
        with torch.no_grad():
            self.embed.weight.mul_(0.9)
            for average, parameter in self.pairs:
                average.data.lerp_(parameter.data, 0.5)
        hidden = self.embed(tokens)
        return (self.score(hidden) - self.teacher[1](self.teacher[0](hidden)) - 1).square().mean()


class Marked(Net):
    def __init__(self):
        super().__init__()
        self.embed.weight.register_hook(lambda gradient: gradient * (torch.arange(11) > 7)[:, None])
        self.gate.weight.register_post_accumulate_grad_hook(halve_gradient)
        self.blocks[1].up.weight.rate = 0.3
        self.gate.weight.gain = 2.0

    def forward(self, tokens, labels):
        return super().forward(tokens, labels) * self.gate.weight.gain


def halve_gradient(parameter):
    parameter.grad.mul_(0.5)


def attributes_and_hooks(strategy):
    def by_attribute(model):
        return torch.optim.SGD([{"params": [p], "lr": getattr(p, "rate", 0.1)} for p in model.parameters()])

    module = seeded(Marked)
    model, optimizer = strategy.setup(lambda: module, by_attribute)
    hook = model.blocks[1].down.weight.register_hook(torch.tril)
    for step in range(3):
        strategy.backward(model(*batch(strategy, step)))
        strategy.step(optimizer)
        model.gate.weight.gain = 1.0 + step
        hook.remove()
    with whole_weights(strategy):
        rate = model.blocks[1].up.weight.rate
    if not isinstance(strategy, OneProcess):
        strategy.detach()
    return module.state_dict(), rate, vars(module.gate.weight)


def second_backward(strategy):
    model, optimizer = strategy.setup(partial(seeded, Scoring), sgd)
    for step in range(2):
        score = model.score(model.embed(batch(strategy, step)[0]))
        loss = score.square().mean()
        loss.backward(retain_graph=True) if isinstance(strategy, OneProcess) else strategy.backward(
            loss, retain_graph=True
        )
        strategy.backward(score.mean())
        strategy.step(optimizer)
    return model.state_dict()


class Decoder(Scoring):
    @torch.no_grad()
    def decode(self, route):
        hidden = self.embed(torch.arange(3))
        for number in route:
            hidden = self.blocks[number](hidden)
        return self.gate(hidden)

    generate = decode


ROUTES = [[0, 1, 1, 0, 1], [1], []]


def different_routes(strategy):
    model, _ = train(strategy, Decoder, steps=1)
    if isinstance(strategy, OneProcess):
        return [[model.decode(route) for route in ROUTES]] * 2
    route, module = ROUTES[strategy.rank], model.module

    def generate_and_gather():
        return strategy.gather_objects(module.generate(route))

    with torch.no_grad():
        return [strategy.gather_objects(model.decode(route)), strategy.forward(generate_and_gather)]


def whole_in_a_hook(strategy):
    model, optimizer = train(strategy, steps=1)
    module = getattr(model, "module", model)
    with whole_weights(strategy):
        twin, stored = copy.deepcopy(module), pickle.loads(pickle.dumps(module.blocks))
        alone = module(*batch(OneProcess, 0)).detach() if strategy.rank == 0 else twin(*batch(OneProcess, 0)).detach()
        module.blocks[1].load_state_dict(seeded(Block, 5).state_dict())
    module.blocks[0].load_state_dict(module.blocks[1].state_dict())  # as for a target network
    strategy.backward(model(*batch(strategy, 1)))
    strategy.step(optimizer)
    norm = model.blocks[1].up.weight.norm().item()
    return model.state_dict(), twin.state_dict(), stored.state_dict(), alone, norm, [type(twin.blocks[0]) is Block]


def whole_in_a_step(strategy):
    class Editing(Net):
        def forward(self, tokens, labels):
            hidden = self.blocks[0](self.embed(tokens))
            with whole_weights(strategy, self.gate), torch.no_grad():
                self.gate.weight.data = self.gate.weight.data * self.embed(torch.tensor(0)).sigmoid()
            return self.gate(self.blocks[1](hidden)).square().mean()

    return trained_weights(strategy, Editing)


MODELS = [
    *(Siamese, NonReentrantSiamese, SharedLayers, Adversarial, BalancedLosses, Auxiliary, InnerFeature),
    *(Spectral, EditedInTheStep),
]
LOOPS = [attributes_and_hooks, second_backward, different_routes, whole_in_a_hook, whole_in_a_step]
PATTERNS = {each.__name__: partial(trained_weights, make_model=each, clip_norm=2.0) for each in MODELS}
PATTERNS |= {each.__name__: each for each in LOOPS}


def every_pattern(strategy):
    return {name: loop(strategy) for name, loop in PATTERNS.items()}


@pytest.mark.parametrize("engine", ENGINES)
def test_each_pattern_gives_the_result_of_one_process(engine):
    expected = every_pattern(OneProcess())
    for found in on_ranks(ENGINES[engine](), every_pattern, devices=3):
        assert_same(found, expected)


def test_routes_may_differ_where_units_stay_gathered():
    strategy = ENGINES["fsdp"](reshard_after_forward=False)
    assert_same(on_ranks(strategy, different_routes, devices=3), [different_routes(OneProcess())] * 3)


def ordinary_spellings(strategy):
    model, _ = train(strategy, steps=1)
    before, block = model.state_dict(), model.blocks[1]
    for spelling, cause in [
        (lambda: torch.save(block.state_dict(), io.BytesIO()), r"state_dict\(\).* up\.weight"),
        (lambda: block.state_dict()["up.bias"].mul_(2), r"state_dict\(\).* up\.bias"),
        (lambda: block.load_state_dict(Block().state_dict()), r"load_state_dict\(\) cannot set up\.weight"),
        (partial(copy.deepcopy, block), r"cannot take blocks\.1"),
        (partial(copy.deepcopy, model.module), "cannot take Net"),
        (lambda: pickle.dumps(model.gate), "cannot take gate"),
        (lambda: torch.save(dict(block.named_parameters()), io.BytesIO()), r"blocks\.1\.up\.weight is being saved"),
    ]:
        with pytest.raises(ConfigurationError, match=f"{cause}.*whole_weights"):
            spelling()
    with pytest.raises(ConfigurationError, match=r"gradient of blocks\.1\.up\.weight.*ignored_modules"):
        torch.autograd.grad(model(*batch(strategy, 0)), block.up.weight, allow_unused=True)
    return before, model.state_dict()


def test_under_fsdp_the_ordinary_spellings_name_whole_weights_and_change_nothing():
    for before, after in on_ranks(ENGINES["fsdp"](), ordinary_spellings):
        assert_same(after, before, 0)


def plain_average(strategy):
    model, _ = strategy.setup(Net)
    torch.zeros(1, 7).lerp_(model.gate.weight.data, 0.1)


def test_under_fsdp_an_average_in_ordinary_tensors_names_whole_weights():
    with pytest.raises(ConfigurationError, match=r"average or edit weights.*whole_weights"):
        on_ranks("fsdp", plain_average)


class LayerDrop(Scoring):
    def forward(self, tokens, labels):
        hidden = self.embed(tokens)
        for block in self.blocks[: 1 + torch.distributed.get_rank()]:
            hidden = checkpoint(block, hidden, use_reentrant=True)
        return hidden.mean()


class DataDependentInitialisation(Net):
    def forward(self, tokens, labels):
        self.gate.weight.data.copy_(self.embed(tokens).mean(0))
        return super().forward(tokens, labels)


class Reassigning(Net):
    def forward(self, tokens, labels):
        self.gate.weight.data = self.gate.weight.data * 0.9


class FunctionalSparse(Net):
    def __init__(self):
        super().__init__()
        self.table = nn.Parameter(torch.ones(11, 7))

    def forward(self, tokens, labels):
        return super().forward(tokens, labels) + nn.functional.embedding(tokens, self.table, sparse=True).mean()


class Normalised(torch.optim.Optimizer):
    def __init__(self, model):
        super().__init__(model.parameters(), {})

    @torch.no_grad()
    def step(self, closure=None):
        closure and closure()
        trained = [p for p in self.param_groups[0]["params"] if p.grad is not None]
        norm = sum(p.grad.square().sum().item() for p in trained) ** 0.5
        for p in trained:
            self.update(p, p.grad / norm)

    def update(self, parameter, change):
        parameter.sub_(change)


class Noisy(Normalised):
    def update(self, parameter, change):
        parameter.data = parameter - change + torch.randn(parameter.shape)


class Swapping(Normalised):
    def eval(self):
        """As schedule-free optimizers have."""


@pytest.mark.parametrize(
    ("engine", "model", "optimizer", "message"),
    [
        (ENGINES["fsdp"], LayerDrop, sgd, r"rank 0 has ended its forward pass, and rank 1 calls blocks\.1"),
        (ENGINES["fsdp"], DataDependentInitialisation, sgd, r"gate\.weight was edited.*different values"),
        (ENGINES["fsdp"], Regularised, sgd, "computed from sharded parameters.*weight_decay"),
        (ENGINES["fsdp"], Reassigning, sgd, r"gate\.weight\.data = .*whole_weights"),
        (ENGINES["fsdp"], FunctionalSparse, sgd, "table got a sparse gradient.*ignored_modules"),
        (ENGINES["fsdp"], Net, Noisy, "Noisy does something that needs them whole"),
        (FairScale, FunctionalSparse, sgd, "table got a sparse gradient"),
        (FairScale, Net, Swapping, r"Swapping\.eval\(\) could not swap"),
        (partial(FairScale, find_unused_parameters=False), Siamese, sgd, "second gradient.*use_reentrant=False"),
    ],
)
def test_what_cannot_work_is_refused_by_name(engine, model, optimizer, message):
    with pytest.raises(ConfigurationError, match=message):
        on_ranks(engine(), trained_weights, model, optimizer)


def weights_and_warnings(strategy):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        return trained_weights(strategy, Net, Normalised), " ".join(str(each.message) for each in caught)


def test_a_statistic_of_all_gradients_is_right_under_fsdp_and_warned_of_under_fairscale():
    (weights, _), _ = on_ranks(ENGINES["fsdp"](), weights_and_warnings)
    assert_same(weights, trained_weights(OneProcess(), Net, Normalised))
    (_, heard), _ = on_ranks(FairScale(), weights_and_warnings)
    assert "Normalised is right if it updates each parameter on its own" in heard
