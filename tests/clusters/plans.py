"""Resolving a plan for a given environment and an imagined machine."""

from dataclasses import astuple
from pathlib import Path

from rankwise.connector import Flags, Machine, resolve

RECORDED = Path(__file__).parent / "environments"


def recorded(name, **changes):
    """What SLURM 22.05 gave one process. A change of None removes a variable."""
    env = dict(line.split("=", 1) for line in (RECORDED / f"{name}.env").read_text().splitlines())
    return without_unset(env | changes)


def without_unset(env):
    return {name: str(value) for name, value in env.items() if value is not None}


def plan_for(env, *, gpus=0, **flags):
    return resolve(Flags(**flags), without_unset(env), Machine(devices={"cuda": gpus}, cores=8))


def place(plan):
    """(rank, world size, local rank, local size, node rank, nodes)"""
    return astuple(plan.layout.topology)
