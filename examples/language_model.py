"""Train a small transformer language model, by default on Python's own documentation under DeepSpeed ZeRO-3.

python examples/language_model.py
python examples/language_model.py --text book.txt --strategy fsdp --devices 4 --precision bf16-mixed
python examples/language_model.py --pretrained distilbert/distilgpt2

With --pretrained it fine-tunes that model instead, saves it for transformers, and lets it continue --prompt.
To resume an interrupted run, give the same command again. The strategy and the devices may differ.
"""

import argparse
import hashlib
import json
import math
import os
import shutil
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
VALIDATIONS = 5
SMALL_MODEL = {"steps": 400, "batch_size": 24, "learning_rate": 4e-3, "width": 128, "layers": 2}
PRETRAINED = {"steps": 30, "batch_size": 6, "learning_rate": 1e-4, "prompt": "The for statement is used to"}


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
    def __init__(self, width=128, layers=2, learning_rate=4e-3, pretrained=None):
        super().__init__()
        self.save_hyperparameters()
        self.network = None

    def configure_model(self):
        """Built here, the weights are sharded as they are made, so the model need not fit on one device."""
        if self.network is None and self.hparams.pretrained:
            from transformers import AutoModelForCausalLM

            # By default it gives the checkpoint's own dtype, in evaluation mode, and on a GPU downloads kernels.
            options = {"dtype": torch.float32, "use_kernels": False}
            self.network = AutoModelForCausalLM.from_pretrained(self.hparams.pretrained, **options).train()
        elif self.network is None:
            self.network = Transformer(self.hparams.width, self.hparams.layers)

    def forward(self, tokens):
        return self.network(tokens, use_cache=False).logits if self.hparams.pretrained else self.network(tokens)

    def loss(self, batch):
        rows = batch[0].long()
        return functional.cross_entropy(self(rows[:, :-1]).flatten(0, 1).float(), rows[:, 1:].flatten())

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


def load_tokenizer(name):
    try:
        import transformers

        config = transformers.AutoConfig.from_pretrained(name)
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    except ImportError as error:
        sys.exit(f"--pretrained needs transformers ({error}). Run: pip install transformers")
    except (OSError, ValueError) as error:
        sys.exit(f"--pretrained {name} cannot be loaded. Give a model's name on the Hub, or its folder.\n{error}")
    heads = config.architectures or ["ForCausalLM"]
    if not any(head.endswith(("ForCausalLM", "LMHeadModel")) for head in heads):
        sys.exit(f"--pretrained {name} is a {heads[0]}, which does not continue text. Try distilbert/distilgpt2.")
    return tokenizer


