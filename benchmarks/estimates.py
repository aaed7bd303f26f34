"""How near ``rankwise.estimate`` comes to the memory that ranks really take, and how long a large job takes to plan.

python -m benchmarks.estimates            # needs Linux
python -m benchmarks.estimates --large
"""

import argparse
import ctypes
import gc
import json
import os
import re
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from torch import nn

import rankwise

STRATEGIES = ("ddp", "fsdp", "deepspeed_stage_3")
STEPS = 3  # the first makes the optimizer's state, and ZeRO-3 prefetches from the third on
M_MMAP_THRESHOLD = -3
LLAMA_70B = {
    "model_type": "llama",
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "dtype": "bfloat16",
}
LARGE_SCRIPT = """
import lightning, torch
from transformers import AutoModelForCausalLM

class FineTuning(lightning.LightningModule):
    def configure_model(self):
        self.network = AutoModelForCausalLM.from_pretrained(".").train()

    def training_step(self, tokens):
        return self.network(tokens, labels=tokens, use_cache=False).loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())

loader = torch.utils.data.DataLoader(torch.randint(128256, (64, 2048)), 1)
lightning.Trainer(precision="bf16-true").fit(FineTuning(), loader)
"""


class LanguageModel(nn.Module):
    def __init__(self, width):
        from transformers import LlamaConfig, LlamaForCausalLM

        super().__init__()
        sizes = {"hidden_size": width, "intermediate_size": 3 * width, "vocab_size": 12 * width}
        self.network = LlamaForCausalLM(LlamaConfig(**sizes, num_hidden_layers=6, num_attention_heads=4))

    def forward(self, tokens):
        return self.network(tokens, labels=tokens, use_cache=False).loss

    @staticmethod
    def batch():
        return torch.randint(100, (2, 128))


class Residual(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Conv2d(width, width, 3, padding=1, groups=width),
            nn.BatchNorm2d(width),
            nn.Conv2d(width, 4 * width, 1),
            nn.GELU(),
            nn.Conv2d(4 * width, width, 1),
        )

    def forward(self, x):
        return x + self.layers(x)


class ConvolutionalNetwork(nn.Sequential):
    """Most of its peak is activations."""

    def __init__(self, width):
        width //= 2
        super().__init__(nn.Conv2d(3, width, 4, 4), *(Residual(width) for _ in range(8)), nn.Conv2d(width, 10, 1))

    def forward(self, images):
        return super().forward(images).square().mean()

    @staticmethod
    def batch():
        return torch.randn(6, 3, 64, 64)


class Perceptron(nn.Sequential):
    """Nearly all of its peak is weights, gradients and the optimizer's state."""

    def __init__(self, width):
        super().__init__(*(layer for _ in range(12) for layer in (nn.Linear(3 * width, 3 * width), nn.ReLU())))

    def forward(self, rows):
        return super().forward(rows[:, : self[0].in_features]).square().mean()

    @staticmethod
    def batch():
        return torch.randn(8, 3 * WIDTH)


WIDTH = 384
MODELS = {"language model": LanguageModel, "convolutional": ConvolutionalNetwork, "perceptron": Perceptron}


def make_optimizer(model):
    return torch.optim.AdamW(model.parameters())


def resident():
    """The highest resident memory since the last reset, without libraries' pages and the collectives' segment."""
    status = dict(re.findall(r"(\w+):\s+(\d+) kB", Path("/proc/self/status").read_text()))
    return 1024 * (int(status["VmHWM"]) - int(status["RssFile"]) - int(status["RssShmem"]))


def peak_of(strategy, kind, width, steps):
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    idle, batch = resident(), kind.batch()
    model, optimizer = strategy.setup(lambda: kind(width), make_optimizer)
    for _ in range(steps):
        strategy.backward(model(batch))
        strategy.step(optimizer)
    peak = strategy.reduce(resident() - idle, "max")
    strategy.detach()
    return peak


def measure(strategy):
    ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 2**16)  # so that what torch frees leaves the process, as on a GPU
    peaks = {}
    for name, kind in MODELS.items():
        peak_of(strategy, kind, 16, 1)  # imports, and the libraries' own buffers
        peaks[name] = peak_of(strategy, kind, WIDTH, STEPS)
    return peaks


def compare(strategies, devices, precision):
    flags = {"accelerator": "cpu", "devices": devices, "precision": precision}
    estimates = {
        name: rankwise.estimate(lambda kind=kind: kind(WIDTH), make_optimizer, kind.batch(), verbose=False, **flags)
        for name, kind in MODELS.items()
    }
    print("| model | strategy | measured, MiB | estimated, MiB | error |\n|---|---|---|---|---|")
    for strategy in strategies:
        for name, peak in rankwise.connect(strategy=strategy, launcher="spawn", **flags).launch(measure).items():
            estimated = estimates[name][strategy].peak
            label = f"{name}, {estimates[name].parameters / 1e6:.0f} M"
            sizes = f"{peak / 2**20:.0f} | {estimated / 2**20:.0f} | {estimated / peak - 1:+.0%}"
            print(f"| {label} | `{strategy}` | {sizes} |", flush=True)


def time_large_job(flags):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(LLAMA_70B))
        Path(folder, "train.py").write_text(LARGE_SCRIPT)
        command = [sys.executable, "-m", "rankwise", "estimate", "train.py", "--devices", "8", "--memory", "80GiB"]
        start = time.perf_counter()
        subprocess.run([*command, *flags], cwd=folder, env=os.environ | {"HF_HUB_OFFLINE": "1"}, check=True)
    largest = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 2**10
    print(f"\n{time.perf_counter() - start:.0f} s, and {largest:.0f} MiB in the largest process")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--strategies", nargs="+", default=STRATEGIES)
    parser.add_argument("--devices", type=int, default=2)
    parser.add_argument("--precision", default="32-true")
    parser.add_argument(
        "--large", nargs=argparse.REMAINDER, help="time 70 billion parameters, with these further flags"
    )
    arguments = parser.parse_args()
    if arguments.large is None:
        compare(arguments.strategies, arguments.devices, arguments.precision)
    else:
        time_large_job(arguments.large)
