"""Lightning's loops on our readers.

The trainer's attributes hold split loaders that any rank may iterate alone. Only the loops iterate the readers.
"""

import copy
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any, cast

from rankwise.data.choice import choose_reader
from rankwise.data.feed import Feed
from rankwise.data.inspection import epoch_takers, length_of
from rankwise.data.purpose import Purpose
from rankwise.data.reader import Reader
from rankwise.data.workers import shield_workers
from rankwise.lightning.internals.data import own_lists
from rankwise.lightning.internals.data.fetching import CombinedReader, Fetch, combined_reader_of, current_fetch, release
from rankwise.lightning.internals.namespace import Namespace
from rankwise.lightning.internals.patches import Patches
from rankwise.lightning.internals.stock_types import CombinedLoader, EvaluationLoop, Trainer

_UNSPLIT = "_rankwise_unsplit"


class Loaders:
    """Splits the loaders that one Trainer call asks for."""

    def __init__(self, trainer: Trainer, namespace: Namespace, feed: Feed, patches: Patches) -> None:
        self._trainer = trainer
        self._namespace = namespace
        self._feed = feed
        self._purpose = Purpose.TRAIN
        self._made: list[Reader] = []
        self.before_first_pass: Callable[[Reader], None] = lambda reader: None
        fit_loop = trainer.fit_loop
        patches.around(fit_loop, "setup_data", self._set_up_training)
        patches.around(fit_loop, "_load_combined_loader_states", self._before_first_iter)
        if feed.context.repeats_rows:
            patches.around(fit_loop.epoch_loop, "advance", self._train_uncounted)
        evaluation_loops = (fit_loop.epoch_loop.val_loop, trainer.validate_loop, trainer.test_loop)
        for loop in evaluation_loops:
            patches.around(loop, "setup_data", partial(self._set_up_evaluation, loop, Purpose.EVALUATE))
            patches.around(loop, "reset", partial(self._reset_evaluation, loop))
            patches.around(loop, "_evaluation_step", partial(self._evaluation_step, loop))
        patches.around(
            trainer.predict_loop, "setup_data", partial(self._set_up_evaluation, trainer.predict_loop, Purpose.PREDICT)
        )
        for each in (fit_loop, *evaluation_loops, trainer.predict_loop):
            patches.around(each._data_source, "dataloader", self._request)
            patches.callback(release, each)
        if feed.context.world_size > 1:  # for predict it rebuilds loaders, and refuses many a batch sampler
            patches.set(trainer._data_connector, "_prepare_dataloader", lambda loader, *args, **kwargs: loader)
        # Projects read this flag to decide whether the loaders that they swap in need a DistributedSampler.
        if feed.context.options.use_distributed_sampler:
            patches.set(trainer._accelerator_connector, "use_distributed_sampler", True)
            patches.set(trainer._data_connector, "_requires_distributed_sampler", lambda loader: False)
        if namespace.version.startswith("2.5.0"):
            patches.around(namespace.module("trainer.connectors.data_connector"), "_is_dataloader_shuffled", _shuffles)

    def _request(self, stock: Callable[[], Any]) -> Any:
        """Lightning writes the split loaders into a user's ``CombinedLoader``, so give it a copy."""
        loaders = stock()
        combined_type = self._namespace.module("utilities.combined_loader").CombinedLoader
        return copy.copy(loaders) if isinstance(loaders, combined_type) else loaders

    def process(self, loader: object) -> object:
        loader = getattr(loader, "__dict__", {}).get(_UNSPLIT, loader)  # users hand trainer.val_dataloaders back
        context = self._feed.context
        # A state that stock Lightning saved fits only the loader's own sampler.
        as_it_is = context.world_size == 1 and self._trainer.fit_loop._combined_loader_states_to_load
        reader = (Reader if as_it_is and not context.options.global_batch_size else choose_reader)(
            context, loader, self._purpose
        )
        reader.ends_at_its_length = True
        self._made.append(reader)
        self.before_first_pass(reader)
        if reader.shown is not loader:
            vars(reader.shown)[_UNSPLIT] = loader
        shield_workers(reader.shown, context.options)
        return reader.shown

    def _set_up(self, stock: Callable[[], None], purpose: Purpose) -> list[Reader]:
        outer = self._purpose, self._made  # a val_dataloader hook may ask for estimated_stepping_batches
        self._purpose, self._made = purpose, []
        try:
            stock()
            return self._made
        finally:
            self._purpose, self._made = outer

    def _combine(self, combined: CombinedLoader, readers: list[Reader], stage: str) -> list[Any] | None:
        """Returns the numbers of batches to run, where the ranks had to agree on them."""
        CombinedReader(combined, readers)
        if self._feed.context.world_size == 1:
            return None
        parse = self._namespace.module("trainer.connectors.data_connector")._parse_num_batches
        for reader in readers:
            reader.agree_on_length()
        limit = getattr(self._trainer, f"limit_{stage}_batches")
        lengths = [length_of(reader) for reader in readers]
        running = self._trainer.state.stage or self._namespace.module("trainer.states").RunningStage.TRAINING
        return [parse(running, float("inf") if length is None else length, limit) for length in lengths]

    # Training.

    def _train_uncounted(self, stock: Callable[..., None], *args: Any) -> None:
        with self._feed.counted_once():
            stock(*args)

    def _set_up_training(self, stock: Callable[[], None]) -> None:
        self._set_up(stock, Purpose.TRAIN)
        self._set_epoch(self._trainer.fit_loop._combined_loader)

    def _before_first_iter(self, stock: Callable[[], None]) -> None:
        """The one call that ``setup_data`` makes between combining the loaders and iterating them."""
        combined: Any = self._trainer.fit_loop._combined_loader
        combined.limits = self._combine(combined, self._made, "train") or combined.limits
        if self._trainer.current_epoch > 0:
            self._set_epoch(combined)
        for reader in self._made:
            reader.limit = self._trainer.limit_train_batches if type(self._trainer.limit_train_batches) is int else None
            reader.reads_ahead = not hasattr(getattr(reader.loader, "sampler", reader.loader), "__len__")
        stock()

    def _set_epoch(self, combined: CombinedLoader | None) -> None:
        """For the samplers that Lightning does not reach: batch samplers, and nested ones."""
        for loader in getattr(combined, "flattened", ()):
            reached = (
                getattr(loader, "sampler", None),
                getattr(getattr(loader, "batch_sampler", None), "sampler", None),
            )
            unsplit = getattr(loader, "__dict__", {}).get(_UNSPLIT, loader)
            for sampler in epoch_takers(unsplit):
                if not any(sampler is getattr(other, "users_sampler", other) for other in reached):
                    sampler.set_epoch(cast(Any, self._trainer.fit_loop.epoch_progress.current).processed)

    # Evaluation.

    def _set_up_evaluation(self, loop: Any, purpose: Purpose, stock: Callable[[], None]) -> None:
        if not (readers := self._set_up(stock, purpose)):
            return
        stage = "predict" if purpose is Purpose.PREDICT else loop._stage.dataloader_prefix
        if (limits := self._combine(loop._combined_loader, readers, stage)) is not None:
            setattr(loop, "max_batches" if purpose is Purpose.PREDICT else "_max_batches", limits)
        if purpose is Purpose.PREDICT:
            self._set_epoch(loop._combined_loader)

    def _reset_evaluation(self, loop: EvaluationLoop, stock: Callable[[], None]) -> None:
        self._set_epoch(loop._combined_loader)
        stock()

    def _evaluation_step(self, loop: EvaluationLoop, stock: Callable[..., None], *args: Any) -> None:
        if args[-1] is None:
            fetch = current_fetch(loop)
            if fetch is not None and fetch.repeats:
                warnings.warn(  # not on rank zero alone, which never gets a filler
                    "The loaders in this CombinedLoader end at different steps, so some of their last rows count "
                    "twice. For exact evaluation pass them as a list, or with mode='sequential'.",
                    stacklevel=1,
                )
            with own_lists.evaluating(self._trainer, self._feed, filler=fetch is not None and fetch.filler):
                stock(*args)
            return
        # The step takes a dataloader_iter, and fetches for itself.
        combined_reader = combined_reader_of(loop)
        assert combined_reader is not None
        with ExitStack() as batch:

            def on_fetch(fetch: Fetch) -> None:
                batch.close()
                batch.enter_context(own_lists.evaluating(self._trainer, self._feed, filler=fetch.filler))

            combined_reader.on_fetch = on_fetch
            try:
                stock(*args)
            finally:
                combined_reader.on_fetch = None


def _shuffles(stock: Callable[[object], bool], loader: object) -> bool:
    """Lightning 2.5.0 fails on an evaluation loader whose batch sampler has no sampler inside."""
    batch_sampler = getattr(loader, "batch_sampler", None)
    return (batch_sampler is None or hasattr(batch_sampler, "sampler")) and stock(loader)
