"""The private memory of a rank, from from_pretrained to the export of a fine-tuned Llama (Linux).

python -m benchmarks.large_model --millions 300 --devices 4

This process reads each rank's anonymous and shared memory (RssAnon + RssShmem) every 10 ms. Mapped files do not count,
since the kernel can drop their pages. The job is ended if the machine runs short of memory.
"""

import argparse
import gc
import os
import re
import signal
import sys
import tempfile
import threading
import time
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

import lightning.pytorch as pl
import psutil
import torch
from torch.utils.data import DataLoader
from transformers import LlamaConfig, LlamaForCausalLM

import rankwise
from rankwise.checkpoints import wait_for_saves
from rankwise.launchers.spawn import preload

WIDTH, VOCABULARY, CONTEXT = 1024, 32_000, 16
SPARE_BYTES = 3 * 2**30
STAGES = ("load", "train", "save", "export", "end of fit", "test", "resume", "save sharded", "resume sharded")


def write_model(folder, millions):
    """In bfloat16, as on the Hub, so that training in float32 has to convert it. Returns its number of parameters."""
    layers = max(2, round((millions * 1e6 - VOCABULARY * WIDTH) / (12.25 * WIDTH**2)))
    sizes = {"hidden_size": WIDTH, "intermediate_size": 2816, "num_hidden_layers": layers, "num_attention_heads": 16}
    with torch.device("meta"):
        model = LlamaForCausalLM(LlamaConfig(vocab_size=VOCABULARY, tie_word_embeddings=True, **sizes)).bfloat16()
    model.to_empty(device="cpu").tie_weights()
    values = 0.02 * torch.randn(VOCABULARY * WIDTH + 1000)
    for index, parameter in enumerate(model.parameters()):
        parameter.detach().view(-1).copy_(values[index : index + parameter.numel()])
    model.save_pretrained(folder / "pretrained")
    return model.num_parameters()


def begin(folder, stage):
    draft = folder / f"draft-{os.getpid()}"
    draft.write_text(stage)
    draft.replace(folder / f"stage-{os.getpid()}")


class FineTuning(pl.LightningModule):
    def __init__(self, folder, save_to=None, stage="save"):
        super().__init__()
        self.folder, self.save_to, self.stage, self.network = folder, save_to, stage, None
        self.step_starts = []

    def configure_model(self):
        if self.network is None:
            self.network = LlamaForCausalLM.from_pretrained(self.folder / "pretrained", dtype=torch.float32).train()

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 1e-5)

    def training_step(self, tokens):
        if self.stage == "save":
            begin(self.folder, "train")
        self.step_starts.append(time.process_time())
        return self.test_step(tokens)

    def test_step(self, tokens):
        return self.network(tokens, labels=tokens, use_cache=False).loss

    def on_train_end(self):
        if self.stage == "save" and self.global_rank == 0:
            seconds = (time.process_time() - self.step_starts[1]) / len(self.step_starts[1:])
            (self.folder / "seconds").write_text(f"{seconds:.2f}")
        if self.save_to is not None:
            begin(self.folder, self.stage)
            self.trainer.save_checkpoint(self.folder / self.save_to)
            wait_for_saves(self.trainer.strategy)
        if self.stage == "save":
            begin(self.folder, "export")
            self.trainer.strategy.save_pretrained(self.folder / "exported")
        begin(self.folder, "end of fit")


def run_rank(job, folder, strategy, arguments):
    rows = DataLoader(torch.randint(VOCABULARY, (arguments.steps * job.world_size, arguments.context)))

    def trainer(steps, **options):
        quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        flags = {"accelerator": "cpu", "devices": job.world_size, "max_steps": steps, "limit_test_batches": 1}
        return rankwise.Trainer(strategy=strategy, enable_model_summary=False, **quiet, **flags, **options)

    def fit_and_test():
        module, fitter = FineTuning(folder, "single.ckpt"), trainer(arguments.steps)
        begin(folder, "load")
        fitter.fit(module, rows)
        begin(folder, "test")
        fitter.test(module, rows, verbose=False)

    def resume(stage, source, steps, module):
        gc.collect()  # the last Trainer and its module refer to each other
        begin(folder, stage)
        trainer(steps, checkpoint_format="sharded").fit(module, rows, ckpt_path=folder / source)

    (folder / f"idle-{os.getpid()}").write_text(str(private_mebibytes(os.getpid())))
    fit_and_test()
    if strategy != "ddp":  # resuming would raise its peak, and flatter the others
        resume("resume", "single.ckpt", arguments.steps + 1, FineTuning(folder, "sharded.ckpt", "save sharded"))
        resume("resume sharded", "sharded.ckpt", arguments.steps + 2, FineTuning(folder, stage="resume sharded"))


def private_mebibytes(pid):
    return sum(map(int, re.findall(r"Rss(?:Anon|Shmem):\s+(\d+)", Path(f"/proc/{pid}/status").read_text()))) // 1024


def measure(folder, strategy, devices, arguments):
    """For each stage, the most that any rank held above what it held when idle."""
    peaks, ended = defaultdict(int), threading.Event()

    def look(mark):
        pid, stage = int(mark.name.removeprefix("stage-")), mark.read_text()
        if stage not in peaks:
            print(f"{strategy}: {stage}, after {dict(peaks)}", file=sys.stderr, flush=True)
        peaks[stage] = max(peaks[stage], private_mebibytes(pid) - int((folder / f"idle-{pid}").read_text()))
        if psutil.virtual_memory().available < SPARE_BYTES:
            print(f"{strategy} on {devices} ranks needs more memory than is free.", file=sys.stderr)
            os.kill(pid, signal.SIGKILL)

    def watch():
        while not ended.wait(0.01):
            for mark in folder.glob("stage-*"):
                with suppress(OSError):  # that rank has ended
                    look(mark)

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    job = rankwise.connect(strategy="ddp", accelerator="cpu", devices=devices, launcher="spawn")  # only starts ranks
    job.launch(run_rank, folder, strategy, arguments)
    ended.set()
    watcher.join()
    for mark in folder.glob("stage-*"):
        mark.unlink()
    return peaks


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--millions", type=float, default=300, help="millions of parameters")
    parser.add_argument("--strategies", nargs="+", default=["ddp", "fsdp", "deepspeed_stage_3"])
    parser.add_argument("--devices", type=int, default=4)
    parser.add_argument(
        "--ddp-devices", type=int, help="fewer ranks for ddp, each of which needs what one of many does"
    )
    parser.add_argument("--steps", type=int, default=2, help="at least 2")
    parser.add_argument("--context", type=int, default=CONTEXT, help="tokens for each rank and step")
    arguments = parser.parse_args()
    preload("lightning.pytorch", "transformers.models.llama.modeling_llama", "rankwise.lightning.trainer", "deepspeed")
    with tempfile.TemporaryDirectory() as name:
        print(f"{write_model(Path(name), arguments.millions) / 1e6:.0f} M parameters. MiB above an idle rank:\n")
        print(f"| strategy | ranks | {' | '.join(STAGES)} | highest | CPU s a step |\n{'|---' * (len(STAGES) + 4)}|")
        for strategy in arguments.strategies:
            devices = (strategy == "ddp" and arguments.ddp_devices) or arguments.devices
            peaks = measure(Path(name), strategy, devices, arguments)
            cells = (
                *(peaks.get(stage, "") for stage in STAGES),
                max(peaks.values()),
                Path(name, "seconds").read_text(),
            )
            print(f"| {strategy} | {devices} | {' | '.join(map(str, cells))} |", flush=True)


if __name__ == "__main__":
    main()
