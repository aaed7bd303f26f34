import rankwise
from rankwise.collectives import SerialCollective
from rankwise.collectives.control import Control, Flag


class Counting(SerialCollective):
    """Claims a second rank, which raises nothing."""

    def __init__(self):
        super().__init__()
        self.size, self.calls = 2, 0

    def reduce_(self, tensor, op, reported_as):
        self.calls += 1


def raise_flags_on_single_ranks(strategy):
    control, rank = strategy.context.control, strategy.rank
    seen = [control.exchange(), control.exchange(Flag.UNUSUAL_LOSS if rank == 2 else Flag.NONE), control.exchange()]
    control.request([Flag.NONE, Flag.STOP, Flag.NONE][rank])
    seen += [control.agreed, control.exchange(Flag.VALIDATE if rank == 0 else Flag.NONE), control.agreed]
    votes = [control.vote(rank == 1), control.vote(False)]
    return strategy.gather_objects((seen, [vote.result() for vote in votes]))


def test_all_ranks_see_what_one_raises_and_only_requests_last():
    strategy = rankwise.connect(accelerator="cpu", devices=3, launcher="spawn", timeout=60)
    seen = [Flag.NONE, Flag.UNUSUAL_LOSS, Flag.NONE, Flag.NONE, Flag.STOP | Flag.VALIDATE, Flag.STOP]
    assert strategy.launch(raise_flags_on_single_ranks) == [(seen, [True, False])] * 3


def test_a_step_makes_one_exchange_whoever_asks():
    collective = Counting()
    control = Control(collective)
    control.poll()
    assert collective.calls == 1
    control.exchange(Flag.UNUSUAL_LOSS)
    control.poll()
    assert collective.calls == 2
    vote = control.vote(True)
    control.poll()
    assert (vote.result(), collective.calls) == (True, 3)
