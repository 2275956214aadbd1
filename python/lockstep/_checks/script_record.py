"""Records the script's settings and data in the state, and compares them when that is loaded."""

import json
from collections.abc import Callable
from typing import Any

from .._state.parts import Stateful
from . import data_consistency, overridden_settings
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
        read_settings: Callable[[], Settings],
        is_joining: Callable[[], bool],
        warn: Callable[[str], None],
    ) -> None:
        """`is_joining` returns whether a state that is being loaded comes from another trainer."""
        self._carrier, self._read_settings = carrier, read_settings
        self._is_joining, self._warn = is_joining, warn
        self._at_creation = read_settings()
        self._own_settings: Settings = {}
        self._own_data: DataSummary = {}
        self._restored: dict[str, Any] | None = None
        # The job's record is the same on all trainers. As one string, it is quick to encode.
        self._record = ""

    def begin(self, data: DataSummary) -> None:
        """Call this when the loop begins, with the summary of this trainer's data."""
        self._own_settings, self._own_data = self._read_settings(), data
        self._record = json.dumps({"settings": self._own_settings, "data": data})

    def state_dict(self) -> dict[str, Any]:
        return {**self._carrier.state_dict(), _KEY: self._record}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        text = state.pop(_KEY, "")
        self._carrier.load_state_dict(state)
        record = json.loads(text or "{}")
        difference = data_consistency.describe_difference(self._own_data, record.get("data", {}))
        if self._is_joining():
            self._record = text or self._record
            if difference:
                self._warn(
                    f"the trainers' data differs: {difference}. Seed every split, shuffle and "
                    "random table before the loop, and sort lists of files and sets"
                )
            return
        self._restored = record
        settings = record.get("settings", self._own_settings)
        self._record = json.dumps({"settings": settings, "data": self._own_data})
        if difference:
            self._warn(
                f"the data differs from the checkpoint's: {difference}. Unless you have changed "
                "it, seed every split and shuffle before the loop, and sort lists of files and sets"
            )

    def check_settings(self) -> None:
        """Call this before an epoch's first step, when a checkpoint has been loaded in full."""
        restored, self._restored = self._restored, None
        if restored is None:
            return
        own, now = self._own_settings, self._read_settings()
        first = restored.get("settings") or overridden_settings.guess_first(
            own, self._at_creation, now
        )
        if message := overridden_settings.describe_overridden(own, first, now):
            self._warn(message)
