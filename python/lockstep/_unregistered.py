"""Warns of state that the loop keeps outside the Run's, where a join or a resume loses it."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import time
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from . import _variables
from ._leaves import leaves
from ._loss import LossFunction

# It looks before these bodies of a process. An average may be updated only every 100 steps.
_BODIES = frozenset(2**power for power in range(8))
# It also looks after each of the first epochs, and whenever some time has passed.
_EPOCHS = 3
_SECONDS_BETWEEN_LOOKS = 30
_LEAVES = 4096
_TENSORS = 64
_VALUES = 16


def _has(thing: object, *methods: str) -> bool:
    return all(callable(getattr(type(thing), method, None)) for method in methods)


@dataclasses.dataclass
class _Snapshot:
    name: str
    owner: weakref.ref[object]
    plain: list[tuple[str, str]]
    # A write through `.data` changes no version, so some values are kept too.
    samples: list[Tensor]

    def differs_from(self, other: _Snapshot) -> bool:
        def values(snapshot: _Snapshot) -> str:
            return repr([sample.tolist() for sample in snapshot.samples])

        return self.plain != other.plain or values(self) != values(other)


class StateWatch:
    def __init__(
        self,
        model: nn.Module,
        registered: Mapping[str, Any],
        values: Mapping[str, object],
        device: torch.device,
        warn: Callable[[str], None],
    ) -> None:
        """`registered` has the optimizer too, and may still grow."""
        self._model, self._registered, self._values = model, registered, values
        self._device, self._warn = device, warn
        self._bodies = self._epochs = 0
        self._looked_at = 0.0
        self._earlier: dict[int, _Snapshot] | None = None
        self._latest: dict[int, _Snapshot] | None = None
        self._named: set[str] = set()
        self._losses_checked: set[str | None] = set()

    def before_body(self) -> None:
        """Never waits for the device: what one body's look has copied is read before the next."""
        self._bodies += 1
        self._compare()
        if self._bodies in _BODIES or self._is_due():
            self._look()

    def after_epoch(self) -> None:
        self._epochs += 1
        if self._epochs <= _EPOCHS or self._is_due():
            self._compare(waits=True)
            self._look()
            self._compare(waits=True)

    def _is_due(self) -> bool:
        return time.monotonic() > self._looked_at + _SECONDS_BETWEEN_LOOKS

    def _look(self) -> None:
        self._looked_at = time.monotonic()
        covered = functools.cache(self._objects_in_state)
        known = {id(self._model), *map(id, self._registered.values())}
        storages = functools.cache(self._storages_in_state)
        self._latest = {}
        for name, thing in _variables.reachable(_variables.of_loop()):
            if id(thing) in known or name in self._named or not _has(thing, "state_dict"):
                continue
            # A stateful DataLoader would start its workers to answer.
            if not isinstance(thing, DataLoader) and id(thing) not in covered():
                # This is the user's code, which nobody has asked to be called here.
                with contextlib.suppress(Exception):
                    self._latest[id(thing)] = _take_snapshot(name, thing, storages)

    def _objects_in_state(self) -> set[int]:
        """A registered object's state_dict is taken to cover what that object holds."""
        held = (thing for _, thing in _variables.reachable(self._registered.items()))
        return set(map(id, itertools.chain(held, self._model.modules())))

    def _storages_in_state(self) -> set[int]:
        held = [thing.state_dict() for thing in self._registered.values()]
        found = (leaf for _, leaf in leaves([held, self._values]))
        return {
            tensor.untyped_storage().data_ptr()
            for tensor in itertools.chain(self._model.parameters(), self._model.buffers(), found)
            if isinstance(tensor, Tensor) and tensor.layout == torch.strided
        }

    def _compare(self, *, waits: bool = False) -> None:
        if self._latest is None:
            return
        earlier, latest = self._earlier, self._latest
        self._earlier, self._latest = latest, None
        if earlier is None:
            return
        if waits and self._device.type == "cuda" and any(each.samples for each in latest.values()):
            torch.cuda.current_stream(self._device).synchronize()
        for key, now in latest.items():
            before = earlier.get(key)
            if before and before.owner() is now.owner():
                if now.differs_from(before):
                    self._name(
                        now.name,
                        f"`{now.name}` changes in the loop but is not in the state, so a trainer "
                        "that joins or resumes starts it afresh. Pass it to run.register() before "
                        "the loop",
                    )
            elif self._optimizes_model(now.owner()):
                self._name(
                    now.name,
                    f"`{now.name}` is an optimizer that the loop has made, so a trainer that joins "
                    "or resumes lacks it. Make it before the loop, pass it to run.register(), and "
                    "choose by the epoch's or the step's number which optimizer steps",
                )

    def _optimizes_model(self, thing: object) -> bool:
        if not isinstance(thing, torch.optim.Optimizer):
            return False
        held = {id(parameter) for group in thing.param_groups for parameter in group["params"]}
        return not held.isdisjoint(map(id, self._model.parameters()))

    def _name(self, variable: str, warning: str) -> None:
        self._named.add(variable)
        self._warn(warning)

    def checking_metrics(self, loss: LossFunction, evaluation: str | None = None) -> LossFunction:
        """Watches the first call of the training's loss function, or of a named evaluation's."""
        if evaluation in self._losses_checked:
            return loss

        def call(batch: object) -> Any:  # noqa: ANN401
            if evaluation in self._losses_checked:
                return loss(batch)
            self._losses_checked.add(evaluation)
            metrics = dict(self._metrics(loss))
            before = {name: _accumulated(metric) for name, metric in metrics.items()}
            result = loss(batch)
            for name, metric in metrics.items():
                if name not in self._named and _accumulated(metric) != before[name]:
                    self._name(
                        name,
                        f"the loss function updates `{name}`, which therefore sees only one "
                        "trainer's share of the batches. Return the figure in Loss(metrics=...), "
                        "or update it from the predictions that evaluate() gathers",
                    )
            return result

        return call

    def _metrics(self, loss: LossFunction) -> Iterator[tuple[str, object]]:
        """Finds the objects of torchmetrics and its kin, which sum over ranks only under DDP."""
        roots = [*_variables.of_loop(), ("model", self._model), ("loss", loss)]
        seen: set[int] = set()
        for name, thing in _variables.reachable(roots):
            parts = thing.named_modules(prefix=name) if _has(thing, "named_modules") else ()  # type: ignore[attr-defined]
            for path, part in ((name, thing), *parts):
                if id(part) not in seen and _has(part, "update", "compute"):
                    seen.update(map(id, _with_submodules(part)))
                    yield path, part


