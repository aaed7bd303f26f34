"""``rankwise consolidate``."""

from argparse import Namespace

from rankwise.checkpoints.consolidating import consolidate
from rankwise.checkpoints.failures import reported
from rankwise.checkpoints.files import Location
from rankwise.cli.output import print_json
from rankwise.errors import CheckpointError


def execute(arguments: Namespace) -> int:
    with reported("save", arguments.file):
        target = Location.of(arguments.file)
        if target.exists() and not target.is_directory() and not arguments.force:
            raise CheckpointError("that file exists. Choose another name, or pass --force to replace it.")
    try:
        consolidate(arguments.directory, arguments.file, weights_only=not arguments.trust, prefix=arguments.prefix)
    except CheckpointError as error:
        raise CheckpointError(str(error).replace("weights_only=False", "--trust")) from error
    size = target.fs.size(target.path)
    if arguments.json:
        print_json({"ok": True, "file": arguments.file, "bytes": size})
    else:
        print(f"Wrote {arguments.file} ({size / 1e6:,.1f} MB)")
    return 0
