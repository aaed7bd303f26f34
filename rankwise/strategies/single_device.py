"""One process on one device."""

from rankwise.collectives import Collective, SerialCollective
from rankwise.collectives.rendezvous import Rendezvous
from rankwise.strategies.base import Strategy
from rankwise.strategies.needs import Needs


class SingleDevice(Strategy):
    """One process on one device, with no process group."""

    needs = Needs(
        distributed_type="single_device",
        accelerators=("cuda", "mps", "cpu"),
        launchers=("in_process", "spawn", "fork", "*"),
        several_devices=False,
        several_nodes=False,
    )

    def open_collective(self, seat: Rendezvous) -> Collective:
        return SerialCollective(self.device)

    def sync_buffers(self) -> None:
        """There is one copy."""
