"""Warns of state that the loop keeps outside the Run, where a join or a resume would lose it.

A "scan" takes a snapshot of each reachable object that has a `state_dict` and is not in the state.
An object whose snapshot differs between two scans is reported.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import time
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from .. import _interpreter
from .._nested import leaves
from .reachable_objects import has_methods, reachable, tensor_version

# A scan precedes these bodies of a process. They go up to 128, since a moving average may be
# updated only every 100 steps.
_SCANNED_BODIES = frozenset(2**power for power in range(8))
# A scan also follows each of the first epochs, and comes whenever some time has passed.
_SCANNED_EPOCHS = 3
_SECONDS_BETWEEN_SCANS = 30
# These bound the size of a snapshot.
_MAX_LEAVES = 4096
_MAX_SAMPLED_TENSORS = 64
_MAX_VALUES_PER_TENSOR = 16


@dataclasses.dataclass
class _Snapshot:
    """Enough of an object's state_dict to tell whether it has changed."""

    name: str
    owner: weakref.ref[object]
    # This has the plain values and the tensors' versions as text, each with its path.
    plain: list[tuple[str, str]]
    # A write through `.data` changes no version, so some of the tensors' values are kept too.
    samples: list[Tensor]

    def differs_from(self, other: _Snapshot) -> bool:
        def values(snapshot: _Snapshot) -> str:
            return repr([sample.tolist() for sample in snapshot.samples])

        return self.plain != other.plain or values(self) != values(other)


class UnregisteredStateCheck:
    """Scans the user's variables from time to time. Only the loop's thread calls it."""

    def __init__(
        self,
        model: nn.Module,
        registered: Mapping[str, Any],
        values: Mapping[str, object],
        device: torch.device,
        warn: Callable[[str], None],
        reported: set[str],
    ) -> None:
        """`registered` includes the optimizer, and may still grow.

        `reported` has the variables that a warning has named, and this check adds to it.
        """
        self._model, self._registered, self._values = model, registered, values
        self._device, self._warn, self._reported = device, warn, reported
        self.way_out = "Pass it to run.register() before the loop"
        """The warning ends with this. A library that hides the Run gives its own."""
        self._bodies = self._epochs = 0
        self._scanned_at = 0.0
        # Each scan maps an object's id to its snapshot. The latest has yet to be compared.
        self._earlier_scan: dict[int, _Snapshot] | None = None
        self._latest_scan: dict[int, _Snapshot] | None = None

    def before_body(self) -> None:
        """Never waits for the device: the values that a scan copies are read one step later."""
        self._bodies += 1
        self._compare_scans()
        if self._bodies in _SCANNED_BODIES or self._is_scan_due():
            self._scan()

    def after_epoch(self) -> None:
        self._epochs += 1
        if self._epochs <= _SCANNED_EPOCHS or self._is_scan_due():
            self._compare_scans(synchronize=True)
            self._scan()
            self._compare_scans(synchronize=True)

    def _is_scan_due(self) -> bool:
        return time.monotonic() > self._scanned_at + _SECONDS_BETWEEN_SCANS

    def _scan(self) -> None:
        self._scanned_at = time.monotonic()
        # These two are slow, and most scans find no object that needs them.
        objects_in_state = functools.cache(self._objects_in_state)
        storages_in_state = functools.cache(self._storages_in_state)
        known = {id(self._model), *map(id, self._registered.values())}
        self._latest_scan = {}
        for name, found in reachable(_interpreter.user_variables()):
            if id(found) in known or name in self._reported or not has_methods(found, "state_dict"):
                continue
            # Accelerate wraps an optimizer in another, which has no state of its own.
            if (
                type(found).__name__ == "AcceleratedOptimizer"
                and id(vars(found)["optimizer"]) in known
            ):
                continue
            # A stateful DataLoader would start its workers to answer.
            if not isinstance(found, DataLoader) and id(found) not in objects_in_state():
                # The user did not ask for this call of state_dict(), so it must not fail the job.
                with contextlib.suppress(Exception):
                    self._latest_scan[id(found)] = _take_snapshot(name, found, storages_in_state)

    def _objects_in_state(self) -> set[int]:
        """Returns ids, assuming that a registered object's state_dict covers all that it holds."""
        held = (found for _, found in reachable(self._registered.items()))
        return set(map(id, itertools.chain(held, self._model.modules())))

    def _storages_in_state(self) -> set[int]:
        held = [stateful.state_dict() for stateful in self._registered.values()]
        found = (leaf for _, leaf in leaves([held, self._values]))
        return {
            tensor.untyped_storage().data_ptr()
            for tensor in itertools.chain(self._model.parameters(), self._model.buffers(), found)
            if isinstance(tensor, Tensor) and tensor.layout == torch.strided
        }

    def _compare_scans(self, *, synchronize: bool = False) -> None:
        if self._latest_scan is None:
            return
        earlier, latest = self._earlier_scan, self._latest_scan
        self._earlier_scan, self._latest_scan = latest, None
        if earlier is None:
            return
        has_samples = any(each.samples for each in latest.values())
        if synchronize and self._device.type == "cuda" and has_samples:
            torch.cuda.current_stream(self._device).synchronize()
        for key, now in latest.items():
            before = earlier.get(key)
            if before and before.owner() is now.owner():
                if now.differs_from(before):
                    self._report(
                        now.name,
                        f"`{now.name}` changes in the loop but is not in the state, so a trainer "
                        f"that joins or resumes starts it afresh. {self.way_out}",
                    )
            elif self._optimizes_model(now.owner()):
                self._report(
                    now.name,
                    f"`{now.name}` is an optimizer that the loop has made, so a trainer that joins "
                    "or resumes lacks it. Make it before the loop, pass it to run.register(), and "
                    "choose by the epoch's or the step's number which optimizer steps",
                )

    def _optimizes_model(self, candidate: object) -> bool:
        if not isinstance(candidate, torch.optim.Optimizer):
            return False
        held = {id(parameter) for group in candidate.param_groups for parameter in group["params"]}
        return not held.isdisjoint(map(id, self._model.parameters()))

    def _report(self, variable: str, warning: str) -> None:
        self._reported.add(variable)
        self._warn(warning)


def _take_snapshot(
    name: str,
    stateful: Any,  # noqa: ANN401
    storages_in_state: Callable[[], set[int]],
) -> _Snapshot:
    plain, tensors = [], []
    for path, leaf in itertools.islice(leaves(stateful.state_dict()), _MAX_LEAVES):
        if isinstance(leaf, int | float | str):
            plain.append((path, repr(leaf)))
        elif (
            isinstance(leaf, Tensor)
            and leaf.layout == torch.strided
            and leaf.untyped_storage().data_ptr() not in storages_in_state()
        ):
            plain.append((path, str(tensor_version(leaf))))
            tensors.append(leaf)
    samples = []
    for tensor in tensors[:: len(tensors) // _MAX_SAMPLED_TENSORS + 1]:
        sample = tensor.detach().reshape(-1)[:: tensor.numel() // _MAX_VALUES_PER_TENSOR + 1]
        samples.append(sample.to("cpu", non_blocking=True, copy=True))
    return _Snapshot(name, weakref.ref(stateful), plain, samples)
