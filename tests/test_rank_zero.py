import logging
import os
import threading
import warnings

import pytest

import rankwise
from rankwise.rank_zero import rank_in, set_thread_rank


@pytest.mark.parametrize(
    ("env", "is_zero"),
    [
        ({}, True),
        *(
            ({name: "3"}, False)
            for name in ("RANK", "SLURM_PROCID", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "HOROVOD_RANK")
        ),
        ({"RANK": "2", "LOCAL_RANK": "0"}, False),
        ({"RANK": "1", "SLURM_PROCID": "0"}, False),  # torchrun inside srun
        ({"OMPI_COMM_WORLD_RANK": "0", "SLURM_PROCID": "1"}, True),
        ({"NODE_RANK": "1"}, False),
        ({"NODE_RANK": "0", "LOCAL_RANK": "0"}, True),
        ({"RANK": "oops"}, True),
    ],
)
def test_rank_zero_is_known_from_each_launchers_variables(env, is_zero):
    assert (rank_in(env) == 0) is is_zero


def speak():
    rankwise.rank_zero_debug("debug %d", 1)
    rankwise.rank_zero_info("info %s, 100%%", "two")
    rankwise.rank_zero_warn("warn %.1f", 3)
    rankwise.rank_zero_warn("100% literal")
    rankwise.rank_zero_deprecation("old %r", "four")
    return rankwise.rank_zero_only(lambda: "ran", default="skipped")()


def test_rank_zero_speaks_with_arguments_and_from_the_callers_line(caplog):
    with caplog.at_level(logging.DEBUG, "rankwise"), pytest.warns() as caught:
        assert speak() == "ran"

    assert caplog.messages == ["debug 1", "info two, 100%"]
    assert [str(each.message) for each in caught] == ["warn 3.0", "100% literal", "old 'four'"]
    assert issubclass(caught[2].category, FutureWarning)
    assert {each.filename for each in caught} | {record.pathname for record in caplog.records} == {__file__}


def test_other_ranks_stay_silent(caplog):
    os.environ["PMI_RANK"] = "1"
    with caplog.at_level(logging.DEBUG, "rankwise"), warnings.catch_warnings():
        warnings.simplefilter("error")
        assert speak() == "skipped"

    assert caplog.messages == []


def test_a_thread_can_have_a_rank_of_its_own():
    ran = rankwise.rank_zero_only(lambda: True, default=False)
    seen = []

    def replica():
        set_thread_rank(1)
        seen.append(ran())

    thread = threading.Thread(target=replica)
    thread.start()
    thread.join()

    assert (seen, ran()) == ([False], True)
