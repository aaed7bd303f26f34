"""rankwise beside stock Lightning, Fabric, Accelerate and hand-written loops. Prints Markdown."""

import argparse
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from statistics import correlation

from benchmarks import running
from benchmarks.nodes import ISOLATED
from benchmarks.report import Targets, chart, table

TRAINER_TARGETS = {"logging": 0.10, "wide": 0.42, "transformer": 0.80}
# Accelerate runs FSDP on accelerators only.
SHARDED = {"fsdp": ["hand-written", "rankwise"], "deepspeed_stage_3": ["hand-written", "Accelerate", "rankwise"]}


def steps(args: argparse.Namespace, targets: Targets) -> str:
    samples = running.step_times("brief" if args.brief else "ddp", args.only or list(TRAINER_TARGETS), args.rounds)
    chart(samples, args.chart)
    for workload, column in samples.items():
        targets.add(f"Trainer, {workload}", column, "rankwise Trainer", ["Lightning"], TRAINER_TARGETS[workload])
    if column := samples.get("transformer"):
        targets.add("Trainer, transformer", column, "rankwise Trainer", ["no communication, fused=True"], 1.05)
    for workload, column in samples.items():
        others, at_most = ["hand-written DDP", "Fabric", "Accelerate"], 0.9 if workload == "transformer" else 1.0
        targets.add(f"plain loop, {workload}", column, "rankwise plain loop", others, at_most)
    return table("ms a step", samples)


def variation(args: argparse.Namespace, targets: Targets) -> str:
    figures = running.run("benchmarks.variation", [str(8 * args.rounds), "OUT"], [{}])
    times, *_, yardsticks = figures.values()
    order = sorted(range(len(times)), key=times.__getitem__)
    chosen = {"fastest fit": order[0], "median fit": order[len(order) // 2], "slowest fit": order[-1]}
    columns = {title: {name: [each[fit]] for name, each in figures.items()} for title, fit in chosen.items()}
    return (
        f"{table('ms', columns)}\nCorrelation of the step with the fixed loop: {correlation(times, yardsticks):.2f}\n"
    )


def _round_by_round(what: str, ours: list[float], theirs: list[float]) -> str:
    return table("round by round", {"ratio": {what: [own / other for own, other in zip(ours, theirs, strict=True)]}})


# On the transformer the gaps are smaller than a shared machine's drift, so these two alternate a pair, many times.
def phases(args: argparse.Namespace, targets: Targets) -> str:
    samples = running.samples_of("phases", 3 * args.rounds)
    ours, theirs = (samples[name]["whole step"] for name in ("rankwise", "Lightning"))
    return f"{table('ms a step', samples)}\n{_round_by_round('Trainer, x Lightning', ours, theirs)}"


def plain(args: argparse.Namespace, targets: Targets) -> str:
    theirs, ours = running.step_times("plain", ["transformer"], 3 * args.rounds)["transformer"].values()
    return _round_by_round("plain loop, x hand-written DDP", ours, theirs)


def engines(args: argparse.Namespace, targets: Targets) -> str:
    pairs = {name: ["hand-written", "rankwise"] for name in SHARDED}
    samples = running.step_times_apart(pairs, "transformer", args.rounds)
    if find_spec("horovod"):
        samples["horovod"] = running.step_times("horovod", ["transformer"], args.rounds)["transformer"]
    for name, column in samples.items():
        targets.add(f"{name}, transformer", column, "rankwise", ["hand-written"], 1.05)
    return table("ms a step", samples) + ("" if "horovod" in samples else "\nHorovod is not installed: not measured.\n")


def pretrained(args: argparse.Namespace, targets: Targets) -> str:
    tables = []
    for engine, column in running.step_times_apart(SHARDED, "distilgpt2", args.rounds).items():
        targets.add(f"{engine}, distilgpt2", column, "rankwise", SHARDED[engine][:-1], 0.9)
        tables.append(table("ms a step", {engine: column}))
    return "\n".join(tables)


def nodes(args: argparse.Namespace, targets: Targets) -> str:
    if subprocess.run([*ISOLATED, "tc", "-Version"], capture_output=True, check=False).returncode:
        return "This needs iproute2, and the right to make network namespaces: not measured.\n"
    tables = []
    for devices in (1, 2):
        arguments = [str(devices), str(args.rounds), "OUT", *(args.only or TRAINER_TARGETS)]
        samples = running.run("benchmarks.nodes", arguments, [{}], ISOLATED)
        for workload, column in samples.items():
            targets.add(f"2 x {devices} ranks at 1 Gbit/s, {workload}", column, "rankwise Trainer", ["Lightning"], 0.8)
        tables.append(table(f"ms a step, 2 x {devices} ranks", samples))
    return "\n".join(tables)


def launch(args: argparse.Namespace, targets: Targets) -> str:
    samples = running.launch_times(args.rounds)
    for (case, column), at_most in zip(samples.items(), (1.05, 0.6), strict=True):
        targets.add(case, column, "rankwise", ["Lightning"], at_most)
    return table("seconds", samples)


def memory(args: argparse.Namespace, targets: Targets) -> str:
    samples = running.peak_memory()
    for size, column in samples.items():
        targets.add(f"peak memory, {size}", column, "rankwise ddp", ["Lightning ddp"], 1.0)
    return table("peak MiB a rank", samples)


def pause(args: argparse.Namespace, targets: Targets) -> str:
    samples = running.samples_of("pause", args.rounds)
    targets.add("pause for a sharded save", samples["pause"], "rankwise, sharded", ["Lightning"], 0.3)
    return table("seconds", samples)


def gpu(args: argparse.Namespace, targets: Targets) -> str:
    import torch

    if not torch.cuda.device_count():
        sys.exit("The gpu benchmark needs a CUDA device, and torch sees none.")
    cards = args.cards or torch.cuda.device_count()
    samples = running.step_times("gpu", [args.workload], args.rounds, ranks=cards)
    times, peaks = samples[args.workload], samples[running.PEAK_MEMORY]
    targets.add(f"Trainer, {args.workload}", times, "rankwise Trainer", ["Lightning"], 0.85)
    targets.add(f"peak memory, {args.workload}", peaks, "rankwise Trainer", ["Lightning"], 1.0)
    return table(f"{args.workload}, world size {cards}", {"ms a step": times, running.PEAK_MEMORY: peaks})


PARTS = {
    part.__name__: part
    for part in (steps, variation, phases, plain, engines, pretrained, nodes, launch, pause, memory, gpu)
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"some of {', '.join(PARTS)} (default: all but gpu)")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", action="append", choices=TRAINER_TARGETS, help="a workload for steps and nodes")
    parser.add_argument("--brief", action="store_true", help="in steps, only the contenders that a target names")
    parser.add_argument("--chart", type=Path, default=Path("runs/performance.png"))
    parser.add_argument("--cards", type=int, help="how many GPUs the gpu part uses (default: all)")
    parser.add_argument("--workload", choices=["gpt2", "rehearsal"], default="gpt2", help="the gpu part's model")
    args = parser.parse_args()
    if unknown := set(args.parts) - PARTS.keys():
        parser.error(f"{', '.join(unknown)} is not a part. Choose from {', '.join(PARTS)}.")
    targets = Targets()
    for name in args.parts or [name for name in PARTS if name != "gpu"]:
        print(f"## {name}\n\n{PARTS[name](args, targets)}", flush=True)
    if targets.rows:
        print(f"## targets\n\n{targets}")


if __name__ == "__main__":
    main()
