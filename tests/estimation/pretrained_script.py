"""A stock Lightning script for eight GPUs, whose model is a folder."""

import sys

import lightning
import torch
import torchmetrics
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM


class FineTuning(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.network = AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=torch.float32).train()
        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=self.network.config.vocab_size)

    def training_step(self, tokens):
        output = self.network(tokens, attention_mask=tokens > 0, labels=tokens, use_cache=False)
        self.log("accuracy", self.accuracy(output.logits.argmax(-1), tokens))
        print(f"{output.loss:.2f}", output.loss.item())
        return output.loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


trainer = lightning.Trainer(accelerator="gpu", devices=8, strategy="fsdp", precision="bf16-mixed", gradient_clip_val=1)
trainer.fit(FineTuning(), DataLoader(torch.randint(100, (64, 32)), 2, shuffle=True, num_workers=1))
