"""Samples as Markdown tables and as a chart."""

from pathlib import Path
from statistics import median

from benchmarks.running import Samples


def table(title: str, samples: Samples) -> str:
    """Medians, with the smallest and largest round in brackets."""

    def cell(values: list[float]) -> str:
        digits = 2 if median(values) < 10 else 1 if median(values) < 100 else 0
        spread = f" ({min(values):.{digits}f} to {max(values):.{digits}f})" if len(values) > 1 else ""
        return f"{median(values):.{digits}f}{spread}"

    names = next(iter(samples.values()))
    rows = [[name, *(cell(column[name]) for column in samples.values())] for name in names]
    return _markdown([title, *samples], rows)


class Targets:
    """The ratios that rankwise is held to."""

    def __init__(self) -> None:
        self.rows: list[list[str]] = []

    def add(self, what: str, column: dict[str, list[float]], ours: str, theirs: list[str], at_most: float) -> None:
        best = min(theirs, key=lambda name: median(column[name]))
        ratio = median(column[ours]) / median(column[best])
        self.rows.append([what, best, f"{ratio:.2f}", f"{at_most:.2f}", "met" if ratio <= at_most else "**missed**"])

    def __str__(self) -> str:
        return _markdown(["rankwise", "against", "ratio", "target", ""], self.rows)


def _markdown(header: list[str], rows: list[list[str]]) -> str:
    return "".join(f"| {' | '.join(row)} |\n" for row in (header, ["---"] * len(header), *rows))


def chart(samples: Samples, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 3.4), layout="constrained")
    panels = figure.subplots(1, len(samples), sharey=True, squeeze=False)[0]
    for axes, (workload, column) in zip(panels, samples.items(), strict=True):
        middles = [median(values) for values in column.values()]
        below = [median(values) - min(values) for values in column.values()]
        above = [max(values) - median(values) for values in column.values()]
        colours = ["#1f6feb" if name.startswith("rankwise") else "#aab2bd" for name in column]
        axes.barh(list(column), middles, xerr=[below, above], color=colours, ecolor="#444444")
        axes.set(title=workload, xlabel="ms a step (lower is better)", ylim=(len(column) - 0.5, -0.5))
        axes.spines[["top", "right"]].set_visible(False)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=100)
