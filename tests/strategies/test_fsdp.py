import warnings
from functools import partial
from unittest import mock

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.fsdp.wrap import CustomPolicy, ModuleWrapPolicy, size_based_auto_wrap_policy
from torch.distributed.tensor import DTensor
from torch.utils import checkpoint

import rankwise
from rankwise.collectives.rendezvous import LONGEST_SUSPENSION
from rankwise.errors import ConfigurationError
from rankwise.strategies import FSDP
from rankwise.strategies.fsdp import policies
from tests.strategies.sharded_training import (
    Block,
    Net,
    OneProcess,
    adam,
    assert_as_in_one_process,
    assert_same,
    batch,
    on_ranks,
    on_two_nodes,
    own_rows,
    seeded,
    sgd,
    train,
    trained_weights,
)


def names(modules, root):
    return [name for name, module in root.named_modules() if module in modules]


@pytest.mark.parametrize(
    "policy",
    [
        Block,
        {Block},
        [nn.ModuleList],
        ModuleWrapPolicy({Block}),
        CustomPolicy(lambda module: isinstance(module, Block)),
        lambda module: isinstance(module, Block),
        partial(size_based_auto_wrap_policy, min_num_params=80, force_leaf_modules=set()),
    ],
)
def test_each_form_of_policy(policy):
    net = Net()
    FSDP(auto_wrap_policy=policy, activation_checkpointing_policy=policy)
    assert names(policies.self_contained(policies.select(policy, net), net), net) == ["blocks.0", "blocks.1"]


def test_a_policy_with_options_for_single_modules_is_refused():
    with pytest.raises(ConfigurationError, match="sets cpu_offload"):
        policies.select(CustomPolicy(lambda module: {"cpu_offload": True}), Net())


def test_the_default_units_are_the_large_repeated_blocks():
    with torch.device("meta"):
        encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(256, 4, batch_first=True), 2)
        stages = nn.Sequential(*(nn.Sequential(nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, 512)) for _ in range(2)))
        model = nn.Sequential(nn.Embedding(9999, 256), encoder, stages, Net())
    blocks = policies.repeated_blocks(model, policies.SMALLEST_DEFAULT_UNIT)
    assert names(blocks, model) == ["1.layers.0", "1.layers.1", "2.0.0", "2.0.2", "2.1.0", "2.1.2"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"auto_wrap_policy": "Block"}, "is not a policy"),
        ({"activation_checkpointing_policy": {int}}, "is not a policy"),
        ({"cpu_offload": "yes"}, "True or False"),
        ({"shard_size": 0}, "1 or more"),
        ({"shard_size": 3}, "does not divide the job's 2 ranks"),
        ({"param_dtype": torch.bfloat16}, "contradicts precision='32-true'"),
        ({"reduce_dtype": "float32"}, "floating-point dtype"),
        ({"ignored_modules": ["head"]}, "modules or their classes"),
    ],
)
def test_bad_arguments_are_refused_before_any_launch(arguments, message):
    with pytest.raises(ConfigurationError, match=message):
        rankwise.connect(strategy=FSDP(**arguments), accelerator="cpu", devices=2)


def units_and_warnings(strategy):
    with warnings.catch_warnings(record=True) as caught:
        model, _ = train(strategy)
    units = [name for name, module in model.module.named_modules() if isinstance(module, FSDPModule)]
    return model.state_dict(), units, [str(each.message) for each in caught]


def test_tied_modules_stay_in_one_unit_whatever_the_policy_says():
    (weights, units, messages), _ = on_ranks(FSDP(auto_wrap_policy={nn.Linear, nn.Embedding}), units_and_warnings)
    assert_same(weights, trained_weights(OneProcess()))
    assert units == ["blocks.0.up", "blocks.0.down", "blocks.1.up", "blocks.1.down", "gate"]
    assert any("picks embed, head, whose parameters are tied" in message for message in messages)


def resumed_and_held(strategy, make_optimizer):
    model, optimizer = train(strategy, Net, make_optimizer, steps=2, clip_norm=0.3)
    strategy.save("half.ckpt", model=model, optimizer=optimizer)
    model, optimizer = strategy.setup(Net, make_optimizer)
    strategy.load("half.ckpt", model=model, optimizer=optimizer)
    strategy.backward(model(*batch(strategy, 2)))
    strategy.step(optimizer, clip_norm=0.3)
    return model.state_dict(), len(model.embed.weight.to_local())


