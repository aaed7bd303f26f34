"""The kinds of real models: the docs' table is what the kit finds, and the kit fails a strategy that gets one wrong."""

import runpy

import pytest

import rankwise
from rankwise.testing import ConformanceError, check_strategy
from tests.processes import ROOT


def test_the_table_in_the_docs_is_what_the_engines_do():
    table = runpy.run_path(str(ROOT / "scripts/support_table.py"))["kinds_table"]()

    assert table in (ROOT / "docs/strategies.md").read_text(), "run `make docs TABLES=1`"


class Careless(rankwise.Strategy):
    """Knows only the parameters that it saw at set-up, leaves buffers alone, and needs dense gradients."""

    def wrap(self, module):
        self.known = list(module.parameters())
        return super().wrap(module)

    def reduce_gradients(self, parameters):
        assert not any(each.grad.is_sparse for each in self.known), "a sparse gradient"
        super().reduce_gradients(self.known)

    def sync_buffers(self):
        pass


def test_a_wrong_result_and_a_raw_error_fail_only_their_own_kinds():
    kinds = ["frozen teacher", "added layer", "statistics in buffers", "sparse gradients"]

    with pytest.raises(ConformanceError) as failure:
        check_strategy(Careless(), accelerator="cpu", only=kinds, timeout=60)

    found = failure.value.report.kinds
    assert [each.status for each in found] == ["passed", "refused", "failed", "failed"]
    assert "different values of blocks.2.layer.weight" in found[1].detail
    assert "a sparse gradient" in found[3].detail
