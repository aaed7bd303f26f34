"""Write two tables into a docs page: what the connector accepts, and what the conformance kit finds."""

import re
import sys
import tempfile
from pathlib import Path
from unittest.mock import patch

from rankwise import ConfigurationError, builtin
from rankwise.connector import Flags, Machine, resolve
from rankwise.registry import STRATEGIES
from rankwise.testing import check_strategy

EVERYTHING = Machine(devices=dict.fromkeys(builtin.ACCELERATORS, 1), version_of=lambda name: "9999")
PRECISIONS = [name for name in builtin.PRECISIONS if "-" in name]
BLOCK = re.compile(r"(?<=<!-- make docs -->\n).*?(?=<!-- end -->)", re.DOTALL)
KINDS_BLOCK = re.compile(r"(?<=<!-- make docs: kinds -->\n).*?(?=<!-- end -->)", re.DOTALL)
ENGINES = {
    "ddp": "`ddp`",
    "ddp_find_unused_parameters_true": "`ddp`, finding unused",
    "ddp_sharded": "`ddp_sharded`",
    "fsdp": "`fsdp`",
    **{f"deepspeed_stage_{stage}": f"ZeRO {stage}" for stage in (1, 2, 3)},
}
WORDS = {"passed": "works", "refused": "refused", "warned": "warns"}


def supports(strategy: str, accelerator: str, precision: str) -> bool:
    # The table is the same on every machine, whatever its folders and its CPU's instructions.
    choice = STRATEGIES.create(strategy, nvme_path=tempfile.gettempdir()) if strategy.endswith("_nvme") else strategy
    try:
        with patch("rankwise.strategies.deepspeed.checks.cpu_has_fp16", return_value=False):
            resolve(Flags(strategy=choice, accelerator=accelerator, precision=precision), {}, EVERYTHING)
    except ConfigurationError:
        return False
    return True


def cell(strategy: str, accelerator: str) -> str:
    refused = [name for name in PRECISIONS if not supports(strategy, accelerator, name)]
    if len(refused) == len(PRECISIONS):
        return "no"
    return f"all but {', '.join(refused)}" if refused else "all"


def table() -> str:
    """The names of one class share a row, unless the connector treats them differently."""
    groups: dict[tuple[object, ...], list[str]] = {}
    for name in sorted(builtin.STRATEGIES):
        if "_find_unused_parameters_" not in name:
            cells = [cell(name, each) for each in builtin.ACCELERATORS]
            groups.setdefault((STRATEGIES.entry(name).target, *cells), []).append(f"`{name}`")
    rows = [["strategy", *builtin.ACCELERATORS], ["---"] * (1 + len(builtin.ACCELERATORS))]
    rows += [[", ".join(names), *cells] for (_, *cells), names in groups.items()]
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def kinds_table() -> str:
    """Runs every kind under every engine, and raises if any gives a wrong result in silence."""
    columns = [check_strategy(name, accelerator="cpu", only="kinds", timeout=120).kinds for name in ENGINES]
    rows = [["kind", *ENGINES.values()], ["---"] * (1 + len(ENGINES))]
    rows += [[found[0].check, *(WORDS[each.status] for each in found)] for found in zip(*columns, strict=True)]
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


if __name__ == "__main__":
    page = Path(sys.argv[1])
    text = BLOCK.sub(lambda match: table(), page.read_text())
    page.write_text(KINDS_BLOCK.sub(lambda match: kinds_table(), text))
