"""Copies of a Trainer during one of its calls. A loader's worker gets one, unless it is forked."""

from functools import partial
from types import MethodType

from rankwise.lightning.internals.patches import Patches, State
from rankwise.lightning.internals.stock_types import Trainer


def prepare(trainer: Trainer, patches: Patches, *, with_model: bool) -> None:
    """One rank cannot copy a sharded model. The bridge sees to its own references to it, and these are Lightning's."""
    module, fit_loop = trainer.lightning_module, trainer.fit_loop
    # Lightning is about to give each callback the module's two methods, as we have wrapped them, and leaves them there.
    unwrapped: State = {name: MethodType(getattr(type(module), name), module) for name in ("log", "log_dict")}
    for callback in trainer.callbacks:
        patches.callback(vars(callback).update, unwrapped)
        patches.edit_copies(callback, partial(_replaced, unwrapped if with_model else dict.fromkeys(unwrapped)))
    if with_model:
        return
    loops = (fit_loop, fit_loop.epoch_loop.val_loop, trainer.validate_loop, trainer.test_loop, trainer.predict_loop)
    for loop in loops:
        if loop._data_source.instance is module:
            patches.edit_copies(loop._data_source, partial(_replaced, {"instance": None}))
    patches.edit_copies(trainer.profiler, partial(_replaced, {"_lightning_module": None}))
    patches.edit_copies(trainer._data_connector, partial(_replaced, {"_datahook_selector": None}))


def _replaced(values: State, state: State) -> State:
    return {name: values.get(name, value) for name, value in state.items()}
