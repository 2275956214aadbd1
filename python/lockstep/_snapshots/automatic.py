"""Runs a script with --snapshots. It imports torch only after the script has."""

import functools
import os
import random
import secrets
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from . import peers, scopes, shard
from .worker import Worker

if TYPE_CHECKING:
    from .session import Session


def connect() -> tuple[Worker, shard.Shard | None]:
    """Returns the connection to the worker, and the shard to resume from if there is one."""
    worker = Worker()
    start = shard.Shard(worker.parts, worker.rank) if worker.parts else None
    worker.parts = {}
    if start is not None and start.format != shard.FORMAT:
        worker.refuse(f"the snapshot has format {start.format}, which needs a later release")
    return worker, start


class Automatic:
    # These modules' generators must be seeded as soon as they are imported.
    AWAITED_MODULES = ("numpy.random", "torch")

    def __init__(self) -> None:
        self._session: Session | None = None
        self._worker: Worker | None = None

    def run(self, script: Callable[[], None]) -> None:
        self._worker, self._start = connect()
        # A script that sets no seed still has to make the same objects after a restart.
        rehearsal = os.environ.get("LOCKSTEP_REHEARSAL")
        fresh = self._worker.rank if rehearsal else secrets.randbits(63)
        self._seed = self._start.position.seed if self._start else fresh
        random.seed(self._seed)
        for name in self.AWAITED_MODULES:
            if name in sys.modules:
                self.on_import(name)
        own = os.getpid()
        try:
            script()
        except SystemExit as request:
            if os.getpid() == own and request.code in (None, 0):
                self._on_end()
            elif os.getpid() == own and peers.is_about_a_peer(request.__cause__):
                peers.leave()
            raise
        if os.getpid() == own:
            self._on_end()

    def _on_end(self) -> None:
        if self._session is not None:
            self._session.on_end()

    def _seed_new_generators(self, module: Any) -> None:  # noqa: ANN401
        """Until the first step, NumPy's `default_rng()` gets its seeds from this process's too."""
        source, own = random.Random(self._seed + 1), os.getpid()

        def draw(bits: int) -> int:
            is_setting_up = os.getpid() == own and not (self._session and self._session.steps)
            return (source.getrandbits if is_setting_up else secrets.randbits)(bits)

        module.randbits = draw

    def on_import(self, name: str) -> None:
        if self._worker is None:
            return
        if name == "numpy.random":
            sys.modules[name].seed([self._seed >> 32, self._seed & 0xFFFFFFFF])
            self._seed_new_generators(sys.modules["numpy.random.bit_generator"])
            return
        import torch
        from torch.optim.optimizer import register_optimizer_step_post_hook

        from . import rehearsal, rendezvous
        from .session import Session

        torch.manual_seed(self._seed)
        kind = rehearsal.Rehearsal if os.environ.get("LOCKSTEP_REHEARSAL") else Session
        session = self._session = kind(self._worker, self._start, self._seed, scopes.of_script)
        self._start = None
        rendezvous.install()
        register_optimizer_step_post_hook(
            torch.compiler.disable(lambda optimizer, *_: session.on_step(optimizer))
        )
        initialize = torch.optim.Optimizer.__init__

        @functools.wraps(initialize)
        def note_optimizer(*arguments: Any, **options: Any) -> None:  # noqa: ANN401
            session.has_optimizer = True
            initialize(*arguments, **options)

        torch.optim.Optimizer.__init__ = note_optimizer  # type: ignore[method-assign]
