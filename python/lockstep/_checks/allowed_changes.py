"""Makes the script's changed settings hold over a checkpoint's, in a job that allows changes.

overridden_settings explains `first`, `own` and `now`. A setting has changed if `own` differs from
`first`. The aim is the settings that the job would have by now, had it begun with the new ones.
"""

import copy
import dataclasses
import functools
import operator
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from .. import _native
from .._state.module_names import plain_name
from . import overridden_settings, schedules
from .overridden_settings import FROZEN, IN_EVAL_MODE, Settings, as_text

# An optimizer has other state tensors if one of these keys of a group is turned on or off.
_SHAPING_KEYS = ("amsgrad", "centered")
# A scheduler reads the keys of a group that end like this, such as initial_lr and max_momentum.
_SCHEDULED_ENDINGS = ("lr", "_momentum")
_WAY_OUT = "and a resume cannot change that; to keep the weights, pass --fresh and --init-from"


@dataclasses.dataclass(frozen=True)
class Resumption:
    """What the engine knows of a resume. worker/replica/restore.h describes the fields."""

    earlier_values: Mapping[str, str]
    epoch: int
    stretch: float


class OwnSettings:
    """Keeps the values that the script has set before its loop, to apply them after a load."""

    def __init__(self, model: torch.nn.Module, registered: Mapping[str, Any]) -> None:
        self._model, self._registered = model, registered
        self.texts = overridden_settings.read(model, registered)
        self._trainable = {plain_name(n): p.requires_grad for n, p in model.named_parameters()}
        self._training = {plain_name(n): child.training for n, child in model.named_modules()}
        self._groups = {
            name: [_copy({k: v for k, v in each.items() if k != "params"}) for each in groups]
            for name, thing in registered.items()
            if (groups := getattr(thing, "param_groups", None)) is not None
        }
        self._values = {
            name: {
                path: (keys, _copy(value))
                for path, keys, value in overridden_settings.entries(name, thing)
            }
            for name, thing in registered.items()
            if name not in self._groups
        }
        self._schedules = {
            name: _copy(thing.state_dict())
            for name, thing in registered.items()
            if schedules.can_replay(thing)
        }

    def apply(self, first: Settings, resumption: Resumption) -> Settings:
        """Applies what it can, and returns the earlier value of each setting that it has set."""
        now = overridden_settings.read(self._model, self._registered)
        changed = {
            name: first[name] for name, own in self.texts.items() if first.get(name, own) != own
        }
        applied = self._apply_to_model(changed, now)
        replayed = set()
        for name in self._groups:
            self._refuse_other_state(name, first, now)
            applied |= self._apply_to_groups(name, changed)
            replayed |= self._apply_to_schedulers(name, changed, resumption)
        for name, values in self._values.items():
            if name in replayed:
                applied |= changed.keys() & {*values, overridden_settings.class_key(name)}
            else:
                applied |= self._apply_constants(name, changed, now)
        return {name: before for name, before in changed.items() if name in applied}

    def rates(self) -> Iterator[tuple[str, str]]:
        """Yields the name of each group, and the rate of its next step."""
        for name in self._groups:
            for index, group in enumerate(self._registered[name].param_groups):
                if group.get("lr") is not None:
                    yield f"{name}.param_groups[{index}]", f"{float(group['lr']):.6g}"

    def _apply_to_model(self, changed: Settings, now: Settings) -> set[str]:
        """Takes the script's frozen parameters and modes, unless the loop has changed those."""
        applied = {key for key in (FROZEN, IN_EVAL_MODE) if changed.get(key) == now[key]}
        if FROZEN in applied:
            for name, parameter in self._model.named_parameters():
                trainable = self._trainable.get(plain_name(name), parameter.requires_grad)
                parameter.requires_grad_(trainable)
        if IN_EVAL_MODE in applied:
            for name, child in self._model.named_modules():
                child.training = self._training.get(plain_name(name), child.training)
        return applied

    def _refuse_other_state(self, name: str, first: Settings, now: Settings) -> None:
        kind = overridden_settings.class_key(name)
        if first.get(kind, self.texts[kind]) != self.texts[kind]:
            _native.refuse(f"{kind} is {self.texts[kind]}, not {first[kind]}, {_WAY_OUT}")
        members = overridden_settings.members_key(name)
        if self.texts[members] not in (first.get(members), now[members]):
            _native.refuse(f"{name} has other parameters or groups than it had, {_WAY_OUT}")
        optimizer = self._registered[name]
        # SGD makes its buffer for momentum whenever that is first needed.
        keys = _SHAPING_KEYS + (() if isinstance(optimizer, torch.optim.SGD) else ("momentum",))
        for own, group in zip(self._groups[name], optimizer.param_groups, strict=False):
            for key in keys:
                if own.get(key) and key in group and not group[key]:
                    _native.refuse(f"{name} has no state for {key}={own[key]}, {_WAY_OUT}")

    def _apply_to_groups(self, name: str, changed: Settings) -> set[str]:
        """Sets the changed keys. A rate that has moved since the start moves in proportion."""
        applied = set()
        groups = zip(self._groups[name], self._registered[name].param_groups, strict=False)
        for index, (own, group) in enumerate(groups):
            prefix = f"{name}.param_groups[{index}]"
            before = {key: changed[path] for key in own if (path := f"{prefix}.{key}") in changed}
            values = {key: _copy(own[key]) for key in before}
            # A schedule with a warm-up may begin at 0, so its base is the better measure.
            base = "initial_lr" if "initial_lr" in own else "lr"
            if base not in before:
                values.pop("lr", None)  # Only the start of the warm-up has changed.
            elif (old := _as_number(before[base])) and group["lr"] is not None:
                values["lr"] = own[base] * (group["lr"] / old)
            group.update(values)
            applied |= {f"{prefix}.{key}" for key in before}
        return applied

    def _apply_to_schedulers(self, name: str, changed: Settings, at: Resumption) -> set[str]:
        """Makes the optimizer's schedulers follow, and returns the name of a replayed one."""
        groups = self._registered[name].param_groups
        found = [each for each in self._values if schedules.drives(self._registered[each], groups)]
        can_replay = (
            len(found) == 1
            and found[0] in self._schedules
            and len(groups) == len(self._groups[name])
        )
        if can_replay and self._replay(name, found[0], changed, at):
            return set(found)
        if any(_decides_rate(key, name) for key in changed):
            for each in found:
                schedules.note_rates(self._registered[each])
        return set()

    def _replay(self, name: str, scheduler_name: str, changed: Settings, at: Resumption) -> bool:
        """Replays the schedule if anything that decides it has changed, and returns whether so."""
        scheduler = self._registered[scheduler_name]
        reached = schedules.position(scheduler)
        # A scheduler that is stepped once in an epoch is where it should be, whatever the batch.
        target = round(reached * at.stretch) if reached > at.epoch + 1 else reached
        own_keys = {*self._values[scheduler_name], overridden_settings.class_key(scheduler_name)}
        has_changed = any(key in own_keys or _decides_rate(key, name) for key in changed)
        if not (has_changed or target != reached or schedules.follows_functions(scheduler)):
            return False
        for own, group in zip(self._groups[name], scheduler.optimizer.param_groups, strict=True):
            group.update({k: _copy(v) for k, v in own.items() if k.endswith(_SCHEDULED_ENDINGS)})
        schedules.replay(scheduler_name, scheduler, _copy(self._schedules[scheduler_name]), target)
        return True

    def _apply_constants(self, name: str, changed: Settings, now: Settings) -> set[str]:
        """Sets the object's changed values that the loop has left as they were at the start."""
        thing, kind = self._registered[name], overridden_settings.class_key(name)
        if kind in changed:
            _native.refuse(f"{kind} is {self.texts[kind]}, not {changed[kind]}, {_WAY_OUT}")
        values = self._values[name]
        applied = {path for path in values.keys() & changed if now.get(path) == changed[path]}
        if applied:
            state = thing.state_dict()
            for (*outer, key), value in map(values.__getitem__, applied):
                functools.reduce(operator.getitem, outer, state)[key] = value
            thing.load_state_dict(state)
        return applied


