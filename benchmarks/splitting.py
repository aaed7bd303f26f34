"""Time and memory of one epoch's indices for a large shuffled dataset, beside torch's own samplers.

    python benchmarks/splitting.py [--rows 10000000] [--batch 256] [--ranks 2] [--rounds 3]

The dataset returns nothing, so what is measured is the order: drawing it, sharing it, and dealing it out.
"""

import argparse
import resource
import statistics
import time

import torch
from torch.utils.data import DataLoader, DistributedSampler

import rankwise


class Nothing:
    def __init__(self, rows):
        self.rows = rows

    def __len__(self):
        return self.rows

    def __getitems__(self, rows):
        return len(rows)


def one_epoch(strategy, how, rows, batch):
    data = Nothing(rows)
    if how == "DistributedSampler":
        sampler = DistributedSampler(data, strategy.world_size, strategy.rank)
        loader = DataLoader(data, batch, sampler=sampler, collate_fn=int)
    else:
        loader = DataLoader(data, batch, shuffle=True, collate_fn=int)
    torch.randperm(8)  # so that loading the kernel is not counted
    strategy.barrier()
    memory, start = peak_megabytes(), time.perf_counter()
    batches = iter(strategy.shard(loader) if how == "rankwise" else loader)
    seen = next(batches)
    first = time.perf_counter() - start
    seen += sum(batches)
    figures = [first, time.perf_counter() - start, peak_megabytes() - memory]
    if strategy.reduce(seen, "sum") < rows:
        raise RuntimeError(f"{how} left rows out.")
    return strategy.reduce(figures, "max")


def peak_megabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for name, default in (("rows", 10_000_000), ("batch", 256), ("ranks", 2), ("rounds", 3)):
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    cases = [("RandomSampler", 1), ("rankwise", 1), ("DistributedSampler", options.ranks), ("rankwise", options.ranks)]
    results = {case: [] for case in cases}
    for _ in range(options.rounds):
        for how, ranks in cases:  # new processes each time, for a true peak
            strategy = rankwise.connect(strategy="ddp_spawn", accelerator="cpu", devices=ranks)
            results[how, ranks].append(strategy.launch(one_epoch, how, options.rows, options.batch))
    print("| order from | ranks | first batch, s | whole epoch, s | added peak memory a rank, MiB |")
    print("|---|---|---|---|---|")
    for (how, ranks), rounds in results.items():
        first, whole, memory = (statistics.median(column) for column in zip(*rounds, strict=True))
        print(f"| {how} | {ranks} | {first:.2f} | {whole:.2f} | {memory:.0f} |")


if __name__ == "__main__":
    main()
