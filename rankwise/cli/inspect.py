"""``rankwise inspect``."""

from argparse import Namespace
from collections import Counter
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from rankwise.checkpoints import layout, single, storage
from rankwise.checkpoints.deferred import Deferred, leaves
from rankwise.checkpoints.failures import DamagedCheckpointError, reported
from rankwise.checkpoints.files import Location
from rankwise.cli.output import print_json, table

_MOST_NAMED = 50
_UNTRUSTED = "It holds Python objects, and reading those can run code. If you trust it, pass --trust to see the rest."


def execute(arguments: Namespace) -> int:
    path, weights_only = arguments.path, not arguments.trust
    with reported("read", path):
        source = Location.of(path)
        report: dict[str, Any] = {"ok": True, "path": path}
        damaged = storage.verify(path, weights_only=weights_only) if arguments.verify else None
        if damaged:
            raise DamagedCheckpointError(single.describe_damage(damaged, most=_MOST_NAMED))
        try:
            contents = _describe(storage.peek(path, weights_only=weights_only))
        except single.UntrustedCheckpointError:
            contents = {"note": _UNTRUSTED}
        report["format"] = "sharded" if source.is_directory() else "single"
        report["bytes"] = _size(source)
    report |= contents | {"verified": damaged is not None}
    if arguments.json:
        print_json(report)
    else:
        print(table(path, _rows(report, asked_to_verify=arguments.verify)))
    return 0


def _size(source: Location) -> int:
    if source.is_directory():
        return sum(_size(source / name) for name in source.names())
    with source.open("rb") as stream:  # a link's own size is of no interest
        return stream.seek(0, 2)


def _describe(checkpoint: Any) -> dict[str, Any]:
    is_ours = isinstance(checkpoint, Mapping) and layout.OURS in checkpoint
    layout.check(checkpoint, None if is_ours else layout.WEIGHTS)
    writer = layout.entry(checkpoint, "writer")
    if writer:
        writer["time"] = layout.format_time(writer["time"])
    is_plain = bool(layout.entry(checkpoint, "names"))
    if not is_plain and layout.LIGHTNING_VERSION in checkpoint:  # a plain loop's only names the layout
        writer["lightning"] = str(checkpoint[layout.LIGHTNING_VERSION])
    return {
        "version": checkpoint[layout.OURS].get("version") if is_ours else None,
        "loop": "plain" if is_plain else "Trainer",
        "writer": writer,
        "origin": layout.entry(checkpoint, "origin") or None,
        "step": _count(checkpoint, "global_step", "step"),
        "epoch": _count(checkpoint, "epoch"),
        "weights": _tensors(checkpoint.get(layout.WEIGHTS)),
        "optimizers": [_tensors(each) for each in checkpoint.get(layout.OPTIMIZERS) or ()],
        "schedulers": len(checkpoint.get(layout.SCHEDULERS) or ()),
        "data_position": bool(layout.entry(checkpoint, "data")),
        "keys": [str(key) for key in checkpoint],
    }


def _count(checkpoint: Mapping[str, Any], *keys: str) -> int | None:
    return next((checkpoint[key] for key in keys if type(checkpoint.get(key)) is int), None)


def _tensors(value: object) -> dict[str, Any]:
    """Tied weights count once."""
    tensors = {_place(path, leaf): leaf for path, leaf in leaves(value) if isinstance(leaf, Tensor)}.values()
    elements: Counter[str] = Counter()
    for tensor in tensors:
        elements[str(tensor.dtype).removeprefix("torch.")] += tensor.numel()
    return {"tensors": len(tensors), "elements": elements.total(), "dtypes": dict(elements.most_common())}


def _place(path: str, tensor: Tensor) -> object:
    if isinstance(tensor, Deferred):
        return tensor.key
    offset = single.offset_of(tensor)
    return path if offset is None else (offset, tensor.storage_offset(), tensor.shape, tensor.stride())


def _rows(report: Mapping[str, Any], *, asked_to_verify: bool) -> dict[str, str]:
    version = f", version {report['version']}" if report.get("version") else ""
    rows = {"format": f"{report['format']}{version}", "size": f"{report['bytes'] / 1e6:,.1f} MB"}
    if "note" in report:
        rows["note"] = report["note"]
    else:
        rows |= _origin_rows(report) | _content_rows(report)
    unverified = "not checked: it has no checksums" if asked_to_verify else "not checked: pass --verify"
    return rows | {"data": "whole: every checksum matches" if report["verified"] else unverified}


def _origin_rows(report: Mapping[str, Any]) -> dict[str, str]:
    writer, origin = report["writer"], report["origin"]
    releases = [f"{name} {writer[name]}" for name in ("rankwise", "lightning", "torch") if name in writer]
    loop = "a plain loop" if report["loop"] == "plain" else "a Trainer"
    rows = {"written by": ", ".join([loop, *releases])}
    if "time" in writer:
        rows["written at"] = writer["time"]
        rows["strategy"] = f"{writer['strategy']}, world size {writer['world_size']}, {writer['precision']}"
    if origin and origin["job"]:
        rows["job"] = f"{origin['job']}, requeues: {origin['requeues']}"
    return rows


def _content_rows(report: Mapping[str, Any]) -> dict[str, str]:
    def summary(found: Mapping[str, Any]) -> str:
        if not found["tensors"]:
            return "no tensors"
        return f"{found['tensors']:,} tensors, {found['elements']:,} elements ({', '.join(found['dtypes'])})"

    rows = {name: str(report[name]) for name in ("step", "epoch") if report[name] is not None}
    rows["weights"] = summary(report["weights"])
    rows |= {f"optimizer {number}": summary(each) for number, each in enumerate(report["optimizers"])}
    return rows | {
        "schedulers": str(report["schedulers"]),
        "data position": "yes" if report["data_position"] else "no",
        "keys": ", ".join(report["keys"]),
    }
