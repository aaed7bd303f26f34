"""XLA's counters, and what ``debug=True`` reports from them. They count for the process, so for all of its threads."""

import torch

from rankwise.rank_zero import rank_zero_info

_SHOWN = {
    "compilations": "CompileTime",
    "graphs run": "ExecuteTime",
    "copies to the device": "TransferToDeviceTime",
    "copies from it": "TransferFromDeviceTime",
}


class Counters:
    def __init__(self) -> None:
        self._steps = 0
        self._at_start = _read()
        self._compilations = self._at_start["compilations"]

    def after_step(self) -> None:
        self._steps += 1
        compilations = _read()["compilations"]
        if compilations > self._compilations:
            rank_zero_info("XLA: step %d compiled %d new graph(s)", self._steps, compilations - self._compilations)
        self._compilations = compilations

    def summarise(self) -> None:
        from torch_xla.debug import metrics

        counts = ", ".join(f"{count - self._at_start[label]} {label}" for label, count in _read().items())
        rank_zero_info("XLA: %d optimizer steps, %s", self._steps, counts)
        if on_host := [name for name in metrics.counter_names() if name.startswith("aten::")]:
            rank_zero_info("XLA: these ended a graph to run on the host: %s", ", ".join(on_host))


def create_host_counters(device: torch.device) -> None:
    """Run, in one thread, the common operations that XLA leaves to the host.

    torch-xla adds each one's counter to a map at its first use, with no lock. Threads that do so together can crash.
    """
    from torch_xla.debug import metrics

    scalar, vector = (torch.ones(shape, device="cpu").to(device) for shape in ((), (2,)))
    scalar.item()
    vector.nonzero()
    vector.unique()
    vector.median()
    torch.equal(vector, vector)
    torch.bucketize(vector, vector)
    metrics.clear_counters()  # the reports are about the user's operations


def _read() -> dict[str, int]:
    from torch_xla.debug import metrics

    return {label: (metrics.metric_data(name) or (0,))[0] for label, name in _SHOWN.items()}
