"""transformers and peft under each engine, beside one process."""

from functools import cache

import lightning.pytorch as pl
import pytest
import torch
from peft import get_peft_model_state_dict
from safetensors.torch import load_file
from torch.utils.data import DataLoader

import rankwise
from rankwise.checkpoints import storage
from rankwise.checkpoints.deferred import fetch_all
from rankwise.errors import ConfigurationError
from rankwise.launchers.spawn import preload
from tests.models.language_model import (
    NEW_TOKENS,
    STRATEGIES,
    TOKENS,
    CopiedLoRA,
    Distillation,
    FilteredLoRA,
    Job,
    LoRA,
    PrunedLoRA,
    adamw,
    continuation,
    distillation_loss,
    engine,
    llama,
    whole_weights,
    with_lora,
)
from tests.strategies.sharded_training import OneProcess, assert_same, on_ranks, own_rows

preload(__name__)


class SaveAtTheEnd(pl.Callback):
    """While the engine still has the model."""

    def __init__(self, path):
        self.path = path

    def on_train_end(self, trainer, module):
        trainer.save_checkpoint(self.path)


def lora_saved(job, module, checkpoint_format="single"):
    path = f"{job.folder}/{type(module).__name__}.ckpt"
    job.trainer(checkpoint_format, callbacks=SaveAtTheEnd(path)).fit(module, job.rows())
    saved = fetch_all(storage.read(path, weights_only=True).checkpoint["state_dict"])
    assert len(saved) == 8
    return path, saved


def lora_saved_and_resumed(job, make_module, checkpoint_format):
    path, saved = lora_saved(job, make_module(), checkpoint_format)
    module = make_module()
    job.trainer(max_epochs=2).fit(module, job.rows(), DataLoader(NEW_TOKENS), ckpt_path=path)
    texts = [module.texts] * job.ranks
    if job.ranks > 1:
        torch.distributed.all_gather_object(texts, module.texts)
    return {"saved": saved, "weights": module.state_dict(), "texts": sorted(text for own in texts for text in own)}


def distilled(job):
    module = Distillation()
    job.trainer().fit(module, job.rows())
    exported = load_file(f"{job.folder}/student/model.safetensors")
    return {"weights": module.state_dict(), "average": module.averages[0].state_dict(), "exported": exported}


def in_the_trainer(job):
    return {
        "single file": lora_saved_and_resumed(job, LoRA, "single"),
        "sharded directory": lora_saved_and_resumed(job, lambda: FilteredLoRA(reentrant=True), "sharded"),
        "entries deleted": lora_saved(job, PrunedLoRA())[1],
        "predictions": job.trainer().predict(LoRA(), DataLoader(NEW_TOKENS[:3])),
        "distillation": distilled(job),
    }


def in_a_plain_loop(strategy, folder):
    is_alone = isinstance(strategy, OneProcess)
    teacher = llama(1) if is_alone else strategy.setup(lambda: llama(1).requires_grad_(False))[0]
    model, optimizer = strategy.setup(lambda: with_lora(llama()), adamw)
    for tokens in TOKENS.split(4):
        strategy.backward(distillation_loss(model, teacher, own_rows(strategy, tokens)))
        strategy.step(optimizer, clip_norm=0.5)
    model.eval()
    texts = [continuation(model, count) for count in own_rows(strategy, NEW_TOKENS).tolist()]
    with whole_weights(strategy):
        adapters = get_peft_model_state_dict(model)
        model.save_pretrained(folder, is_main_process=strategy.rank == 0)
    if not is_alone:
        texts = [text for own in strategy.gather_objects(texts) for text in own]
    return {"adapters": adapters, "exported": load_file(f"{folder}/adapter_model.safetensors"), "texts": texts}


def in_both_loops(_, name):
    trained = in_the_trainer(Job(name))
    return trained, rankwise.connect(strategy=engine(name), accelerator="cpu", devices=2).launch(in_a_plain_loop, name)


@cache
def in_one_process():
    return in_the_trainer(Job()), in_a_plain_loop(OneProcess(), "alone")


@pytest.mark.parametrize("name", STRATEGIES)
def test_lora_checkpointing_generation_teachers_and_exports_match_one_process(name):
    for found in on_ranks("ddp", in_both_loops, name):
        assert_same(found, in_one_process(), 1e-4)


def copies_saved(_, name):
    return lora_saved(Job(name), CopiedLoRA())[1]


def test_copies_of_fsdps_shards_are_saved_whole():
    for found in on_ranks("ddp", copies_saved, "fsdp"):
        assert_same(found, in_one_process()[0]["entries deleted"], 1e-4)


def exported_without_gathering(strategy):
    model, _ = strategy.setup(llama, adamw)
    model.module.save_pretrained("export", is_main_process=strategy.rank == 0)


@pytest.mark.parametrize("name", ["fsdp", "deepspeed_stage_3"])
def test_save_pretrained_on_shards_names_whole_weights_and_writes_no_weights(name, tmp_path):
    with pytest.raises(ConfigurationError, match=r"whole_weights\(\)"):
        on_ranks(engine(name), exported_without_gathering)
    assert not list(tmp_path.rglob("*.safetensors"))
