"""The one process's side: train on the ranks' batches, and compare.

After each comparison it takes over the ranks' gradients or weights. Rounding therefore never adds up, and Adam, which
turns the noise in a vanishing gradient into a full step, gets the same noise in both runs.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.optim import Optimizer

from rankwise.context import RankContext
from rankwise.data import randomness
from rankwise.data.purpose import Purpose
from rankwise.data.reader import Reader
from rankwise.strategies import Strategy
from rankwise.verify import causes
from rankwise.verify.batches import LoaderFacts, Replay, ReplayReader, batch_name
from rankwise.verify.evidence import Evidence, Site
from rankwise.verify.joining import JoinError, concatenate_tensors
from rankwise.verify.measures import GradientGap, default_tolerance, weight_gap
from rankwise.verify.observer import Observer, buffers_in, parameters_in, trained_by
from rankwise.verify.patching import Call
from rankwise.verify.recorder import Snapshot
from rankwise.verify.request import Difference, Ending, Outcome, Request
from rankwise.verify.step import Step
from rankwise.verify.trace import Trace


class Reference(Observer):
    """``splits`` is the number of batches that it makes of the ranks' simultaneous ones."""

    def __init__(self, request: Request, trace: Trace, ranks: Trace, *, splits: int) -> None:
        super().__init__(request, trace)
        self._ranks, self._splits = ranks, splits
        self._weights: dict[tuple[int, str], Tensor] = {}
        """The ranks' latest."""
        self._evidence: tuple[int, list[Evidence]] = (-1, [])
        self._batches = 0
        self._largest = 0.0

    def on_setup(self, strategy: Strategy) -> None:
        snapshot: Snapshot | None = self._ranks.read(f"setup-{len(self.modules)}")
        if snapshot is None:
            return
        own = parameters_in(strategy) | buffers_in(strategy)
        for name, theirs in snapshot.changed.items():
            self._weights[self.modules.index(strategy.module), name] = theirs
            if name in own and not torch.equal(self._read_weight(strategy, own[name]), theirs.to(own[name].dtype)):
                self.trace.note("weights", f"The initial {name} was not the same, so the one process took the ranks'.")
                self._take(strategy, own[name], theirs)

    def training_reader(self, choose: Call, context: RankContext, loader: Iterable[Any]) -> Reader:
        number = self.loaders
        if self._ranks.read(batch_name(number, 0, 0)) is None:  # the ranks never got that far
            own: Reader = choose(context, loader, Purpose.TRAIN)
            return own
        facts: LoaderFacts = self._ranks.read(f"loader-{number}")
        if facts.parts > 1 and not facts.is_split:
            self._check_rows_differ(number)
        return ReplayReader(context, Replay(loader, self._ranks, number, splits=self._splits), Purpose.TRAIN)

    def _check_rows_differ(self, loader: int) -> None:
        batches = [[self._ranks.read(batch_name(loader, batch, part)) for part in (0, 1)] for batch in (0, 1)]
        pairs = [{each.checksum() for each in pair} for pair in batches if None not in pair]
        if pairs and all(len(pair) == 1 and None not in pair for pair in pairs):
            self._differ(kind="rows", summary="The ranks read the same rows.", causes=[causes.UNSPLIT])

    def on_batches(self, reader: Reader, batches: Iterator[Any]) -> Iterator[Any]:
        try:
            for batch in batches:
                self._batches += 1
                if (state := self._ranks.read(f"random-{-(-self._batches // self._splits)}")) is not None:
                    randomness.restore(state)
                yield batch
        except JoinError as error:
            self._end("undecided", message=f"The ranks' batches cannot be joined into one, because {error}.")
        if isinstance(reader.loader, Replay) and reader.loader.ran_out and self.strategy is not None:
            self.finish(self.strategy)

    def on_draw(self, name: str, site: Site, numbers: Tensor) -> None:
        step = self._step()
        parts = step.counterparts(site, len(step.own.draws[site]), lambda evidence: evidence.draws)
        if name == "randperm":  # each rank's rows stay among themselves
            parts = [
                part + sum(map(len, parts[:place])) if len(part) < len(numbers) else part
                for place, part in enumerate(parts)
            ]
        joined = concatenate_tensors(parts, numbers.shape) if parts else None
        if joined is None and parts and all(part.shape == numbers.shape for part in parts):
            numbers.copy_(parts[0])
            if all(torch.equal(part, parts[0]) for part in parts):
                return
        if joined is None:
            step.own.uncontrolled.append(f"torch's {name} at {site[1]}")
        else:
            numbers.copy_(joined)
            self.trace.note("noise", "The one process was given the random numbers that the ranks drew for their rows.")

    def _step(self) -> Step:
        if self._evidence[0] != self.evaluations:
            found = [self._ranks.read(f"evidence-{self.evaluations}-{rank}") for rank in range(self.request.world_size)]
            self._evidence = self.evaluations, [] if None in found else found
        return Step(
            own=self.operations.evidence, ranks=self._evidence[1], splits=self._splits, has_batches=self.has_batches
        )

    def on_gradients(self, strategy: Strategy, optimizer: Optimizer) -> None:
        theirs: dict[str, Tensor] | None = self._ranks.read(f"gradients-{self.evaluations}")
        if theirs is None:
            self.finish(strategy)
        step, tolerance, parameters = self._step(), self._tolerance(strategy), trained_by(strategy, optimizer)
        self._compare_weights(strategy, f"before-{self.evaluations}", after_update=False)
        found = {name: strategy.state.read_gradient(each) for name, each in parameters.items() if each.requires_grad}
        own = {name: gradient for name, gradient in found.items() if gradient is not None}
        gap = GradientGap(own, theirs)
        if not math.isfinite(gap.own_norm) or (strategy.scaler is not None and not math.isfinite(gap.relative)):
            if strategy.scaler is None or math.isfinite(gap.own_norm) or math.isfinite(gap.their_norm):
                self._end("undecided", message=f"The gradients of step {self.steps + 1} overflow, or are not numbers.")
            return  # both runs skip this step, and lower their loss scale
        if (name := gap.first_beyond(tolerance)) is not None:
            self._report_gradient(strategy, step, gap, name)
        self._largest = max(self._largest, gap.relative)
        self._compare_settings(step)
        for name, gradient in own.items():
            if name in theirs and not gradient.is_sparse:
                strategy.state.write_gradient(parameters[name], theirs[name].to(gradient.dtype))

    def _report_gradient(self, strategy: Strategy, step: Step, gap: GradientGap, name: str) -> NoReturn:
        tolerance, (own_loss, their_loss) = self._tolerance(strategy), step.losses()
        summary = (
            f"The gradient of {name} is {gap.of(name):.2%} off, and all gradients together are {gap.relative:.2%} off."
        )
        if loss_differs := step.loss_differs(tolerance):
            summary = f"The loss is {their_loss:.6g} over the ranks and {own_loss:.6g} in one process. {summary}"
        difference = Difference(
            step=self.steps + 1,
            kind="loss" if loss_differs else "gradient",
            name=name,
            summary=summary,
            relative=gap.relative,
            causes=causes.of_gradients(step, gap, tolerance, plain_loop=strategy.workload.accumulation is None),
        )
        self._end("differs" if step.has_same_batches else "regroup", difference=difference)

    def _compare_settings(self, step: Step) -> None:
        for name, own in step.own.settings.items():
            values = [each.settings.get(name, own) for each in step.ranks]
            for rank, value in enumerate(values):
                if not (math.isclose(value, own, rel_tol=1e-6) if isinstance(own, float) else tuple(value) == own):
                    summary = f"The optimizer's {name} is {value} on rank {rank} and {own} in one process."
                    cause = causes.SETTING if all(each == value for each in values) else causes.RANKS_DECIDE_ALONE
                    self._differ(kind="setting", name=name, summary=summary, causes=[cause])

    def on_update(self, strategy: Strategy) -> None:
        if not self._compare_weights(strategy, f"after-{self.steps}", after_update=True):
            self.finish(strategy)

    def finish(self, strategy: Strategy, *, has_ended: bool = False) -> NoReturn:
        ranks: Outcome | None = self._ranks.read("outcome")
        if ranks is not None and self.steps == ranks.steps and has_ended:
            self.steps -= 1  # a difference belongs to the last step
            self._compare_weights(strategy, "end", after_update=True)
            self.steps += 1
        if ranks is not None and ranks.kind == "finished" and self.steps < ranks.steps:
            summary = f"One process stops after {self.steps} steps on the rows from which the ranks make more."
            self._end("regroup", difference=Difference(step=self.steps + 1, kind="steps", summary=summary))
        self._end("finished")

    def _compare_weights(self, strategy: Strategy, moment: str, *, after_update: bool) -> bool:
        """False if the ranks did not get as far."""
        snapshot: Snapshot | None = self._ranks.read(moment)
        if snapshot is None:
            return False
        model, buffers = self.modules.index(strategy.module), buffers_in(strategy) if after_update else {}
        own = parameters_in(strategy) | buffers
        for name in dict.fromkeys([*snapshot.unequal, *own, *snapshot.names]):
            before = self._weights.get((model, name))
            theirs = snapshot.changed.get(name, before)
            kind = "buffer" if name in buffers else "weight"
            if name in snapshot.unequal:
                summary = f"The ranks hold different values of {name}."
                self._differ(kind=kind, name=name, summary=summary, causes=[causes.REPLICAS_DRIFT])
            if name not in own or theirs is None or name not in snapshot.names:
                self._differ(kind=kind, name=name, summary=f"Only one of the two runs has {name}.")
            self._weights[model, name] = theirs
            relative = weight_gap(self._read_weight(strategy, own[name]), theirs, before)
            if relative > 10 * self._tolerance(strategy):
                summary = f"The change of {name} is {relative:.2%} off."
                cause = (
                    causes.BUFFER if name in buffers else causes.UPDATE if moment.startswith("after") else causes.EDIT
                )
                self._differ(kind=kind, name=name, summary=summary, relative=relative, causes=[cause])
            if after_update and name in snapshot.changed:
                self._take(strategy, own[name], theirs)
        return True

    def _tolerance(self, strategy: Strategy) -> float:
        dtypes = {strategy.precision.autocast, *(each.dtype for each in strategy.module.parameters())}
        return self.request.tolerance or default_tolerance(dtypes)

    def _read_weight(self, strategy: Strategy, tensor: Tensor) -> Tensor:
        return strategy.state.read_weight(tensor) if isinstance(tensor, torch.nn.Parameter) else tensor.to_dense()

    def _take(self, strategy: Strategy, tensor: Tensor, value: Tensor) -> None:
        if isinstance(tensor, torch.nn.Parameter) and strategy.needs.partitions_state:
            strategy.state.write_weight(tensor, value)
        elif tensor.shape == value.shape and not tensor.is_sparse:
            tensor.data.copy_(value)  # .data: a graph that saved the tensor stays valid

    def _differ(self, **fields: Any) -> NoReturn:
        self._end("differs", difference=Difference(step=self.steps + 1, **fields))

    def _end(self, kind: Ending, **fields: Any) -> NoReturn:
        self.trace.end(Outcome(kind=kind, steps=self.steps, largest=self._largest, **fields))
