"""The training loop."""

from __future__ import annotations

import dataclasses
import functools
import gc
import operator
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Generic, SupportsFloat, TypeAlias, TypeVar

import torch

from . import (
    _compiling,
    _data_checks,
    _loading,
    _loss,
    _model,
    _native,
    _process,
    _random,
    _settings,
    _state,
)
from ._leaving import Consumer, Ending
from ._loss import LossFunction, Scores
from ._script_record import ScriptRecord
from ._threads import Turns
from ._unregistered import StateWatch
from ._updates import UpdateWatch

_T = TypeVar("_T")
_Files: TypeAlias = Mapping[str, bytes | str | os.PathLike[str]] | str | os.PathLike[str]
_INT64_MAX = 2**63 - 1


@dataclasses.dataclass(frozen=True)
class Step:
    """One optimizer update. Its whole gradient is in the parameters' `.grad`."""

    number: int
    """Counts from 1, across epochs."""
    loss: float
    """The weighted mean over its micro-batches."""
    metrics: Mapping[str, float]
    """The same for each metric."""
    weight: float
    """The sum of their weights."""


class Epoch:
    def __init__(self, run: Run, number: int) -> None:
        self._run = run
        self.number = number
        """Counts from 0."""

    def steps(self, loss: LossFunction) -> Iterable[Step]:
        """The epoch's remaining steps. It ends once every trainer holds the last one.

        `loss` takes one collated micro-batch, on the device. A trainer also calls it before its
        first step, to warm up, and discards the result.
        """
        self._run._loader.restart()
        return _Loop(functools.partial(self._run._steps, loss, of_epoch=True))


class _Loop(Generic[_T]):
    """Not the iterator itself, so that only the `for` statement holds that, and drops it."""

    def __init__(self, start: Callable[[Consumer], Iterator[_T]]) -> None:
        self._start = start

    def __iter__(self) -> Iterator[_T]:
        consumer = Consumer()
        return consumer.hand_out(self._start(consumer), _native.make_witness)


@dataclasses.dataclass
class _Whereabouts:
    loader: _loading.Loader
    in_loop: bool = False
    # It is the code that has taken the step whose body is running.
    in_body_of: Consumer | None = None
    # Within these steps().
    has_stepped: bool = False
    awaits_step: bool = False
    is_stopping: bool = False
    warns_at_exit: bool = False

    def on_load(self) -> None:
        """A joiner's workers were forked for its warm-up, and the data may depend on the state."""
        if not self.has_stepped:
            self.loader.restart()


def _close(loop: _native.Loop, turns: Turns, where: _Whereabouts) -> None:
    if loop.closed():
        return
    if where.in_loop and not where.warns_at_exit:
        _process.warn_of_unfinished_loop()
    turns.take_last(loop.close)


def _warn_at_exit(where: _Whereabouts) -> None:
    """The worker takes the line before this warning for the script's message to sys.exit().

    So the warning must follow that message, and precede whatever the atexit handlers print.
    """
    trainer = os.getpid()

    def warn() -> None:
        if where.in_loop and os.getpid() == trainer:  # A loading worker inherits this call.
            _process.warn_of_unfinished_loop()

    where.warns_at_exit = True
    threading._register_atexit(warn)  # type: ignore[attr-defined]


