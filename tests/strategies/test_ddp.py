import copy

import pytest
import torch
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook, fp16_compress_wrapper
from torch.utils.data import DataLoader

import rankwise
from rankwise.strategies import DDP
from rankwise.testing import check_strategy
from tests.flags import SPAWNED
from tests.tasks import ROWS, network, sgd


def launch(function, *args, strategy="ddp", devices=2, **flags):
    return rankwise.connect(strategy=strategy, devices=devices, **SPAWNED, **flags).launch(function, *args)


def alone(function, *args):
    """The same function in this process, on the whole of each global batch."""
    return rankwise.connect(accelerator="cpu").launch(function, *args)


def batches(strategy, rows=ROWS):
    return strategy.shard(DataLoader(rows, 6 // strategy.world_size))


@pytest.mark.parametrize(
    "options",
    [{"static_graph": True}, {"gradient_as_bucket_view": False, "bucket_cap_mb": 1e-4}, {"shared_memory": False}],
    ids=str,
)
def test_ddps_own_options_stay_exact(options):
    check_strategy(DDP(**options), accelerator="cpu", only=["same weights", "accumulation"])  # raises if inexact


def partly_direct_backward(strategy):
    model, optimizers = strategy.setup(network, lambda model: [sgd(model[0]), sgd(model[2])])
    for step, batch in enumerate(batches(strategy)):
        if step % 2 == 0:
            strategy.backward(model(batch).square().mean())
        model(batch).sin().mean().backward()
        for optimizer in optimizers:
            strategy.step(optimizer)
    return strategy.gather_objects(model.state_dict())


def test_a_direct_backward_beside_ours_is_averaged_too():
    torch.testing.assert_close(launch(partly_direct_backward), alone(partly_direct_backward) * 2)


class Adapted(nn.Module):
    """Only the first three rows of a batch pass the adapter. Its gradients are in DDP's first bucket."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.body, self.norm, self.stem = network(), nn.BatchNorm1d(5), nn.Linear(5, 5)
        self.adapter = nn.Linear(5, 5)

    def forward(self, rows, adapts):
        rows = torch.cat([self.adapter(rows[:3]), rows[3:]]) if adapts else rows
        return self.body(self.norm(self.stem(rows))).square().mean()


def train_adapter(strategy):
    model, optimizer = strategy.setup(Adapted, sgd)
    for batch in batches(strategy):
        strategy.backward(model(batch, strategy.rank == 0))
        strategy.step(optimizer)
    return model.state_dict()


def test_buckets_that_are_ready_at_different_times_do_not_cross_batch_norms_collectives():
    strategy = DDP(find_unused_parameters=True, bucket_cap_mb=1e-5)
    torch.testing.assert_close(launch(train_adapter, strategy=strategy, sync_batchnorm=True), alone(train_adapter))


class TwoDtypes(nn.Sequential):
    def __init__(self):
        super().__init__(network(), nn.Linear(3, 2).double())

    def forward(self, rows):
        return self[1](self[0](rows).double())


def train_two_dtypes(strategy):
    model, optimizer = strategy.setup(TwoDtypes, sgd)
    for batch in batches(strategy):
        strategy.backward(model(batch).square().mean())
        strategy.step(optimizer)
    return model.state_dict()


def test_a_static_graph_that_starts_with_several_buckets():
    found = launch(train_two_dtypes, strategy=DDP(static_graph=True))
    torch.testing.assert_close(found, alone(train_two_dtypes), atol=1e-6, rtol=0)


def recording_hook(dtypes, bucket):
    dtypes.append(bucket.buffer().dtype)
    return allreduce_hook(None, bucket)


def one_step_with_hook(strategy):
    model, optimizer = strategy.setup(network, sgd)
    strategy.backward(model(ROWS).square().mean())
    strategy.step(optimizer)
    return strategy.comm_state, strategy.wrapper.bucket_bytes_cap


def test_a_comm_hook_gets_its_state_and_wrapper():
    strategy = DDP(comm_hook=recording_hook, comm_state=[], comm_wrapper=fp16_compress_wrapper, bucket_cap_mb=2)

    assert launch(one_step_with_hook, strategy=strategy) == ([torch.float16], 2 * 2**20)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bucket_cap": 1}, "bucket_cap=1 is not a known option"),
        ({"device_ids": [0]}, "decided by the plan"),
        ({"comm_state": 1}, "no comm_hook"),
    ],
)
def test_an_option_that_cannot_be_honoured_is_refused(options, message):
    with pytest.raises(rankwise.ConfigurationError, match=message):
        DDP(**options)


def skip_the_last_layer(strategy):
    model, _ = strategy.setup(network, sgd)
    strategy.backward(model[0](ROWS).sum())


def test_unused_parameters_are_named_with_the_fix_in_the_very_first_step():
    with pytest.raises(
        rankwise.ConfigurationError, match=r"loss: 2\.weight, 2\.bias\..*ddp_find_unused_parameters_true"
    ):
        launch(skip_the_last_layer)


def unfreeze_midway(strategy):
    module = network()
    module[0].requires_grad_(False)
    model, optimizer = strategy.setup(lambda: module, sgd)
    for index, batch in enumerate(batches(strategy)):
        module[0].requires_grad_(index > 0)
        strategy.backward(model(batch).square().mean())
        strategy.step(optimizer)
    return model.state_dict()


def call_backward_directly(strategy):
    model, optimizer = strategy.setup(network, sgd)
    for index, batch in enumerate(batches(strategy)):
        loss = model(batch).square().mean()
        loss.backward() if index % 2 else strategy.backward(loss)
        strategy.step(optimizer)
    return model.state_dict()


def forward_and_backward_twice(strategy):
    model, optimizer = strategy.setup(network, sgd)
    for batch in batches(strategy):
        first, second = model(batch), model(2 * batch)
        strategy.backward(first.square().mean())
        strategy.backward(second.abs().mean())
        strategy.step(optimizer)
    return model.state_dict()


def search_along_lines(strategy):
    model, optimizer = strategy.setup(
        lambda: network().double(),
        lambda model: torch.optim.LBFGS(model.parameters(), max_iter=3, line_search_fn="strong_wolfe"),
    )
    for batch in batches(strategy):

        def closure(batch=batch):
            optimizer.zero_grad()
            loss = (model(batch.double()) - 1).square().mean()
            strategy.backward(loss)
            return loss

        strategy.step(optimizer, closure)
    return model.state_dict()


def train_sparse_embedding(strategy):
    torch.manual_seed(0)
    model, optimizer = strategy.setup(
        lambda: nn.Embedding(9, 3, sparse=True), lambda model: torch.optim.SGD(model.parameters(), 0.1)
    )
    for batch in batches(strategy, torch.arange(24) % 7):
        strategy.backward(model(batch).square().mean())
        strategy.step(optimizer)
    return model.state_dict()


def train_a_tensor_outside_the_model(strategy):
    scale = nn.Parameter(torch.full((3,), 1.0 + strategy.rank))
    model, optimizer = strategy.setup(network, lambda model: torch.optim.SGD([*model.parameters(), scale], 0.1))
    for batch in batches(strategy):
        strategy.backward((model(batch) * scale).square().mean())
        strategy.step(optimizer)
    return {**model.state_dict(), "scale": scale.detach()}


@pytest.mark.parametrize(
    "loop",
    [
        unfreeze_midway,
        call_backward_directly,
        forward_and_backward_twice,
        search_along_lines,
        train_sparse_embedding,
        train_a_tensor_outside_the_model,
    ],
)
def test_unusual_loops_give_the_result_of_one_process(loop):
    torch.testing.assert_close(launch(loop), alone(loop), atol=1e-6, rtol=0)


def normalised_network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(5, 8), nn.Unflatten(1, (2, 4)), nn.BatchNorm1d(2), nn.Tanh(), nn.Linear(4, 1))


def train_batch_norm(strategy):
    model, optimizer = strategy.setup(normalised_network, sgd)
    for batch in batches(strategy):
        strategy.backward(model(batch).square().mean())
        strategy.step(optimizer)
    return strategy.gather_objects(copy.deepcopy(model.state_dict())), model


def test_synchronised_batch_norm_is_torchs_batch_norm_on_the_global_batch():
    (expected,), _ = alone(train_batch_norm)

    states, model = launch(train_batch_norm, devices=3, sync_batchnorm=True)

    torch.testing.assert_close(states, [expected] * 3, atol=1e-5, rtol=0)
    assert type(model[2]) is nn.BatchNorm1d


def test_unsynchronised_statistics_still_agree_between_ranks():
    (first, second), _ = launch(train_batch_norm)

    torch.testing.assert_close(first, second, atol=0, rtol=0)
