"""The generators behind `Run.epochs`, `Run.steps` and `Epoch.steps`."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Generic, TypeVar

from .. import _native, _random
from .._arguments import to_utf8
from .._checks.script_checks import ScriptChecks
from .._data.loader import Loader
from .._interpreter import LoopExit, LoopExitDetector
from .._loss import LossFunction
from .._streams.loader import StreamLoader
from .._tracking.tracking import Tracking
from .engine import Engine, LoopStatus
from .loss_scaling import LossScaling
from .passes import EarlierPasses, FeatureFunction, PassBuilder, StepFunctions
from .update_detector import UpdateDetector

_T = TypeVar("_T")


@dataclasses.dataclass(frozen=True)
class Step:
    """One optimizer update. Its whole gradient is in the parameters' `.grad`."""

    number: int
    """The step's number, which counts from 1 across epochs."""
    loss: float
    """The weighted mean of the loss over the step's micro-batches."""
    metrics: Mapping[str, float]
    """The weighted mean of each metric, and the loss and metrics of each earlier pass."""
    weight: float
    """The sum of the micro-batches' weights."""


class Epoch:
    """One pass over the data, as `Run.epochs` yields it."""

    def __init__(self, driver: LoopDriver, number: int) -> None:
        self._driver = driver
        self.number = number
        """The epoch's number, which counts from 0."""

    def steps(
        self,
        loss: LossFunction,
        *,
        before: EarlierPasses | None = None,
        features: FeatureFunction | None = None,
    ) -> Iterable[Step]:
        """Yields the epoch's remaining steps, and ends once every trainer holds the last one.

        Args:
            loss: Takes one collated micro-batch, on the device. A trainer also calls it before its
                first step, to warm up, and discards the result.
            before: Passes over the same samples that come first in each step, such as a GAN's
                discriminator. Each is a name, a loss function, and the function that applies that
                loss's whole gradient.
            features: Takes each micro-batch in place of `loss`, and gives tensors with a row for
                each sample. `loss` then takes those of the whole global batch.
        """
        self._driver.loader.restart()
        functions = StepFunctions(loss, before, features)
        return LoopIterable(functools.partial(self._driver.steps, functions, of_epoch=True))


class LoopIterable(Generic[_T]):
    """Starts one of the driver's generators for each `for` statement.

    The user gets this in place of an iterator. Only the `for` statement then holds the iterator,
    and drops it at the moment when the loop is left.
    """

    def __init__(self, start: Callable[[LoopExitDetector], Iterator[_T]]) -> None:
        self._start = start

    def __iter__(self) -> Iterator[_T]:
        detector = LoopExitDetector()
        return detector.wrap(self._start(detector), _native.make_witness)


