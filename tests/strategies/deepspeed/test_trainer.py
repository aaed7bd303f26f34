"""DeepSpeed under Lightning's loops."""

import pickle

import pytest
import torch

from rankwise import ConfigurationError
from tests.strategies.deepspeed.support import (
    STAGES,
    Module,
    PlainTorch,
    adam,
    assert_all_close,
    loader,
    make_net,
    on_ranks,
    rows,
    trainer,
)


def plainly(steps, net=None, make_optimizer=adam, make_scheduler=None, **clipping):
    net = net or make_net()
    optimizer = make_optimizer(net)
    scheduler = make_scheduler and make_scheduler(optimizer)
    for step in steps:
        net(*rows(step)).backward()
        PlainTorch().step(optimizer, **clipping)
        if scheduler:
            scheduler.step()
    return net, optimizer


def every_call_in_turn():
    results = {}
    for stage in STAGES:
        module, first, data = Module(), trainer(stage), loader([9], 2)
        found = {"before": first.validate(module, data, verbose=False)[0]["loss"]}
        first.fit(module, loader(range(3), 2), data)
        found["after"] = first.test(module, data, verbose=False)[0]["loss"]
        found["predicted"] = sum(first.predict(module, data)) / 2
        first.save_checkpoint("after.ckpt")
        found["moments"] = torch.load("after.ckpt")["optimizer_states"][0]["state"]
        trainer(stage).fit(module, loader([3], 2))
        results[stage] = found | {"weights": dict(pickle.loads(pickle.dumps(module.net)).state_dict())}
    return results


def test_validate_fit_test_predict_save_and_fit_again():
    net, optimizer = plainly(range(3))
    loss = net(*rows(9)).item()
    expected = {"before": make_net()(*rows(9)).item(), "after": loss, "predicted": loss}
    expected |= {"moments": optimizer.state_dict()["state"], "weights": dict(plainly([3], net)[0].state_dict())}

    assert_all_close(on_ranks(every_call_in_turn), expected)


def one_more_epoch(stage, epoch):
    module, ranks = Module(), torch.distributed.get_world_size()
    fitter = trainer(stage, max_epochs=epoch + 1)
    fitter.fit(module, loader([2 * epoch, 2 * epoch + 1], ranks), ckpt_path=f"{epoch - 1}.ckpt" if epoch else None)
    fitter.save_checkpoint(f"{epoch}.ckpt")
    return dict(module.net.state_dict())


def test_checkpoints_cross_stages_and_world_sizes():
    for epoch, (stage, devices) in enumerate([("0", 2), ("3", 3), ("2 offload", 2), ("1", 3)]):
        weights = on_ranks(one_more_epoch, stage, epoch, devices=devices)

    assert_all_close({"ring": weights}, dict(plainly(range(8))[0].state_dict()))


class Manual(Module):
    automatic_optimization = False

    def training_step(self, batch, index):
        optimizer = self.optimizers()
        self.manual_backward(self.net(*batch))
        if index % 2:
            self.manual_backward(self.net(*batch, extra=False))
            self.clip_gradients(optimizer, 0.5, "norm")
            optimizer.step()
            optimizer.zero_grad()
            self.manual_backward(self.net(*batch))
            optimizer.step()
            optimizer.zero_grad()


def fitted(kind, options, **flags):
    module = kind()
    trainer(options, **flags).fit(module, loader(range(4), 2))
    return dict(module.net.state_dict())


def manual_runs():
    return {stage: fitted(Manual, stage) for stage in (*STAGES, "3 offload")}


def test_manual_optimization_with_several_steps_a_batch():
    net, optimizer = PlainTorch().setup(make_net, adam)
    for step in (0, 2):
        (net(*rows(step)) + net(*rows(step + 1)) + net(*rows(step + 1), extra=False)).backward()
        PlainTorch().step(optimizer, clip_norm=0.5)
        net(*rows(step + 1)).backward()
        PlainTorch().step(optimizer)

    assert_all_close(on_ranks(manual_runs), dict(net.state_dict()))