@pytest.mark.parametrize(
    ("arguments", "make_optimizer", "rows"),
    [
        ({"hybrid": True, "shard_size": 2}, adam, [6, 5, 6, 5]),
        ({"shard_size": 1}, partial(adam, fused=True), [11, 11]),
        ({"cpu_offload": True, "reshard_after_forward": False}, partial(adam, foreach=True), [4, 4, 3]),
        ({"ignored_modules": [Block], "find_unused_parameters": False}, partial(adam, foreach=True), [6, 5]),
    ],
    ids=["2x2", "replicated", "offloaded", "ignored"],
)
def test_layouts_train_clip_and_resume(arguments, make_optimizer, rows):
    expected = trained_weights(OneProcess(), Net, adam, clip_norm=0.3)
    strategy = FSDP(auto_wrap_policy={Block}, **arguments)
    results = on_ranks(strategy, resumed_and_held, make_optimizer, devices=len(rows))
    assert_same([weights for weights, _ in results], [expected] * len(rows))
    assert [held for _, held in results] == rows


def gathered_in_a_block(strategy):
    model, optimizer = strategy.setup(partial(seeded, Net), sgd)
    first, second = model.blocks
    seen = []

    def look(layer, *_):
        whole = [not isinstance(block.up.weight, DTensor) for block in (first, second)]
        seen.append((whole, layer.weight.dtype))

    second.up.register_forward_hook(look)
    strategy.backward(model(*batch(strategy, 0)))
    strategy.step(optimizer)
    return model.state_dict(), seen


def test_activation_checkpointing_runs_a_block_again_with_only_that_block_gathered():
    strategy = FSDP(auto_wrap_policy={Block}, activation_checkpointing_policy=True)
    (weights, seen), _ = on_ranks(strategy, gathered_in_a_block)
    assert_same(weights, trained_weights(OneProcess(), steps=1))
    assert seen == [([False, True], torch.float32)] * 2


def test_activation_checkpointing_of_blocks_that_are_no_units():
    assert_as_in_one_process(FSDP(activation_checkpointing_policy={Block}), trained_weights)


class ByKeyword(nn.Module):
    def __init__(self):
        super().__init__()
        self.block = Block()

    def forward(self, rows):
        return self.block(hidden=rows).square().mean()


def searched_for_devices(strategy):
    model, _ = strategy.setup(ByKeyword, sgd)
    with mock.patch.object(checkpoint, "_infer_device_type", wraps=checkpoint._infer_device_type) as search:
        strategy.backward(model(torch.ones(3, 7)))
    return [tuple(each.shape) for each in search.call_args.args]


def test_torch_sees_a_recomputed_blocks_keyword_tensors_so_that_it_replays_their_devices_dropout():
    assert on_ranks(FSDP(activation_checkpointing_policy={Block}), searched_for_devices, devices=1) == [[(3, 7)]]


def one_expert_a_rank(strategy):
    model, _ = strategy.setup(Net, sgd)
    strategy.backward(model.blocks[strategy.rank].down(torch.ones(3, 5)).sum())


def test_ranks_that_run_different_units_of_one_size_are_stopped():
    with pytest.raises(ConfigurationError, match="ran different FSDP units"):
        on_ranks(FSDP(auto_wrap_policy={nn.Linear}), one_expert_a_rank)


def hybrid_node():
    strategy = rankwise.connect(strategy="hsdp", accelerator="cpu", devices=2, num_nodes=2, launcher="fork", timeout=60)
    return strategy.launch(resumed_and_held, adam)


def test_hsdp_shards_within_each_of_two_nodes():
    expected = trained_weights(OneProcess(), Net, adam, clip_norm=0.3)
    assert_same(on_two_nodes(hybrid_node), [(expected, 6)] * 2)


@pytest.mark.parametrize("param_dtype", [None, torch.bfloat16])
def test_mixed_precision_keeps_float32_masters(param_dtype):
    strategy = FSDP(auto_wrap_policy={Block}, param_dtype=param_dtype)
    (weights, seen), _ = on_ranks(strategy, gathered_in_a_block, precision="bf16-mixed")
    assert_same(weights, trained_weights(OneProcess(), steps=1), 3e-3)
    assert seen == [([False, True], param_dtype or torch.float32)]


def built_on_meta(strategy):
    on_meta = []

    def make_model():
        net = Net()
        net.recurrent = nn.GRU(3, 3)
        on_meta.extend(name for name, parameter in net.named_parameters() if parameter.is_meta)
        torch.manual_seed(strategy.rank)  # building drew numbers for the tensors that kept their memory
        return net

    return trained_weights(strategy, make_model), on_meta


def test_meta_construction_gives_the_weights_of_one_process():
    def reference():
        net = Net()
        net.recurrent = nn.GRU(3, 3)
        return net

    (weights, on_meta), _ = on_ranks(FSDP(meta_init=True, auto_wrap_policy={Block}), built_on_meta)
    assert_same(weights, trained_weights(OneProcess(), reference))
    assert on_meta == [name for name, _ in reference().named_parameters() if name != "temperature"]


def all_on_meta():
    with torch.device("meta"):
        return Net()


