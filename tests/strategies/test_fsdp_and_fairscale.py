"""What both sharding engines promise, beyond the conformance kit."""

import copy
import pickle
from functools import partial

import lightning.pytorch as pl
import pytest
import torch
from torch import nn
from torch.distributed.tensor import DTensor
from torch.utils.data import DataLoader, TensorDataset

import rankwise
from rankwise.errors import ConfigurationError
from rankwise.precision import Precision
from rankwise.strategies import FSDP, FairScale
from tests.flags import QUIET
from tests.strategies.sharded_training import (
    ROWS,
    SCALED_BY_64,
    Block,
    Net,
    OneProcess,
    adam,
    assert_as_in_one_process,
    assert_same,
    batch,
    on_ranks,
    own_rows,
    seeded,
    sgd,
    train,
    trained_weights,
)


@pytest.fixture(params=["fsdp", "fairscale"])
def engine(request):
    return FSDP(auto_wrap_policy={Block, nn.Sequential}) if request.param == "fsdp" else FairScale()


def held(tensor):
    return 0 if tensor is None else (tensor.to_local() if isinstance(tensor, DTensor) else tensor).numel()


class Wide(nn.Sequential):
    def __init__(self):
        super().__init__(*(nn.Linear(30, 30) for _ in range(6)))


def elements_held(strategy):
    model, optimizer = strategy.setup(Wide, adam)
    strategy.backward(model(torch.ones(2, 30)).sum())
    gradients = sum(held(torch.Tensor.grad.__get__(p)) for p in model.parameters())  # p.grad may gather
    strategy.step(optimizer)
    moments = sum(held(state["exp_avg"]) for state in optimizer.state.values())
    return sum(held(p) for p in model.parameters()), gradients, moments


