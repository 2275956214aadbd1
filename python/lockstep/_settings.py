"""Finds the settings of a script that a checkpoint has overridden.

A rate that differs after a resume may merely have decayed. So the state records what the job's
first script had set before its loop, and only what this script has set otherwise is looked at.
"""

import itertools
import zlib
from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

import torch

from ._leaves import leaves
from ._state import IMPLEMENTATIONS
from ._structure import plain_name

# It has each setting's text, by the expression that leads to it.
Settings: TypeAlias = dict[str, str]

_MOST = 4096
_LONGEST_TEXT = 100
_NO_SETTINGS = {"params", "param_names", "_last_lr", *IMPLEMENTATIONS}
# A checkpoint without a record is compared in these settings of schedulers, which never advance.
_CONSTANTS = (
    *("T_max", "T_0", "T_mult", "eta_min", "factor", "gamma", "milestones", "_milestones"),
    *("patience", "power", "start_factor", "end_factor", "step_size", "total_iters", "total_steps"),
)


def read(model: torch.nn.Module, things: Mapping[str, Any]) -> Settings:
    """`things` are the optimizer and the registered objects, by name."""
    frozen = [plain_name(name) for name, p in model.named_parameters() if not p.requires_grad]
    resting = [plain_name(name) for name, child in model.named_modules() if not child.training]
    settings = {
        "the list of frozen parameters": _text(sorted(set(frozen))),
        "the list of modules in eval mode": _text(sorted(set(resting))),
    }
    for name, thing in things.items():
        if hasattr(thing, "param_groups"):
            found = _flatten(thing.param_groups, f"{name}.param_groups", with_tensors=True)
        else:
            found = _flatten(thing.state_dict(), name, with_tensors=False)
        settings.update(itertools.islice(found, _MOST))
    return settings


def _flatten(value: object, path: str, *, with_tensors: bool) -> Iterator[tuple[str, str]]:
    if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
        for key, item in value.items():
            if key not in _NO_SETTINGS:
                yield from _flatten(item, f"{path}.{key}", with_tensors=with_tensors)
    elif isinstance(value, list | tuple) and value and isinstance(value[0], Mapping):
        for index, item in enumerate(value):
            yield from _flatten(item, f"{path}[{index}]", with_tensors=with_tensors)
    elif isinstance(value, torch.Tensor):
        if with_tensors and value.numel() == 1:
            yield path, _text(value.item())
    elif _is_plain(value):
        yield path, _text(value)


def _is_plain(value: object) -> bool:
    found = [leaf for _, leaf in itertools.islice(leaves(value), _MOST)]
    return len(found) < _MOST and all(isinstance(leaf, int | float | str | None) for leaf in found)


def _text(value: object) -> str:
    text = ascii(value)
    if len(text) <= _LONGEST_TEXT:
        return text
    return f"{text[:_LONGEST_TEXT]}... (checksum {zlib.crc32(text.encode()):08x})"


def guess_first(own: Settings, at_creation: Settings, now: Settings) -> Settings:
    """Stands in for a record that a checkpoint lacks. `at_creation` is from the Run's start."""
    first = dict(own)
    for name in own.keys() & now.keys():
        holder, _, key = name.rpartition(".")
        is_unscheduled = ".param_groups[" in holder and f"{holder}.initial_lr" not in own
        if key in _CONSTANTS:
            first[name] = now[name]
        elif is_unscheduled and name in at_creation:
            first[name] = at_creation[name]
    return first


def describe_overridden(own: Settings, first: Settings, now: Settings) -> str | None:
    overridden = [
        f"{name} is {now[name]}, not {wanted}"
        for name, wanted in own.items()
        if first.get(name, wanted) != wanted and now.get(name, wanted) != wanted
    ]
    if not overridden:
        return None
    return (
        "the checkpoint has overridden settings that the script has changed since the job began. "
        "Set them in the step's body, or start a new job with init_from: " + "; ".join(overridden)
    )
