"""Presents the variables of running functions and of modules as objects with fields."""

import ctypes
import os
import sys
from collections.abc import Mapping
from types import FrameType, FunctionType
from typing import Any

from . import followed, loops

_IMMUTABLE = frozenset({type(None), bool, int, float, str, type})


class Scope:
    """Some variables. Those that a record lacks, or cannot give back, are left as they are."""

    def __init__(self, variables: dict[str, Any]) -> None:
        self._variables = variables

    def read(self) -> dict[str, Any]:
        return {
            name: value
            for name, value in self._variables.items()
            if type(name) is str and not (name.startswith("__") and name.endswith("__"))
        }

    def write(self, values: dict[str, Any]) -> None:
        self._variables.update(values)


class Root(Scope):
    """Some scopes by their names, one of which is `__main__`."""

    def __init__(self, scopes: Mapping[str, Scope]) -> None:
        self._variables = dict(scopes)

    def read(self) -> dict[str, Any]:
        return self._variables


def is_plain_definition(name: str, value: object) -> bool:
    """Returns whether `value` is the function called `name`, and has nowhere to keep state."""
    return (
        type(value) is FunctionType
        and value.__name__ == name
        and not (value.__dict__ or value.__kwdefaults__)
        and (value.__closure__ is None or value.__code__.co_freevars == ("__class__",))
        and _IMMUTABLE.issuperset(map(type, value.__defaults__ or ()))
    )


class ModuleScope(Scope):
    """A large code base has many thousands of functions, so this leaves out the plain ones."""

    def read(self) -> dict[str, Any]:
        variables = super().read().items()
        return {name: value for name, value in variables if not is_plain_definition(name, value)}


class FrameScope(Scope):
    def __init__(self, frame: FrameType) -> None:
        self._frame = frame

    def read(self) -> dict[str, Any]:
        return dict(self._frame.f_locals)

    def write(self, values: dict[str, Any]) -> None:
        variables = self._frame.f_locals
        for name, value in values.items():
            variables[name] = value
        if sys.version_info < (3, 13):
            ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(self._frame), ctypes.c_int(0))


class EnvironmentScope(Scope):
    """The environment variables that the script has changed since `first`."""

    def __init__(self, first: dict[bytes, bytes]) -> None:
        self._first = first

    def read(self) -> dict[str, Any]:
        now = os.environ._data  # type: ignore[attr-defined]
        changed = () if now == self._first else now.items() - self._first.items()
        return {os.fsdecode(name): os.fsdecode(value) for name, value in changed}

    def write(self, values: dict[str, Any]) -> None:
        os.environ.update(values)


def running_frames() -> list[FrameType]:
    """Returns the frames of the followed functions that lead to the caller, outermost first."""
    frames, frame = [], sys._getframe().f_back
    while frame is not None:
        if frame.f_code.co_filename in followed.files and frame.f_code.co_name != "<module>":
            frames.append(frame)
        frame = frame.f_back
    return frames[::-1]


def of_loops() -> dict[str, Scope]:
    return {"loops": Scope({f"loop {depth}": loop for depth, loop in enumerate(loops.stack)})}


def of_script() -> dict[str, Scope]:
    """Returns all scopes from which the script can reach its state, by names that last."""
    scopes: dict[str, Scope] = {}
    for frame in running_frames():
        name = f"{followed.files[frame.f_code.co_filename].name}.{frame.f_code.co_qualname}()"
        while name in scopes:
            name += "()"
        scopes[name] = FrameScope(frame)
    for module in followed.own_modules():
        # A module that runs as the script is loaded under its own name, but runs as __main__.
        for name in ({module, "__main__"} - scopes.keys()) & sys.modules.keys():
            scopes[name] = (Scope if name == "__main__" else ModuleScope)(vars(sys.modules[name]))
    return scopes
