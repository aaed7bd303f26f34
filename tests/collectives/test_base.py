import dataclasses
import re
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist

import rankwise
from rankwise.collectives import Collective, SerialCollective
from rankwise.diagnostics.activity import operation

LARGE = 300_000
TRANSPORTS = pytest.mark.parametrize("shared_memory", [True, False], ids=["shared_memory", "gloo"])


def on_ranks(function, *args, devices=3, **options):
    strategy = rankwise.connect(strategy="ddp", devices=devices, launcher="spawn", timeout=60, **options)
    return strategy.launch(function, *args)


@dataclasses.dataclass
class Record:
    loss: torch.Tensor
    name: str


def values_of(rank, dtype, length):
    return ((torch.arange(length) + rank) % 3 + 1).to(dtype)


def check_values(strategy):
    collective, rank = strategy.collective, strategy.rank
    for dtype in (torch.float32, torch.float64, torch.bfloat16, torch.int64, torch.uint8):
        for length in (1, 62, 63, 124, 125, LARGE):  # on both sides of what rides with the tag
            own = values_of(rank, dtype, length)
            a, b, c = (values_of(each, dtype, length) for each in range(3))
            expected = {"sum": a + b + c, "product": a * b * c, "max": a.maximum(b).maximum(c), "mean": (a + b + c) / 3}
            for op, answer in expected.items():
                torch.testing.assert_close(collective.reduce(own, op), answer, rtol=0, atol=0)
            torch.testing.assert_close(collective.all_gather(own), torch.stack([a, b, c]), rtol=0, atol=0)
            assert torch.equal(own, values_of(rank, dtype, length))
            collective.broadcast_(own, src=2)
            assert torch.equal(own, c)

    assert collective.reduce(rank, dist.ReduceOp.MIN) == 0
    assert collective.reduce(torch.tensor(rank > 0), "sum") == 2
    assert collective.reduce(torch.tensor(rank > 0), "min").item() is False
    assert collective.reduce(2**53 + rank, "max") == 2**53 + 2
    assert collective.all_gather(torch.empty(0, 2)).shape == (3, 0, 2)
    nested = collective.reduce({"a": [rank, Record(torch.tensor(rank * 2.0), "kept")]})
    assert nested == {"a": [1.0, Record(torch.tensor(2.0), "kept")]}

    matrix = torch.full((2, 3), float(rank))
    collective.reduce_(matrix[:, 1], "sum")
    assert matrix.tolist() == [[rank, 3, rank]] * 2
    with torch.inference_mode():
        assert collective.all_gather(torch.tensor(rank)).tolist() == [0, 1, 2]

    assert collective.broadcast({"from": rank}, src=1) == {"from": 1}
    assert collective.gather_objects(b"x" * rank * LARGE) == [b"", b"x" * LARGE, b"x" * 2 * LARGE]

    leaf = torch.tensor([1.0, 2.0], requires_grad=True)
    (collective.all_gather(leaf, sync_grads=True)[0].sum() * (rank + 1)).backward()
    assert leaf.grad.tolist() == ([6.0, 6.0] if rank == 0 else [0.0, 0.0])
    leaf.grad = None
    (collective.reduce(leaf, "mean", sync_grads=True).sum() * (rank + 1)).backward()
    torch.testing.assert_close(leaf.grad, torch.tensor([2.0, 2.0]))
    return collective.gather_objects(rank)


@TRANSPORTS
def test_collectives_give_what_one_process_computes(shared_memory):
    assert on_ranks(check_values, shared_memory=shared_memory) == [0, 1, 2]


def sealed_barrier(collective):
    with operation("save_checkpoint", sealed=True):
        collective.barrier()


