"""One training loop for each library. Each runs inside ranks that exist already, and returns ms a step."""

import os
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from types import ModuleType
from typing import Any

import lightning
import torch.distributed as dist
from lightning.pytorch.strategies import SingleDeviceStrategy
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import AdamW

import rankwise
from benchmarks.workloads import Stopwatch, Workload

QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}


def ranks() -> int:
    return int(os.environ["WORLD_SIZE"])


def accelerator(workload: Workload) -> str:
    return "cpu" if workload.precision == "32-true" else "cuda"


def timed(
    workload: Workload, batches: Any, step: Callable[[Tensor], Tensor], reduce: Callable[[Tensor], Any] | None
) -> float:
    watch = Stopwatch(workload)
    for batch in batches:
        watch.tick()
        if watch.has_stopped:
            break
        loss = step(batch).detach()
        for index in range(workload.metrics if reduce else 0):
            reduce(loss + index)
    return watch.milliseconds


def through(workload: Workload, model: Any, optimizer: Any, batches: Any, backward: Any, reduce: Any) -> float:
    def step(batch: Tensor) -> Tensor:
        loss = workload.loss(model(batch))
        backward(loss)
        optimizer.step()
        optimizer.zero_grad()
        return loss

    return timed(workload, batches, step, reduce)


def by_hand(workload: Workload, model: nn.Module, optimizer: Any, reduce: Any = dist.all_reduce) -> float:
    return through(workload, model, optimizer, workload.loader(1), Tensor.backward, reduce)


def limit(workload: Workload, fused: bool | None = None) -> float:
    model = workload.model()
    return by_hand(workload, model, AdamW(model.parameters(), fused=fused), reduce=None)


def hand_ddp(workload: Workload) -> float:
    model = DistributedDataParallel(workload.model())
    return by_hand(workload, model, AdamW(model.parameters()))


def tuned_ddp(workload: Workload) -> float:
    model = DistributedDataParallel(workload.model(), gradient_as_bucket_view=True)
    return by_hand(workload, model, AdamW(model.parameters(), fused=True))


def hand_fsdp(workload: Workload) -> float:
    from torch.distributed.fsdp import fully_shard

    model = workload.model()
    for part in (*workload.blocks(model), model):
        fully_shard(part)
    return by_hand(workload, model, AdamW(model.parameters()))


def hand_horovod(workload: Workload) -> float:
    import horovod.torch as hvd

    model = workload.model()
    return by_hand(workload, model, hvd.DistributedOptimizer(AdamW(model.parameters()), model.named_parameters()))


def load_deepspeed() -> ModuleType:
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # as rankwise does, so that nothing is compiled
    return deepspeed


def hand_deepspeed(workload: Workload) -> float:
    model = workload.model()
    config = {"train_micro_batch_size_per_gpu": 1, "gradient_clipping": 0, "zero_optimization": {"stage": 3}}
    engine, *_ = load_deepspeed().initialize(model=model, optimizer=AdamW(model.parameters()), config=config)

    def step(batch: Tensor) -> Tensor:
        loss = workload.loss(engine(batch))
        engine.backward(loss)
        engine.step()
        return loss

    try:
        return timed(workload, workload.loader(1), step, None)
    finally:
        engine.destroy()


def fabric(workload: Workload) -> float:
    library = lightning.Fabric(accelerator="cpu", strategy="ddp", devices=ranks())
    library.launch()
    module = workload.model()
    model, optimizer = library.setup(module, AdamW(module.parameters()))
    batches = library.setup_dataloaders(workload.loader(ranks()))
    return through(workload, model, optimizer, batches, library.backward, library.all_reduce)


def accelerate(workload: Workload) -> float:
    from accelerate import Accelerator

    library, module = Accelerator(cpu=True), workload.model()
    model, optimizer, batches = library.prepare(module, AdamW(module.parameters()), workload.loader(ranks()))
    if not isinstance(model, DistributedDataParallel):
        raise RuntimeError("Accelerate did not wrap the model in DDP, so its time would not be comparable.")
    return through(workload, model, optimizer, batches, library.backward, partial(library.reduce, reduction="mean"))


def accelerate_zero(workload: Workload) -> float:
    from accelerate import Accelerator, DeepSpeedPlugin, PartialState

    deepspeed = load_deepspeed()
    PartialState(cpu=True)  # Accelerator(cpu=True) would ignore the plugin, and without it sees only one CPU rank
    library, module = (
        Accelerator(deepspeed_plugin=DeepSpeedPlugin(zero_stage=3, zero3_init_flag=False)),
        workload.model(),
    )
    library.state.deepspeed_plugin.deepspeed_config["gradient_clipping"] = 0
    model, optimizer, batches = library.prepare(module, AdamW(module.parameters()), workload.loader(ranks()))
    if not isinstance(model, deepspeed.DeepSpeedEngine):
        raise RuntimeError("Accelerate did not hand the model to DeepSpeed, so its time would not be comparable.")
    return through(workload, model, optimizer, batches, library.backward, None)


