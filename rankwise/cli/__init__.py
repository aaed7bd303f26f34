"""The ``rankwise`` command."""

import os
import sys
from collections.abc import Sequence
from importlib import import_module

from rankwise.cli.arguments import build_parser
from rankwise.cli.output import print_json
from rankwise.errors import ConfigurationError, RankwiseError

__all__ = ["main"]

_INTERRUPTED = 130
_BROKEN_PIPE = 141


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command line, and return its exit status."""
    parser = build_parser()
    arguments = parser.parse_args(argv)
    if arguments.command is None:
        parser.print_help()
        return 0
    # Whatever else a user's script raises is theirs, and needs its traceback.
    expected = ConfigurationError if arguments.command == "run" else RankwiseError
    try:
        # Imported only now: most commands need torch, which takes seconds.
        status: int = import_module(f"rankwise.cli.{arguments.module}").execute(arguments)
        sys.stdout.flush()
    except expected as error:
        if getattr(arguments, "json", False):
            print_json({"ok": False, "error": str(error)})
        print(f"rankwise {arguments.command}: error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return _INTERRUPTED
    except BrokenPipeError:
        if arguments.command == "run":
            raise
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes again as it exits
        return _BROKEN_PIPE
    return status
