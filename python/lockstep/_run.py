"""`Run`, the package's entry point. It checks its arguments and puts the other parts together."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, SupportsFloat

import torch

from . import _arguments, _loss, _native, _process, _random
from ._arguments import to_int64, to_utf8
from ._checks import data_consistency, stream_consistency
from ._checks.script_checks import ScriptChecks
from ._data.loader import Collate, Loader, MapStyleDataset
from ._data.loader_workers import WorkerOptions, open_tcp_sockets
from ._data.order import Order, order_for_engine
from ._interpreter import LoopExitDetector
from ._loop.driver import Epoch, LoopDriver, LoopIterable, Step
from ._loop.engine import Engine, LoopStatus
from ._loop.loss_scaling import LossScaling
from ._loop.passes import EarlierPasses, FeatureFunction, StepFunctions
from ._loop.update_detector import UpdateDetector
from ._loss import LossFunction, Scores
from ._state.model import Model
from ._state.optimizer import OptimizerState
from ._state.parts import Part, Stateful, Values
from ._streams.kinds import shards_of
from ._streams.loader import StreamLoader, read_whole
from ._streams.shards import Stream
from ._torchmetrics.evaluations import Evaluations
from ._tracking.tracking import Tracker, Tracking


class Run:
    """One trainer's part in a job.

    A script that is started without a worker is its job's only trainer. One thread runs the loop,
    and any thread may call `log`, `save` and `stop`.
    """

    def __init__(
        self,
        model: torch.nn.Module,
        optimizer: torch.optim.Optimizer,
        dataset: MapStyleDataset | Stream,
        *,
        global_batch: int,
        micro_batch: int | None = None,
        seed: int = 0,
        shuffle: bool = True,
        drop_last: bool = False,
        order: Order | None = None,
        epoch_size: int | None = None,
        collate_fn: Collate | None = None,
        num_workers: int | None = None,
        worker_init_fn: Callable[[int], object] | None = None,
        bf16: bool = False,
        bf16_gradients: bool = False,
        recut: bool | None = None,
        reproducible: bool = False,
        state: Mapping[str, Stateful] | None = None,
        definition: Mapping[str, object] | None = None,
        trackers: Iterable[Tracker] = (),
    ) -> None:
        """
        Args:
            model: The module to train, which must be on `lockstep.device()`.
            optimizer: Any optimizer that needs no closure.
            dataset: Anything with `__len__` and `__getitem__`, or a stream: a Hugging Face
                IterableDataset, a WebDataset, or an object with `shards` and `read_shard`. It must
                be the same on every trainer.
            global_batch: Samples per step, over all trainers.
            micro_batch: Samples per forward pass. Divides `global_batch`, which is its default.
            seed: Decides the sample order and every random stream within the loop.
            shuffle: Whether each epoch has a random order of its own.
            drop_last: Leaves out an epoch's last step if it is short.
            order: Takes the place of shuffling. `order(epoch, positions)` gives an index for each
                of one step's positions, and may draw from the global generators.
            epoch_size: The number of positions in an epoch of `order`. Default: the data set's
                length.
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
            state: Objects to `register`, by name.
            definition: Whatever else decides the result. A trainer or a checkpoint that differs in
                it is refused.
            trackers: Objects from `lockstep.trackers`, or functions of a step and its figures.
                Each gets every step, evaluation and call of `log` at least once, from the leader.
        """
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            _native.refuse(
                "a group from init_process_group() would not survive a regroup; remove that call"
            )
        self._device = device = _process.device()
        self._model = Model(model)
        self._collate = collate_fn
        self._worker_options = WorkerOptions(
            num_workers, worker_init_fn, bool(reproducible), set(open_tcp_sockets().values())
        )
        loader: Loader | StreamLoader
        if (shards := shards_of(dataset)) is None:
            loader = Loader(dataset, collate_fn, self._worker_options, device)
            data_fingerprint = data_consistency.subset_fingerprint(dataset)
            probe = functools.partial(
                data_consistency.probe,
                loader,
                order,
                global_batch=global_batch,
                epoch_size=epoch_size or len(loader),
            )
        else:
            loader = StreamLoader(
                dataset,
                shards,
                collate_fn,
                self._worker_options,
                device,
                global_batch=to_int64("global_batch", global_batch),
                micro_batch=None if micro_batch is None else to_int64("micro_batch", micro_batch),
                seed=to_int64("seed", seed),
                shuffle=bool(shuffle),
                drop_last=bool(drop_last),
            )
            data_fingerprint = shards.fingerprint()
            probe = functools.partial(stream_consistency.probe, loader)
        self._loader = loader
        self._status = status = LoopStatus()

        # The native loop holds callbacks such as this one, so they must not refer to `self`.
        def on_values_loaded() -> None:
            # A joiner's DataLoader workers were forked for its warm-up, before it had the state
            # that the data may depend on.
            if not status.has_stepped:
                loader.restart()

        self._values = Values(device, on_values_loaded)
        optimizer_state = OptimizerState(optimizer, model)
        optimizer_part = Part("optimizer", optimizer_state, device)
        fingerprint = _job_fingerprint(
            definition or {}, model, optimizer_state, data_fingerprint, state or {}
        )
        overlaps_reduction = _native.uses_nccl() and _native.has_worker() and not reproducible
        options = _native.Options(
            global_batch=to_int64("global_batch", global_batch),
            micro_batch=None if micro_batch is None else to_int64("micro_batch", micro_batch),
            seed=to_int64("seed", seed),
            shuffle=bool(shuffle),
            drop_last=bool(drop_last),
            order=None if order is None else order_for_engine(order),
            epoch_size=None if epoch_size is None else to_int64("epoch_size", epoch_size),
            bf16=bool(bf16),
            bf16_gradients=bool(bf16_gradients),
            recut=None if recut is None else bool(recut),
            reproducible=bool(reproducible),
            definition=fingerprint,
        )
        script = to_utf8(Path(getattr(sys.modules["__main__"], "__file__", "python")).stem)
        loop = _native.Loop(self._model, optimizer_part, self._values, loader, options, script)
        tracking = Tracking(trackers, status)
        self._engine = Engine(loop, status, before_close=tracking.end)
        if reproducible and "torch._dynamo" in sys.modules:
            # The engine sets this in C++, but only the Python call reaches the compiler too.
            torch.use_deterministic_algorithms(True)

        self._registered: dict[str, Any] = {"optimizer": optimizer}
        scaling = LossScaling(self._registered, lambda: status.in_loop)
        self._updates = UpdateDetector(model, scaling)
        self._updates.watch_if_optimizer(optimizer)
        self._checks = ScriptChecks(
            self._model,
            registered=self._registered,
            values=self.values,
            growing_parts=[self._values, optimizer_part],
            device=device,
            summarize_data=functools.partial(probe, reproducible=reproducible),
            is_joining=lambda: status.awaits_step,
        )
        self._driver = LoopDriver(
            self._engine,
            status,
            loader,
            self._checks,
            self._updates,
            scaling,
            tracking,
            overlaps_reduction=overlaps_reduction,
        )
        self._evaluations = Evaluations(model, status, self._checks.warnings.append)
        settings = tracking.carried_by(self._checks.record)
        loop.register("model_settings", Part("model_settings", settings, device))
        loop.set_apply_changes(self._checks.record.apply_changes)
        for name, thing in (state or {}).items():
            self.register(name, thing)

    def register(self, name: str, thing: Stateful) -> None:
        """Adds an object with `state_dict` and `load_state_dict` to the state, before the loop."""
        stateful = thing
        if isinstance(thing, torch.optim.Optimizer):
            stateful = OptimizerState(thing, self._model.module)
        self._engine.lock.call(self._engine.loop.register, name, Part(name, stateful, self._device))
        self._registered[name] = thing
        self._updates.watch_if_optimizer(thing)

    @property
    def values(self) -> dict[str, Any]:
        """Plain values that are part of the state, such as the best score so far."""
        return self._values.values

    @property
    def steps_per_epoch(self) -> int:
        """The number of steps in an epoch, for a scheduler that needs the job's length."""
        return self._engine.loop.steps_per_epoch()

    @property
    def total_steps(self) -> int | None:
        """The step at which the job ends, or None if only its stream can tell.

        It is known within the loop, since a resume with another batch size or data set moves it.
        """
        return self._engine.loop.total_steps()

    @property
    def is_leader(self) -> bool:
        """True on one trainer, within and after the loop. If the leader is lost, another leads."""
        return self._engine.loop.is_leader()

    @property
    def _holds_state(self) -> bool:
        """False in an epoch that the job had left before this trainer could join."""
        return self._engine.loop.holds_state()

    @property
    def _end_of_epoch(self) -> int | None:
        """The step that completes the present epoch. A stream knows it only afterwards."""
        return self._engine.loop.end_of_epoch()

    def epochs(self, count: int, *, max_steps: int | None = None) -> Iterable[Epoch]:
        """Yields the job's remaining epochs, out of `count`. Step `max_steps` also ends the job.

        The loop ends once the final checkpoint is committed. A trainer that the job has no use for
        exits instead of leaving the loop.
        """
        steps = None if max_steps is None else to_int64("max_steps", max_steps)
        epochs = to_int64("the number of epochs", count)
        return LoopIterable(functools.partial(self._driver.epochs, epochs, steps))

    def steps(
        self,
        loss: LossFunction,
        *,
        max_steps: int,
        before: EarlierPasses | None = None,
        features: FeatureFunction | None = None,
    ) -> Iterable[Step]:
        """Yields the job's remaining steps, for a loop without epochs. See `Epoch.steps`."""
        functions = StepFunctions(loss, before, features)

        def steps_of_all_epochs(detector: LoopExitDetector) -> Iterator[Step]:
            steps = to_int64("max_steps", max_steps)
            for _ in self._driver.epochs(_arguments.INT64_MAX, steps, detector):
                yield from self._driver.steps(functions, detector, of_epoch=False)

        return LoopIterable(steps_of_all_epochs)

    def stop(self) -> None:
        """Ends the job early, with a final checkpoint, however the loop is written.

        The body that is running goes on to its end, and so does the code after the epoch's steps.
        The loop then gives no further step or epoch.
        """
        self._status.stop_requested = True

    def evaluate(
        self,
        dataset: MapStyleDataset | Stream,
        loss: LossFunction,
        *,
        name: str = "eval",
        batch_size: int | None = None,
        collate_fn: Collate | None = None,
    ) -> Scores:
        """Computes `loss` over all of `dataset`, in eval mode and without gradients.

        The trainers share the work, so all must make the same calls. The state is left as it was.
        `batch_size` and `collate_fn` default to `micro_batch` and the Run's. Each trainer first
        reads all of a stream into its memory. A torchmetrics object that `loss` updates ends up
        with all of the batches, on every trainer.
        """
        if (shards := shards_of(dataset)) is not None:
            dataset = read_whole(shards, self._device)
        loader = Loader(dataset, collate_fn or self._collate, self._worker_options, self._device)
        size = None if batch_size is None else to_int64("batch_size", batch_size)

        def compute(function: LossFunction) -> Scores:
            wrapped = _loss.for_engine(self._checks.wrap_loss(function, name))
            means, predictions = self._engine.loop.evaluate(loader, wrapped, name, size)
            scores = Scores(means)
            scores.predictions = predictions
            return scores

        with _random.preserve_python_and_numpy():
            scores = self._engine.lock.call_or_refuse(
                "evaluate()", lambda: self._evaluations.run(loss, compute)
            )
        if self._status.in_loop:
            self._driver.send_warnings()
        return scores

    def save(self, tag: str | None = None, *, files: _arguments.Files | None = None) -> None:
        """Requests a checkpoint before the next step. A tag's newest checkpoint is never pruned.

        `files` go into the checkpoint too. Give a folder, or a dict from names to bytes or paths.
        """
        contents = _arguments.read_files(files) if files is not None else {}
        self._engine.lock.call_or_defer(functools.partial(self._engine.loop.save, tag, contents))

    def log(self, /, **figures: SupportsFloat) -> None:
        """Sends figures to the coordinator, which records them once however many trainers call."""
        numbers = {name: _arguments.to_logged_float(name, value) for name, value in figures.items()}
        self._engine.lock.call_or_defer(functools.partial(self._engine.loop.log, numbers))


def _job_fingerprint(
    definition: Mapping[str, object],
    model: torch.nn.Module,
    optimizer: OptimizerState,
    data: dict[str, str],
    state: Mapping[str, Stateful],
) -> dict[str, str]:
    """Returns the entries of the job's fingerprint that only Python can see.

    The engine adds its own, and refuses a trainer or a checkpoint whose fingerprint differs.
    """
    entries = {f"definition.{name}": str(value) for name, value in definition.items()}
    entries |= optimizer.fingerprint("optimizer") | data
    for name, stateful in state.items():
        if isinstance(stateful, torch.optim.Optimizer):
            entries |= OptimizerState(stateful, model).fingerprint(f"optimizer {name}")
    return {to_utf8(key): to_utf8(value) for key, value in entries.items()}
