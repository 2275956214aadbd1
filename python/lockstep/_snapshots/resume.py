"""Leads a restarted script to the place of its snapshot, and puts the state back there.

The script runs from its first line. Each outer loop is set to the top of the iteration that it was
in, so that the lines which open that iteration run again, with the variables that they saw. The
innermost loop then gets the snapshot itself.
"""

from collections.abc import Callable, Mapping
from typing import NoReturn

from . import followed, loops, witness
from .capture import Baseline
from .kinds.base import Aim
from .record import Live, Record
from .restore import CannotRestore, Origins, Restore
from .scopes import Scope
from .shard import Shard

Scopes = Callable[[], Mapping[str, Scope]]


class Resume:
    def __init__(self, shard: Shard, scopes: Scopes, refuse: Callable[[str], NoReturn]) -> None:
        self.position = shard.position
        self.record = Record.from_tree(shard.tree, shard.blobs)
        self._fingerprint = shard.fingerprint
        self._scopes = scopes
        self._refuse = refuse
        self._origins: Origins | None = None
        self._has_objects = False
        # These are the running loops that are the snapshot's, outermost first.
        self._path: list[loops.Loop] = []
        # One of those loops has ended before the snapshot was in place.
        self.has_gone_astray = False

    def refuse(self, reason: str) -> NoReturn:
        self._refuse(f"cannot go on from the snapshot of step {self.position.steps}: {reason}")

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

    def check_script(self, length: int | None) -> None:
        for name, module in followed.own_modules().items():
            if self.position.sources.get(name, module.checksum) != module.checksum:
                self.refuse(f"{module.code.co_filename} has been changed")
        if length != self.position.length:
            self.refuse(f"the loop has {length} iterations, but had {self.position.length}")

    def set_baseline(self, baseline: Baseline) -> None:
        if self.position.baseline is not None:
            self._origins = Origins(Record.from_tree(self.position.baseline), baseline)

    def restore_objects(self) -> None:
        """Gives the lines that run before the snapshot's place the trained models to work with."""
        if not self._has_objects:
            self._has_objects = True
            self._restore(self.record, Aim.OBJECTS)

    def on_top(self, loop: loops.Loop) -> dict[int, Live] | None:
        """Once the snapshot is in place, this returns the objects for a Witness to watch."""
        if not self._path or loop is not self._path[-1] or loop.count > 0:
            return None
        if len(self._path) == len(self.position.levels):
            objects = self._restore(self.record, Aim.EXACT).objects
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
        try:
            return Restore(record, self._scopes(), aim, self._origins)
        except CannotRestore as error:
            self.refuse(str(error))

    def check(self, repeated: witness.Fingerprint) -> bool:
        """Returns whether the repeated step agrees exactly, and not only within the tolerance."""
        then = self._fingerprint
        if witness.difference(then, repeated, exactly=True) is None:
            return True
        if difference := witness.difference(then, repeated, "norm" not in then, self.record):
            self.refuse(f"step {self.position.steps + 1} was repeated, and {difference}")
        return False
