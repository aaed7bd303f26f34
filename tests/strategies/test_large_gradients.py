"""On one host, DDP averages large gradients where they lie, without its reducer."""

import pytest
import torch
from torch import nn

import rankwise
from rankwise.strategies import DDP
from tests.flags import SPAWNED
from tests.strategies.sharded_training import seeded

WIDTH = 401
ROWS = torch.randn(4, 2, 6, WIDTH, generator=torch.Generator().manual_seed(0)).double()  # steps, passes of a step, rows


class Wide(nn.Module):
    """Large weights that are tied, frozen, in another memory format, or used by the first rows alone."""

    def __init__(self):
        super().__init__()
        self.stem, self.frozen, self.head, self.adapter = (nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.head.weight = self.stem.weight
        self.frozen.requires_grad_(False)
        self.convolution = nn.Conv2d(WIDTH, WIDTH, (2, 1)).to(memory_format=torch.channels_last)
        self.left, self.right = (nn.Parameter(torch.randn(WIDTH * WIDTH) / WIDTH) for _ in range(2))
        self.double()

    def forward(self, rows, is_first, accumulates):
        hidden = self.frozen(self.stem(rows).tanh())
        left, right = self.left.view(WIDTH, WIDTH), self.right.view(WIDTH, WIDTH)
        hidden = self.adapter(hidden) if is_first else hidden
        # Adding the views gives them one memory for their gradients. torch itself then accumulates wrongly.
        hidden = hidden @ (left + right) if is_first and not accumulates else hidden @ left + hidden.sin() @ right
        image = torch.stack([hidden, rows], -1).unsqueeze(-1)
        return self.head(self.convolution(image).flatten(1)).square().mean()


def sgd(model):
    return torch.optim.SGD([each for each in model.parameters() if each.requires_grad], lr=0.5, momentum=0.9)


def in_one_process(ranks, passes):
    model = seeded(Wide)
    optimizer = sgd(model)
    for step in ROWS:
        for batch in step[:passes]:
            losses = [model(rows, rank == 0, passes > 1) for rank, rows in enumerate(batch.chunk(ranks))]
            (sum(losses) / ranks).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.state_dict()


def train(strategy, passes):
    model, optimizer = strategy.setup(lambda: seeded(Wide), sgd)
    for step in ROWS:
        for index, batch in enumerate(step[:passes], 1):
            with strategy.accumulate(index < passes):
                rows = batch.chunk(strategy.world_size)[strategy.rank]
                strategy.backward(model(rows, strategy.rank == 0, passes > 1))
        gradient = model.stem.weight.grad
        is_in_a_bucket = gradient.untyped_storage().nbytes() > gradient.nbytes
        strategy.step(optimizer)
    return is_in_a_bucket, strategy.gather_objects(model.state_dict())


def launch(function, *args, devices=2, **options):
    return rankwise.connect(strategy=DDP(**options), devices=devices, **SPAWNED).launch(function, *args)


@pytest.mark.parametrize(("devices", "passes"), [(2, 1), (3, 2)])
def test_the_weights_are_those_of_one_process(devices, passes):
    is_in_a_bucket, states = launch(train, passes, devices=devices, find_unused_parameters=True)

    assert not is_in_a_bucket
    torch.testing.assert_close(states[0], in_one_process(devices, passes), atol=1e-12, rtol=0)
    torch.testing.assert_close(states, states[:1] * devices, atol=0, rtol=0)


def test_an_option_of_the_reducers_is_honoured():
    is_in_a_bucket, states = launch(train, 1, find_unused_parameters=True, bucket_cap_mb=25)

    assert is_in_a_bucket
    torch.testing.assert_close(states[0], in_one_process(2, 1), atol=1e-12, rtol=0)


def test_unused_parameters_are_refused_as_on_a_gpu():
    with pytest.raises(rankwise.ConfigurationError, match=r"adapter\.weight, adapter\.bias.*find_unused_parameters"):
        launch(train, 1)
