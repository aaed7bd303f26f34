"""Reading a Python stack: which line is the user's, and whether it is inside a communication call."""

from __future__ import annotations

import linecache
import sys
import traceback

from rankwise.diagnostics.frames import Frame, of_caller

_FRAMEWORKS = frozenset(
    {
        "deepspeed",
        "fairscale",
        "horovod",
        "lightning",
        "lightning_fabric",
        "lightning_utilities",
        "pyspark",
        "pytorch_lightning",
        "rankwise",
        "ray",
        "torch",
        "torch_xla",
        "torchmetrics",
    }
)
_TORCH_CALLS = ("torch.distributed.distributed_c10d", "torch.distributed._functional_collectives")
_COMMUNICATION = (
    *_TORCH_CALLS,
    "torch.distributed.rendezvous",
    "rankwise.collectives.",
    "horovod.common.basics",
    "horovod.torch.mpi_ops",
)
# One call into C++ here both computes and communicates.
_MIXED = ("torch.autograd.graph", "torch.nn.parallel.distributed", "torch.distributed.utils")
_ENDLESS_BARRIERS = ("lightning.fabric.utilities.distributed", "lightning_fabric.utilities.distributed")
_SHOWN_FRAMES = 40

launch_site = ""
"""In a spawned rank, the caller's line that launched it. A Trainer's rank may have no other line of the user's."""


def user_line(frames: list[Frame] | None = None) -> str:
    """The innermost line that is no framework's, as in "train.py:12 in step: loss.backward()"."""
    for frame in of_caller() if frames is None else frames:
        if frame.module.partition(".")[0] not in _FRAMEWORKS and not _is_standard(frame):
            source = linecache.getline(frame.code.co_filename, frame.line).strip()
            return f"{frame.code.co_filename}:{frame.line} in {frame.code.co_name}" + (f": {source}" if source else "")
    return launch_site or "no line of yours"


def is_communicating(frames: list[Frame]) -> bool:
    return _innermost_module(frames).startswith(_COMMUNICATION)


def may_be_communicating(frames: list[Frame]) -> bool:
    return _innermost_module(frames).startswith(_MIXED)


def awaits_preparation(frames: list[Frame]) -> bool:
    """In the barrier after ``prepare_data``, to which Lightning gives no timeout so that a download can take days."""
    return bool(frames) and frames[0].module in _ENDLESS_BARRIERS and frames[0].code.co_name == "__exit__"


def torch_call(frames: list[Frame]) -> str | None:
    """The torch.distributed function that the user or an engine has called directly, if the stack ends in one."""
    calls = [frame for frame in frames if frame.module.startswith(_TORCH_CALLS)]
    if not calls or any(frame.module.startswith("rankwise.collectives.") for frame in frames):
        return None
    return f"torch.distributed.{calls[-1].code.co_name}"


def position(frames: list[Frame]) -> list[tuple[int, int]]:
    """Equal for two stacks that are at the same place. A communication call counts as one place: it may poll."""
    if is_communicating(frames):
        frames = frames[max(at for at, frame in enumerate(frames) if frame.module.startswith(_COMMUNICATION)) + 1 :]
    return [(id(frame.code), frame.offset) for frame in frames]


def format_frames(frames: list[Frame]) -> str:
    lines = [(each.code.co_filename, each.line, each.code.co_name, None) for each in reversed(frames[:_SHOWN_FRAMES])]
    return "".join(traceback.StackSummary.from_list(lines).format()).rstrip()


def _is_standard(frame: Frame) -> bool:
    return frame.module.partition(".")[0] in sys.stdlib_module_names or frame.module == "__rankwise_server__"


def _innermost_module(frames: list[Frame]) -> str:
    return next((frame.module for frame in frames if not _is_standard(frame)), "")