class Run:
    """One trainer's part in a job. Started without a worker, a script is its job's only trainer."""

    def __init__(
        self,
        model: torch.nn.Module,
        optimizer: torch.optim.Optimizer,
        dataset: _loading.MapStyle,
        *,
        global_batch: int,
        micro_batch: int | None = None,
        seed: int = 0,
        shuffle: bool = True,
        drop_last: bool = False,
        order: _loading.Order | None = None,
        epoch_size: int | None = None,
        collate_fn: _loading.Collate | None = None,
        num_workers: int | None = None,
        worker_init_fn: Callable[[int], object] | None = None,
        bf16: bool = False,
        bf16_gradients: bool = False,
        recut: bool | None = None,
        reproducible: bool = False,
        state: Mapping[str, _state.Stateful] | None = None,
        definition: Mapping[str, object] | None = None,
    ) -> None:
        """
        Args:
            model: On `lockstep.device()`.
            optimizer: Any that needs no closure.
            dataset: Has `__len__` and `__getitem__`, and is the same on every trainer.
            global_batch: Samples per step, over all trainers.
            micro_batch: Samples per forward pass. Divides `global_batch`, which is its default.
            seed: Decides the sample order and every random stream within the loop.
            shuffle: Whether each epoch has a random order of its own.
            drop_last: Leaves out an epoch's last step if it is short.
            order: Takes the place of shuffling. `order(epoch, positions)` gives an index for each
                of one step's positions, and may draw from the global generators.
            epoch_size: The positions in an epoch of that order. Default: the data set's length.
            collate_fn: As for DataLoader.
            num_workers: Processes that load ahead, or 0. Default: 2, 1 on one core, and 0 for
                a data set that holds tensors on the GPU.
            worker_init_fn: As for DataLoader. The workers of `evaluate` call it too.
            bf16: Runs the loss function under bfloat16 autocast.
            bf16_gradients: Sends float32 gradients over NCCL and Gloo as bfloat16.
            recut: Cuts a step into smaller micro-batches where the trainers could not share the
                given ones evenly. That assumes a loss in which no sample depends on the others
                of its micro-batch. Default: true unless `micro_batch` is given. A reproducible
                job is never recut.
            reproducible: Makes the result the same bit for bit on any number of trainers.
            state: Is registered, by name.
            definition: Whatever else decides the result. A trainer or a checkpoint that differs in
                it is refused.
        """
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            _native.refuse(
                "a group from init_process_group() would not survive a regroup; remove that call"
            )
        self._device = _process.device()
        self._model = _model.Model(model)
        self._collate = collate_fn
        self._workers = _loading.Workers(
            num_workers, worker_init_fn, bool(reproducible), set(_loading.open_sockets().values())
        )
        self._loader = self._make_loader(dataset, collate_fn)
        self._where = _Whereabouts(self._loader)
        self._values = _state.Values(self._device, self._where.on_load)

        wrapped = _state.Optimizer(optimizer, model)
        self._optimizer = _state.Part("optimizer", wrapped, self._device)
        facts = {f"definition.{name}": str(value) for name, value in (definition or {}).items()}
        facts |= wrapped.describe("optimizer") | _data_checks.describe_subsets(dataset)
        for name, thing in (state or {}).items():
            if isinstance(thing, torch.optim.Optimizer):
                facts |= _state.Optimizer(thing, model).describe(f"optimizer {name}")
        self._overlaps = _native.uses_nccl() and _native.has_worker() and not reproducible
        options = _native.Options(
            global_batch=_whole("global_batch", global_batch),
            micro_batch=None if micro_batch is None else _whole("micro_batch", micro_batch),
            seed=_whole("seed", seed),
            shuffle=bool(shuffle),
            drop_last=bool(drop_last),
            order=None if order is None else _loading.order_for_engine(order),
            epoch_size=None if epoch_size is None else _whole("epoch_size", epoch_size),
            bf16=bool(bf16),
            bf16_gradients=bool(bf16_gradients),
            recut=None if recut is None else bool(recut),
            reproducible=bool(reproducible),
            definition={_process.printable(k): _process.printable(v) for k, v in facts.items()},
        )
        script = Path(getattr(sys.modules["__main__"], "__file__", "python")).stem
        self._loop = _native.Loop(
            self._model,
            self._optimizer,
            self._values,
            self._loader,
            options,
            _process.printable(script),
        )
        self._turns = Turns()
        # The engine's threads must end before the interpreter does.
        weakref.finalize(self, _close, self._loop, self._turns, self._where)
        if _native.has_worker() and threading.current_thread() is threading.main_thread():
            _warn_at_exit(self._where)
        if reproducible and "torch._dynamo" in sys.modules:
            torch.use_deterministic_algorithms(True)  # From Python, it also reaches the compiler.

        # Nothing that the engine holds may refer to the Run, which could then never be freed.
        where = self._where
        self._warnings: list[str] = []
        self._registered: dict[str, Any] = {"optimizer": optimizer}
        self._updates = UpdateWatch(model)
        self._updates.follow(optimizer)
        self._watch = StateWatch(
            model, self._registered, self.values, self._device, self._warnings.append
        )
        self._probe_data = functools.partial(
            _data_checks.probe,
            self._loader,
            order,
            global_batch=global_batch,
            epoch_size=epoch_size or len(self._loader),
            reproducible=reproducible,
            warn=self._warnings.append,
        )
        self._record = ScriptRecord(
            _model.ModelSettings(self._model),
            functools.partial(_settings.read, model, self._registered),
            lambda: where.awaits_step,
            self._warnings.append,
        )
        self._loop.register(
            "model_settings", _state.Part("model_settings", self._record, self._device)
        )
        for name, thing in (state or {}).items():
            self.register(name, thing)

    def register(self, name: str, thing: _state.Stateful) -> None:
        """Adds an object with `state_dict` and `load_state_dict` to the state, before the loop."""
        part = thing
        if isinstance(thing, torch.optim.Optimizer):
            part = _state.Optimizer(thing, self._model.module)
        self._turns.take(self._loop.register, name, _state.Part(name, part, self._device))
        self._registered[name] = thing
        self._updates.follow(thing)

    @property
    def values(self) -> dict[str, Any]:
        """Plain values that are part of the state, such as the best score so far."""
        return self._values.values

    @property
    def steps_per_epoch(self) -> int:
        return self._loop.steps_per_epoch()

    @property
    def is_leader(self) -> bool:
        """True on one trainer, within and after the loop. When that one is lost, another leads."""
        return self._loop.is_leader()

    def epochs(self, count: int, *, max_steps: int | None = None) -> Iterable[Epoch]:
        """The job's remaining epochs, out of `count`. The job also ends after step `max_steps`.

        It ends once the final checkpoint is committed. A trainer that the job has no use for exits
        instead of returning from it.
        """
        steps = None if max_steps is None else _whole("max_steps", max_steps)
        return _Loop(functools.partial(self._epochs, _whole("the number of epochs", count), steps))

    def steps(self, loss: LossFunction, *, max_steps: int) -> Iterable[Step]:
        """The same loop without epochs: the job's remaining steps."""

        def flattened(consumer: Consumer) -> Iterator[Step]:
            for _ in self._epochs(_INT64_MAX, _whole("max_steps", max_steps), consumer):
                yield from self._steps(loss, consumer, of_epoch=False)

        return _Loop(flattened)

    def stop(self) -> None:
        """Ends the job early, with a final checkpoint, however the loop is written.

        The body that is running goes on to its end, and so does the code after the epoch's steps.
        The loop then gives no further step or epoch.
        """
        self._where.is_stopping = True

    def evaluate(
        self,
        dataset: _loading.MapStyle,
        loss: LossFunction,
        *,
        name: str = "eval",
        batch_size: int | None = None,
        collate_fn: _loading.Collate | None = None,
    ) -> Scores:
        """Goes over all of `dataset`, in eval mode and without gradients.

        The trainers share the work, so all must make the same calls. The state is left as it was.
        `batch_size` and `collate_fn` default to `micro_batch` and the Run's.
        """
        loader = self._make_loader(dataset, collate_fn or self._collate)
        size = None if batch_size is None else _whole("batch_size", batch_size)
        function = _loss.for_engine(self._watch.checking_metrics(loss, name))
        with _random.others_kept():
            means, predictions = self._turns.take_at_once(
                "evaluate()", lambda: self._loop.evaluate(loader, function, name, size)
            )
        if self._where.in_loop:
            self._send_warnings()
        scores = Scores(means)
        scores.predictions = predictions
        return scores

    def save(self, tag: str | None = None, *, files: _Files | None = None) -> None:
        """Has a checkpoint taken before the next step. A tag's newest checkpoint is never pruned.

        `files` go into it too: all that a folder holds, or by name, each as bytes or a path.
        """
        contents = _read(files) if files is not None else {}
        self._turns.post(functools.partial(self._loop.save, tag, contents))

    def log(self, /, **figures: SupportsFloat) -> None:
        """Sends figures to the coordinator, which records them once however many trainers call."""
        numbers = {name: _number(name, value) for name, value in figures.items()}
        self._turns.post(functools.partial(self._loop.log, numbers))

    def _make_loader(
        self, dataset: _loading.MapStyle, collate: _loading.Collate | None
    ) -> _loading.Loader:
        return _loading.Loader(dataset, collate, self._workers, self._device)

    def _epochs(self, count: int, max_steps: int | None, consumer: Consumer) -> Iterator[Epoch]:
        loop, take, where = self._loop, self._turns.take, self._where
        _refuse_loss_scaling()
        self._record.begin(self._probe_data())
        take(loop.open, count, max_steps)
        where.in_loop = True
        while (number := take(loop.next_epoch)) is not None:
            _random.follow_torch()
            consumer.note_request()
            try:
                yield Epoch(self, number)
            except GeneratorExit:
                if not loop.closed():
                    where.in_loop = consumer.judge() is Ending.EXCEPTION or self._is_body_in_doubt()
                    self._leave_steps(by_exception=where.in_loop)
                    take(loop.leave_epochs, where.in_loop)
                raise
            # The steps may have been left while a variable holds their iterator.
            if self._is_body_in_doubt():
                self._leave_steps(by_exception=True)
                _native.refuse(
                    f"the steps of epoch {number} were left within a `try` or `with` while a "
                    "variable held their iterator, so an exception may have cut a body short; "
                    "to end the job early, call run.stop() in place of `break`"
                )
            self._leave_steps(by_exception=False)
            # What a checkpoint could not hold is better refused now than at the first.
            self._values.state_dict()
            self._optimizer.state_dict()
            self._watch.after_epoch()
            self._send_warnings()
            if where.is_stopping:
                take(loop.leave_epochs, False)
                break
        where.in_loop = False

    def _steps(self, loss: LossFunction, consumer: Consumer, *, of_epoch: bool) -> Iterator[Step]:
        loop, take, where = self._loop, self._turns.take, self._where
        where.has_stepped = False
        loss = self._watch.checking_metrics(loss)
        if self._overlaps:
            loss = _compiling.graphs_split_by_bucket()(loss)
        try:
            take(loop.open_steps, _loss.for_engine(loss))
            # Every trainer warms up on the same samples, so those workers have the same seeds.
            self._loader.restart()
            self._record.check_settings()
            while (step := self._next_step()) is not None:
                self._watch.before_body()
                self._updates.begin_body()
                consumer.note_request()
                _random.follow_torch()
                where.in_body_of, where.has_stepped, number = consumer, True, step.number
                yield Step(number, step.loss, step.metrics, step.weight)
                if where.in_body_of is None:
                    return
                where.in_body_of = None
                self._updates.end_body()
        except GeneratorExit:
            if where.in_body_of is consumer and not loop.closed():
                ending = consumer.judge()
                if ending is Ending.RUN_OUT and of_epoch:
                    self._run_out(number)
                else:
                    self._leave_steps(by_exception=ending is Ending.EXCEPTION)
            raise
        except BaseException:
            take(loop.leave_steps, True)
            raise
        _random.follow_torch()

    def _next_step(self) -> _native.Step | None:
        self._send_warnings()
        if self._where.is_stopping:
            if self._where.has_stepped:
                self._turns.take(self._loop.leave_steps, False)
            else:
                self._turns.take(self._loop.leave_steps_unapplied)
            return None
        self._where.awaits_step = True
        try:
            return self._turns.take(self._loop.next_step)
        finally:
            self._where.awaits_step = False

    def _run_out(self, number: int) -> None:
        """A zip() that is just as long as the epoch never asks the steps for their end."""
        if number % self.steps_per_epoch != 0 or not self._updates.applied():
            self._warnings.append(
                f"an iterator around the epoch's steps, such as zip() or islice(), has run out at "
                f"step {number}. That ends the whole job, as `break` does; for shorter epochs, "
                "pass order and epoch_size"
            )
            self._leave_steps(by_exception=False)
            return
        self._where.in_body_of = None
        self._updates.end_body()
        has_ended = False
        try:
            has_ended = self._next_step() is None
        finally:
            if not has_ended:
                self._turns.take(self._loop.leave_steps, True)
        _random.follow_torch()

    def _send_warnings(self) -> None:
        while self._warnings:
            self._turns.take(self._loop.warn, _process.printable(self._warnings.pop(0)))

    def _is_body_in_doubt(self) -> bool:
        consumer = self._where.in_body_of
        return consumer is not None and consumer.may_have_caught()

    def _leave_steps(self, *, by_exception: bool) -> None:
        if self._where.in_body_of is None:
            return
        self._where.in_body_of = None
        self._send_warnings()
        if by_exception or self._updates.applied():
            self._turns.take(self._loop.leave_steps, by_exception)
        else:
            self._turns.take(self._loop.leave_steps_unapplied)
        _random.follow_torch()


