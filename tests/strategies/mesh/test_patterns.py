"""What else programs do on a mesh of 2 x 2, beside one process."""

from functools import cache, partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    PrepareModuleInput,
    RowwiseParallel,
    SequenceParallel,
    loss_parallel,
    parallelize_module,
)
from torch.utils.data import DataLoader

from rankwise import ConfigurationError
from rankwise.strategies import FSDP, ModelParallel
from tests.strategies.mesh.support import (
    EVALUATED,
    LAYERS,
    LIMIT,
    PLAN,
    SPLIT_LOGITS,
    TOKENS,
    Ranks,
    Task,
    Transformer,
    adam,
    alone,
    assert_close,
    loss_of,
    one_epoch,
    trainer,
)

pytestmark = pytest.mark.optional

GATHERED = PrepareModuleInput(input_layouts=Shard(1), desired_input_layouts=Replicate())
AS_TORCHTITAN = LAYERS | {
    "embed": RowwiseParallel(input_layouts=Replicate(), output_layouts=Shard(1)),
    **dict.fromkeys(("blocks.*.first", "blocks.*.second", "norm"), SequenceParallel()),
    **dict.fromkeys(("blocks.*.attention", "blocks.*.mlp"), GATHERED),
    **dict.fromkeys(("blocks.*.attention.out", "blocks.*.mlp.3"), RowwiseParallel(output_layouts=Shard(1))),
    "head": ColwiseParallel(input_layouts=Shard(1), output_layouts=Replicate()),
}


def two_steps(job, strategy, make_model, loss_of, inputs, *, prepare=lambda model, strategy: model, **flags):
    def train(model, optimizer, batches, backward, step):
        for batch in batches:
            backward(loss_of(model, batch))
            step(optimizer)
            optimizer.zero_grad()
        return model.state_dict()

    def run(strategy):
        model, optimizer = strategy.setup(lambda: prepare(make_model(), strategy), adam)
        return train(model, optimizer, strategy.shard(DataLoader(inputs, 4)), strategy.backward, strategy.step)

    model = make_model()
    expected = train(model, adam(model), inputs.chunk(2), torch.Tensor.backward, lambda optimizer: optimizer.step())
    assert_close(job.launch(strategy, run, **flags), expected)


def squares(model, batch):
    return model(batch).square().mean()


def a_plan_that_splits_sequences_itself(job):
    two_steps(job, FSDP(tensor_parallel=2, plan=AS_TORCHTITAN, sequence_parallel=True), Transformer, squares, TOKENS)


def a_model_that_splits_sequences_itself(job):
    def prepare(model, strategy):
        parallelize_module(model, strategy.mesh["tensor_parallel"], AS_TORCHTITAN)
        model.head.weight = model.embed.weight
        for block in model.blocks:
            block.second.bias.requires_grad_(False)
        fully_shard(model.blocks[0], mesh=strategy.mesh["data_parallel"])
        return model

    two_steps(job, ModelParallel(tensor_parallel=2), Transformer, squares, TOKENS, prepare=prepare)


class FlatBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.RMSNorm(8), nn.LayerNorm(8)
        self.q, self.k, self.v, self.out, self.up, self.down = (nn.Linear(8, 8) for _ in range(6))

    def forward(self, x):
        batch, length, _ = x.shape
        normed = self.first(x)
        q, k, v = (each(normed).view(batch, length, -1, 4).transpose(1, 2) for each in (self.q, self.k, self.v))
        x = x + self.out(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).reshape(batch, length, -1))
        return x + self.down(self.up(self.second(x)).relu())


def blocks_without_submodules(job):
    def make_model(blocks):
        torch.manual_seed(0)
        return nn.Sequential(nn.Embedding(13, 8), *(FlatBlock() for _ in range(blocks)), nn.Linear(8, 2))

    mlp = {"*.up": "colwise", "*.down": "rowwise"}
    for blocks, plan in ((1, mlp), (2, mlp | {"*.[qkv]": "colwise", "*.out": "rowwise"})):
        strategy = FSDP(tensor_parallel=2, plan=plan, sequence_parallel=True)
        two_steps(job, strategy, partial(make_model, blocks), squares, TOKENS[:, :5])


def built_without_weights(job):
    def make_model():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(6, 10), nn.Tanh(), nn.Linear(10, 3))

    def run(strategy):
        model, _ = strategy.setup(make_model)
        (whole := make_model()).load_state_dict(model.state_dict())
        assert_close(model(TOKENS.float()), whole(TOKENS.float()))
        assert len(whole[0].weight.unique(dim=0)) == 10

    job.launch(FSDP(tensor_parallel=2, plan={"0": "colwise", "2": "rowwise"}, meta_init=True), run)


def torchs_context_and_its_absence(job):
    def run(strategy):
        model, optimizer = strategy.setup(Transformer, adam)
        for tokens in strategy.shard(DataLoader(TOKENS, 4)):
            labels = tokens[:, 1:].masked_fill(tokens[:, 1:] < 4, -100).flatten()
            with loss_parallel():
                loss = F.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), labels)
                strategy.backward(loss, mean_over=(labels != -100).sum())
            strategy.step(optimizer, clip_norm=LIMIT)
        assert_close(model.state_dict(), alone(2)[0].state_dict())
        F.cross_entropy(model(TOKENS).flatten(0, 1), TOKENS.flatten())

    with pytest.raises(ConfigurationError, match="The logits are split"):
        job.launch(FSDP(tensor_parallel=2, plan=SPLIT_LOGITS), run)


