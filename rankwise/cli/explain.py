"""``rankwise explain``."""

from argparse import Namespace
from dataclasses import asdict, fields
from enum import Enum
from typing import Any

from rankwise.cli.arguments import given_flags
from rankwise.cli.output import only_the_report_on_stdout, print_json
from rankwise.connector import connect
from rankwise.strategies import Strategy


def execute(arguments: Namespace) -> int:
    with only_the_report_on_stdout():
        strategy = connect(**given_flags(arguments))
    if arguments.json:
        print_json(plan_of(strategy))
        return 0
    plan, layout = strategy.plan, strategy.plan.layout
    notes = strategy.notes() | {"timeout": f"{plan.options.timeout:g} s"}
    if plan.world_size > 1:
        place = f"rank {strategy.rank}, local rank {strategy.local_rank} on node {strategy.node_rank}"
        notes |= {"meeting": f"{layout.address}, port {layout.port or 'any free one'}", "here": place}
    print(plan.describe(notes))
    return 0


def plan_of(strategy: Strategy) -> dict[str, Any]:
    plan = strategy.plan
    options = {name: each.name if isinstance(each, Enum) else each for name, each in asdict(plan.options).items()}
    return {field.name: getattr(plan, field.name) for field in fields(plan) if field.name != "parts"} | {
        "world_size": plan.world_size,
        "num_nodes": plan.num_nodes,
        "layout": asdict(plan.layout),
        "options": options,
        "reasons": dict(plan.reasons),
        "notes": strategy.notes(),
    }
