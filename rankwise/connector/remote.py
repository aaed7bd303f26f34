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
    choice, found = parse_devices(flags.devices), launcher.devices_per_node()
    if choice.indices is not None or not is_auto(flags.cluster):
        flag = f"cluster={flags.cluster!r}" if choice.indices is None else f"devices={flags.devices!r}"
        raise ConfigurationError(
            f"{flag} places the ranks, which launcher={name!r} does itself. Drop it, and give devices= as a count."
        )
    if found is None:
        if is_auto(flags.accelerator):
            raise ConfigurationError(
                f"launcher={name!r} starts the ranks on other machines, and cannot tell which devices those have. "
                "Pass accelerator=, as in 'cuda' or 'cpu'."
            )
        names = ACCELERATORS.names() if isinstance(flags.accelerator, str) else [flags.accelerator.name]
        found = dict.fromkeys(names, choice.count or 1)
    return replace(caller, devices=found, cores=choice.count or 1, threads_are_set=True)
