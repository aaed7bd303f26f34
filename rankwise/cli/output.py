"""What the commands print."""

import json
import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, redirect_stdout
from typing import Any


def print_json(report: Mapping[str, Any]) -> None:
    print(json.dumps(report, indent=2, default=str), flush=True)


def table(heading: str, rows: Mapping[str, str]) -> str:
    width = max(map(len, rows), default=0)
    return "\n".join([heading, *(f"  {name:<{width}}  {text}".rstrip() for name, text in rows.items())])


@contextmanager
def only_the_report_on_stdout() -> Iterator[None]:
    """Engines, plugins and gloo's C++ print as they start, which would spoil the JSON."""
    sys.stdout.flush()
    original = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        os.dup2(original, 1)
        os.close(original)
