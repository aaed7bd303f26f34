"""The ranks' side: write down what the one process needs, and what it is compared with."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NoReturn

from torch import Tensor
from torch.optim import Optimizer

from rankwise.context import RankContext
from rankwise.data import randomness
from rankwise.data.inspection import length_of
from rankwise.data.lockstep import digest
from rankwise.data.purpose import Purpose
from rankwise.data.reader import Reader
from rankwise.strategies import Strategy
from rankwise.verify.batches import LoaderFacts, RecordedBatch, batch_name, record_samples, samples_name
from rankwise.verify.observer import Observer, buffers_in, parameters_in, trained_by
from rankwise.verify.patching import Call, around
from rankwise.verify.request import Outcome, Request
from rankwise.verify.trace import PICKLING_ERRORS, Trace


@dataclass(frozen=True, kw_only=True)
class Snapshot:
    names: list[str]
    changed: dict[str, Tensor]
    """Since the previous snapshot, so that frozen weights are written once."""
    unequal: list[str]
    """What the ranks do not agree on."""


class Recorder(Observer):
    def __init__(self, request: Request, trace: Trace) -> None:
        super().__init__(request, trace)
        self._checksums: dict[tuple[int, str], int | None] = {}
        self._numbers: dict[Reader, int] = {}
        self._batches: Counter[Reader] = Counter()

    def on_setup(self, strategy: Strategy) -> None:
        self._write_snapshot(f"setup-{len(self.modules)}", strategy, buffers=True)
        if strategy.provides_optimizer or strategy.schedulers:
            self.trace.write("needs-strategy", True)
        around(strategy, "clip_gradients", self._clip_gradients)

    def _clip_gradients(self, clip: Call, *args: Any, **kwargs: Any) -> None:
        if not self.is_clipping:  # the strategy's own settings ask for it
            self.trace.write("needs-strategy", True)
        clip(*args, **kwargs)

    def training_reader(self, choose: Call, context: RankContext, loader: Iterable[Any]) -> Reader:
        record_samples(loader, self.trace)
        reader: Reader = choose(context, loader, Purpose.TRAIN)
        number = self._numbers[reader] = self.loaders
        facts = LoaderFacts(
            parts=context.data_replica[1],
            is_split=reader.kind == "shared",
            batches_a_step=reader.batches_a_step,
        )
        self.trace.write(f"loader-{number}", facts)

        def seek(original: Call, *args: Any) -> int:
            done: int = original(*args)
            self.trace.write(f"resumed-{number}", done)
            return done

        around(reader, "seek", seek)
        return reader

    def on_batches(self, reader: Reader, batches: Iterator[Any]) -> Iterator[Any]:
        context = reader.context
        for place, batch in enumerate(batches):
            name = batch_name(self._numbers[reader], self._batches[reader], context.data_replica[0])
            self._batches[reader] += 1
            if context.replica.rank == 0:
                samples, length = self.trace.read(samples_name(batch)), length_of(reader)
                try:
                    recorded = RecordedBatch(
                        batch=batch,
                        samples=samples,
                        starts_pass=place == 0,
                        length=length,
                        micro_batch=reader.cursor.micro_batch if reader.cursor else None,
                    )
                    self.trace.write(name, recorded)
                except PICKLING_ERRORS as error:
                    message = f"The batches cannot be handed to the one process, since they do not pickle: {error}"
                    self.trace.end(Outcome(kind="undecided", message=message))
            if context.rank == 0:
                self.trace.write(f"random-{self._batches.total()}", randomness.capture())
            yield batch

    def on_gradients(self, strategy: Strategy, optimizer: Optimizer) -> None:
        self.trace.write(f"evidence-{self.evaluations}-{strategy.rank}", self.operations.evidence)
        self._write_snapshot(f"before-{self.evaluations}", strategy, buffers=False)
        gradients = {}
        for name, parameter in trained_by(strategy, optimizer).items():
            gradient = strategy.state.read_gradient(parameter) if parameter.requires_grad else None
            if gradient is not None and strategy.is_rank_zero:
                gradients[name] = gradient.detach().to_dense().clone()
        if strategy.is_rank_zero:
            self.trace.write(f"gradients-{self.evaluations}", gradients)
        strategy.barrier()  # so that no rank can fail, and end the run, while this step is half written

    def on_update(self, strategy: Strategy) -> None:
        self._write_snapshot(f"after-{self.steps}", strategy, buffers=True)
        strategy.barrier()

    def finish(self, strategy: Strategy, *, has_ended: bool = False) -> NoReturn:
        if has_ended:  # the script may have changed the weights since its last step
            self._write_snapshot("end", strategy, buffers=True)
        while not strategy.is_rank_zero:
            time.sleep(1)
        self.trace.end(Outcome(kind="finished", steps=self.steps))

    def _write_snapshot(self, name: str, strategy: Strategy, *, buffers: bool) -> None:
        parameters, model = parameters_in(strategy), self.modules.index(strategy.module)
        checksums, changed = {}, {}
        for key, tensor in (parameters | (buffers_in(strategy) if buffers else {})).items():
            whole = (strategy.state.read_weight(tensor) if key in parameters else tensor).detach().to_dense()
            checksums[key] = digest(whole)
            if strategy.is_rank_zero and self._checksums.get((model, key), -1) != checksums[key]:
                changed[key], self._checksums[model, key] = whole.clone(), checksums[key]
        everyone = strategy.gather_objects(checksums)
        if strategy.is_rank_zero:
            unequal = [key for key in checksums if any(each.get(key) != checksums[key] for each in everyone)]
            self.trace.write(name, Snapshot(names=list(checksums), changed=changed, unequal=unequal))
