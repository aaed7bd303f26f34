"""From from_pretrained to the export, whole weights are in files and not in a rank's own memory."""

import copy
import json
import os
import sys
from pathlib import Path
from unittest import mock

import lightning.pytorch as pl
import pytest
import torch
from peft import LoraConfig, PeftModel, PromptEncoderConfig, get_peft_model
from safetensors.torch import load_file
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader
from transformers import LlamaConfig, LlamaForCausalLM

import rankwise
from rankwise import CheckpointError, ConfigurationError
from rankwise.checkpoints import storage
from rankwise.launchers.spawn import preload
from rankwise.strategies import FSDP, ModelParallel
from tests.checkpoints.runs import connect, flip_a_bit
from tests.checkpoints.test_mapped_weights import backing
from tests.flags import QUIET
from tests.models.language_model import TOKENS, adamw, engine, llama

preload(__name__)
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="elsewhere the weights are copied")
each_engine = pytest.mark.parametrize("name", ["fsdp", "deepspeed_stage_3"])


@pytest.fixture
def hub():
    torch.manual_seed(0)
    sizes = {"hidden_size": 192, "intermediate_size": 257, "num_hidden_layers": 2, "num_attention_heads": 2}
    LlamaForCausalLM(LlamaConfig(vocab_size=201, tie_word_embeddings=True, **sizes)).bfloat16().save_pretrained("hub")


def files_of(tensors):
    """Each matrix must be in a file, with no page of its own."""
    inodes, own_kilobytes = zip(*(backing(each) for each in tensors if each.ndim > 1), strict=True)
    assert all(inodes)
    assert not any(own_kilobytes)
    return inodes


class FineTuning(pl.LightningModule):
    def configure_model(self):
        if not hasattr(self, "net"):
            self.net = LlamaForCausalLM.from_pretrained("hub", dtype=torch.float32).train()

    def training_step(self, tokens):
        return self.net(tokens, labels=tokens).loss

    def test_step(self, tokens):
        self.log("loss", self.training_step(tokens), sync_dist=True, batch_size=len(tokens))

    def configure_optimizers(self):
        return adamw(self)


class Watched(FineTuning):
    def configure_model(self):
        super().configure_model()
        ranks = self.trainer.strategy.core.gather_objects(files_of(self.parameters()))
        assert ranks[0] == ranks[1]

    def on_save_checkpoint(self, checkpoint):
        checkpoint["note"] = torch.arange(3)
        if self.global_rank == 0:
            files_of(tensors_of(checkpoint))

    def on_load_checkpoint(self, checkpoint):
        assert set(files_of(tensors_of(checkpoint))) == {os.stat("last.ckpt").st_ino}
        assert backing(checkpoint["note"])[0] == 0

    def on_train_end(self):
        self.trainer.strategy.save_pretrained("during", max_shard_size="1MB")
        self.trainer.save_checkpoint("last.ckpt")


def tensors_of(checkpoint):
    moments = checkpoint["optimizer_states"][0]["state"].values()
    return [*checkpoint["state_dict"].values(), *(each for own in moments for each in own.values())]


def fit_resume_test_and_export(_, name):
    flags = {"strategy": name, "accelerator": "cpu", "devices": 2, **QUIET}
    rankwise.Trainer(max_epochs=1, **flags).fit(Watched(), DataLoader(TOKENS, 2))
    trainer, module = rankwise.Trainer(max_epochs=2, **flags), Watched()
    trainer.fit(module, DataLoader(TOKENS, 2), ckpt_path="last.ckpt")
    state = trainer.optimizers[0].state
    files_of(each for own in state.values() for each in own.values())
    moments = [state[each]["exp_avg"].clone() for each in module.parameters()]
    loss = trainer.test(module, DataLoader(TOKENS, 2), verbose=False)[0]["loss"]
    trainer.strategy.save_pretrained("after")

    if trainer.is_global_zero:
        Path("bad.ckpt").write_bytes(Path("last.ckpt").read_bytes())
        flip_a_bit("bad.ckpt", module.net.lm_head.weight.detach())
    trainer.strategy.barrier()
    with pytest.raises(CheckpointError, match=r"damaged.*state_dict.net.model.embed_tokens.weight"):
        rankwise.Trainer(max_epochs=3, **flags).fit(FineTuning(), DataLoader(TOKENS, 2), ckpt_path="bad.ckpt")
    return loss, moments


