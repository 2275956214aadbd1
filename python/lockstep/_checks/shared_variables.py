"""Refuses a step whose functions hand a tensor to each other through a variable.

A pass runs on all micro-batches before the next begins, perhaps on another trainer. So a variable
in which it leaves a tensor, such as a GAN's fakes, holds the last micro-batch's at best. Storing a
tensor is harmless, though. The check therefore fills it with NaN, and sees whether that spreads.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from .. import _interpreter, _native
from .._nested import leaves
from .reachable_objects import reachable

_Function: TypeAlias = Callable[[Any], Any]


class SharedVariableCheck:
    """Watches one step's functions during the warm-up. Only the loop's thread calls it."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._is_done = False
        # These are the tensors that the step's functions have left so far, by their variables.
        self._left: dict[str, Tensor] = {}

    def wrap(self, functions: list[_Function]) -> list[_Function]:
        """Takes a step's functions in the order in which they run. Each may be called twice."""
        if self._is_done or len(functions) == 1:
            return functions
        return [
            self._wrap(function, is_last=index == len(functions) - 1)
            for index, function in enumerate(functions)
        ]

    def _wrap(self, function: _Function, *, is_last: bool) -> _Function:
        def call(argument: object) -> object:
            if self._is_done:
                return function(argument)
            result = self._call_without_what_was_left(function, argument)
            if is_last:
                self._is_done, self._left = True, {}
                return result
            # What a second call replaces is a result, and what it keeps is a cache.
            del result
            kept = [*self._variables().values()]
            result = function(argument)
            own = [each.data for each in (*self._model.parameters(), *self._model.buffers())]
            known = {_address(each) for each in (*kept, *own)}
            self._left |= {n: t for n, t in self._variables().items() if _address(t) not in known}
            return result

        return call

    def _call_without_what_was_left(self, function: _Function, argument: object) -> object:
        with _filled_with_nan(*self._left.values()):
            result = function(argument)
            if not self._left or not _has_nan(result):
                return result
        for name, tensor in self._left.items():
            with _filled_with_nan(tensor):
                spreads = _has_nan(function(argument))
            if spreads and not _has_nan(function(argument)):
                _native.refuse(
                    f"one function of the step leaves a tensor in `{name}`, and a later one uses "
                    "it, but it belongs to one micro-batch on one trainer; compute it again, or "
                    "return it among the features"
                )
        return function(argument)

    def _variables(self) -> dict[str, Tensor]:
        roots = [*_interpreter.user_variables(), *self._model.named_modules(prefix="model")]
        return {
            name: found
            for name, found in reachable(roots)
            if type(found) is Tensor and found.is_floating_point() and _address(found)
        }


def _address(tensor: Tensor) -> int:
    """Identifies a tensor's memory. It returns 0 unless that is torch's own, and so writable."""
    if type(tensor) is not Tensor or not torch._C._has_storage(tensor):
        return 0
    storage = tensor.untyped_storage()
    return storage.data_ptr() if storage.resizable() else 0


def _has_nan(result: object) -> bool:
    return any(isinstance(leaf, Tensor) and leaf.isnan().any() for _, leaf in leaves(result))


@contextlib.contextmanager
def _filled_with_nan(*tensors: Tensor) -> Iterator[None]:
    """Writes past autograd, whose graphs may still need the tensors."""
    storages = [tensor.untyped_storage() for tensor in tensors]
    copies = [storage.clone() for storage in storages]
    try:
        for storage in storages:
            # These bytes are NaN in every floating-point type.
            storage.fill_(0xFF)  # type: ignore[attr-defined]
        yield
    finally:
        for storage, copy in zip(storages, copies, strict=True):
            storage.copy_(copy)
