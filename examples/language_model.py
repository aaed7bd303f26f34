"""Train a small transformer language model, by default on Python's own documentation under DeepSpeed ZeRO-3.

python examples/language_model.py
python examples/language_model.py --text book.txt --strategy fsdp --devices 4 --precision bf16-mixed
"""

import argparse
import json
import math
import os
import sys
import warnings
from pathlib import Path
from pydoc_data.topics import topics

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint, TQDMProgressBar
from lightning.pytorch.loggers import CSVLogger
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset
from tqdm import tqdm

import rankwise

VOCABULARY = 256  # a token is a byte of UTF-8
CONTEXT = 64
HEADS = 4
GLOBAL_BATCH = 24
VALIDATION_ROWS = 192
VALIDATIONS = 5


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.attention_in = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.attention_out = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, hidden):
        query, key, value = self.attention_in(hidden).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        hidden = hidden + self.attention_out(attended.transpose(1, 2).flatten(2))
        return hidden + self.mlp(hidden)


class Transformer(nn.Module):
    def __init__(self, width, layers):
        super().__init__()
        self.tokens = nn.Embedding(VOCABULARY, width)
        self.positions = nn.Embedding(CONTEXT, width)
        self.blocks = nn.Sequential(*(Block(width) for _ in range(layers)))
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, VOCABULARY, bias=False)
        self.head.weight = self.tokens.weight
        for embedding in (self.tokens, self.positions):
            nn.init.normal_(embedding.weight, std=0.05)

    def forward(self, tokens):
        hidden = self.tokens(tokens) + self.positions(torch.arange(tokens.shape[1], device=tokens.device))
        return self.head(self.norm(self.blocks(hidden)))


class LanguageModel(lightning.LightningModule):
    def __init__(self, width=128, layers=2, learning_rate=4e-3):
        super().__init__()
        self.save_hyperparameters()
        self.network = None

    def configure_model(self):
        """Built here, the weights are sharded as they are made, so the model need not fit on one device."""
        if self.network is None:
            self.network = Transformer(self.hparams.width, self.hparams.layers)

    def loss(self, batch):
        rows = batch[0].long()
        return functional.cross_entropy(self.network(rows[:, :-1]).flatten(0, 1).float(), rows[:, 1:].flatten())

    def training_step(self, batch):
        loss = self.loss(batch)
        self.log("loss", loss, prog_bar=True, sync_dist=True)
        return loss

    def validation_step(self, batch):
        self.log("val_loss", self.loss(batch), prog_bar=True, sync_dist=True)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), self.hparams.learning_rate, betas=(0.9, 0.95))
        steps = self.trainer.max_steps
        schedule = torch.optim.lr_scheduler.LambdaLR(
            optimizer, lambda step: min((step + 1) / math.ceil(steps / 20), 1, 2 * (1 - step / steps))
        )
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}


class ReportValidation(lightning.Callback):
    def on_validation_end(self, trainer, module):
        if trainer.is_global_zero:
            tqdm.write(f"step {trainer.global_step:5}  validation loss {trainer.callback_metrics['val_loss']:.3f}")


class TrainingBar(TQDMProgressBar):
    """One bar over all steps, and none for the short validations."""

    total_train_batches = property(lambda self: min(self.trainer.num_training_batches, self.trainer.max_steps))

    def init_validation_tqdm(self):
        return tqdm(disable=True)

    init_sanity_tqdm = init_validation_tqdm


def read_text(path):
    if path is None:
        return "\n".join(topics[name] for name in sorted(topics)).encode()
    try:
        data = path.read_bytes()
        text = data.decode(json.detect_encoding(data))  # UTF-8, or UTF-16 as Windows saves it
    except OSError as error:
        sys.exit(f"--text {path} cannot be read: {error.strerror}. Give the path of a text file.")
    except UnicodeDecodeError as error:
        sys.exit(f"--text {path} is not {error.encoding} text at byte {error.start}. Save it as UTF-8.")
    return text.replace("\r\n", "\n").encode()


def split(text):
    """Rows of one context and the byte after it: a random tenth to validate on, and the rest to train on."""
    length = CONTEXT + 1
    needed = 2 * GLOBAL_BATCH * length
    if len(text) < needed:
        sys.exit(f"The text has {len(text)} bytes, too few to train and validate on. Give at least {needed}.")
    rows = torch.frombuffer(bytearray(text), dtype=torch.uint8).unfold(0, length, length)
    rows = rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))]
    held_out = min(VALIDATION_ROWS, len(rows) // 10)
    return TensorDataset(rows[held_out:]), TensorDataset(rows[:held_out])


def positive(text):
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def parse_arguments(argv):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--text", type=Path, metavar="FILE", help="your own text (default: Python's documentation)")
    parser.add_argument("--strategy", default="deepspeed_stage_3", help="see `rankwise list` (default: %(default)s)")
    parser.add_argument("--devices", help="a count, or GPU indices as in 0,2 (default: all GPUs, or else 2 CPU ranks)")
    parser.add_argument("--precision", default="32-true", help="such as bf16-mixed (default: %(default)s)")
    parser.add_argument("--steps", type=positive, default=400, help="optimizer steps (default: %(default)s)")
    parser.add_argument("--width", type=positive, default=128, help="a multiple of 4 (default: %(default)s)")
    parser.add_argument("--layers", type=positive, default=2, help="transformer blocks (default: %(default)s)")
    parser.add_argument("--output", type=Path, default=Path("runs"), metavar="DIR", help="(default: %(default)s)")
    arguments = parser.parse_args(argv)
    if arguments.width % HEADS:
        parser.error(f"--width {arguments.width} is not a multiple of the {HEADS} attention heads")
    return arguments


def main(argv=None):
    arguments = parse_arguments(argv)
    warnings.filterwarnings("ignore", ".*LeafSpec")  # Lightning's own use of torch
    training, validation = split(read_text(arguments.text))
    lightning.seed_everything(0, verbose=False)
    on_gpus = torch.cuda.is_available()
    checkpoint = ModelCheckpoint(monitor="val_loss", filename="{step}-{val_loss:.3f}")
    trainer = rankwise.Trainer(
        strategy=arguments.strategy,
        accelerator="auto" if on_gpus or "xla" in arguments.strategy or "tpu" in arguments.strategy else "cpu",
        devices=arguments.devices or ("auto" if on_gpus or arguments.strategy.startswith("single") else 2),
        precision=arguments.precision,
        max_steps=arguments.steps,
        val_check_interval=max(1, arguments.steps // VALIDATIONS),
        check_val_every_n_epoch=None,
        num_sanity_val_steps=-1,  # so that the report starts from the untrained model
        gradient_clip_val=1.0,
        log_every_n_steps=1,
        logger=CSVLogger(arguments.output, name="language_model"),
        callbacks=[checkpoint, ReportValidation(), TrainingBar(refresh_rate=1 if os.isatty(1) else 20)],
        enable_model_summary=False,
    )
    batch_size = max(1, GLOBAL_BATCH // trainer.world_size)
    trainer.fit(
        LanguageModel(arguments.width, arguments.layers),
        DataLoader(training, batch_size, shuffle=True),
        DataLoader(validation, batch_size),
    )
    if trainer.is_global_zero:
        print(f"checkpoint: {checkpoint.best_model_path}")


if __name__ == "__main__":
    try:
        main()
    except rankwise.ConfigurationError as error:
        sys.exit(f"ConfigurationError: {error}")
