"""Train, save, resume, test and predict on GPUs, in both loops and both checkpoint formats, against one CPU process."""

import pytest
import torch

import rankwise
from rankwise.lightning.conformance import Task, quiet_trainer
from rankwise.testing.problem import Recipe, Reference, difference
from tests.gpu.jobs import engines, in_precision, on_every_rank

pytestmark = pytest.mark.gpu


class Predicting(Task):
    def predict_step(self, batch):
        return self.network(batch[0])


def network(recipe, seed):
    torch.manual_seed(seed)
    return recipe.network()


def in_a_trainer(flags, recipe, path):
    first = quiet_trainer(recipe, max_epochs=1, **flags)
    first.fit(Predicting(recipe, network(recipe, 0)), recipe.loader())
    first.save_checkpoint(path, weights_only=False)
    task, second = Predicting(recipe, network(recipe, 1)), quiet_trainer(recipe, max_epochs=2, **flags)
    second.fit(task, recipe.loader(), ckpt_path=path)
    (metrics,) = second.test(task, recipe.loader(), verbose=False)
    logits = torch.cat(second.predict(task, recipe.loader()))
    return {"weights": task.network.state_dict(), "loss": metrics["loss"], "logits": logits}


def in_a_plain_loop(strategy, recipe, path):
    for seed in (0, 1):
        model, optimizer = strategy.setup(lambda seed=seed: network(recipe, seed), recipe.optimizer)
        state = {"model": model, "optimizer": optimizer, "scheduler": recipe.scheduler(optimizer)}
        if path.exists():
            strategy.load(path, **state)
        for batch in strategy.shard(recipe.loader()):
            strategy.backward(model.loss(batch))
            strategy.step(optimizer)
            state["scheduler"].step()
        strategy.save(path, **state)
        rankwise.checkpoints.wait_for_saves(strategy)
    with torch.no_grad():
        batch = [column.to(strategy.device) for column in recipe.rows().tensors]
        return {"weights": model.state_dict(), "loss": model.loss(batch), "logits": model(batch[0])}


def differences(flags, options, folder):
    recipe = Recipe(replicas=flags["devices"], batch_size=3, adam=True)
    reference = Reference(recipe, network(recipe, 0).state_dict()).epoch().epoch()
    logits = reference.network(recipe.rows().tensors[0])
    expected = {"weights": reference.weights(), "loss": reference.mean_loss(), "logits": logits}
    flags = {**flags, **options}
    found = {
        "trainer": in_a_trainer(flags, recipe, folder / "trainer.ckpt"),
        "plain": rankwise.connect(**flags).launch(in_a_plain_loop, recipe, folder / "plain.ckpt"),
    }
    return {f"{loop} {key}": difference(found[loop][key], expected[key]) for loop in found for key in expected}


def assert_as_one_process(name, precision, checkpoint_format, folder, tolerance, devices=None):
    options = {**in_precision(name, precision), "checkpoint_format": checkpoint_format}

    found = on_every_rank(differences, options, folder, devices=devices)

    assert max(found.values()) < tolerance, found
    assert {(folder / f"{loop}.ckpt").is_dir() for loop in ("trainer", "plain")} == {checkpoint_format == "sharded"}


@pytest.mark.parametrize("devices", [1, pytest.param(2, marks=pytest.mark.cards(2))])
@pytest.mark.parametrize(
    "name",
    engines(
        "ddp", "ddp_sharded", "deepspeed_stage_2", "deepspeed_stage_3", "fsdp", short=["deepspeed_stage_3", "fsdp"]
    ),
)
def test_in_float32_through_a_sharded_checkpoint(name, devices, tmp_path):
    assert_as_one_process(name, "32-true", "sharded", tmp_path, 1e-4, devices)


@pytest.mark.parametrize("name", engines("ddp", "ddp_sharded", "deepspeed_stage_2", "deepspeed_stage_3", "fsdp"))
def test_in_mixed_precision_through_a_single_file(name, tmp_path):
    assert_as_one_process(name, "16-mixed", "single", tmp_path, 3e-2)