def split(text, tokenizer=None, batch_size=SMALL_MODEL["batch_size"]):
    """Rows of one context and the token after it: up to a random tenth to validate on, and the rest to train on."""
    tokens = list(text) if tokenizer is None else tokenizer(text.decode(), verbose=False).input_ids
    length = CONTEXT + 1
    needed = max(10, 2 * batch_size) * length
    if len(tokens) < needed:
        sys.exit(f"The text has {len(tokens)} tokens, too few to train and validate on. Give at least {needed}.")
    rows = torch.tensor(tokens, dtype=torch.int32).unfold(0, length, length)
    rows = rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))]
    held_out = min(8 * batch_size, len(rows) // 10)
    return TensorDataset(rows[held_out:]), TensorDataset(rows[:held_out])


def find_unfinished(logger, arguments, text):
    """The folder for this run's resumable checkpoints, and the newest one there if the run was interrupted before."""
    settings = [getattr(arguments, name) for name in ("pretrained", "precision", *SMALL_MODEL)]
    name = f"unfinished-{hashlib.sha256(repr(settings).encode() + text).hexdigest()[:12]}"
    newest = max(Path(logger.root_dir).glob(f"*/{name}/*.ckpt"), key=os.path.getmtime, default=None)
    return newest.parent if newest else Path(logger.log_dir, name), newest


def show_result(network, tokenizer, prompt, folder):
    """After fit the model is whole again, on the CPU, and holds nothing of the engine's."""
    network.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    print(f"for transformers: {folder}")
    inputs = tokenizer(prompt, return_tensors="pt")
    tokens = network.eval().generate(
        **inputs, max_new_tokens=40, do_sample=False, no_repeat_ngram_size=3, pad_token_id=tokenizer.eos_token_id
    )
    print(f"sample: {tokenizer.decode(tokens[0], skip_special_tokens=True)}")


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
    parser.add_argument("--pretrained", metavar="NAME", help="a causal language model on the Hub, or its folder")
    for name, kind, meaning in (
        ("steps", positive, "optimizer steps"),
        ("batch_size", positive, "rows a step, over all devices"),
        ("learning_rate", float, "AdamW's highest"),
        ("width", positive, "a multiple of 4"),
        ("layers", positive, "transformer blocks"),
        ("prompt", str, "the text to continue"),
    ):
        defaults = [f"{SMALL_MODEL[name]}"] if name in SMALL_MODEL else []
        defaults += [f"{PRETRAINED[name]!r} with --pretrained"] if name in PRETRAINED else []
        parser.add_argument(
            f"--{name.replace('_', '-')}", type=kind, help=f"{meaning} (default: {', '.join(defaults)})"
        )
    parser.add_argument("--output", type=Path, default=Path("runs"), metavar="DIR", help="(default: %(default)s)")
    arguments = parser.parse_args(argv)
    defaults = PRETRAINED if arguments.pretrained else SMALL_MODEL
    for name in SMALL_MODEL | PRETRAINED:
        if getattr(arguments, name) is None:
            setattr(arguments, name, defaults.get(name))
        elif name not in defaults:
            parser.error(f"--{name} has no meaning {'with' if arguments.pretrained else 'without'} --pretrained")
    if arguments.prompt == "" or not 0 < arguments.learning_rate < math.inf:
        parser.error("--prompt must hold some text, and --learning-rate must be above 0")
    if arguments.width and arguments.width % HEADS:
        parser.error(f"--width {arguments.width} is not a multiple of the {HEADS} attention heads")
    return arguments


def main(argv=None):
    arguments = parse_arguments(argv)
    warnings.filterwarnings("ignore", ".*LeafSpec")  # Lightning's own use of torch
    text = read_text(arguments.text)
    tokenizer = load_tokenizer(arguments.pretrained) if arguments.pretrained else None
    training, validation = split(text, tokenizer, arguments.batch_size)
    lightning.seed_everything(0, verbose=False)
    on_gpus = torch.cuda.is_available()
    logger = CSVLogger(arguments.output, name="language_model")
    unfinished, resume_from = find_unfinished(logger, arguments, text)
    best = ModelCheckpoint(
        unfinished.parent / "checkpoints",
        "{step}-{val_loss:.3f}",
        monitor="val_loss",
        save_weights_only=tokenizer is not None,
    )
    latest = ModelCheckpoint(unfinished, "{step}")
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
        default_root_dir=unfinished,  # where a job saves when it gets SIGTERM
        logger=logger,
        callbacks=[best, latest, ReportValidation(), TrainingBar(refresh_rate=1 if os.isatty(1) else 20)],
        enable_model_summary=False,
    )
    batch_size = max(1, arguments.batch_size // trainer.world_size)
    if batch_size * trainer.world_size != arguments.batch_size:
        rankwise.rank_zero_info("A step takes %d rows, so that all ranks get as many.", batch_size * trainer.world_size)
    if resume_from:
        rankwise.rank_zero_info("Resuming from %s. Delete its folder to start afresh.", resume_from)
    model = LanguageModel(arguments.width, arguments.layers, arguments.learning_rate, arguments.pretrained)
    loaders = DataLoader(training, batch_size, shuffle=True), DataLoader(validation, 4 * batch_size)
    trainer.fit(model, *loaders, ckpt_path=resume_from)
    if trainer.is_global_zero:
        print(f"checkpoint: {best.best_model_path}")
        if tokenizer is not None:
            show_result(model.network, tokenizer, arguments.prompt, unfinished.parent / "model")
        shutil.rmtree(unfinished)


if __name__ == "__main__":
    try:
        main()
    except rankwise.ConfigurationError as error:
        sys.exit(f"ConfigurationError: {error}")
