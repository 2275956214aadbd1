"""Keeps in the state what the script brought to the loop, to compare it with the next script's."""

import json
from collections.abc import Callable
from typing import Any

from . import _data_checks, _settings
from ._state import Stateful

_KEY = "script"


class ScriptRecord:
    """It rides in another part of the state, since a checkpoint without it must still load."""

    def __init__(
        self,
        carrier: Stateful,
        read_settings: Callable[[], _settings.Settings],
        is_joining: Callable[[], bool],
        warn: Callable[[str], None],
    ) -> None:
        """`is_joining` says whether a state that is loaded now comes from another trainer."""
        self._carrier, self._read_settings = carrier, read_settings
        self._is_joining, self._warn = is_joining, warn
        self._at_creation = read_settings()
        self._own_settings: _settings.Settings = {}
        self._own_data: _data_checks.Fingerprint = {}
        self._restored: dict[str, Any] | None = None
        # The job's record is the same on all trainers. As one string, it is quick to encode.
        self._record = ""

    def begin(self, data: _data_checks.Fingerprint) -> None:
        """Call it when the loop begins."""
        self._own_settings, self._own_data = self._read_settings(), data
        self._record = json.dumps({"settings": self._own_settings, "data": data})

    def state_dict(self) -> dict[str, Any]:
        return {**self._carrier.state_dict(), _KEY: self._record}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        text = state.pop(_KEY, "")
        self._carrier.load_state_dict(state)
        record = json.loads(text or "{}")
        difference = _data_checks.describe_difference(self._own_data, record.get("data", {}))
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
        """Call it before an epoch's first step, when all parts of a checkpoint have been loaded."""
        restored, self._restored = self._restored, None
        if restored is None:
            return
        own, now = self._own_settings, self._read_settings()
        first = restored.get("settings") or _settings.guess_first(own, self._at_creation, now)
        if message := _settings.describe_overridden(own, first, now):
            self._warn(message)