CALLS = [
    ("barrier at", lambda collective: collective.barrier()),
    ("barrier in save_checkpoint", sealed_barrier),
    ("reduce (sum, torch.int32, [1])", lambda collective: collective.reduce(torch.zeros(1, dtype=torch.int32), "sum")),
    ("reduce (sum, torch.float32, [1])", lambda collective: collective.reduce(torch.zeros(1), "sum")),
    ("reduce (max, torch.float32, [1])", lambda collective: collective.reduce_(torch.zeros(1), "max")),
    (f"reduce (sum, torch.float32, [{LARGE}])", lambda collective: collective.reduce(torch.zeros(LARGE))),
    ("all_gather (torch.float32, [2, 3])", lambda collective: collective.all_gather(torch.zeros(2, 3))),
    ("all_gather (torch.float32, [3, 2])", lambda collective: collective.all_gather(torch.zeros(3, 2))),
    (f"all_gather (torch.float32, [{LARGE}])", lambda collective: collective.all_gather(torch.zeros(LARGE))),
    ("broadcast (src=0)", lambda collective: collective.broadcast("text")),
    ("broadcast (src=1)", lambda collective: collective.broadcast("text", src=1)),
    ("gather_objects", lambda collective: collective.gather_objects("text")),
]


def mismatch_each_pair(strategy):
    messages = {}
    for first, (_, lone) in enumerate(CALLS):
        for second, (_, common) in enumerate(CALLS[:first]):
            with pytest.raises(rankwise.RankwiseError) as raised:
                (lone if strategy.rank == 1 else common)(strategy.collective)
            messages[first, second] = str(raised.value)
    return messages


@TRANSPORTS
def test_different_collectives_never_pair_up(shared_memory):
    messages = on_ranks(mismatch_each_pair, shared_memory=shared_memory)
    assert len(messages) == 66
    for (lone, common), message in messages.items():
        assert f"rank 1: {CALLS[lone][0]}" in message
        assert f"rank 0 and rank 2: {CALLS[common][0]}" in message
        assert len(re.findall(r"test_base\.py:\d+ in .*collective\.", message)) == 2


class Counted(Collective):
    """Threads as ranks, to count the rounds."""

    def __init__(self, rank, table, gate):
        super().__init__(rank, len(table), torch.device("cpu"))
        self.table, self.gate, self.rounds = table, gate, 0

    def _all_gather(self, tensor):
        self.rounds += 1
        self.table[self.rank] = tensor.clone()
        self.gate.wait()
        stacked = torch.stack(self.table)
        self.gate.wait()
        return stacked

    def _barrier(self):
        self._all_gather(torch.zeros(1))

    def _all_reduce(self, tensor, op):
        tensor.copy_(self._all_gather(tensor).sum(0))

    def _broadcast(self, tensor, src):
        tensor.copy_(self._all_gather(tensor)[src])


@pytest.mark.parametrize(
    "call",
    [
        lambda collective: collective.barrier(),
        lambda collective: collective.reduce(torch.ones(10)),
        lambda collective: collective.all_gather(1.0),
        lambda collective: collective.reduce_(torch.ones(LARGE)),
    ],
    ids=["barrier", "small reduce", "small gather", "gradients"],
)
def test_the_check_adds_no_round_to_a_step(call):
    table, gate = [None, None], threading.Barrier(2, timeout=30)
    collectives = [Counted(rank, table, gate) for rank in range(2)]
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(call, collectives))
    assert [collective.rounds for collective in collectives] == [1, 1]


def test_a_group_of_one_has_the_same_shapes():
    alone = SerialCollective()
    alone.barrier()
    assert alone.reduce({"a": 3}, "mean") == {"a": 3.0}
    assert alone.all_gather(torch.ones(2)).shape == (1, 2)
    assert alone.gather_objects("a") == ["a"]
    assert alone.broadcast("a") == "a"


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda alone: alone.reduce(1, "meen"), "Did you mean 'mean'"),
        (lambda alone: alone.reduce(torch.ones(1), "max", sync_grads=True), "op='max' has no gradient"),
        (lambda alone: alone.broadcast("a", src=1), "src=1 is not a rank"),
        (lambda alone: alone.broadcast_(torch.ones(1), src=-1), "src=-1 is not a rank"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(rankwise.ConfigurationError, match=message):
        call(SerialCollective())