@each_engine
def test_a_trainer_goes_from_the_hub_to_an_export_as_one_process_does(name, hub):
    loss, moments = connect("ddp", 2).launch(fit_resume_test_and_export, name)
    expected = LlamaForCausalLM.from_pretrained("hub", dtype=torch.float32)
    optimizer = adamw(expected)
    for tokens in 2 * TOKENS.split(4):
        optimizer.zero_grad()
        expected(tokens, labels=tokens).loss.backward()
        optimizer.step()
    assert loss == pytest.approx(expected(TOKENS, labels=TOKENS).loss.item(), abs=1e-4)
    torch.testing.assert_close(moments, [optimizer.state[each]["exp_avg"] for each in expected.parameters()])
    for folder in ("during", "after"):
        exported = LlamaForCausalLM.from_pretrained(folder)
        torch.testing.assert_close(exported.state_dict(), expected.state_dict())
        assert exported.lm_head.weight is exported.model.embed_tokens.weight
    assert Path("during/model.safetensors.index.json").exists()


def adapted(kind):
    torch.manual_seed(1)
    lora = LoraConfig(r=3, target_modules=["q_proj"], modules_to_save=["norm"], task_type="CAUSAL_LM")
    prompt = PromptEncoderConfig(num_virtual_tokens=2, encoder_hidden_size=5, task_type="CAUSAL_LM")
    return get_peft_model(llama(), lora if kind == "lora" else prompt)


def export_adapters(strategy):
    gathered = {}
    for kind in ("lora", "prompt"):
        model, optimizer = strategy.setup(lambda kind=kind: adapted(kind), adamw)
        for _ in range(2):  # training goes on after an export
            strategy.backward(model(TOKENS, labels=TOKENS).loss)
            strategy.step(optimizer)
            with mock.patch.object(strategy.state, "read_weight", wraps=strategy.state.read_weight) as read:
                strategy.save_pretrained(kind)
        gathered[kind] = read.call_count
        with strategy.whole_weights():
            strategy.save_pretrained(f"{kind}-shown", model)
            if strategy.rank == 0:
                model.save_pretrained(f"{kind}-whole")
        strategy.detach()
    return gathered


@each_engine
def test_an_adapter_is_exported_without_gathering_its_base(name):
    gathered = connect(engine(name), 2).launch(export_adapters)
    for kind in ("lora", "prompt"):
        found, shown, expected = (
            load_file(f"{kind}{end}/adapter_model.safetensors") for end in ("", "-shown", "-whole")
        )
        torch.testing.assert_close([found, shown], [expected, expected], atol=0, rtol=0)
        assert PeftModel.from_pretrained(llama(), kind).peft_config["default"].task_type == "CAUSAL_LM"
    assert gathered["lora"] <= len(load_file("lora/adapter_model.safetensors")) + 1


def export_beside_others(strategy):
    with pytest.raises(ConfigurationError, match="has set up no model"):
        strategy.save_pretrained("export")
    pair, _ = strategy.setup(
        lambda: nn.ModuleDict({"teacher": llama(1).requires_grad_(False), "student": llama()}), adamw
    )
    strategy.save_pretrained("export", max_shard_size="2KB")
    strategy.save_pretrained("export")
    with mock.patch("transformers.modeling_utils.safe_save_file", side_effect=OSError("full")):  # noqa: SIM117
        with pytest.raises(CheckpointError, match=r"'export'.*full"):
            strategy.save_pretrained("export", pair.module["teacher"])
    with pytest.raises(CheckpointError, match="local folder"):
        strategy.save_pretrained("export/config.json")
    strategy.detach()
    pair.requires_grad_(True)
    with pytest.raises(ConfigurationError, match=r"found ModuleDict.teacher, ModuleDict.student"):
        strategy.save_pretrained("export")


