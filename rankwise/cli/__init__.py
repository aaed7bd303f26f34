"""The ``rankwise`` command."""

import os
import sys
from collections.abc import Sequence
from importlib import import_module
from itertools import takewhile

from rankwise.cli.arguments import UsageError, build_parser
from rankwise.cli.output import print_json
from rankwise.errors import ConfigurationError, RankwiseError

__all__ = ["main"]

_INTERRUPTED = 130
_BROKEN_PIPE = 141


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command line, and return its exit status."""
    parser = build_parser()
    words = sys.argv[1:] if argv is None else list(argv)
    wants_json = "--json" in takewhile(lambda word: word != "--", words) and words[0] != "run"  # else it is a script's

    def report(error: str) -> None:
        if wants_json:
            print_json({"ok": False, "error": error})

    try:
        arguments = parser.parse_args(words)
    except UsageError as error:
        report(error.message)
        raise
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
        report(str(error))
        print(f"rankwise {arguments.command}: error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        report("interrupted")
        return _INTERRUPTED
    except BrokenPipeError:
        if arguments.command == "run":
            raise
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes again as it exits
        return _BROKEN_PIPE
    except Exception as error:
        report(f"{type(error).__name__}: {error}")
        raise
    return status
