"""Real Horovod in ranks that rankwise starts, against one plain process."""

import os

import lightning
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

import rankwise
from rankwise.accelerators.cpu import CPU
from rankwise.errors import RankwiseError
from rankwise.strategies import Horovod
from rankwise.strategies.horovod import compat
from rankwise.testing import check_strategy
from tests.strategies.sharded_training import OneProcess, assert_same
from tests.strategies.test_gradients import scaling_loop

pytestmark = pytest.mark.horovod
FP32 = {"dtype": torch.float32}  # the same draws under every precision
assert_close = torch.testing.assert_close


def launch(function, *args, devices=2, precision=None, **options):
    strategy = Horovod(launcher="spawn", timeout=60, **options)
    connected = rankwise.connect(strategy=strategy, accelerator="cpu", devices=devices, precision=precision)
    return connected.launch(_on_every_rank, function, *args)


def _on_every_rank(strategy, function, *args):
    return strategy.gather_objects(function(strategy, *args))


def sgd(module):
    return torch.optim.SGD(module.parameters(), lr=0.1, momentum=0.9)


def rows(rank, step=0):
    return torch.randn(3, 4, generator=torch.Generator().manual_seed(10 * step + rank))


def seeded(make):
    torch.manual_seed(0)
    return make()


def mlp():
    return seeded(lambda: nn.Sequential(nn.Linear(4, 5, **FP32), nn.Tanh(), nn.Linear(5, 2, **FP32)))


@pytest.mark.parametrize("devices", [1, 2, 3])
def test_gives_the_result_of_one_process(devices):
    report = check_strategy("horovod", devices=devices, accelerator="cpu", timeout=60)

    assert {result.status for result in report.results} == {"passed"}


class Awkward(nn.Module):
    """Every kind of gradient that Horovod's own optimizer refuses or gets wrong."""

    def __init__(self):
        super().__init__()
        self.twice = nn.Linear(4, 4)
        self.on_rank_one = nn.Linear(4, 4)
        self.never = nn.Linear(4, 4)
        self.unfrozen = nn.Linear(4, 4).requires_grad_(False)
        self.sparse = nn.Embedding(9, 4, sparse=True)
        self.strided = nn.Conv2d(2, 2, 2).to(memory_format=torch.channels_last)
        self.complex = nn.Parameter(torch.randn(4, dtype=torch.cfloat))
        self.scalar = nn.Parameter(torch.tensor(0.5))

    def forward(self, x, rank):
        x = self.unfrozen(x + self.sparse(torch.tensor([rank, 5, 5])))
        for _ in range(2):  # each reentrant segment adds to the gradient in a backward pass of its own
            x = checkpoint(self.twice, x.tanh(), use_reentrant=True)
        x = self.on_rank_one(x) if rank == 1 else x
        return (x * self.complex).abs().mean() * self.scalar + self.strided(x.repeat(1, 2).view(3, 2, 2, 2)).mean()


def _gradients(module):
    return {name: parameter.grad for name, parameter in module.named_parameters()}


def _awkward_gradients(strategy):
    model, _ = strategy.setup(lambda: seeded(Awkward), sgd)
    model.unfrozen.requires_grad_(True)
    strategy.backward(model(rows(strategy.rank), strategy.rank))
    return _gradients(model)


def test_awkward_gradients_are_those_of_one_process():
    module = seeded(Awkward)
    module.unfrozen.requires_grad_(True)
    (sum(module(rows(rank), rank) for rank in range(3)) / 3).backward()

    for found in launch(_awkward_gradients, devices=3):
        assert found.pop("never.weight") is None and found.pop("never.bias") is None
        assert found["sparse.weight"].is_sparse
        assert found["strided.weight"].is_contiguous(memory_format=torch.channels_last)
        for name, gradient in found.items():
            assert_close(gradient.to_dense(), module.get_parameter(name).grad.to_dense())