def test_each_of_three_ranks_holds_a_third(engine):
    total = 6 * 31 * 30
    weights = total // 3 if isinstance(engine, FSDP) else total
    assert on_ranks(engine, elements_held, devices=3) == [(weights, total // 3, total // 3)] * 3


class Routed(Net):
    """Two experts of one shape, each chosen by half of the rows, and one that nothing chooses."""

    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleDict({name: nn.Linear(7, 1) for name in ("first", "second", "never")})

    def forward(self, tokens, labels, row):
        loss, hidden = super().forward(tokens, labels), self.embed(tokens)
        for name, chosen in (("first", row < ROWS // 2), ("second", row >= ROWS // 2)):
            if chosen.any():
                loss = loss + self.experts[name](hidden[chosen]).square().sum() / len(row)
        return loss


def routed_loop(strategy):
    model, optimizer = strategy.setup(partial(seeded, Routed), sgd)
    row = own_rows(strategy, torch.arange(ROWS))
    for step in range(3):
        with strategy.accumulate():
            strategy.backward(model(*batch(strategy, step), row))
        strategy.backward(model(*batch(strategy, step + 9), row * (step != 1)))
        strategy.step(optimizer, clip_norm=0.5)
    return model.state_dict()


def test_ranks_may_use_different_parameters_and_unused_ones_do_not_decay(engine):
    assert_as_in_one_process(engine, routed_loop)


def irregular_loop(strategy):
    model, optimizer = strategy.setup(partial(seeded, Net), sgd)
    for step in range(2):  # each backward synchronises
        strategy.backward(model(*batch(strategy, step)))
    strategy.step(optimizer)
    with strategy.accumulate():  # none does
        strategy.backward(model(*batch(strategy, 2)) + model(*batch(strategy, 3)))
    strategy.step(optimizer)
    model(*batch(strategy, 4)).backward()  # round the strategy
    strategy.step(optimizer)
    strategy.backward(model(*batch(strategy, 8)))
    model(*batch(strategy, 9)).backward()  # round it, onto gradients that were averaged already
    strategy.step(optimizer)
    loss = model(*batch(strategy, 5))
    strategy.backward(loss)
    model(*batch(strategy, 6))  # a forward pass with no backward
    strategy.step(optimizer)
    tokens, _ = batch(strategy, 7)
    strategy.backward(model.gate(model.blocks[1](model.embed(tokens))).square().mean())  # round the model's forward
    strategy.step(optimizer)
    return model.state_dict()


def test_any_order_of_forward_backward_and_step(engine):
    assert_as_in_one_process(engine, irregular_loop, devices=3)


class Penalised(Net):
    def forward(self, tokens, labels):
        hidden = self.embed(tokens)
        score = self.gate(self.blocks[1](self.blocks[0](hidden)))
        (slope,) = torch.autograd.grad(score.sum(), hidden, create_graph=True)
        return slope.square().mean() + super().forward(tokens, labels)


def test_a_gradient_penalty(engine):
    assert_as_in_one_process(engine, trained_weights, Penalised)


def unfreezing_loop(strategy):
    def trainable_only(model):
        return torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 0.05, eps=1e-2)

    model, optimizer = train(strategy, Net, trainable_only, steps=2, clip_norm=0.3)
    with torch.no_grad():
        model(*batch(strategy, 0))  # FSDP would leave its gathered copies in the modules
    model.blocks[0].up.requires_grad_(True)
    optimizer.add_param_group({"params": [*model.blocks[0].up.parameters()]})
    optimizer.param_groups[0]["params"] = [p for name, p in model.named_parameters() if "blocks.0.up" not in name]
    model.gate.requires_grad_(False)
    for step in range(2):
        strategy.backward(model(*batch(strategy, step)))
        strategy.step(optimizer, clip_norm=0.3)
    return model.state_dict()


def test_layers_can_be_frozen_and_unfrozen_after_an_evaluation(engine):
    assert_as_in_one_process(engine, unfreezing_loop)


def overflowing_loop(strategy):
    model, optimizer = strategy.setup(partial(seeded, Net), sgd)
    for step in range(3):
        loss = model(*batch(strategy, step))
        if step == 1 and strategy.rank == 1:  # one element of one gradient, so that one rank alone holds it
            loss = loss + model.gate(torch.zeros(1, 7)).sum() * 1e38
        strategy.backward(loss)
        strategy.step(optimizer, clip_norm=0.5)
    return model.state_dict(), strategy.scaler.state_dict()["scale"]


def test_an_overflow_on_one_rank_skips_the_step_on_all(engine):
    reference = seeded(Net)
    optimizer = sgd(reference)
    for step in (0, 2):
        reference(*batch(OneProcess, step)).backward()
        OneProcess().step(optimizer, clip_norm=0.5)
    for weights, scale in on_ranks(engine, overflowing_loop, precision=SCALED_BY_64):
        assert scale == 32
        assert_same(weights, reference.state_dict(), 1e-3)  # also checks that the weights are float32


def skipping_loop(strategy):
    model, optimizer = strategy.setup(partial(seeded, Net), sgd)
    for step in range(4):
        if step % 2:
            strategy.backward(model(*batch(strategy, step)))
        strategy.step(optimizer, clip_norm=0.5)
    return model.state_dict()


def test_a_step_without_gradients_is_skipped_under_loss_scaling(engine):
    for weights in on_ranks(engine, skipping_loop, precision=SCALED_BY_64):
        assert_same(weights, skipping_loop(OneProcess()), 1e-3)


def test_true_float64_weights(engine):
    def in_float64():
        with Precision("64-true", dtype="float64").building():
            return Net()

    found, _ = on_ranks(engine, trained_weights, precision="64-true", clip_norm=0.5)
    assert_same(found, trained_weights(OneProcess(), in_float64, clip_norm=0.5), 1e-7)


def edited_gradients_loop(strategy):
    model, optimizer = strategy.setup(partial(seeded, Net), sgd)
    strategy.backward(model(*batch(strategy, 0)))
    state = getattr(strategy, "state", None)
    gradients = {name: state.read_gradient(p) if state else p.grad for name, p in model.named_parameters()}
    for name, parameter in model.named_parameters():
        if gradients[name] is not None and state:
            state.write_gradient(parameter, gradients[name].sign())
        elif gradients[name] is not None:
            parameter.grad = gradients[name].sign()
    gradients = {name: (each.clone() if each is not None else None) for name, each in gradients.items()}
    strategy.step(optimizer)
    return model.state_dict(), [name for name, each in gradients.items() if each is None]


def test_whole_gradients_can_be_read_and_written(engine):
    weights, missing = edited_gradients_loop(OneProcess())
    for found, found_missing in on_ranks(engine, edited_gradients_loop):
        assert_same(found, weights)
        assert found_missing == missing == ["blocks.0.up.weight", "blocks.0.up.bias"]


def released_loop(strategy):
    module = seeded(Net)
    module.blocks[0].register_forward_hook(users_hook)
    parameters = list(module.parameters())
    optimizer = adam(module)  # made before the engine has the model, and used for two runs
    for _ in range(2):
        model, _ = strategy.setup(lambda: module, lambda _: optimizer)
        for step in range(2):
            strategy.backward(model(*batch(strategy, step)))
            strategy.step(optimizer)
    if not isinstance(strategy, OneProcess):
        strategy.detach()
    assert all(now is before for now, before in zip(module.parameters(), parameters, strict=True))
    return copy.deepcopy(module), optimizer.state_dict()["state"]


def users_hook(*_):
    pass


def anatomy(module):
    tables = [(name, table) for each in module.modules() for name, table in vars(each).items()]
    return [type(each) for each in module.modules()], [(n, len(t)) if isinstance(t, dict) else n for n, t in tables]


def test_release_leaves_an_ordinary_module_and_optimizer(engine):
    expected, moments = released_loop(OneProcess())
    for module, found_moments in on_ranks(engine, released_loop):
        assert_same((module.state_dict(), found_moments), (expected.state_dict(), moments))
        assert anatomy(module) == anatomy(pickle.loads(pickle.dumps(expected)))
        assert module.head.weight is module.embed.weight
        assert all(p.untyped_storage().nbytes() == p.nbytes for p in module.parameters())


def released_in_shards(strategy):
    module = seeded(Net)
    optimizer = adam(module)
    for step in range(2):
        model, _ = strategy.setup(lambda: module, lambda _: optimizer)
        strategy.backward(model(*batch(strategy, step)))
        strategy.step(optimizer)
        if not isinstance(strategy, OneProcess):
            strategy.detach()
        module.blocks[0].requires_grad_(True)  # so that the second run deals the parameters out differently
    state = optimizer.state_dict() if isinstance(strategy, OneProcess) else strategy.state.optimizer_state(optimizer)
    return module.state_dict(), state["state"], sum(held(each["exp_avg"]) for each in optimizer.state.values())


@pytest.mark.parametrize("kind", [FSDP, FairScale])
def test_with_sharded_checkpoints_release_gathers_only_the_weights(kind):
    *expected, total = released_in_shards(OneProcess())
    for *found, moments_held in on_ranks(kind(checkpoint_format="sharded"), released_in_shards):
        assert_same(found, expected)
        assert moments_held < 0.6 * total


class GAN(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False
        self.generator = nn.Sequential(nn.Linear(3, 7), Block())
        self.critic = nn.Linear(7, 1)
        self.gain = nn.Parameter(torch.ones(7))

    def training_step(self, rows):
        noise, real = rows
        generating, criticising = self.optimizers()
        self.toggle_optimizer(generating)
        loss = self.critic(self.generator(noise) * self.gain).square().mean()
        self.generator.zero_grad()
        self.manual_backward(loss)
        self.clip_gradients(generating, 0.1, "norm")
        generating.step()
        self.gain.grad = None
        self.untoggle_optimizer(generating)
        self.toggle_optimizer(criticising)
        self.manual_backward(self.critic(real).sigmoid().mean())
        self.manual_backward(-self.critic(self.generator(noise)).sigmoid().mean())
        criticising.step()
        criticising.zero_grad()
        self.untoggle_optimizer(criticising)

    def configure_optimizers(self):
        return torch.optim.SGD([*self.generator.parameters(), self.gain], 0.3, momentum=0.9), adam(self.critic)


@pytest.mark.parametrize(
    "strategy",
    [FSDP(), FSDP(auto_wrap_policy={Block}), FairScale(), FairScale(find_unused_parameters=False)],
    ids=["fsdp", "fsdp-blocks", "fairscale", "fairscale-overlapped"],
)
def test_manual_optimization_with_two_optimizers(strategy):
    rows = seeded(lambda: TensorDataset(torch.randn(12, 3), torch.randn(12, 7)))
    expected, found = seeded(GAN), seeded(GAN)
    pl.Trainer(accelerator="cpu", max_epochs=1, **QUIET).fit(expected, DataLoader(rows, 4))
    trainer = rankwise.Trainer(strategy=strategy, accelerator="cpu", devices=2, launcher="spawn", max_epochs=1, **QUIET)
    trainer.fit(found, DataLoader(rows, 2))
    assert_same(found.state_dict(), expected.state_dict())


class Task(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = Net()

    def forward(self, tokens):
        return self.net.gate(self.net.blocks[1](self.net.embed(tokens)))

    def training_step(self, rows):
        return self.net(*rows)

    def validation_step(self, rows):
        self.log("loss", self.net(*rows), sync_dist=True)

    test_step = validation_step

    def on_validation_epoch_end(self):
        self.log("probe", self(torch.arange(3)).sum())  # outside any step

    def predict_step(self, rows):
        return self(rows[0])

    def configure_optimizers(self):
        optimizer = adam(self)
        return [optimizer], [{"scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.8), "interval": "step"}]


def every_call(make_trainer, batch_size):
    module, trainer = seeded(Task), make_trainer(accelerator="cpu", max_epochs=1, **QUIET)
    loader = DataLoader(TensorDataset(*batch(OneProcess, 0)), batch_size)
    results = [torch.cat(trainer.predict(module, loader)), trainer.validate(module, loader, verbose=False)]
    trainer.fit(module, loader, loader)
    trainer.save_checkpoint(f"{batch_size}.ckpt")
    results += [trainer.test(module, loader, verbose=False), torch.cat(trainer.predict(module, loader))]
    make_trainer(accelerator="cpu", max_epochs=1, **QUIET).fit(module, loader, loader)
    saved = torch.load(f"{batch_size}.ckpt")
    return results, module.state_dict(), saved["state_dict"], saved["optimizer_states"][0]["state"]


def every_call_in_one_process_group(_, engine):
    """As under the default launcher, where the ranks and their module live on from call to call."""
    return every_call(partial(rankwise.Trainer, strategy=engine, devices=2), 2)


def test_trainer_calls_in_any_order_on_the_same_ranks(engine):
    expected = every_call(pl.Trainer, 4)
    for found in on_ranks("ddp", every_call_in_one_process_group, engine):
        assert_same(found, expected)


def lbfgs(model):
    return torch.optim.LBFGS(model.parameters())


def test_lbfgs_is_refused(engine):
    with pytest.raises(ConfigurationError, match="LBFGS needs them whole"):
        on_ranks(engine, train, Net, lbfgs)
