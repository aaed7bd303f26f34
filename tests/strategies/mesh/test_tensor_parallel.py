"""Meshes of 1 x 2 and 2 x 2 beside one process, in both loops."""

import copy
import pickle
import runpy
from functools import cache, partial

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.strategies import ModelParallelStrategy
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, SequenceParallel, parallelize_module
from torch.utils.data import DataLoader

import rankwise
from rankwise import ConfigurationError
from rankwise.strategies import DDP, FSDP, ModelParallel
from tests.processes import ROOT
from tests.strategies.mesh.support import (
    EVALUATED,
    LAYERS,
    PLAN,
    SPLIT_LOGITS,
    TOKENS,
    Ranks,
    Task,
    Transformer,
    adam,
    alone,
    assert_close,
    assert_evaluates_as,
    loss_of,
    one_epoch,
    trainer,
)


def split(**options):
    return FSDP(**{"tensor_parallel": 2, "plan": PLAN, "auto_wrap_policy": is_block, **options})


def is_block(module):
    return hasattr(module, "attention")


def plain_loop(job, options, optimizer_options=()):
    def run(strategy):
        model, optimizer = strategy.setup(lambda: Transformer(job.rank), partial(adam, **dict(optimizer_options)))
        shards = options.get("shard_size", job.size // 2)
        assert model.blocks[0].attention.q.weight.to_local().shape == (4 // shards, 8)
        loss = one_epoch(strategy, model, optimizer)
        assert type(strategy.reduce(loss)) is torch.Tensor
        assert_close(model.state_dict(), alone(2)[0].state_dict())
        return model.module

    released = pickle.loads(pickle.dumps(job.launch(split(**options), run)))
    assert released.head.weight is released.embed.weight
    assert_close(released(EVALUATED), alone(2)[0](EVALUATED))


def in_a_trainer(job, options):
    fitted = trainer(split(**options), job.size)
    fitted.fit(task := Task(job.rank), DataLoader(TOKENS, 8 // job.size))
    assert_close(task.net.state_dict(), alone(2)[0].state_dict())
    assert_evaluates_as(fitted, task, alone(2)[0])


def checkpoints_cross_engines(job, checkpoint_format):
    path = f"{job.folder}/{checkpoint_format}.ckpt"

    def run(epoch, strategy):
        model, optimizer = strategy.setup(lambda: Transformer(epoch), adam)
        if epoch:
            strategy.load(path, model=model, optimizer=optimizer)
        one_epoch(strategy, model, optimizer)
        strategy.save(path, model=model, optimizer=optimizer)
        assert_close(model.state_dict(), alone(2 * epoch + 2)[0].state_dict())

    for epoch, strategy in enumerate([split(), DDP(find_unused_parameters=True), split()]):
        job.launch(strategy, partial(run, epoch), checkpoint_format=checkpoint_format)


def whole_weights(job):
    def run(strategy):
        model, _ = strategy.setup(Transformer, adam)
        with strategy.whole_weights():
            assert_close(copy.deepcopy(model.module)(TOKENS), Transformer()(TOKENS))
            if job.rank == 1:
                model.module.load_state_dict(Transformer(5).state_dict())
        assert_close(model(TOKENS), Transformer(5)(TOKENS))

    job.launch(split(), run)


def dropout(job, seeds_differ, options):
    def run(recompute, strategy):
        model, optimizer = strategy.setup(lambda: Transformer(dropout=0.5), adam)
        masks = {}

        def note(name, _, __, output):
            masks.setdefault(name, (output.to_local() if isinstance(output, DTensor) else output).eq(0).tolist())

        for name in ("drop", "blocks.0.drop", "blocks.0.mlp.2", "blocks.1.mlp.2"):
            model.get_submodule(f"module.{name}").register_forward_hook(partial(note, name))
        torch.manual_seed(job.rank * seeds_differ)
        logits = model(TOKENS[:4].clamp(min=1))
        strategy.backward(logits.square().mean())
        strategy.step(optimizer)
        for name, is_split in {"drop": 0, "blocks.0.drop": bool(options), "blocks.0.mlp.2": 1}.items():
            ranks = job.gather(masks[name])
            assert [ranks.index(each) for each in ranks] == [n if is_split else n // 2 * 2 for n in range(job.size)]
        assert masks["blocks.0.mlp.2"] != masks["blocks.1.mlp.2"]
        assert_close(*job.gather(logits.detach())[:2])
        assert not torch.equal(model(TOKENS[:4].clamp(min=1)), model(TOKENS[:4].clamp(min=1)))
        return model.state_dict()

    stored, recomputed = (
        job.launch(split(activation_checkpointing_policy=recompute, **options), partial(run, recompute))
        for recompute in (False, True)
    )
    assert_close(recomputed, stored)


class Noise(torch.utils.data.Dataset):
    def __len__(self):
        return 2

    def __getitem__(self, index):
        return torch.rand(3)


def random_rows(job):
    def run(strategy):
        torch.manual_seed(job.rank)
        for batch in strategy.shard(DataLoader(Noise())):
            for drawn in (batch.tolist(), torch.rand(3).tolist()):
                ranks = job.gather(drawn)
                assert [ranks.index(each) for each in ranks] == [0, 0, 2, 2][: job.size]

    job.launch(split(), run)


def mesh_and_groups(job):
    def run(size, strategy):
        mesh = strategy.mesh
        assert (mesh.shape, mesh.mesh_dim_names) == ((job.size // size, size), ("data_parallel", "tensor_parallel"))
        members = [dist.get_process_group_ranks(mesh[name].get_group()) for name in mesh.mesh_dim_names]
        assert members[0] == list(range(job.rank % size, job.size, size))
        assert members[1] == [rank for rank in range(job.size) if rank // size == job.rank // size]

    job.launch(split(), partial(run, 2))
    job.launch("ddp", partial(run, 1))


class NormOfHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.norm, self.down = nn.Linear(4, 8), nn.LayerNorm(4), nn.Linear(8, 4)

    def forward(self, x):
        return self.down(self.norm(self.up(x).unflatten(-1, (-1, 4))).flatten(1)).square().mean()


def refusals(job):
    def run(make_model, strategy):
        model, optimizer = strategy.setup(make_model, adam)
        strategy.backward(model(TOKENS[:, :4].float()))
        strategy.step(optimizer)

    pair = {"up": ColwiseParallel(), "down": RowwiseParallel()}
    for message, make_model, options in [
        ("does not divide the 3 attention heads of blocks.0.attention.q", partial(Transformer, heads=3), {}),
        ("does not divide the 3 outputs of unused", Transformer, {"plan": {"unused": ColwiseParallel()}}),
        ("'block.*.q', which matches no submodule", Transformer, {"plan": {"block.*.q": ColwiseParallel()}}),
        ("norm is a LayerNorm", Transformer, {"plan": {"norm": ColwiseParallel()}}),
        ("embed and head share a weight", Transformer, {"plan": {"head": PLAN["head"]}}),
        ("needs to know which layers to split", Transformer, {"plan": None}),
        ("splits embed, which FSDP keeps whole", Transformer, {"ignored_modules": [nn.Embedding]}),
        ("needs a Hugging Face language model", Transformer, {"loss_parallel": True}),
        ("Sequential has none", lambda: nn.Sequential(nn.Linear(4, 4)), {"plan": {"0": "colwise"}} | SEQUENCES),
        ("different gradients for norm.bias, norm.weight", NormOfHeads, {"plan": pair}),
    ]:
        with pytest.raises(ConfigurationError, match=message):
            job.launch(split(**options), partial(run, make_model))
    summed = SequenceParallel(sequence_dim=0, use_local_output=True)
    job.launch(split(plan=pair | {"norm": summed}), partial(run, NormOfHeads))


class SplitsItself(Task):
    """As Lightning's manual writes it."""

    def __init__(self, sharded, seed=0):
        super().__init__(seed)
        self.sharded = sharded

    def configure_model(self):
        if isinstance(self.net.head.weight, DTensor):
            return
        parallelize_module(self.net, self.device_mesh["tensor_parallel"], SPLIT_LOGITS)
        self.net.head.weight = self.net.embed.weight
        for module in (*self.net.blocks, self.net) if self.sharded else ():
            fully_shard(module, mesh=self.device_mesh["data_parallel"])


def lightnings_strategy(job, sharded):
    path, rows = f"{job.folder}/{sharded}.ckpt", DataLoader(TOKENS, 8 // job.size)
    stock = partial(ModelParallelStrategy, job.size // 2, 2, save_distributed_checkpoint=sharded)
    fitted = trainer(stock(), job.size)
    fitted.fit(task := SplitsItself(sharded), rows)
    assert isinstance(fitted.strategy.core, ModelParallel)
    fitted.save_checkpoint(path)
    with fitted.strategy.whole_weights():
        assert_close(task.net.state_dict(), alone(2)[0].state_dict())
        task.load_state_dict(task.state_dict())
        with pytest.raises(ConfigurationError, match="called inside whole_weights"):
            task.net(TOKENS)
    assert_evaluates_as(fitted, task, alone(2)[0])

    trainer(DDP(find_unused_parameters=True), job.size, 2).fit(
        task := Task(1), DataLoader(TOKENS, 4 // job.size), ckpt_path=path
    )
    assert_close(task.net.state_dict(), alone(4)[0].state_dict())
    (resumed := trainer(stock(), job.size, 2)).fit(task := SplitsItself(sharded, 1), rows, ckpt_path=path)
    with resumed.strategy.whole_weights():
        assert_close(task.net.state_dict(), alone(4)[0].state_dict())


def built_on_meta(job):
    def layers():
        return nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 3))

    def make_model(mesh):
        with torch.device("meta"):
            module = layers()
        parallelize_module(module, mesh["tensor_parallel"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
        torch.manual_seed(3)
        return fully_shard(module, mesh=mesh["data_parallel"])

    def run(strategy):
        model, _ = strategy.setup(lambda: make_model(strategy.mesh))
        torch.manual_seed(3)
        assert_close(model(TOKENS[:, :4].float()), layers()(TOKENS[:, :4].float()))

    job.launch(ModelParallel(tensor_parallel=2), run)


def the_example_plugin(job):
    example, path = runpy.run_path(str(ROOT / "examples/hand_split_layers.py")), f"{job.folder}/by_hand.ckpt"
    for size in (2, job.size):
        train = partial(example["train"], epochs=1, checkpoint=path, resume=size > 2)
        job.launch(example["HandSplit"](tensor_parallel=size), train)

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 8), nn.Linear(8, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for inputs, targets in [*DataLoader(example["rows"](), 32)] * 2:
        nn.functional.mse_loss(model(inputs), targets).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        optimizer.zero_grad()
    saved = torch.load(path)
    assert_close(list(saved["state_dict"].values()), list(model.state_dict().values()))
    assert_close(saved["optimizer_states"][0]["state"], optimizer.state_dict()["state"])


SEQUENCES = {"sequence_parallel": True}
PROGRAMS = {
    2: {
        "plain loop, sequences and logits split": (plain_loop, SEQUENCES | {"plan": SPLIT_LOGITS}),
        "trainer": (in_a_trainer, {"plan": LAYERS}),
        "whole weights": (whole_weights,),
        "dropout with sequences split": (dropout, True, SEQUENCES),
        "mesh and groups": (mesh_and_groups,),
        "refusals": (refusals,),
        "built on meta": (built_on_meta,),
    },
    4: {
        "single files cross engines": (checkpoints_cross_engines, "single"),
        "dropout under one seed": (dropout, False, {}),
        "random rows": (random_rows,),
        "mesh and groups": (mesh_and_groups,),
        "ModelParallelStrategy with fully_shard": (lightnings_strategy, True),
        "the example plugin": (the_example_plugin,),
    },
}
OPTIONAL = {
    "plain loop with foreach kernels": (plain_loop, {}, {"foreach": True}),
    "trainer, sequences and logits split": (in_a_trainer, SEQUENCES | {"plan": SPLIT_LOGITS}),
    "whole weights": (whole_weights,),
    "built on meta": (built_on_meta,),
    "directories cross engines": (checkpoints_cross_engines, "sharded"),
    "replicated and recomputed": (plain_loop, {"shard_size": 1, "activation_checkpointing_policy": True}),
    "offloaded, as one unit": (plain_loop, {"cpu_offload": True, "auto_wrap_policy": None}),
    "fused kernels": (plain_loop, {}, {"fused": True}),
    "ModelParallelStrategy without fully_shard": (lightnings_strategy, False),
}


@cache
def ranks(devices, optional=False):
    return Ranks(devices, OPTIONAL if optional else PROGRAMS[devices])


@pytest.mark.parametrize(("devices", "name"), [(devices, name) for devices in PROGRAMS for name in PROGRAMS[devices]])
def test_on_a_mesh(devices, name):
    ranks(devices).check(name)


@pytest.mark.optional
@pytest.mark.parametrize("name", OPTIONAL)
def test_further_options_on_four_ranks(name):
    ranks(4, optional=True).check(name)


def test_the_caller_of_a_spawn_gets_the_weights_of_a_model_that_split_itself():
    fitted = trainer(ModelParallelStrategy(), 2, launcher="spawn")

    fitted.fit(task := SplitsItself(sharded=True), DataLoader(TOKENS, 4))

    assert_close(task.net.state_dict(), alone(2)[0].state_dict())
    assert_close(loss_of(task.net, TOKENS)[0], loss_of(alone(2)[0], TOKENS)[0])


@pytest.mark.parametrize(
    ("make_strategy", "message"),
    [
        (lambda: FSDP(tensor_parallel=3), "tensor_parallel=3 does not divide the job's 4 ranks"),
        (lambda: FSDP(tensor_parallel=0), "Pass a number of ranks"),
        (lambda: FSDP(tensor_parallel=2, shard_size=4), "does not divide the job's 2 ranks"),
        (lambda: FSDP(plan=PLAN), "has no effect alone"),
        (lambda: FSDP(tensor_parallel=2, plan={"up": ColwiseParallel}), "Pass an instance"),
        (lambda: FSDP(tensor_parallel=2, plan={"up": "colwize"}), "Did you mean 'colwise'"),
        (lambda: ModelParallelStrategy(3, 2), "3 data-parallel by 2 tensor-parallel ranks does not match"),
    ],
)
def test_bad_options_are_refused_before_any_rank_starts(make_strategy, message):
    with pytest.raises(ConfigurationError, match=message):
        rankwise.Trainer(strategy=make_strategy(), accelerator="cpu", devices=4)
