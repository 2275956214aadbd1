"""Records the script's settings and data in the state, and compares them when that is loaded."""

import json
from collections.abc import Callable, Mapping
from typing import Any

import torch

from .._arguments import to_utf8
from .._state.parts import Stateful
from . import allowed_changes, data_consistency, overridden_settings
from .data_consistency import DataSummary
from .overridden_settings import Settings

_KEY = "script"


class ScriptRecord:
    """A Stateful that adds the record to the state_dict of another, the `carrier`.

    The record is no part of its own, because a checkpoint that lacks a part cannot be loaded, and
    older checkpoints have no record.
    """

    def __init__(
        self,
        carrier: Stateful,
        model: torch.nn.Module,
        registered: Mapping[str, Any],
        is_joining: Callable[[], bool],
        warn: Callable[[str], None],
    ) -> None:
        """`is_joining` returns whether a state that is being loaded comes from another trainer."""
        self._carrier, self._model, self._registered = carrier, model, registered
        self._is_joining, self._warn = is_joining, warn
        self._own = allowed_changes.OwnSettings(model, registered)
        self._at_creation = self._own.texts
        self._own_data: DataSummary = {}
        self._restored: dict[str, Any] | None = None
        # The job's record is the same on all trainers. As one string, it is quick to encode.
        self._record = ""

    def begin(self, data: DataSummary) -> None:
        """Call this when the loop begins, with the summary of this trainer's data."""
        self._own = allowed_changes.OwnSettings(self._model, self._registered)
        self._own_data = data
        self._write(self._own.texts)

    def state_dict(self) -> dict[str, Any]:
        return {**self._carrier.state_dict(), _KEY: self._record}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        text = state.pop(_KEY, "")
        self._carrier.load_state_dict(state)
        record = json.loads(text or "{}")
        if self._is_joining():
            self._record = text or self._record
            data = record.get("data", {})
            if difference := data_consistency.describe_difference(self._own_data, data):
                self._warn(
                    f"the trainers' data differs: {difference}. Seed every split, shuffle and "
                    "random table before the loop, and sort lists of files and sets"
                )
            return
        self._restored = record
        self._write(record.get("settings", self._own.texts))

    def apply_changes(
        self, earlier_values: dict[str, str], epoch: int, stretch: float
    ) -> list[tuple[str, str, str]]:
        """Makes the script's settings hold over a checkpoint that has just been loaded.

        The engine calls this if the job allows changes. It returns the changes for the record.
        """
        assert self._restored is not None
        resumption = allowed_changes.Resumption(earlier_values, epoch, stretch)
        first = self._first_settings(self._restored)
        if "settings" not in self._restored:
            first |= overridden_settings.from_fingerprint(earlier_values, self._own.texts)
        rates = dict(self._own.rates())
        applied = self._own.apply(first, resumption)
        changes = allowed_changes.describe(self._own, applied, rates, resumption)

        data = self._restored.get("data", {})
        if "global_batch" in earlier_values:
            data = data_consistency.without_order(data)
        if data_consistency.describe_difference(self._own_data, data):
            changes.append(("the data", "the checkpoint's", "other samples or another order"))

        settings = self._own.texts | {name: first[name] for name in first.keys() - applied.keys()}
        self._restored = {"settings": dict(sorted(settings.items()))}
        self._write(self._restored["settings"])
        return [(to_utf8(name), to_utf8(old), to_utf8(new)) for name, old, new in changes]

    def check_settings(self) -> None:
        """Call this before an epoch's first step, when a checkpoint has been loaded in full."""
        restored, self._restored = self._restored, None
        if restored is None:
            return
        data = restored.get("data", {})
        if difference := data_consistency.describe_difference(self._own_data, data):
            self._warn(
                f"the data differs from the checkpoint's: {difference}. Unless you have changed "
                "it, seed every split and shuffle before the loop, and sort lists of files and sets"
            )
        if message := overridden_settings.describe_overridden(
            self._own.texts, self._first_settings(restored), self._read_settings()
        ):
            self._warn(message)

    def _first_settings(self, record: dict[str, Any]) -> Settings:
        return record.get("settings") or overridden_settings.guess_first(
            self._own.texts, self._at_creation, self._read_settings()
        )

    def _read_settings(self) -> Settings:
        return overridden_settings.read(self._model, self._registered)

    def _write(self, settings: Settings) -> None:
        self._record = json.dumps({"settings": settings, "data": self._own_data})