def plain_loop(strategy: rankwise.Strategy, workload: Workload) -> float:
    model, optimizer = strategy.setup(workload.model, lambda model: AdamW(model.parameters()))

    def step(batch: Tensor) -> Tensor:
        loss = workload.loss(model(batch))
        strategy.backward(loss)
        strategy.step(optimizer)
        return loss

    return timed(workload, strategy.shard(workload.loader(ranks())), step, strategy.reduce)


def plain(workload: Workload, strategy: str = "ddp") -> float:
    return rankwise.connect(strategy=strategy, accelerator="cpu").launch(plain_loop, workload)


class Task(lightning.LightningModule):
    def __init__(self, workload: Workload, fused: bool | None) -> None:
        super().__init__()
        self.workload, self.fused = workload, fused
        self.model = workload.model()
        self.watch = Stopwatch(workload)

    def training_step(self, batch: Tensor) -> Tensor:
        self.watch.tick()
        loss = self.workload.loss(self.model(batch))
        for index in range(self.workload.metrics):
            self.log(f"metric{index}", loss + index, sync_dist=True)
        return loss

    def configure_optimizers(self) -> AdamW:
        return AdamW(self.parameters(), fused=self.fused)


def trainer(workload: Workload, make: Any, fused: bool | None = None, **flags: Any) -> float:
    task = Task(workload, fused)
    devices = int(os.environ["LOCAL_WORLD_SIZE"])
    flags |= {"devices": devices, "num_nodes": ranks() // devices}
    flags |= {"accelerator": accelerator(workload), "precision": workload.precision}
    make(strategy="ddp", max_epochs=1, **QUIET, **flags).fit(task, workload.loader(ranks()))
    return task.watch.milliseconds


def lightnings_loop(workload: Workload) -> float:
    """The limit for anything that keeps Lightning's loop: Trainers that run apart, fuse, and log nothing."""
    task = Task(replace(workload, metrics=0), fused=True)
    alone = SingleDeviceStrategy("cpu")
    lightning.Trainer(strategy=alone, accelerator="cpu", max_epochs=1, **QUIET).fit(task, workload.loader(1))
    return task.watch.milliseconds


LIGHTNING = {
    "Lightning": partial(trainer, make=lightning.Trainer),
    "Lightning, fused=True": partial(trainer, make=lightning.Trainer, fused=True),
    "rankwise Trainer": partial(trainer, make=rankwise.Trainer),
}
GROUPS: dict[str, dict[str, Callable[[Workload], float]]] = {
    "ddp": {
        "no communication": limit,
        "no communication, fused=True": partial(limit, fused=True),
        "no communication, fused=True, Lightning's loop": lightnings_loop,
        **LIGHTNING,
        "rankwise Trainer, fused_optimizer=False": partial(trainer, make=rankwise.Trainer, fused_optimizer=False),
        "rankwise Trainer, shared_memory=False": partial(trainer, make=rankwise.Trainer, shared_memory=False),
        "hand-written DDP": hand_ddp,
        "hand-written DDP, fused=True, bucket views": tuned_ddp,
        "Fabric": fabric,
        "Accelerate": accelerate,
        "rankwise plain loop": plain,
    },
    "plain": {"hand-written DDP": hand_ddp, "rankwise plain loop": plain},
    "deepspeed_stage_3": {
        "hand-written": hand_deepspeed,
        "Accelerate": accelerate_zero,
        "rankwise": partial(plain, strategy="deepspeed_stage_3"),
    },
    "fsdp": {"hand-written": hand_fsdp, "rankwise": partial(plain, strategy="fsdp")},
    "nodes": {name: LIGHTNING[name] for name in ("Lightning", "rankwise Trainer")},
    "gpu": LIGHTNING,
}
_WITHOUT_SHARING = "rankwise Trainer, shared_memory=False"
GROUPS["nodes of several ranks"] = GROUPS["nodes"] | {_WITHOUT_SHARING: GROUPS["ddp"][_WITHOUT_SHARING]}
_BESIDE_THE_TARGETS = {
    "no communication",
    "Lightning, fused=True",
    "rankwise Trainer, fused_optimizer=False",
    _WITHOUT_SHARING,
    "hand-written DDP, fused=True, bucket views",
}
GROUPS["brief"] = {name: each for name, each in GROUPS["ddp"].items() if name not in _BESIDE_THE_TARGETS}