def _record_traffic(strategy):
    import horovod.torch as hvd

    events, send = [], hvd.allreduce_async_

    def recording(tensor, **options):
        events.append((tuple(tensor.shape), tensor.dtype))
        return send(tensor, **options)

    hvd.allreduce_async_ = recording
    model, _ = strategy.setup(mlp, sgd)
    with strategy.accumulate():
        strategy.backward(model(rows(strategy.rank, 1).to(model[0].weight.dtype)).square().mean())
    events.append("accumulated")
    inputs = rows(strategy.rank).to(model[0].weight.dtype)
    hidden = model[0](inputs)
    hidden.register_hook(lambda _: events.append("backward reaches the first layer"))
    strategy.backward(model[2](hidden.tanh()).square().mean())
    return events, _gradients(model)


@pytest.mark.parametrize(
    ("options", "on_the_wire", "tolerance"),
    [
        ({}, torch.float32, 1e-6),
        ({"compression": "fp16"}, torch.float16, 2e-3),
        ({"precision": "bf16-true"}, torch.float32, 2e-2),
        ({"precision": "64-true"}, torch.float64, 1e-6),
    ],
)
def test_gradients_leave_over_horovod_while_backward_runs(options, on_the_wire, tolerance):
    module = mlp()
    (sum(module(rows(rank, step)).square().mean() for rank in range(2) for step in range(2)) / 2).backward()

    (events, first), (_, second) = launch(_record_traffic, **options)

    assert events[0] == "accumulated"
    assert set(events[1:3]) == {((2,), on_the_wire), ((2, 5), on_the_wire)}
    assert events[3] == "backward reaches the first layer"
    assert_close(first, second, atol=0, rtol=0)
    assert_close(first, _gradients(module), atol=tolerance, rtol=0, check_dtype=False)


def _large_gradient(strategy):
    model, _ = strategy.setup(lambda: nn.Linear(1, 1, bias=False), sgd)
    strategy.backward(model(torch.tensor([60_000.0])).sum())
    return model.weight.grad.item()


def test_compression_does_not_overflow_where_the_mean_fits():
    assert launch(_large_gradient, compression="fp16") == [60_000, 60_000]


def _step(module, optimizer, loss):
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()


def _restored_adam(module):
    optimizer = torch.optim.Adam(module.parameters(), lr=0.05, eps=1e-2)
    _step(module, optimizer, module(rows(7)).sum())
    module.load_state_dict(mlp().state_dict())
    return optimizer


def _restore_on_rank_zero(strategy):
    model, optimizer = strategy.setup(mlp, _restored_adam if strategy.rank == 0 else _fresh_adam)
    strategy.backward(model(rows(strategy.rank)).square().mean())
    strategy.step(optimizer)
    return model.state_dict()


def _fresh_adam(module):
    return torch.optim.Adam(module.parameters())


def test_every_rank_starts_from_rank_zeros_optimizer_state():
    module = mlp()
    _step(module, _restored_adam(module), module(torch.cat([rows(0), rows(1)])).square().mean())

    for weights in launch(_restore_on_rank_zero):
        assert_close(weights, module.state_dict())


def _two_optimizers(module):
    return [sgd(module[0]), sgd(module[2])]


def _alternate(strategy):
    model, optimizers = strategy.setup(mlp, _two_optimizers)
    for step in range(4):
        model.zero_grad()
        strategy.backward(model(rows(strategy.rank, step)).square().mean())
        strategy.step(optimizers[step % 2])
    return model.state_dict()


def test_several_optimizers():
    module = mlp()
    optimizers = _two_optimizers(module)
    for step in range(4):
        module.zero_grad()
        _step(module, optimizers[step % 2], module(torch.cat([rows(0, step), rows(1, step)])).square().mean())

    for weights in launch(_alternate):
        assert_close(weights, module.state_dict())


def _scheduled(strategy):
    model, optimizer = strategy.setup(mlp, sgd)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, gamma=0.5)
    for step in range(3):
        strategy.backward(model(rows(strategy.rank, step)).square().mean())
        strategy.step(optimizer)
        scheduler.step()
    strategy.save("last.ckpt", model=model, optimizer=optimizer)
    return model.state_dict()


