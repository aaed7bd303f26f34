"""Two nodes, in network namespaces that a shaped link joins: ``nodes.py RANKS_A_NODE ROUNDS OUT WORKLOAD...``.

It becomes the first node, so start it through ``ISOLATED``. The link ends with the processes.
"""

import json
import subprocess
import sys
from pathlib import Path

from benchmarks import running

ISOLATED = ["unshare", "--net", "--map-root-user"]
RATE = "1gbit"
_ADDRESSES = ("10.0.0.1", "10.0.0.2")


def _set_up(enter: list[str], address: str) -> None:
    for command in (
        "ip link set lo up",
        f"ip address add {address}/24 dev link0",
        "ip link set dev link0 up",
        f"tc qdisc add dev link0 root tbf rate {RATE} burst 256kb latency 50ms",
    ):
        subprocess.run([*enter, *command.split()], check=True)


def _variables(rank: int, devices: int) -> dict[str, str]:
    layout = {"WORLD_SIZE": 2 * devices, "LOCAL_WORLD_SIZE": devices, "RANK": rank}
    layout["GROUP_RANK"], layout["LOCAL_RANK"] = divmod(rank, devices)
    network = {"MASTER_ADDR": _ADDRESSES[0], "MASTER_PORT": 29500, "GLOO_SOCKET_IFNAME": "link0"}
    no_queries = {"RES_OPTIONS": "attempts:0"}  # torch's store looks up the name of its own address
    variables = layout | network | no_queries | running.thread_variables(2 * devices)
    return {name: str(value) for name, value in variables.items()}


def main(ranks_a_node: str, rounds: str, out: str, *workloads: str) -> None:
    if Path("/proc/net/route").read_text().splitlines()[1:]:
        sys.exit(f"This would change the machine's own network. Put `{' '.join(ISOLATED)}` before the command.")
    with subprocess.Popen(["unshare", "--net", "cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as second:
        second.stdin.write(b"\n")
        second.stdin.flush()
        second.stdout.readline()  # its namespace exists
        subprocess.run(f"ip link add name link0 type veth peer name link0 netns {second.pid}".split(), check=True)
        enter = ([], ["nsenter", "--net", "--target", str(second.pid)])
        for prefix, address in zip(enter, _ADDRESSES, strict=True):
            _set_up(prefix, address)
        devices = int(ranks_a_node)
        arguments = ["nodes" if devices == 1 else "nodes of several ranks", rounds, "OUT", *workloads]
        variables = [_variables(rank, devices) for rank in range(2 * devices)]
        samples = running.run("benchmarks.ranks", arguments, variables, *[enter[0]] * devices, *[enter[1]] * devices)
    Path(out).write_text(json.dumps(samples))


if __name__ == "__main__":
    main(*sys.argv[1:])
