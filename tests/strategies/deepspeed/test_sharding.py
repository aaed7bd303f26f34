"""What each stage shards, and that building in shards gives the model that one process builds."""

import copy
import pickle

import pytest
import torch
from torch import nn

import rankwise
from tests.strategies.deepspeed.support import (
    STAGES,
    PlainTorch,
    adam,
    assert_all_close,
    batch,
    connect,
    make_net,
    on_ranks,
    outcome,
    train,
    under_each,
)

WIDTH, LAYERS = 60, 4
ELEMENTS = LAYERS * WIDTH * WIDTH


def tower():
    return nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(LAYERS)))


def stored(tensors):
    """Elements of float32 storage, each counted once."""
    return sum({each.untyped_storage().data_ptr(): each.untyped_storage().nbytes() // 4 for each in tensors}.values())


def elements_held(strategy):
    model, optimizer = strategy.setup(tower, adam)
    parameters, held = list(model.parameters()), {}

    moments = []
    optimizer.register_step_post_hook(lambda own, *_: moments.extend(each["exp_avg"] for each in own.state.values()))
    with strategy.accumulate():
        strategy.backward(model(torch.ones(2, WIDTH)).sum())
    zero = strategy.wrapper.optimizer if strategy.stage else None
    gradients = [torch.Tensor.grad.__get__(parameter) for parameter in parameters]
    if strategy.stage > 1:
        lists = zero.all_grad_tensors if strategy.stage == 2 else zero.averaged_gradients
        gradients += [gradient for each in lists.values() for gradient in each]
    held["gradients"] = stored(gradient for gradient in gradients if gradient is not None)
    strategy.step(optimizer)
    held["moments"] = stored(moment for moment in moments if moment.numel() > 1)
    held["weights"] = stored([*parameters, *(each.ds_tensor for each in parameters if hasattr(each, "ds_tensor"))])
    return strategy.gather_objects(held)


def test_each_stage_shards_one_more_thing():
    held = under_each(elements_held, ["0", *STAGES])

    whole, half = ELEMENTS, ELEMENTS // 2
    assert held["0"] == [{"moments": whole, "gradients": whole, "weights": whole}] * 2
    assert held["1"] == [{"moments": half, "gradients": whole, "weights": whole}] * 2
    assert held["2"] == [{"moments": half, "gradients": half, "weights": whole}] * 2
    assert held["3"] == [{"moments": half, "gradients": half, "weights": half}] * 2


def whole_layers_while_building(strategy):
    counts = []

    def build():
        layers = nn.Sequential()
        for _ in range(8):
            layers.append(nn.Linear(WIDTH, WIDTH, bias=False))
            nn.init.orthogonal_(layers[-1].weight)
            counts.append(sum(weight.ds_status.name == "AVAILABLE" for weight in layers.parameters()))
        return layers

    strategy.setup(build)
    return counts


def test_stage_3_holds_two_weights_whole_at_most_while_it_builds():
    assert max(under_each(whole_layers_while_building, ["3"])["3"]) == 2


class Demanding(nn.Module):
    """Each line of the constructor silently goes wrong, or raises, under a bare zero.Init."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embed = nn.Embedding(11, 8)
        self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 9, dropout=0, batch_first=True), 2)
        self.layers = nn.Sequential(*(nn.Linear(8, 8) for _ in range(4)))
        self.head = nn.Linear(self.embed.weight.shape[1], len(self.embed.weight))
        nn.init.xavier_uniform_(self.embed.weight)
        self.head.bias.data[3:].fill_(0.25)
        for view in self.layers.state_dict().values():
            view.mul_(0.5)
        self.layers[1].load_state_dict(copy.deepcopy(self.layers[0]).state_dict())
        self.head.apply(lambda layer: layer.weight.data.mul_(2))

    def forward(self, tokens, labels, extra):
        return nn.functional.cross_entropy(
            self.head(self.layers(self.encoder(self.embed(tokens)[:, None])[:, 0])), labels
        )


def demanding_constructor(strategy):
    model, optimizer = strategy.setup(Demanding, adam)
    built = copy.deepcopy(dict(model.state_dict()))
    train(strategy, model, optimizer, range(2))
    return outcome(model, optimizer) | {"built": built}


def test_a_constructor_that_touches_its_layers_builds_the_same_model_in_shards():
    results = under_each(demanding_constructor, ["3", "3 offload"], devices=3)

    assert_all_close(results, demanding_constructor(PlainTorch()))


def trained(strategy):
    model, optimizer = strategy.setup(make_net, adam)
    train(strategy, model, optimizer, range(3))
    return model, optimizer


def attributes(module):
    return [sorted(vars(each)) for each in (*module.modules(), *module.parameters())]


def continued_in_plain_torch(model, optimizer):
    train(PlainTorch(), model, optimizer, [3])
    return outcome(model, optimizer)


def released(stages):
    linear, results = nn.functional.linear, {}
    for stage in stages:
        handle, optimizer = connect(stage).launch(trained)
        model = handle.module
        assert attributes(model) == attributes(make_net())
        assert {type(parameter) for parameter in model.parameters()} == {nn.Parameter}
        assert not any(layer._forward_hooks or layer._forward_pre_hooks for layer in model.modules())
        assert nn.functional.linear is linear
        assert pickle.loads(pickle.dumps(model))(*batch(PlainTorch(), 0)) == model(*batch(PlainTorch(), 0))
        results[stage] = continued_in_plain_torch(model, optimizer)
    return results


def test_after_release_model_and_optimizer_are_ordinary_and_train_on_in_plain_torch():
    results = on_ranks(released, ["0", *STAGES, "3 offload"])

    assert_all_close(results, continued_in_plain_torch(*trained(PlainTorch())))


def released_in_shards():
    model, optimizer = connect("3", checkpoint_format="sharded").launch(trained)
    assert not optimizer.state
    return outcome(model, optimizer)


def test_with_sharded_checkpoints_the_moments_stay_sharded_after_release_and_can_be_saved():
    assert_all_close({"3": on_ranks(released_in_shards)}, outcome(*trained(PlainTorch())))


class Penalised(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = make_net()

    def forward(self, tokens, labels, extra):
        loss = self.net(tokens, labels, extra).type_as(next(self.parameters()))
        assert {(each.device.type, each.dtype) for each in self.parameters()} == {("cpu", torch.float32)}
        return loss + self.net.extra.weight.square().sum()

    def penalty(self):
        return sum(parameter.square().sum() for parameter in self.parameters())


def list_parameters(strategy):
    model, optimizer = strategy.setup(Penalised, adam)
    train(strategy, model, optimizer, [0, 2])
    if strategy.world_size > 1:
        for use in (
            model.penalty,
            lambda: [parameter.data.mul_(0.9) for parameter in model.parameters()],
            lambda: torch._foreach_norm(list(model.parameters())),
            lambda: nn.utils.parameters_to_vector(model.parameters()),
        ):
            with pytest.raises(rankwise.ConfigurationError, match=r"shape \(.*sharded to an empty tensor"):
                use()
    result = outcome(model, optimizer)
    if strategy.world_size > 1:
        strategy.detach()
    assert {type(parameter) for parameter in model.parameters()} == {nn.Parameter}
    return result | {"penalty": model.penalty().detach() / 100}


def test_stage_3_refuses_to_compute_with_the_empty_tensors_that_parameters_yields():
    assert_all_close(under_each(list_parameters, ["3"]), list_parameters(PlainTorch()))
