"""Naming ranks in messages."""

from collections.abc import Iterable, Mapping
from itertools import groupby

MISMATCH = "ranks entered different collectives"
_SHOWN_RUNS = 12
_SHOWN_GROUPS = 8


def name_ranks(ranks: Iterable[int]) -> str:
    """As in "rank 0, rank 2 and rank 5 to rank 9", so that a search for "rank N" finds small jobs' ranks."""
    names = []
    for _, pairs in groupby(enumerate(sorted(ranks)), key=lambda pair: pair[1] - pair[0]):
        run = [rank for _, rank in pairs]
        names += [f"rank {run[0]} to rank {run[-1]}"] if len(run) > 4 else [f"rank {rank}" for rank in run]
    if len(names) > _SHOWN_RUNS:
        names[_SHOWN_RUNS:] = ["others"]
    return " and ".join([", ".join(names[:-1]), names[-1]]) if len(names) > 1 else "".join(names)


def grouped(texts: Mapping[int, str]) -> list[tuple[str, str]]:
    """Each distinct text and the names of its ranks. In a large job the few that differ matter, so they come first."""
    groups: dict[str, list[int]] = {}
    for rank, text in sorted(texts.items()):
        groups.setdefault(text, []).append(rank)
    ordered = sorted(groups.items(), key=lambda group: len(group[1]))
    shown = [(name_ranks(ranks), text) for text, ranks in ordered[:_SHOWN_GROUPS]]
    if rest := [rank for _, ranks in ordered[_SHOWN_GROUPS:] for rank in ranks]:
        shown.append((name_ranks(rest), "elsewhere"))
    return shown


def different_collectives(places: Mapping[int, str]) -> str:
    lines = [f"  {ranks}: {place}" for ranks, place in grouped(places)]
    advice = "Every rank must make the same collective calls in the same order: look for one under `if rank == ...`."
    return "\n".join([f"the {MISMATCH}:", *lines, advice])
