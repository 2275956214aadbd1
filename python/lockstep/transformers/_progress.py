"""Presents the progress of a Trainer and of its callbacks as a part of the job's state."""

import collections
import copy
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
import transformers
from transformers.trainer_callback import ExportableState

from ._loss import trl_metrics
from ._packing import pack, unpack

# The engine sends and saves a tensor of this name, but does not compare it between the trainers.
_UNCOMPARED = "_uncompared"
# The other fields of TrainerState follow from the arguments, which a resumed job may have changed.
_STATE_FIELDS = (
    *("epoch", "global_step", "num_input_tokens_seen", "total_flos"),
    *("best_metric", "best_global_step"),
)
_TRAINER_COUNTERS = (
    *("current_flos", "_total_loss_scalar", "_globalstep_last_logged", "_total_train_tokens"),
)
_MAX_DEPTH = 4
# A container that has more items than this before the training holds data, and no progress.
_MAX_INITIAL_ITEMS = 1000


def _is_plain(value: object, depth: int = _MAX_DEPTH) -> bool:
    if type(value) in (list, tuple, set, collections.deque, dict, collections.defaultdict):
        items: Iterable[object] = value.items() if isinstance(value, dict) else value  # type: ignore[assignment]
        return depth > 0 and all(_is_plain(item, depth - 1) for item in items)
    is_scalar = isinstance(value, np.number | np.bool_) or (
        isinstance(value, torch.Tensor) and value.dim() == 0 and not value.requires_grad
    )
    return is_scalar or value is None or type(value) in (bool, int, float, str)


class ChangedAttributes:
    """Tracks an object's public attributes that hold plain values, such as a callback's counter.

    Only those that have changed since this was made are sent. A resumed script may thus give its
    callbacks other arguments.
    """

    def __init__(self, owner: object) -> None:
        self._owner = owner
        self._data = {
            key
            for key, value in vars(owner).items()
            if isinstance(value, list | tuple | set | dict) and len(value) > _MAX_INITIAL_ITEMS
        }
        self._initial = copy.deepcopy(self._plain())

    def _plain(self) -> dict[str, Any]:
        owner = self._owner
        found = {key: value for key, value in vars(owner).items() if not key.startswith("_")}
        if isinstance(owner, ExportableState):
            found |= owner.state().get("attributes", {})
        return {
            key: value for key, value in found.items() if key not in self._data and _is_plain(value)
        }

    def changes(self) -> dict[str, Any]:
        return {
            key: value
            for key, value in self._plain().items()
            if key not in self._initial or self._initial[key] != value
        }

    def load(self, changes: dict[str, Any]) -> None:
        undone = {key: self._initial[key] for key in self.changes() if key in self._initial}
        for key, value in (copy.deepcopy(undone) | changes).items():
            own = getattr(self._owner, key, None)
            # The script may have a name for a list or a dict, so that stays the same object.
            if isinstance(own, list | dict) and type(own) is type(value):
                own.clear()
                (own.update if isinstance(own, dict) else own.extend)(value)
            else:
                setattr(self._owner, key, value)


class Progress:
    """A Stateful for what Trainer keeps beside the model, the optimizer and the scheduler.

    The numbers that decide the result are compared between the trainers. The log and the
    attributes may hold timings, so those are only sent.
    """

    def __init__(
        self,
        trainer: transformers.Trainer,
        callbacks: Iterable[object],
        on_load: Callable[[], None],
    ) -> None:
        self._trainer, self._on_load = trainer, on_load
        self._attributes = {"trainer": ChangedAttributes(trainer)} | {
            name: ChangedAttributes(callback) for name, callback in by_name(callbacks).items()
        }
        self.notes: dict[str, Any] = {}
        """Further plain values that are sent but not compared. Loading keeps the dict."""

    def state_dict(self) -> dict[str, Any]:
        trainer, state = self._trainer, self._trainer.state
        counters = {
            key: getattr(trainer, key) for key in _TRAINER_COUNTERS if hasattr(trainer, key)
        }
        uncompared = {
            "log": [
                {key: value for key, value in entry.items() if _is_plain(value)}
                for entry in state.log_history
            ],
            "trl": dict(trl_metrics(trainer, "train")),
            "attributes": {name: each.changes() for name, each in self._attributes.items()},
            "notes": self.notes,
        }
        return {
            "version": 1,
            "state": {key: getattr(state, key) for key in _STATE_FIELDS},
            "counters": counters,
            "unlogged_loss": trainer._tr_loss,
            _UNCOMPARED: pack(uncompared, "of the Trainer"),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        trainer, uncompared = self._trainer, unpack(state[_UNCOMPARED])
        for name, attributes in self._attributes.items():
            attributes.load(uncompared["attributes"].get(name, {}))
        vars(trainer.state).update(state["state"], log_history=uncompared["log"])
        vars(trainer).update(state["counters"])
        trainer._tr_loss.copy_(state["unlogged_loss"])
        for own, loaded in (
            (trl_metrics(trainer, "train"), uncompared["trl"]),
            (self.notes, uncompared["notes"]),
        ):
            own.clear()
            own.update(loaded)
        self._on_load()


def by_name(callbacks: Iterable[object]) -> dict[str, Any]:
    """Names each callback by its class, so that adding one to a script renames no other."""
    named: dict[str, Any] = {}
    counts: collections.Counter[str] = collections.Counter()
    for callback in callbacks:
        kind = type(callback).__name__.encode("ascii", "ignore").decode()
        counts[kind] += 1
        named[f"callback_{kind}_{counts[kind]}"] = callback
    return named