def test_an_export_replaces_the_last_one_only_when_whole_and_has_the_master_weights():
    connect(engine("deepspeed_stage_3"), 2, precision="bf16-mixed").launch(export_beside_others)
    assert sorted(os.listdir("export")) == ["config.json", "generation_config.json", "model.safetensors"]
    assert json.loads(Path("export/config.json").read_text())["architectures"] == ["LlamaForCausalLM"]
    exported = LlamaForCausalLM.from_pretrained("export")
    torch.testing.assert_close(exported.state_dict(), llama().state_dict(), atol=0, rtol=0)


def export_after_release(strategy):
    strategy.setup(lambda: fully_shard(llama(), mesh=strategy.mesh["data_parallel"]), adamw)
    strategy.detach()
    strategy.save_pretrained("export")


def test_a_model_that_split_itself_is_exported_after_training():
    connect(ModelParallel(data_parallel=2), 2).launch(export_after_release)
    exported = LlamaForCausalLM.from_pretrained("export")
    assert exported.config.architectures == ["LlamaForCausalLM"]
    torch.testing.assert_close(exported.state_dict(), llama().state_dict(), atol=0, rtol=0)


def from_scratch():
    torch.manual_seed(0)
    values = torch.empty(256, 256)
    first = nn.Linear(256, 256)
    model = nn.Sequential(first, copy.deepcopy(first), nn.Linear(256, 256))
    model[2].weight = nn.Parameter(values)
    values.fill_(0.01)
    nn.init.normal_(model[1].weight)
    return model


def build_and_load(strategy):
    def watched():
        model = from_scratch()
        files_of([model[0].weight, model[1].weight])
        return model

    model, _ = strategy.setup(watched)
    torch.testing.assert_close(model.state_dict(), from_scratch().state_dict(), atol=0, rtol=0)

    def converted():
        model = LlamaForCausalLM.from_pretrained("hub").float()
        files_of(model.parameters())
        return model

    model, _ = strategy.setup(converted)
    expected = LlamaForCausalLM.from_pretrained("hub", dtype=torch.float32).state_dict()
    torch.testing.assert_close(model.state_dict(), expected, atol=0, rtol=0)

    strategy.save("memory://run/last.ckpt", model=model)  # storage that cannot be mapped
    if strategy.rank == 0:
        loaded = storage.read("memory://run/last.ckpt", weights_only=True, mapped=True).checkpoint["state_dict"]
        files_of(loaded.values())
        torch.testing.assert_close(loaded, expected, atol=0, rtol=0)


def test_new_and_converted_weights_wait_for_fsdp_in_files(hub):
    connect("fsdp", 2).launch(build_and_load)


def test_meta_init_keeps_pretrained_weights(hub):
    def load(strategy):
        return strategy.setup(lambda: LlamaForCausalLM.from_pretrained("hub"))[0].state_dict()

    found = rankwise.connect(strategy=FSDP(meta_init=True), accelerator="cpu", devices=1).launch(load)
    torch.testing.assert_close(found, LlamaForCausalLM.from_pretrained("hub").state_dict(), atol=0, rtol=0)


def wide():
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(10)))


def step_with_default_buffers(strategy):
    model, optimizer = strategy.setup(wide, adamw)
    calls, whole = [], []
    hook = model[9].register_forward_hook(lambda *_: whole.append(sum(p.numel() > 1024 for p in model.parameters())))
    for step in range(3):
        if step == 2:
            assert len(strategy.wrapper.optimizer.fp16_groups) > 1
            optimizer.register_step_post_hook(lambda own, *_: calls.append(len(own.state)))
            hook.remove()
        strategy.backward(model(torch.ones(1, 1024)).sum())
        strategy.step(optimizer)
    assert calls == [20]
    assert max(whole) <= 6
    return model(torch.ones(1, 1024)).detach()


@pytest.mark.optional
def test_zeros_default_buffers_hold_a_few_layers_and_a_hook_still_sees_one_whole_step():
    expected = wide()
    optimizer = adamw(expected)
    for _ in range(3):
        optimizer.zero_grad()
        expected(torch.ones(1, 1024)).sum().backward()
        optimizer.step()
    found = connect("deepspeed_stage_3", 2).launch(step_with_default_buffers)
    torch.testing.assert_close(found, expected(torch.ones(1, 1024)), atol=1e-3, rtol=1e-3)