def _with_submodules(thing: object) -> list[object]:
    return list(thing.modules()) if isinstance(thing, nn.Module) else [thing]


def _accumulated(metric: object) -> list[object]:
    attributes = [getattr(part, "__dict__", {}) for part in _with_submodules(metric)]
    return [
        (id(leaf), _version(leaf)) if isinstance(leaf, Tensor) else repr(leaf)
        for _, leaf in itertools.islice(leaves(attributes), _LEAVES)
        if isinstance(leaf, Tensor | int | float)
    ]


def _version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def _take_snapshot(name: str, thing: Any, storages: Callable[[], set[int]]) -> _Snapshot:  # noqa: ANN401
    plain, tensors = [], []
    for path, leaf in itertools.islice(leaves(thing.state_dict()), _LEAVES):
        if isinstance(leaf, int | float | str):
            plain.append((path, repr(leaf)))
        elif (
            isinstance(leaf, Tensor)
            and leaf.layout == torch.strided
            and leaf.untyped_storage().data_ptr() not in storages()
        ):
            plain.append((path, str(_version(leaf))))
            tensors.append(leaf)
    samples = []
    for tensor in tensors[:: len(tensors) // _TENSORS + 1]:
        spread = tensor.detach().reshape(-1)[:: tensor.numel() // _VALUES + 1]
        samples.append(spread.to("cpu", non_blocking=True, copy=True))
    return _Snapshot(name, weakref.ref(thing), plain, samples)
