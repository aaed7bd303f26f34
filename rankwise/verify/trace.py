"""The folder through which the runs talk to each other."""

import io
import os
import pickle
import signal
import uuid
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

from torch import Tensor

from rankwise.verify.request import Outcome

PICKLING_ERRORS = (pickle.PicklingError, TypeError, AttributeError, RuntimeError)


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: object) -> Any:
        if type(value) is Tensor:  # a row is often a view, which would bring its whole dataset along
            return value.detach().clone().__reduce_ex__(pickle.HIGHEST_PROTOCOL)
        return NotImplemented


def dumps(value: object) -> bytes:
    file = io.BytesIO()
    _Pickler(file, pickle.HIGHEST_PROTOCOL).dump(value)
    return file.getvalue()


@dataclass(frozen=True)
class Trace:
    """Values under names. The first to write a name keeps it."""

    folder: Path

    def write(self, name: str, value: object) -> None:
        draft = self.folder / f"draft-{uuid.uuid4().hex}"
        with draft.open("wb") as file:
            _Pickler(file, pickle.HIGHEST_PROTOCOL).dump(value)
        with suppress(FileExistsError):
            os.link(draft, self.folder / name)
        draft.unlink()

    def read(self, name: str) -> Any:
        try:
            with (self.folder / name).open("rb") as file:
                return pickle.load(file)
        except FileNotFoundError:
            return None

    def note(self, topic: str, text: str) -> None:
        """Something that the report must say about how the script was run."""
        if not (self.folder / f"note-{topic}").exists():
            self.write(f"note-{topic}", text)

    def notes(self) -> list[str]:
        return [self.read(path.name) for path in sorted(self.folder.glob("note-*"))]

    def end(self, outcome: Outcome) -> NoReturn:
        """End all processes of this run, so that no handler of the script gets to save, upload or tidy up."""
        self.write("outcome", outcome)
        os.killpg(0, signal.SIGKILL)  # each run is a process group
        raise AssertionError("unreachable")
