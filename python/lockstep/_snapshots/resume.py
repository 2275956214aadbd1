"""Leads a restarted script to the place of its snapshot, and puts the state back there.

The script runs from its first line. Each outer loop is set to the top of the iteration that it was
in, so that the lines which open that iteration run again, with the variables that they saw. The
innermost loop then gets the snapshot itself.
"""

import importlib
import importlib.util
import os
import sys
from collections.abc import Callable, Mapping
from typing import NoReturn

from . import followed, loops, witness
from .capture import Baseline
from .kinds.base import Aim
from .origins import Origins
from .record import Live, Record
from .restore import CannotRestore, Restore
from .scopes import Scope
from .shard import Shard

_SETTINGS_NAMED = 5

Scopes = Callable[[], Mapping[str, Scope]]


class Resume:
    def __init__(
        self,
        shard: Shard,
        scopes: Scopes,
        refuse: Callable[[str], NoReturn],
        warn: Callable[[str], None],
    ) -> None:
        self.position = shard.position
        self.record = Record.from_tree(shard.tree, shard.blobs)
        self._fingerprint = shard.fingerprint
        self._scopes = scopes
        self._refuse = refuse
        self._warn = warn
        self._origins: Origins | None = None
        self.has_objects = False
        # These are the running loops that are the snapshot's, outermost first.
        self._path: list[loops.Loop] = []
        # One of those loops has ended before the snapshot was in place.
        self.has_gone_astray = False

    def refuse(self, reason: str) -> NoReturn:
        self._refuse(f"cannot go on from the snapshot of step {self.position.steps}: {reason}")

    @property
    def moved_paths(self) -> Mapping[str, str]:
        return self._origins.moved_paths if self._origins else {}

    def is_on_path(self, loop: loops.Loop) -> bool:
        """Call this at each loop's entry."""
        depth = len(self._path)
        if depth == len(self.position.levels):
            return False
        level = self.position.levels[depth]
        is_next = loops.stack[:-1] == self._path and (loop.site, loop.occurrence) == (
            level.site,
            level.occurrence,
        )
        if is_next and (
            depth == 0 or self._path[-1].count == self.position.levels[depth - 1].count
        ):
            self._path.append(loop)
            return True
        return False

    def check_script(self) -> None:
        for name, module in followed.own_modules().items():
            if self.position.sources.get(name, module.checksum) != module.checksum:
                self.refuse(f"{module.code.co_filename} has been changed")

    def set_baseline(self, baseline: Baseline) -> None:
        if self.position.baseline is None:
            return
        self._origins = Origins(Record.from_tree(self.position.baseline), baseline)
        # Within one job, nobody has had the chance to change a setting.
        changes = self._origins.changed_settings(_SETTINGS_NAMED)
        if changes and self.position.job != os.environ["LOCKSTEP_JOB"]:
            self._warn(f"the snapshot's values stay in force, although {'; '.join(changes)}")

    def _import_own_modules(self) -> None:
        """Imports those of the user's modules that the earlier iterations had imported."""
        for name in self.position.sources:
            if name in sys.modules or name in followed.own_modules():
                continue
            package = name.partition(".")[0]
            spec = None if package in sys.modules else importlib.util.find_spec(package)
            is_own = any(known.partition(".")[0] == package for known in followed.own_modules())
            if is_own or getattr(spec and spec.loader, "is_own", False):
                importlib.import_module(name)
        self.check_script()

    def restore_objects(self) -> None:
        """Gives the lines that run before the snapshot's place the trained models to work with."""
        if not self.has_objects:
            self.has_objects = True
            self._restore(self.record, Aim.OBJECTS)

    def on_top(self, loop: loops.Loop) -> dict[int, Live] | None:
        """Once the snapshot is in place, this returns the objects for a Witness to watch."""
        if not self._path or loop is not self._path[-1] or loop.count > 0:
            return None
        if len(self._path) == len(self.position.levels):
            restore = self._restore(self.record, Aim.EXACT)
            for node, doubt in restore.doubts:
                self._warn(f"`{restore.name(node)}` {doubt}")
            objects = restore.objects
            return {n: objects[n] for n in witness.watched(self.record) if n in objects}
        if (top := self.position.levels[len(self._path) - 1].top) is not None:
            self.restore_objects()
            self._restore(Record.from_bytes(top), Aim.LOOPS)
        return None

    def on_exit(self, loop: loops.Loop) -> None:
        if self._path and loop is self._path[-1]:
            self._path.pop()
            self.has_gone_astray = True

    def _restore(self, record: Record, aim: Aim) -> Restore:
        self._import_own_modules()
        try:
            restore = Restore(record, self._scopes(), aim, self._origins)
        except CannotRestore as error:
            self.refuse(str(error))
        restore.tripwire.refuse = self._refuse
        return restore

    def check(self, repeated: witness.Fingerprint) -> bool:
        """Returns whether the repeated step agrees exactly, and not only within the tolerance."""
        then = self._fingerprint
        if witness.difference(then, repeated, exactly=True) is None:
            return True
        if difference := witness.difference(then, repeated, "norm" not in then, self.record):
            self.refuse(f"step {self.position.steps + 1} was repeated, and {difference}")
        return False
