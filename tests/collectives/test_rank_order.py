import time
from pathlib import Path

import pytest
import torch.distributed as dist

import rankwise
from rankwise.rank_zero import current_rank
from tests.health.jobs import in_processes, like_torchrun


def take_turns(name, per_node=False, ranks_a_node=2):
    """Leaders write late, so that a rank which does not wait finds nothing."""
    rank = current_rank()
    leader = rank - rank % ranks_a_node if per_node else 0
    with rankwise.rank_zero_first(per_node=per_node):
        with rankwise.rank_zero_first():
            pass
        if rank == leader:
            time.sleep(0.2)
            Path(f"{name}{rank}").touch()
        return Path(f"{name}{leader}").exists()


def before_during_and_after_a_launch(per_node):
    found = [take_turns("before", per_node), take_turns("again", per_node)]
    found.append(rankwise.connect(strategy="ddp", timeout=60).launch(lambda _: take_turns("during", per_node)))
    dist.barrier()
    dist.destroy_process_group()
    return [*found, take_turns("after", per_node)]


@pytest.mark.parametrize("per_node", [False, True])
def test_leaders_go_first_with_and_without_a_process_group(per_node):
    assert in_processes(like_torchrun(4, per_node=2), before_during_and_after_a_launch, per_node) == [[True] * 4] * 4


def fail_to_download():
    with pytest.raises((OSError, rankwise.RankFailedError)) as raised, rankwise.rank_zero_first():
        raise OSError(f"no route from rank {current_rank()}")
    return str(raised.value)


def fail_before_and_during_a_launch():
    return [fail_to_download(), rankwise.connect(strategy="ddp", timeout=60).launch(lambda _: fail_to_download())]


def test_the_others_hear_of_the_leaders_failure_and_skip_the_block():
    leader, other = in_processes(like_torchrun(2), fail_before_and_during_a_launch)
    assert leader == ["no route from rank 0"] * 2
    assert other == ["rank 0 failed inside rank_zero_first: OSError: no route from rank 0"] * 2


def test_one_process_just_runs_the_block():
    assert take_turns("alone")


def test_nodes_started_by_hand_cannot_take_turns_before_they_have_met(monkeypatch):
    monkeypatch.setenv("NODE_RANK", "1")
    with pytest.raises(rankwise.ConfigurationError, match="per_node=True"), rankwise.rank_zero_first():
        Path("entered").touch()
    assert not Path("entered").exists()
    with rankwise.rank_zero_first(per_node=True):
        Path("entered").touch()
    assert Path("entered").exists()
