"""Planning for a launcher whose ranks start on other machines, of which this one knows nothing."""

from collections.abc import Mapping
from dataclasses import replace

from rankwise.clusters import Cluster, Layout, Request, Topology
from rankwise.connector.flags import Flags, is_auto, parse_devices
from rankwise.connector.machine import Machine
from rankwise.errors import ConfigurationError
from rankwise.launchers import Launcher
from rankwise.registry import ACCELERATORS


class Remote(Cluster):
    """The job's size, from the flags alone: the caller may itself run under a scheduler."""

    name = "remote"

    def detect(self, env: Mapping[str, str]) -> None:
        return None

    def layout(self, env: Mapping[str, str], request: Request) -> Layout:
        devices = request.devices or request.available
        return Layout(topology=Topology.first_of_node(0, num_nodes=request.num_nodes or 1, devices=devices))


def remote_machine(name: str, launcher: Launcher, flags: Flags, caller: Machine) -> Machine:
    """A node of the job, as far as it can be known before the launch."""
    choice = parse_devices(flags.devices)
    if choice.indices is not None or not is_auto(flags.cluster):
        flag = f"cluster={flags.cluster!r}" if choice.indices is None else f"devices={flags.devices!r}"
        raise ConfigurationError(
            f"{flag} places the ranks, which launcher={name!r} does itself. Drop it, and give devices= as a count."
        )
    # The nodes only settle "auto". Whether they can meet the request is for the launcher to say.
    found = launcher.devices_per_node() if is_auto(flags.accelerator) or choice.count is None else None
    if not is_auto(flags.accelerator):
        kinds = ACCELERATORS.names() if isinstance(flags.accelerator, str) else [flags.accelerator.name]
    elif found is not None:
        kinds = [kind for kind, count in found.items() if count]
    else:
        raise ConfigurationError(
            f"launcher={name!r} starts the ranks on other machines, and cannot tell which devices those have. "
            "Pass accelerator=, as in 'cuda' or 'cpu'."
        )
    devices = {kind: choice.count or (found or {}).get(kind) or 1 for kind in kinds}
    return replace(caller, devices=devices, cores=choice.count or 1, threads_are_set=True)
