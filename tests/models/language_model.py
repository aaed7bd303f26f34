"""A tiny Llama from transformers, and the ways in which people fine-tune one."""

import copy
from contextlib import nullcontext

import lightning.pytorch as pl
import torch
from peft import LoraConfig, get_peft_model
from torch.utils.data import DataLoader
from transformers import LlamaConfig, LlamaForCausalLM
from transformers.models.llama.modeling_llama import LlamaDecoderLayer

import rankwise
from rankwise.launchers.spawn import preload
from rankwise.strategies import FSDP, DeepSpeed
from tests.flags import QUIET

preload(__name__)

TOKENS = torch.randint(1, 31, (8, 6), generator=torch.Generator().manual_seed(0))
NEW_TOKENS = torch.tensor([2, 5, 4, 1])  # a text for each, of which two ranks get two each
STRATEGIES = ["ddp", "fsdp", "deepspeed_stage_1", "deepspeed_stage_2", "deepspeed_stage_3", "ddp_sharded"]


def engine(name):
    """The defaults would leave so small a model in one piece. A scalar stays whole, as it does by default."""
    if name == "fsdp":
        return FSDP(auto_wrap_policy={LlamaDecoderLayer})
    if name == "deepspeed_stage_3":
        return DeepSpeed(config={"zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 1}})
    return name


def llama(seed=0):
    torch.manual_seed(seed)
    sizes = {"hidden_size": 12, "intermediate_size": 17, "num_hidden_layers": 2, "num_attention_heads": 2}
    tokens = {"vocab_size": 31, "pad_token_id": 0, "bos_token_id": None, "eos_token_id": None}
    return LlamaForCausalLM(LlamaConfig(**sizes, **tokens, tie_word_embeddings=True, initializer_range=0.3))


def with_lora(model, *, reentrant=False):
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    return get_peft_model(model, LoraConfig(r=3, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM"))


def adamw(model):
    return torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 0.02, eps=1e-2)


def continuation(model, count):
    prompt = TOKENS[count, None, :count]
    return model.generate(input_ids=prompt, max_new_tokens=count, do_sample=False)[0].tolist()


def distillation_loss(student, teacher, tokens):
    output = student(tokens, labels=tokens)
    with torch.no_grad():
        targets = teacher(tokens).logits.softmax(-1)
    return output.loss - (targets * output.logits.log_softmax(-1)).sum(-1).mean()


def whole_weights(strategy):
    """Stock Lightning's one process needs nothing."""
    return getattr(strategy, "whole_weights", nullcontext)()


class LoRA(pl.LightningModule):
    """Its checkpoints hold the adapters alone."""

    def __init__(self, reentrant=False):
        super().__init__()
        self.model = with_lora(llama(), reentrant=reentrant)
        self.strict_loading = False
        self.texts = []

    def training_step(self, tokens):
        return self.model(tokens, labels=tokens).loss

    def validation_step(self, count):
        text = continuation(self.model, int(count))
        self.texts.append(text)
        self.log("length", float(len(text)), sync_dist=True)

    def predict_step(self, count):
        return continuation(self.model, int(count))

    def on_save_checkpoint(self, checkpoint):
        checkpoint["state_dict"] = {name: p.data for name, p in self.named_parameters() if p.requires_grad}

    def configure_optimizers(self):
        return adamw(self)


class PrunedLoRA(LoRA):
    def on_save_checkpoint(self, checkpoint):
        for name, parameter in self.named_parameters(remove_duplicate=False):
            if not parameter.requires_grad:
                del checkpoint["state_dict"][name]


class CopiedLoRA(LoRA):
    def on_save_checkpoint(self, checkpoint):
        checkpoint["state_dict"] = {name: p.detach().clone() for name, p in self.named_parameters() if p.requires_grad}


class FilteredLoRA(LoRA):
    def on_save_checkpoint(self, checkpoint):
        checkpoint["state_dict"] = {name: value for name, value in self.state_dict().items() if "lora_" in name}


class Distillation(pl.LightningModule):
    """A frozen teacher, a learned scale that is clamped, and a moving average that is exported."""

    def __init__(self):
        super().__init__()
        self.student, self.teacher = llama(), llama(1).requires_grad_(False)
        self.scale = torch.nn.Parameter(torch.tensor([1.0]))
        self.averages = []

    def on_train_start(self):
        with whole_weights(self.trainer.strategy):
            self.teacher.load_state_dict(llama(2).state_dict())
            self.averages.append(copy.deepcopy(self.student).requires_grad_(False))

    def training_step(self, tokens):
        return distillation_loss(self.student, self.teacher, tokens) * self.scale[0]

    @torch.no_grad()
    def on_train_batch_end(self, *_):
        self.scale.clamp_(min=0.99)
        with whole_weights(self.trainer.strategy):
            for average, parameter in zip(self.averages[0].parameters(), self.student.parameters(), strict=True):
                average.lerp_(parameter, 0.3)

    def on_train_end(self):
        with whole_weights(self.trainer.strategy):
            if self.trainer.is_global_zero:
                self.student.save_pretrained(f"{self.trainer.default_root_dir}/student")

    def configure_optimizers(self):
        return adamw(self)


class Job:
    """Four rows a step: on two ranks that exist already or, without a strategy, in stock Lightning's one process."""

    def __init__(self, strategy=None):
        self.strategy, self.ranks, self.folder = strategy, 2 if strategy else 1, strategy or "alone"

    def trainer(self, checkpoint_format="single", **flags):
        flags = {"max_epochs": 1, "num_sanity_val_steps": 0, "default_root_dir": self.folder, **QUIET, **flags}
        if self.strategy is None:
            return pl.Trainer(accelerator="cpu", **flags)
        flags |= {"strategy": engine(self.strategy), "checkpoint_format": checkpoint_format}
        return rankwise.Trainer(accelerator="cpu", devices=2, **flags)

    def rows(self):
        return DataLoader(TOKENS, 4 // self.ranks)
