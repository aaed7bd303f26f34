"""A plugin for layers that split themselves, as Megatron's do: no DTensor, only slices and collectives.

    python examples/hand_split_layers.py --devices 4 --tensor-parallel 2

The checkpoint holds whole weights and moments, so it resumes on any other mesh, and loads into plain nn.Linear layers.
"""

import argparse

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import rankwise
from rankwise.checkpoints.state import PartitionedState
from rankwise.strategies import MeshStrategy, Needs
from rankwise.strategies.gradients import Gradients, Pieces

# The model's side. It needs one process group, and marks each slice as Megatron does.


class CopyToParts(torch.autograd.Function):
    @staticmethod
    def forward(ctx, values, group):
        ctx.group = group
        return values

    @staticmethod
    def backward(ctx, gradient):
        return SumOfParts.apply(gradient, ctx.group), None


class SumOfParts(torch.autograd.Function):
    @staticmethod
    def forward(ctx, values, group):
        total = values.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(ctx, gradient):
        return gradient, None


def own_part(whole, dim, group):
    part = nn.Parameter(whole.detach().chunk(group.size(), dim)[group.rank()].clone())
    part.tensor_model_parallel, part.partition_dim = True, dim
    return part


class SplitMLP(nn.Module):
    """Each rank has some of the hidden units."""

    def __init__(self, width, hidden, group):
        super().__init__()
        if hidden % group.size():
            raise ValueError(f"{group.size()} ranks do not divide {hidden} hidden units.")
        self.group, self.up, self.down = group, nn.Linear(width, hidden), nn.Linear(hidden, width)
        self.up.weight, self.up.bias = own_part(self.up.weight, 0, group), own_part(self.up.bias, 0, group)
        self.down.weight = own_part(self.down.weight, 1, group)

    def forward(self, inputs):
        hidden = self.up(CopyToParts.apply(inputs, self.group)).tanh()
        return SumOfParts.apply(hidden @ self.down.weight.T, self.group) + self.down.bias


# The plugin.


def split_dim(parameter):
    return parameter.partition_dim if getattr(parameter, "tensor_model_parallel", False) else None


class SplitState(PartitionedState):
    """Joins and cuts one tensor at a time. Both checkpoint formats follow from that."""

    def __init__(self, module, optimizers, ranks):
        super().__init__(module, optimizers)
        self.ranks = ranks

    def _joined(self, parameter, part):
        if (dim := split_dim(parameter)) is None or not torch.is_tensor(part) or part.shape != parameter.shape:
            return part
        return torch.cat(self.ranks.all_gather(part.to(self.ranks.device)).unbind(), dim)

    def _cut(self, parameter, whole):
        if (dim := split_dim(parameter)) is None or not torch.is_tensor(whole) or whole.shape != self.shape(parameter):
            return whole
        return whole.chunk(self.ranks.size, dim)[self.ranks.rank].contiguous()

    def shape(self, parameter):
        dim = split_dim(parameter)
        return torch.Size(size * self.ranks.size if axis == dim else size for axis, size in enumerate(parameter.shape))

    def read_weight(self, parameter):
        return self._joined(parameter, parameter.detach())

    def write_weight(self, parameter, value):
        super().write_weight(parameter, self._cut(parameter, value))

    def read_moments(self, optimizer, parameter):
        moments = super().read_moments(optimizer, parameter)
        return {key: self._joined(parameter, value) for key, value in moments.items()}

    def write_moments(self, optimizer, parameter, moments):
        parts = {key: self._cut(parameter, value) for key, value in moments.items()}
        super().write_moments(optimizer, parameter, parts)


class SplitGradients(Gradients):
    """For the norm, each slice counts once, and the copies of a whole parameter count once together."""

    def pieces(self, parameters):
        trained = [each for each in parameters if each.grad is not None]
        return [
            Pieces([each.grad for each in trained if split_dim(each) is not None]),
            Pieces([each.grad for each in trained if split_dim(each) is None], 1 / self.group.size),
        ]


@rankwise.register_strategy("hand_split")
class HandSplit(MeshStrategy):
    needs = Needs(partitions_state=True, forward_communicates=True, inference_mode=False)
    stays_split = True

    def prepare(self, module, make_optimizers):
        super().prepare(module, make_optimizers)  # copies each part within its data-parallel group
        for parameter in module.parameters():
            if split_dim(parameter) is None:
                self.context.replica.broadcast_(parameter)
        self.state = SplitState(module, self.optimizers, self.context.replica)
        self.gradients = SplitGradients(self.context.replica)

    def reduce_gradients(self, parameters):
        """The other tensor-parallel ranks hold other slices, so they take no part in the average."""
        group = self.mesh.get_group("data_parallel")
        for parameter in parameters:
            if parameter.grad is not None:
                dist.all_reduce(parameter.grad.div_(group.size()), group=group)


# Using it.


def network(group):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), SplitMLP(8, 32, group), nn.Linear(8, 1))


def rows():
    inputs = torch.randn(128, 4, generator=torch.Generator().manual_seed(0))
    return TensorDataset(inputs, inputs.prod(1, keepdim=True).tanh())


def train(strategy, epochs, checkpoint, resume):
    group = strategy.mesh.get_group("tensor_parallel")
    model, optimizer = strategy.setup(
        lambda: network(group), lambda model: torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    )
    if resume:
        strategy.load(checkpoint, model=model, optimizer=optimizer)
    for _ in range(epochs):
        for inputs, targets in strategy.shard(DataLoader(rows(), 32 // strategy.mesh["data_parallel"].size())):
            loss = nn.functional.mse_loss(model(inputs), targets)
            strategy.backward(loss)
            strategy.step(optimizer, clip_norm=0.1)
        rankwise.rank_zero_info("loss %.4f", strategy.reduce(loss.item()))
    strategy.save(checkpoint, model=model, optimizer=optimizer)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--devices", type=int, default=2)
    parser.add_argument("--tensor-parallel", type=int, default=2)
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--checkpoint", default="hand_split.ckpt")
    parser.add_argument("--resume", action="store_true")
    given = parser.parse_args()
    strategy = rankwise.connect(strategy=HandSplit(tensor_parallel=given.tensor_parallel), devices=given.devices)
    strategy.launch(train, given.epochs, given.checkpoint, given.resume)
