"""``rankwise list``."""

import os
from argparse import Namespace
from collections.abc import Callable
from typing import Any

from rankwise.accelerators import Accelerator
from rankwise.cli.arguments import KINDS
from rankwise.cli.output import only_the_report_on_stdout, print_json, table
from rankwise.clusters import Cluster
from rankwise.connector import Machine
from rankwise.connector.checks import check_packages
from rankwise.errors import ConfigurationError
from rankwise.registry import ACCELERATORS, CLUSTERS, LAUNCHERS, PRECISIONS, STRATEGIES, Registry
from rankwise.strategies import Strategy

Row = dict[str, Any]


def execute(arguments: Namespace) -> int:
    with only_the_report_on_stdout():
        report = {kind: rows_of(kind) for kind in ([arguments.kind] if arguments.kind else KINDS)}
    if arguments.json:
        print_json(report)
    else:
        print("\n\n".join(_describe(kind, rows) for kind, rows in report.items()))
    return 0


def rows_of(kind: str) -> list[Row]:
    registry, examine = _KINDS[kind]
    rows = []
    for name in registry.names():
        row: Row = {"name": name, "description": "", "available": True, "note": None}
        try:
            row["description"] = registry.entry(name).description
            row |= examine(name, registry.create(name))
        except Exception as error:  # a broken plugin spoils only its own row
            row |= {"available": False, "note": str(error)}
        rows.append(row)
    return rows


def _strategy(name: str, strategy: Strategy) -> Row:
    needs = strategy.needs
    row: Row = {"accelerators": list(needs.accelerators), "install": [package.install for package in needs.packages]}
    try:
        check_packages(name, needs, Machine())
    except ConfigurationError as error:
        row |= {"available": False, "note": str(error).removeprefix(f"strategy={name!r} ")}
    return row


def _accelerator(name: str, accelerator: Accelerator) -> Row:
    count = accelerator.count()
    found = None if accelerator.virtual else f"{count} found"
    return {
        "available": count > 0,
        "devices": count,
        "note": found if count else f"none found. {accelerator.absent_hint}",
    }


def _cluster(name: str, cluster: Cluster) -> Row:
    evidence = cluster.detect(os.environ)
    return {"detected": evidence is not None, "note": evidence and f"detected: {evidence}"}


_KINDS: dict[str, tuple[Registry, Callable[[str, Any], Row]]] = {
    "strategies": (STRATEGIES, _strategy),
    "accelerators": (ACCELERATORS, _accelerator),
    "precisions": (PRECISIONS, lambda name, precision: {}),
    "clusters": (CLUSTERS, _cluster),
    "launchers": (LAUNCHERS, lambda name, launcher: {}),
}


def _describe(kind: str, rows: list[Row]) -> str:
    """Names that are unavailable for one reason share a footnote."""
    obstacles = list(dict.fromkeys(row["note"] for row in rows if not row["available"]))

    def text(row: Row) -> str:
        if not row["available"]:
            return f"{row['description']} [unavailable: {obstacles.index(row['note']) + 1}]".strip()
        return f"{row['description']} ({row['note']})" if row["note"] else str(row["description"])

    footnotes = (f"  [{number}] {obstacle}" for number, obstacle in enumerate(obstacles, 1))
    return "\n".join([table(kind, {row["name"]: text(row) for row in rows}), *footnotes])
