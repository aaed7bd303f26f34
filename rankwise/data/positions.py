"""The entry that a checkpoint holds for data: each rank's random state, and its position in each training loader."""

from __future__ import annotations

from typing import Any

from rankwise.context import RankContext
from rankwise.data import randomness
from rankwise.data.reader import Position


def gather(
    context: RankContext, loaders: list[Position], random: randomness.RandomState | None = None, **others: object
) -> dict[str, Any]:
    """Collective. ``entry["ranks"][rank]`` holds "random" and ``others``, ``entry["loaders"][n][rank]`` a position.

    In a large job only rank zero, which writes the entry, gets the lists filled.
    """
    random = randomness.capture(context.device) if random is None else random
    # A file holds a string once however often it is referred to, and seeded ranks often have the same state.
    texts: dict[str, str] = {}

    def share(value: object) -> Any:
        if type(value) is dict:
            return {key: item if key == "state" else share(item) for key, item in value.items()}
        if type(value) is list:
            return [share(item) for item in value]
        return texts.setdefault(value, value) if type(value) is str else value

    parts = share(context.world.gather_on_first([{"random": randomness.encode(random), **others}, loaders]))
    by_loader = zip(*(part[1] for part in parts), strict=False)
    return {"ranks": [part[0] for part in parts], "loaders": [list(positions) for positions in by_loader]}


def random_state(context: RankContext, entry: dict[str, Any]) -> Any:
    """This rank's random state to go on with. A new rank joins the others if they agree, else it keeps its own."""
    states = [rank["random"] for rank in entry["ranks"]]
    if context.rank < len(states):
        return randomness.decode(states[context.rank])
    return randomness.decode(states[0]) if len(states) > 1 and len(set(states)) == 1 else None