def _decides_rate(setting: str, optimizer: str) -> bool:
    return setting.startswith(f"{optimizer}.param_groups[") and setting.endswith(_SCHEDULED_ENDINGS)


def _copy(value: Any) -> Any:  # noqa: ANN401
    """Copies containers and tensors. Unlike deepcopy, it never copies the object of a method."""
    if isinstance(value, torch.Tensor):
        return value.detach().clone()
    if isinstance(value, list):
        return [_copy(item) for item in value]
    if isinstance(value, dict):
        copied = copy.copy(value)
        for key, item in value.items():
            copied[key] = _copy(item)
        return copied
    return value


def _as_number(text: str) -> float | None:
    try:
        return float(text.removeprefix("np.float64(").removesuffix(")"))
    except ValueError:
        return None


def describe(
    own: OwnSettings, applied: Settings, rates: Settings, resumption: Resumption
) -> list[tuple[str, str, str]]:
    """Returns the name, the old and the new value of each change that the engine has not seen.

    `applied` is what `own.apply` has returned, and `rates` is what `own.rates` gave before that.
    """
    known = overridden_settings.from_fingerprint(resumption.earlier_values, own.texts)
    changes = []
    for name, before in applied.items():
        holder, _, key = name.rpartition(".")
        is_derived = key == "base_lrs" or (key == "lr" and f"{holder}.initial_lr" in applied)
        if name not in known and not is_derived:
            changes.append((name, before, own.texts[name]))
    for group, rate in own.rates():
        is_initial = as_text(float(rate)) == own.texts.get(f"{group}.lr")
        if rate != rates[group] and not (is_initial and f"{group}.lr" in applied):
            changes.append((f"the current rate of {group}", rates[group], rate))
    return changes
