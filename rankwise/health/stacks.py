"""Reading a Python stack: which line is the user's, and whether it is inside a communication call."""

from __future__ import annotations

import linecache
import sys
import traceback
from types import FrameType

_FRAMEWORKS = frozenset(
    {
        "deepspeed",
        "fairscale",
        "horovod",
        "lightning",
        "lightning_fabric",
        "lightning_utilities",
        "pytorch_lightning",
        "rankwise",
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


def frames_from(frame: FrameType | None) -> list[FrameType]:
    """The stack, innermost first."""
    frames = []
    while frame is not None:
        frames.append(frame)
        frame = frame.f_back
    return frames


def user_line(frames: list[FrameType] | None = None) -> str:
    """The innermost line that is no framework's, as in "train.py:12 in step: loss.backward()"."""
    frames = frames_from(sys._getframe()) if frames is None else frames
    return _first_of_user([(frame, frame.f_lineno or 0) for frame in frames])


def raising_line(error: BaseException) -> str:
    return _first_of_user(list(traceback.walk_tb(error.__traceback__))[::-1])


def _first_of_user(lines: list[tuple[FrameType, int]]) -> str:
    for frame, number in lines:
        if _module(frame).partition(".")[0] not in _FRAMEWORKS and not _is_standard(frame):
            code = frame.f_code
            source = linecache.getline(code.co_filename, number).strip()
            return f"{code.co_filename}:{number} in {code.co_name}" + (f": {source}" if source else "")
    return launch_site or "no line of yours"


def is_communicating(frames: list[FrameType]) -> bool:
    return _innermost_module(frames).startswith(_COMMUNICATION)


def may_be_communicating(frames: list[FrameType]) -> bool:
    return _innermost_module(frames).startswith(_MIXED)


def awaits_preparation(frames: list[FrameType]) -> bool:
    """In the barrier after ``prepare_data``, to which Lightning gives no timeout so that a download can take days."""
    return bool(frames) and _module(frames[0]) in _ENDLESS_BARRIERS and frames[0].f_code.co_name == "__exit__"


def torch_call(frames: list[FrameType]) -> str | None:
    """The torch.distributed function that the user or an engine has called directly, if the stack ends in one."""
    calls = [frame for frame in frames if _module(frame).startswith(_TORCH_CALLS)]
    if not calls or any(_module(frame).startswith("rankwise.collectives.") for frame in frames):
        return None
    return f"torch.distributed.{calls[-1].f_code.co_name}"


def position(frames: list[FrameType]) -> list[tuple[int, int]]:
    """Equal for two stacks that are at the same place. A communication call counts as one place: it may poll."""
    if is_communicating(frames):
        frames = frames[max(at for at, frame in enumerate(frames) if _module(frame).startswith(_COMMUNICATION)) + 1 :]
    return [(id(frame.f_code), frame.f_lasti) for frame in frames]


def format_frames(frames: list[FrameType]) -> str:
    lines = ((frame, frame.f_lineno or 0) for frame in reversed(frames[:_SHOWN_FRAMES]))
    return "".join(traceback.StackSummary.extract(lines).format()).rstrip()


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__", ""))


def _is_standard(frame: FrameType) -> bool:
    return _module(frame).partition(".")[0] in sys.stdlib_module_names or _module(frame) == "__rankwise_server__"


def _innermost_module(frames: list[FrameType]) -> str:
    return next((_module(frame) for frame in frames if not _is_standard(frame)), "")