def _whole(name: str, value: Any) -> int:  # noqa: ANN401
    if not hasattr(value, "__index__") or abs(operator.index(value)) > _INT64_MAX:
        _native.refuse(f"{name} is {value!r}, but must be a whole number below 2**63")
    return operator.index(value)


def _number(name: str, value: SupportsFloat) -> float:
    if not hasattr(value, "__float__") or (isinstance(value, torch.Tensor) and value.numel() != 1):
        _native.refuse(f"log() takes single numbers, but {name} is a {type(value).__name__}")
    return float(value.detach() if isinstance(value, torch.Tensor) else value)


def _read(files: _Files) -> dict[str, bytes]:
    if not isinstance(files, Mapping):
        folder = Path(files)
        if not folder.is_dir():
            _native.refuse(f"save() takes a folder or a dict, but {str(folder)!r} is no folder")
        files = {
            str(path.relative_to(folder)): path for path in folder.rglob("*") if path.is_file()
        }
    return {
        _process.printable(name): source if isinstance(source, bytes) else Path(source).read_bytes()
        for name, source in files.items()
    }


def _refuse_loss_scaling() -> None:
    """A scaler lowers its scale in the body of a step that overflows, and such a step has none."""
    kinds = (torch.amp.GradScaler, *torch.amp.GradScaler.__subclasses__())
    for thing in gc.get_referrers(*kinds):
        if type(thing) in kinds and thing.is_enabled():
            _native.refuse(
                "fp16 loss scaling is not supported; remove the GradScaler, and pass bf16=True"
            )
