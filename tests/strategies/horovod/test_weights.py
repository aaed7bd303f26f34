"""``mean_over``, skipped batches and ``global_batch_size`` under Horovod, against one plain process."""

import pytest

from tests.strategies import tokens
from tests.strategies.tokens import SKIP_EARLY, Task, assert_same, make_rows

pytestmark = pytest.mark.horovod


def test_unequal_empty_and_skipped_batches_give_the_result_of_one_process():
    rows, task = make_rows(22, empty=[2, 3, *range(7, 14)], fates=dict.fromkeys((16, 17), SKIP_EARLY)), Task()
    tokens.fit(task, rows, 2, "horovod", global_batch_size=7)

    assert_same(task.state_dict(), tokens.one_process(rows, 7))
