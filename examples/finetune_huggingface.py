"""Fine-tune a Hugging Face language model under DeepSpeed ZeRO-3, and save it for plain transformers.

pip install transformers
python examples/finetune_huggingface.py --text book.txt --steps 200

Afterwards, with neither rankwise nor DeepSpeed: transformers.pipeline("text-generation", "runs/finetuned")
"""

import argparse
import sys
from pathlib import Path
from pydoc_data.topics import topics

import lightning
import torch
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer

import rankwise


class FineTuning(lightning.LightningModule):
    def __init__(self, name, learning_rate=1e-4):
        super().__init__()
        self.save_hyperparameters()
        self.network = None

    def configure_model(self):
        if self.network is None:
            # from_pretrained gives the checkpoint's own dtype, in evaluation mode.
            self.network = AutoModelForCausalLM.from_pretrained(self.hparams.name, dtype=torch.float32).train()

    def training_step(self, tokens):
        loss = self.network(tokens, labels=tokens, use_cache=False).loss
        self.log("loss", loss, prog_bar=True, sync_dist=True)
        return loss

    def configure_optimizers(self):
        matrices = [parameter for parameter in self.parameters() if parameter.ndim > 1]
        vectors = [parameter for parameter in self.parameters() if parameter.ndim <= 1]
        groups = [{"params": matrices, "weight_decay": 0.01}, {"params": vectors, "weight_decay": 0.0}]
        return torch.optim.AdamW(groups, self.hparams.learning_rate)


def read_text(path):
    try:
        return path.read_text(encoding="utf-8-sig") if path else "\n".join(topics[name] for name in sorted(topics))
    except (OSError, UnicodeDecodeError) as error:
        sys.exit(f"--text {path} cannot be read: {error}. Give the path of a UTF-8 text file.")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on the Hub, or a folder")
    parser.add_argument("--text", type=Path, metavar="FILE", help="UTF-8 text (default: Python's documentation)")
    parser.add_argument("--strategy", default="deepspeed_stage_3")
    parser.add_argument("--devices", default="auto" if torch.cuda.is_available() else "2")
    parser.add_argument("--precision", default="32-true")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--context", type=int, default=64, help="tokens a row")
    parser.add_argument("--batch-size", type=int, default=2, help="rows a rank")
    parser.add_argument("--output", type=Path, default=Path("runs/finetuned"), metavar="DIR")
    arguments = parser.parse_args()
    if min(arguments.steps, arguments.context - 1, arguments.batch_size) < 1:
        parser.error("--steps and --batch-size must be at least 1, and --context at least 2")

    trainer = rankwise.Trainer(
        strategy=arguments.strategy,
        devices=arguments.devices,
        precision=arguments.precision,
        max_steps=arguments.steps,
        gradient_clip_val=1.0,
        logger=False,
        enable_checkpointing=False,
    )
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    tokens = torch.tensor(tokenizer(read_text(arguments.text), verbose=False).input_ids)
    if len(tokens) < arguments.context:
        sys.exit(f"The text has {len(tokens)} tokens, fewer than --context {arguments.context}. Give a longer one.")
    rows = tokens.unfold(0, arguments.context, arguments.context)

    lightning.seed_everything(0, verbose=False)
    module = FineTuning(arguments.model)
    trainer.fit(module, DataLoader(rows, arguments.batch_size, shuffle=True))

    trainer.strategy.save_pretrained(arguments.output)
    if trainer.is_global_zero:
        tokenizer.save_pretrained(arguments.output)
        print(f"saved: {arguments.output.resolve()}")


if __name__ == "__main__":
    try:
        main()
    except rankwise.ConfigurationError as error:
        sys.exit(f"ConfigurationError: {error}")