def torchs_clipping(job):
    def run(strategy):
        model, _ = strategy.setup(Transformer, adam)
        strategy.backward(loss_of(model, TOKENS)[0])
        nn.utils.clip_grad_norm_(model.parameters(), LIMIT)

    with pytest.raises(ConfigurationError, match=r"Clip with strategy\.step"):
        job.launch(FSDP(tensor_parallel=2, plan=PLAN), run)


def mixed_precision(job):
    def run(strategy):
        model, optimizer = strategy.setup(Transformer, adam)
        one_epoch(strategy, model, optimizer)
        torch.testing.assert_close(model.state_dict(), alone(2)[0].state_dict(), atol=0.02, rtol=0)

    strategy = FSDP(tensor_parallel=2, plan=SPLIT_LOGITS, sequence_parallel=True, param_dtype=torch.bfloat16)
    job.launch(strategy, run, precision="bf16-mixed")


def a_skipped_batch_and_a_further_model(job):
    def run(strategy):
        model, optimizer = strategy.setup(Transformer, adam)
        further, _ = strategy.setup(lambda: nn.Linear(6, 1))
        for tokens in TOKENS.chunk(2):
            loss, count = loss_of(model, tokens)
            is_skipped = strategy.data_replica[0]
            strategy.backward(loss * torch.nan if is_skipped else loss, mean_over=0 if is_skipped else count)
            strategy.step(optimizer, clip_norm=LIMIT)
        assert_close(model.state_dict(), alone(2)[0].state_dict())
        assert_close(*job.gather(further(TOKENS.float()).detach())[::3])

    job.launch(FSDP(tensor_parallel=2, plan=SPLIT_LOGITS), run)


class Manual(Task):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, tokens):
        loss, count = loss_of(self.net, tokens)
        self.manual_backward(loss, mean_over=count)
        self.clip_gradients(self.optimizers(), LIMIT)
        self.optimizers().step()
        self.optimizers().zero_grad()


def manual_optimization(job):
    strategy = FSDP(tensor_parallel=2, plan=SPLIT_LOGITS)
    fitted = trainer(strategy, job.size, accumulate_grad_batches=1, gradient_clip_val=None)
    fitted.fit(task := Manual(), DataLoader(TOKENS, 4))
    assert_close(task.net.state_dict(), alone(2)[0].state_dict())


class Watching(Task):
    validation_step = Task.test_step

    def on_before_optimizer_step(self, optimizer):
        if not self.global_step:
            loss_of(expected := Transformer(), TOKENS[:8])[0].backward()
            assert_close(*([each.grad for each in net.parameters()] for net in (self.net, expected)))


class WatchingItself(Watching):
    def configure_model(self):
        parallelize_module(self.net, self.device_mesh["tensor_parallel"], LAYERS)
        fully_shard(self.net, mesh=self.device_mesh["data_parallel"])


def global_batch_hooks_and_validation(job, make_strategy, make_task):
    fitted = trainer(make_strategy(), job.size, accumulate_grad_batches=1, global_batch_size=8, val_check_interval=2)
    fitted.fit(task := make_task(), DataLoader(TOKENS, 3), DataLoader(EVALUATED, 2))
    with fitted.strategy.whole_weights():
        assert_close(task.net.state_dict(), alone(2)[0].state_dict())
    assert_close(fitted.callback_metrics["loss"], loss_of(alone(2)[0], EVALUATED)[0].detach())
    assert fitted.callback_metrics["rows"] == 7


def dropout_resumes_exactly(job):
    def run(resumes, strategy):
        model, optimizer = strategy.setup(lambda: Transformer(dropout=0.3), adam)
        if resumes:
            strategy.load(f"{job.folder}/dropout.ckpt", model=model, optimizer=optimizer)
        else:
            one_epoch(strategy, model, optimizer)
            strategy.save(f"{job.folder}/dropout.ckpt", model=model, optimizer=optimizer)
        one_epoch(strategy, model, optimizer)
        return model.state_dict()

    assert_close(*(job.launch(FSDP(tensor_parallel=2, plan=PLAN), partial(run, each)) for each in (False, True)))


PROGRAMS = {
    program.__name__: (program,)
    for program in (
        *(a_plan_that_splits_sequences_itself, a_model_that_splits_sequences_itself, blocks_without_submodules),
        *(built_without_weights, torchs_context_and_its_absence, torchs_clipping, mixed_precision),
        *(a_skipped_batch_and_a_further_model, manual_optimization, dropout_resumes_exactly),
    )
} | {
    "hooks under FSDP": (global_batch_hooks_and_validation, partial(FSDP, tensor_parallel=2, plan=PLAN), Watching),
    "hooks in a model that splits itself": (
        global_batch_hooks_and_validation,
        partial(ModelParallel, data_parallel=2),
        WatchingItself,
    ),
}


@cache
def ranks():
    return Ranks(4, PROGRAMS)


@pytest.mark.parametrize("name", PROGRAMS)
def test_on_four_ranks(name):
    ranks().check(name)