@pytest.mark.parametrize(("scale_lr", "factor"), [(False, 1), (True, 2)])
def test_learning_rate_is_scaled_only_on_request_and_saved_unscaled(scale_lr, factor):
    module = mlp()
    optimizer = sgd(module)
    for step in range(3):
        optimizer.param_groups[0]["lr"] = factor * 0.1 * 0.5**step
        _step(module, optimizer, module(torch.cat([rows(0, step), rows(1, step)])).square().mean())

    assert_close(launch(_scheduled, scale_lr=scale_lr)[1], module.state_dict())
    assert torch.load("last.ckpt")["optimizer_states"][0]["param_groups"][0]["lr"] == 0.1 * 0.5**3


class Alternating(lightning.LightningModule):
    """Manual optimization, in which one optimizer is stepped with a closure."""

    def __init__(self):
        super().__init__()
        self.automatic_optimization = False
        self.network = mlp()

    def configure_optimizers(self):
        return _two_optimizers(self.network)

    def training_step(self, batch, index):
        optimizer = self.optimizers()[index % 2]

        def closure():
            self.log("rate in the closure", optimizer.param_groups[0]["lr"])
            self.zero_grad()
            self.manual_backward(self.network(batch).square().mean())

        self.toggle_optimizer(optimizer)
        optimizer.step(closure=closure)
        self.untoggle_optimizer(optimizer)


def test_manual_optimization_with_a_scaled_learning_rate():
    data = torch.cat([rows(0, step) for step in range(8)])
    expected = mlp()
    optimizers = [torch.optim.SGD(expected[layer].parameters(), lr=0.2, momentum=0.9) for layer in (0, 2)]
    for step, batch in enumerate(data.split(6)):
        expected.zero_grad()
        _step(expected, optimizers[step % 2], expected(batch).square().mean())
    module, strategy = Alternating(), Horovod(scale_lr=True, launcher="spawn", timeout=60)
    trainer = rankwise.Trainer(strategy=strategy, accelerator="cpu", devices=2, max_epochs=1, logger=False)

    trainer.fit(module, torch.utils.data.DataLoader(data, 3))

    assert_close(module.network.state_dict(), expected.state_dict())
    assert trainer.callback_metrics["rate in the closure"] == pytest.approx(0.1)


def _other_libraries(strategy):
    import horovod.torch as hvd
    from torchmetrics import SumMetric

    own = torch.tensor(strategy.rank + 1.0)
    metric = SumMetric()
    metric.update(own)
    over_horovod = hvd.allreduce(own, name="the user's", op=hvd.Sum)
    dist.all_reduce(own)
    return hvd.rank(), hvd.local_size(), over_horovod.item(), own.item(), metric.compute().item()


def test_horovod_torch_distributed_and_torchmetrics_all_see_the_same_ranks():
    assert launch(_other_libraries, devices=3) == [(rank, 3, 6, 6, 6) for rank in range(3)]


def _listening_addresses(strategy):
    import psutil

    return {each.laddr.ip for each in psutil.Process().net_connections() if each.status == psutil.CONN_LISTEN}


def test_our_own_launch_listens_on_loopback_only(monkeypatch):
    monkeypatch.delenv("GLOO_SOCKET_IFNAME")

    assert set().union(*launch(_listening_addresses)) == {"127.0.0.1"}


class MetaOnRankOne(CPU):
    """Stands in for a job in which only some ranks see a GPU."""

    def device(self, index):
        return torch.device("meta" if index == 1 else "cpu")


def test_ranks_on_different_device_types_are_refused():
    strategy = rankwise.connect(strategy="horovod", accelerator=MetaOnRankOne(), devices=2, launcher="spawn")

    with pytest.raises(RankwiseError, match="rank 0 runs on cpu and rank 1 runs on meta"):
        strategy.launch(rankwise.Strategy.barrier)


def _one_rank_dies(strategy):
    model, _ = strategy.setup(mlp, sgd)
    if strategy.rank == 1:
        os._exit(3)
    strategy.backward(model(rows(0)).sum())


def test_a_dead_rank_is_named_as_the_cause():
    with pytest.raises(RankwiseError) as caught:
        launch(_one_rank_dies)

    assert caught.value.rank == 1


def test_scale_and_norm_give_the_result_of_one_process():
    assert_same(launch(scaling_loop), [scaling_loop(OneProcess())] * 2)


def test_every_borrowed_name_exists():
    assert compat.HOROVOD.missing() == []
