"""Hugging Face models, split by their own plans, beside one process."""

from functools import cache

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch.distributed.tensor import DTensor
from torch.utils.data import DataLoader
from transformers import AutoConfig, AutoModelForCausalLM

from rankwise import ConfigurationError
from rankwise.launchers.spawn import preload
from rankwise.strategies import FSDP
from tests.strategies.mesh.support import TOKENS, VOCABULARY, Ranks, adam, assert_close

preload(__name__)

SIZES = {"hidden_size": 16, "intermediate_size": 12, "num_hidden_layers": 2, "head_dim": 4, "vocab_size": VOCABULARY}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "pad_token_id": 0, "initializer_range": 0.2}
GREEDY = {"max_new_tokens": 3, "min_new_tokens": 3, "do_sample": False}


def build(kind, lora=False, **config):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **SIZES | config))
    return (
        get_peft_model(model, LoraConfig(r=3, target_modules="all-linear", init_lora_weights=False)) if lora else model
    )


def trains_and_generates(job, kind, config, options):
    optimizer = adam(expected := build(kind, **config))
    for tokens in TOKENS[:, :5].chunk(2):
        expected(input_ids=tokens, labels=tokens).loss.backward()
        torch.nn.utils.clip_grad_norm_(expected.parameters(), 0.5)
        optimizer.step()
        optimizer.zero_grad()

    def run(strategy):
        model, optimizer = strategy.setup(lambda: build(kind, **config), adam)
        last = next(each for name, each in model.named_parameters() if "o_proj" in name and "weight" in name)
        assert last.to_local().numel() == last.numel() // job.size
        for tokens in strategy.shard(DataLoader(TOKENS[:, :5], 16 // job.size)):
            outputs = model(input_ids=tokens, labels=tokens)
            assert isinstance(outputs.logits, DTensor) == ("loss_parallel" in options)
            strategy.backward(outputs.loss)
            strategy.step(optimizer, clip_norm=0.5)
        assert_close(model.state_dict(), expected.state_dict())
        assert torch.equal(*(each.generate(input_ids=TOKENS[:2], **GREEDY) for each in (model, expected)))

    job.launch(FSDP(tensor_parallel=2, auto_wrap_policy=lambda each: hasattr(each, "mlp"), **options), run)


def refuses_one_key_value_head(job):
    with pytest.raises(ConfigurationError, match=r"the 1 attention heads of model.layers.0.self_attn.k_proj"):
        job.launch(FSDP(tensor_parallel=2), lambda it: it.setup(lambda: build("llama", num_key_value_heads=1)))


EVERYTHING = {"sequence_parallel": True, "loss_parallel": True, "activation_checkpointing_policy": True}
PROGRAMS = {
    "llama with lora": (trains_and_generates, "llama", {"lora": True}, {}),
    "qwen3, tied, with every option": (trains_and_generates, "qwen3", {"tie_word_embeddings": True}, EVERYTHING),
    "heads that do not divide": (refuses_one_key_value_head,),
}
FAMILIES = {
    **{kind: (trains_and_generates, kind, {}, {"sequence_parallel": True}) for kind in ("gemma2", "olmo2", "phi3")},
    **{kind: (trains_and_generates, kind, {}, {}) for kind in ("llama", "mixtral")},
    "lora with sequences split": (trains_and_generates, "llama", {"lora": True}, {"sequence_parallel": True}),
}


@cache
def ranks(optional):
    return Ranks(4, FAMILIES) if optional else Ranks(2, PROGRAMS)


@pytest.mark.parametrize("name", PROGRAMS)
def test_on_two_ranks(name):
    ranks(optional=False).check(name)


@pytest.mark.optional
@pytest.mark.parametrize("name", FAMILIES)
def test_other_families_on_four_ranks(name):
    ranks(optional=True).check(name)