class Penalised(Module):
    def forward(self, *batch):
        return self.net(*batch)

    def training_step(self, batch):
        return self(*batch) + self.net.extra.weight.square().sum()


def penalised_run():
    module, fitter, traces = Penalised(), trainer("3"), []
    module.on_train_batch_end = lambda *_: traces.append(
        fitter.strategy.core.wrapper.optimizer.parameter_offload.get_param_coordinator().is_complete_trace()
    )
    fitter.fit(module, loader(range(6), 2))
    return dict(module.net.state_dict()), traces[-1]


def test_a_step_that_calls_its_module_can_still_read_weights_and_prefetch():
    net, optimizer = PlainTorch().setup(make_net, adam)
    for step in range(6):
        (net(*rows(step)) + net.extra.weight.square().sum()).backward()
        PlainTorch().step(optimizer)

    weights, prefetches = on_ranks(penalised_run)

    assert_all_close({"3": weights}, dict(net.state_dict()))
    assert prefetches


class ClipsInTheHook(Module):
    def on_before_optimizer_step(self, optimizer):
        torch.nn.utils.clip_grad_norm_(self.parameters(), 0.3)


def hook_runs():
    return {stage: fitted(ClipsInTheHook, stage) for stage in STAGES}


def test_gradients_can_be_read_and_changed_before_the_step():
    assert_all_close(on_ranks(hook_runs), dict(plainly(range(4), clip_norm=0.3)[0].state_dict()))


class WithoutOptimizer(Module):
    configure_optimizers = Module.__base__.configure_optimizers


class WithPlainAdamW(Module):
    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 0.05, eps=0.01, weight_decay=0)


def config(lr):
    warmup = {"warmup_min_lr": "auto", "warmup_max_lr": "auto", "warmup_num_steps": 2, "total_num_steps": "auto"}
    return {
        "optimizer": {"type": "Adam", "params": {"lr": lr, "eps": 0.01}},
        "scheduler": {"type": "WarmupDecayLR", "params": warmup},
        "gradient_clipping": 0.3,
        "train_batch_size": "auto",
        "train_micro_batch_size_per_gpu": "auto",
        "gradient_accumulation_steps": "auto",
        "bf16": {"enabled": "auto"},
        "zero_optimization": {"stage": 3, "reduce_bucket_size": "auto"},
    }


def config_runs():
    with pytest.raises(ConfigurationError, match=r"AdamW with .*0\.5.* but the code makes AdamW with .*0\.05"):
        fitted(WithPlainAdamW, {"config": config(0.5)})
    with pytest.raises(ConfigurationError, match=r'optimizer\.params\.lr="auto", and the code makes no optimizer'):
        fitted(WithoutOptimizer, {"config": config("auto")})
    with pytest.raises(ConfigurationError, match="per_gpu=4, but the training loader has batch_size=6"):
        fitted(Module, {"config": {"train_micro_batch_size_per_gpu": 4}})
    with pytest.raises(ConfigurationError, match="train_batch_size=12, but batch size 6 x accumulation 2 x 2 ranks"):
        fitted(Module, {"config": {"train_batch_size": 12}}, accumulate_grad_batches=2)
    filled = trainer({"config": config(0.05)}, accumulate_grad_batches=2)
    filled.fit(WithoutOptimizer(), loader(range(4), 2))
    assert filled.strategy.core.config["train_batch_size"] == 24
    return {
        "from the config": fitted(WithoutOptimizer, {"config": config(0.05)}),
        "from both": fitted(WithPlainAdamW, {"config": config("auto")}),
    }


def test_optimizer_scheduler_clipping_and_batch_sizes_from_a_config():
    def optimizer(net):
        return torch.optim.AdamW(net.parameters(), 0.05, eps=0.01, weight_decay=0)

    def schedule(optimizer):  # DeepSpeed's starts at step -1, warms up over two steps, and decays to 0 at the fourth
        return torch.optim.lr_scheduler.LambdaLR(optimizer, [0, 0, 1, 1, 0.5].__getitem__)

    assert_all_close(
        on_ranks(config_runs), dict(plainly(range(4), None, optimizer, schedule, clip_norm=0.3)[0].state_dict())
    )