def initialise(module):
    if isinstance(module, Net):
        module.temperature.fill_(0.5)
        module.scale.copy_(torch.linspace(0.5, 1.5, 7))
    else:
        module.reset_parameters()


def test_a_model_that_the_user_built_on_meta_needs_an_initialiser_for_every_tensor():
    with pytest.raises(ConfigurationError, match=r"Net \(Net\) has temperature, scale on the meta device"):
        on_ranks(FSDP(), trained_weights, all_on_meta)
    weights, _ = on_ranks(FSDP(param_init_fn=initialise), trained_weights, all_on_meta)
    assert_same(weights, trained_weights(OneProcess()))


class Result:
    def __init__(self, loss):
        self.loss = loss


class Awkward(nn.Module):
    """Changes a unit's output, which is a view, in place, and hides its loss from FSDP in an object."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(3, 5), nn.ReLU(inplace=True), nn.Linear(5, 5), nn.ReLU(inplace=True))

    def forward(self, inputs):
        return Result(self.layers(inputs).square().mean())


def awkward_loop(strategy):
    model, optimizer = strategy.setup(partial(seeded, Awkward), sgd)
    inputs = own_rows(strategy, torch.randn(4, 2, 3))
    with torch.inference_mode():
        model(inputs)
    for _ in range(2):
        strategy.backward(model(inputs).loss)
        strategy.step(optimizer)
    return model.state_dict()


@pytest.mark.parametrize("policy", [None, {nn.Linear}])
def test_views_hidden_losses_and_inference_mode_before_training(policy):
    assert_as_in_one_process(FSDP(auto_wrap_policy=policy), awkward_loop)


class Peeking(Net):
    def forward(self, tokens, labels):
        return nn.functional.linear(self.embed(tokens), self.blocks[1].up.weight).square().mean()


def test_using_a_blocks_parameter_outside_it_names_the_fix():
    with pytest.raises(ConfigurationError, match="used outside the forward of the block"):
        on_ranks(FSDP(auto_wrap_policy={Block}), trained_weights, Peeking)
    assert_as_in_one_process(FSDP(auto_wrap_policy={Block}, ignored_modules=[Block]), trained_weights, Peeking)


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(11, 192, sparse=True)
        self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(192, 2, 384, 0.0, batch_first=True), 2)

    def forward(self, tokens, labels):
        pairs = torch.stack([tokens, labels], 1)
        return self.encoder(self.embed(pairs), src_key_padding_mask=pairs < 0)[..., 0].square().mean()


def encoder_loop(strategy):
    model, _ = train(strategy, Encoder, lambda model: torch.optim.SGD(model.parameters(), 0.01), steps=2)
    if not isinstance(strategy, OneProcess):
        assert all(isinstance(layer, FSDPModule) for layer in model.encoder.layers)
    with torch.no_grad():
        return model.state_dict(), model.eval()(*batch(OneProcess, 0))


def test_a_stock_transformer_with_sparse_embeddings_under_the_default_policy():
    assert_as_in_one_process("fsdp", encoder_loop)


def adafactor(model):
    return torch.optim.Adafactor(model.parameters())


def test_adafactor_which_cannot_update_a_slice_is_refused():
    with pytest.raises(ConfigurationError, match="Adafactor needs them whole"):
        on_ranks("fsdp", train, Net, adafactor)


def edit_data(strategy):
    model, _ = strategy.setup(lambda: nn.Linear(3, 5))
    before = model.state_dict()["weight"]
    model.weight.data -= 1
    with pytest.raises(ConfigurationError, match=r"weight\.data = \.\.\. would have no effect"):
        model.weight.data = model.weight.data * 2
    return before, model.state_dict()["weight"]


def test_assigning_to_data_is_refused_and_editing_it_in_place_counts():
    before, after = rankwise.connect(strategy="fsdp", accelerator="cpu", devices=2, launcher="spawn").launch(edit_data)
    assert torch.equal(after, before - 1)


def mesh_timeouts(_):
    def timeouts(strategy):
        model, _ = strategy.setup(Net)
        groups = model.embed.weight.device_mesh.get_all_groups()
        return [group._get_backend(strategy.device).options._timeout.total_seconds() for group in groups]

    connect = partial(rankwise.connect, strategy=FSDP(shard_size=1), accelerator="cpu", devices=2)
    return [connect(timeout=timeout).launch(timeouts) for timeout in (4000, 100)]


def test_the_timeout_of_each_launch_reaches_the_groups_of_the_mesh():
    for first, second in on_ranks("ddp", mesh_timeouts):
        assert all(4000 <= seconds - LONGEST_SUSPENSION < 4100 for seconds in first)
        assert all(100 <= seconds - LONGEST_SUSPENSION < 200 for seconds in second)
        assert len(first) == len(second) == 2