class LoopDriver:
    """Asks the engine for each epoch and step, and tells it how the user's code left them.

    A loop that is left early ends in one of three ways: its last step counts, its last step was
    never applied and does not count, or an exception may have spoilt this trainer's state.

    The Run and its live iterators share the driver. Only the loop's thread advances it.
    """

    def __init__(
        self,
        engine: Engine,
        status: LoopStatus,
        loader: Loader | StreamLoader,
        checks: ScriptChecks,
        updates: UpdateDetector,
        scaling: LossScaling,
        tracking: Tracking,
        *,
        overlaps_reduction: bool,
    ) -> None:
        """`overlaps_reduction` says whether gradients are reduced during the backward pass."""
        self.loader = loader
        self._engine, self._status, self._tracking = engine, status, tracking
        self._checks, self._updates, self._scaling = checks, updates, scaling
        self._passes = PassBuilder(checks, scaling, overlaps_reduction=overlaps_reduction)

    def epochs(
        self, count: int, max_steps: int | None, detector: LoopExitDetector
    ) -> Iterator[Epoch]:
        loop, call, status = self._engine.loop, self._engine.lock.call, self._status
        self._scaling.before_loop()
        self._checks.before_loop()
        call(loop.open, count, max_steps)
        status.in_loop = True
        self._tracking.begin(loop)
        while (number := call(loop.next_epoch)) is not None:
            _random.seed_from_torch()
            detector.record_request()
            try:
                yield Epoch(self, number)
            except GeneratorExit:
                if not loop.closed():
                    by_exception = (
                        detector.classify_exit() is LoopExit.EXCEPTION
                        or self._body_may_have_raised()
                    )
                    status.in_loop = by_exception
                    self._leave_open_body(by_exception=by_exception)
                    call(loop.leave_epochs, by_exception)
                raise
            # A body is still open here if its loop was left while a variable held the iterator.
            if self._body_may_have_raised():
                self._leave_open_body(by_exception=True)
                _native.refuse(
                    f"the steps of epoch {number} were left within a `try` or `with` while a "
                    "variable held their iterator, so an exception may have cut a body short; "
                    "to end the job early, call run.stop() in place of `break`"
                )
            self._leave_open_body(by_exception=False)
            self._checks.after_epoch()
            self.send_warnings()
            if status.stop_requested:
                call(loop.leave_epochs, False)
                break
        status.in_loop = False

    def steps(
        self, functions: StepFunctions, detector: LoopExitDetector, *, of_epoch: bool
    ) -> Iterator[Step]:
        """Yields one epoch's steps. `of_epoch` is false if the user's loop has no epochs."""
        loop, call, status = self._engine.loop, self._engine.lock.call, self._status
        status.has_stepped = False
        try:
            call(loop.open_steps, self._passes.build(functions))
            # Every trainer warms up on the same samples, so the DataLoader workers that were
            # started for the warm-up have the same seeds on all trainers.
            self.loader.restart()
            self._checks.before_steps()
            while (step := self._next_step()) is not None:
                self._checks.before_body()
                self._act_on_stream()
                self._updates.begin_body()
                status.steps_begun += 1
                detector.record_request()
                _random.seed_from_torch()
                status.open_body, status.has_stepped, number = detector, True, step.number
                yield Step(number, step.loss, step.metrics, step.weight)
                if status.open_body is None:  # The loop over epochs has left these steps already.
                    return
                status.open_body = None
                self._updates.end_body()
        except GeneratorExit:
            if status.open_body is detector and not loop.closed():
                loop_exit = detector.classify_exit()
                if loop_exit is LoopExit.WRAPPER_EXHAUSTED and of_epoch:
                    self._on_wrapper_exhausted(number)
                else:
                    self._leave_open_body(by_exception=loop_exit is LoopExit.EXCEPTION)
            raise
        except BaseException:
            call(loop.leave_steps, True)
            raise
        _random.seed_from_torch()

    def send_warnings(self) -> None:
        """Passes the checks' warnings to the engine, which takes them only within the loop."""
        while self._checks.warnings:
            self._engine.lock.call(self._engine.loop.warn, to_utf8(self._checks.warnings.pop(0)))

    def _act_on_stream(self) -> None:
        """Passes on a stream's warnings, and saves the last step before a broken shard."""
        if isinstance(self.loader, StreamLoader):
            findings = self.loader.collect()
            self._checks.warnings += findings.warnings
            if findings.needs_checkpoint:
                self._engine.lock.call(self._engine.loop.save, None, {})

    def _next_step(self) -> _native.Step | None:
        loop, call, status = self._engine.loop, self._engine.lock.call, self._status
        self.send_warnings()
        if status.stop_requested:
            if status.has_stepped:
                call(loop.leave_steps, False)
            else:
                call(loop.leave_steps_unapplied)
            return None
        status.awaits_step = True
        try:
            return call(loop.next_step)
        finally:
            status.awaits_step = False

    def _on_wrapper_exhausted(self, step_number: int) -> None:
        """Ends the epoch if it is complete, and otherwise the job.

        A zip() that is exactly as long as the epoch ends without asking for a further step.
        """
        loop = self._engine.loop
        if not loop.step_ends_epoch() or not self._updates.was_applied():
            self._checks.warnings.append(
                f"an iterator around the epoch's steps, such as zip() or islice(), has run out at "
                f"step {step_number}. That ends the whole job, as `break` does; for shorter "
                "epochs, pass order and epoch_size"
            )
            self._leave_open_body(by_exception=False)
            return
        self._status.open_body = None
        self._updates.end_body()
        has_ended = False
        try:
            has_ended = self._next_step() is None
        finally:
            if not has_ended:
                self._engine.lock.call(loop.leave_steps, True)
        _random.seed_from_torch()

    def _body_may_have_raised(self) -> bool:
        detector = self._status.open_body
        return detector is not None and detector.may_have_caught_exception()

    def _leave_open_body(self, *, by_exception: bool) -> None:
        """Tells the engine that the steps were left from within a body, if one is open."""
        loop, call = self._engine.loop, self._engine.lock.call
        if self._status.open_body is None:
            return
        self._status.open_body = None
        self.send_warnings()
        if by_exception or self._updates.was_applied():
            call(loop.leave_steps, by_exception)
        else:
            call(loop.leave_steps_unapplied)
        _random.seed_from_torch()
