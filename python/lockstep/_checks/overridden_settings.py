"""Finds the settings of a script that a checkpoint has overridden.

A learning rate that differs from the script's after a resume may merely have decayed. So three sets
of settings are compared:

    first   what the job's first script had set before its loop, as the state records it
    own     what this script has set before its loop
    now     what holds after the checkpoint has been loaded

A setting was overridden if `own` differs from both of the others.
"""

import itertools
import re
import zlib
from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

import torch

from .._nested import leaves
from .._state.module_names import plain_name
from .._state.optimizer import IMPLEMENTATION_KEYS

# This maps the expression that leads to each setting to its value as text. Checkpoints store both.
Settings: TypeAlias = dict[str, str]
# An entry is a setting's expression, the keys that lead to it, and its value.
_Keys: TypeAlias = tuple[str | int, ...]
_Entry: TypeAlias = tuple[str, _Keys, object]

FROZEN = "the list of frozen parameters"
IN_EVAL_MODE = "the list of modules in eval mode"

_MAX_VALUES = 4096
_MAX_TEXT_LENGTH = 100
_IGNORED_KEYS = {"params", "param_names", "_last_lr", *IMPLEMENTATION_KEYS}
# A checkpoint without a record is compared in these settings of schedulers, which never advance.
_SCHEDULER_CONSTANTS = (
    *("T_max", "T_0", "T_mult", "eta_min", "factor", "gamma", "milestones", "_milestones"),
    *("patience", "power", "start_factor", "end_factor", "step_size", "total_iters", "total_steps"),
    "base_lrs",
)


def read(model: torch.nn.Module, registered: Mapping[str, Any]) -> Settings:
    """Returns the current settings of the model, the optimizer and the registered objects."""
    frozen = [plain_name(name) for name, p in model.named_parameters() if not p.requires_grad]
    in_eval_mode = [plain_name(name) for name, child in model.named_modules() if not child.training]
    settings = {
        FROZEN: as_text(sorted(set(frozen))),
        IN_EVAL_MODE: as_text(sorted(set(in_eval_mode))),
    }
    # A tied parameter goes by the first of its names.
    named = sorted(model.named_parameters(remove_duplicate=False), key=lambda each: each[0])
    names = {id(parameter): plain_name(name) for name, parameter in reversed(named)}
    for name, stateful in registered.items():
        settings[class_key(name)] = type(stateful).__name__
        if hasattr(stateful, "param_groups"):
            groups = [group["params"] for group in stateful.param_groups]
            members = [sorted(names.get(id(each), "") for each in group) for group in groups]
            settings[members_key(name)] = as_text(members)
        settings.update((path, as_text(value)) for path, _, value in entries(name, stateful))
    return settings


def class_key(name: str) -> str:
    return f"the class of {name}"


def members_key(name: str) -> str:
    return f"the list of the parameters of {name}"


def entries(name: str, stateful: Any) -> Iterator[_Entry]:  # noqa: ANN401
    """Yields the plain values of an optimizer's groups, or of any other object's state_dict."""
    if hasattr(stateful, "param_groups"):
        found = _flatten(stateful.param_groups, f"{name}.param_groups", (), with_tensors=True)
    else:
        found = _flatten(stateful.state_dict(), name, (), with_tensors=False)
    return itertools.islice(found, _MAX_VALUES)


def _flatten(value: object, path: str, keys: _Keys, *, with_tensors: bool) -> Iterator[_Entry]:
    if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
        for key, item in value.items():
            if key not in _IGNORED_KEYS:
                yield from _flatten(item, f"{path}.{key}", (*keys, key), with_tensors=with_tensors)
    elif isinstance(value, list | tuple) and value and isinstance(value[0], Mapping):
        for index, item in enumerate(value):
            yield from _flatten(item, f"{path}[{index}]", (*keys, index), with_tensors=with_tensors)
    elif isinstance(value, torch.Tensor):
        if with_tensors and value.numel() == 1:
            yield path, keys, value.item()
    elif _is_plain(value):
        yield path, keys, value


def _is_plain(value: object) -> bool:
    found = [leaf for _, leaf in itertools.islice(leaves(value), _MAX_VALUES)]
    return len(found) < _MAX_VALUES and all(
        isinstance(leaf, int | float | str | None) for leaf in found
    )


def as_text(value: object) -> str:
    text = ascii(value)
    if len(text) <= _MAX_TEXT_LENGTH:
        return text
    return f"{text[:_MAX_TEXT_LENGTH]}... (checksum {zlib.crc32(text.encode()):08x})"


def guess_first(own: Settings, at_creation: Settings, now: Settings) -> Settings:
    """Guesses `first` for a checkpoint without a record. `at_creation` is from Run.__init__."""
    first = {name: text for name, text in own.items() if not name.startswith(members_key(""))}
    for name in own.keys() & now.keys():
        holder, _, key = name.rpartition(".")
        is_unscheduled = ".param_groups[" in holder and f"{holder}.initial_lr" not in own
        if key in _SCHEDULER_CONSTANTS:
            first[name] = now[name]
        elif is_unscheduled and name in at_creation:
            first[name] = at_creation[name]
    return first


def from_fingerprint(fingerprint: Mapping[str, str], own: Settings) -> Settings:
    """Returns the entries that `OptimizerState.fingerprint` has made, under their names here."""
    settings = {}
    for entry, text in fingerprint.items():
        if found := re.fullmatch(r"optimizer(?: (\w+))?\.(\d+)\.(\w+)", entry):
            group, key = f"{found[1] or 'optimizer'}.param_groups[{found[2]}]", found[3]
            initial = f"{group}.initial_{key}"
            settings[initial if initial in own else f"{group}.{key}"] = text
    return settings


def describe_overridden(own: Settings, first: Settings, now: Settings) -> str | None:
    """Returns the warning, or None if no setting was overridden."""
    overridden = [
        f"{name} is {now[name]}, not {wanted}"
        for name, wanted in own.items()
        if first.get(name, wanted) != wanted and now.get(name, wanted) != wanted
    ]
    if not overridden:
        return None
    return (
        "the checkpoint has overridden settings that the script has changed since the job began. "
        "Pass --allow-changes, or if the loop itself changes them, set them in the step's body: "
        + "; ".join(overridden)
    )
