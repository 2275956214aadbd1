"""One process's part in `lockstep rehearse`, which runs a script twice.

The calm run writes down a fingerprint at each boundary. The disturbed run takes one snapshot in
mid-epoch, loses a rank soon after, and compares its own fingerprints with those at each boundary.
LOCKSTEP_REHEARSAL holds "calm" or "disturbed", the number of steps or 0, and a folder.
"""

import itertools
import json
import os
import signal
import sys
from pathlib import Path
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from . import loops, shard, witness
from .resume import Scopes
from .schedule import Schedule
from .session import Session
from .worker import Invitation, Worker

# A run goes this many boundaries into its last epoch, and as many past its snapshot.
_FEW = 3
# A rehearsal covers two whole epochs, since a first one skips nothing, unless they are this long.
_LONG_EPOCH = 500
_STEPS_WITHOUT_EPOCHS = 200


class _OneSnapshot(Schedule):
    """Takes a snapshot at one boundary, or at none if that is 0."""

    def __init__(self, worker: Worker, boundary: int) -> None:
        super().__init__(worker)
        self._boundary = boundary

    def is_due(self, boundary: int) -> Invitation | None:
        worker = self._worker
        if boundary != self._boundary:
            return None
        while worker.invitation.boundary != boundary:
            if worker.rank == 0 and worker.invitation.id:
                worker.report(proposal={"id": worker.invitation.id, "boundary": boundary})
            worker.wait()
        return worker.invitation

    def wait_if_last(self, invitation: Invitation) -> None:
        while self._worker.invitation.id == invitation.id:
            self._worker.wait()


class Rehearsal(Session):
    def __init__(self, worker: Worker, start: shard.Shard | None, seed: int, state: Scopes) -> None:
        super().__init__(worker, start, seed, state)
        run, steps, folder = os.environ["LOCKSTEP_REHEARSAL"].split(" ", 2)
        self._file = Path(folder, "calm", f"{worker.rank}.json")
        self._wanted_steps = int(steps)
        self._is_calm, self._has_resumed = run == "calm", start is not None
        self._optimizers: dict[int, Any] = {}
        # These have an entry for each boundary of the calm run: its epoch, and its fingerprint.
        self._epochs: list[int] = []
        self._fingerprints: list[witness.Fingerprint] = []
        self._loop: loops.Loop | None = None
        self._depth = 0
        self._snapshot_at = 0
        if not self._is_calm:
            self._epochs, self._fingerprints = json.loads(self._file.read_text())
            self._snapshot_at = self._middle_of_last_whole_epoch()
        self.schedule = _OneSnapshot(worker, 0 if self._has_resumed else self._snapshot_at)

    def _middle_of_last_whole_epoch(self) -> int:
        wanted = max(self._epochs[-1] - 1, 1)
        boundaries = [n for n, epoch in enumerate(self._epochs, 1) if epoch == wanted]
        return min(max(boundaries[len(boundaries) // 2], _FEW), len(self._epochs) - _FEW - 1)

    def on_step(self, optimizer: object) -> None:
        super().on_step(optimizer)
        self._optimizers[id(optimizer)] = optimizer

    def _fingerprint(self) -> witness.Fingerprint:
        """Covers the optimizers that have taken a step since the last boundary."""
        optimizers, self._optimizers = list(self._optimizers.values()), {}
        groups = [group for optimizer in optimizers for group in optimizer.param_groups]
        watched = itertools.chain(optimizers, *(group["params"] for group in groups))
        with torch.no_grad():
            return witness.Witness(dict(enumerate(watched))).finish()

    def after_boundary(self) -> None:
        fingerprint = self._fingerprint()
        if self._is_calm:
            self._note(fingerprint)
            return
        expected = self._fingerprints[self.boundary - 1]
        if difference := witness.difference(expected, fingerprint, exactly="norm" not in expected):
            self._fail(f"step {self.steps} is not as in the calm run, since {difference}")
        is_victim = self._worker.rank == self._worker.world_size - 1 and not self._has_resumed
        if is_victim and self.boundary == self._snapshot_at + _FEW:
            os.kill(os.getpid(), signal.SIGKILL)
        if self.boundary == len(self._fingerprints):
            self._leave()

    def _note(self, fingerprint: witness.Fingerprint) -> None:
        # A step at an epoch's end, outside the loop over the batches, begins no epoch.
        self._depth = max(self._depth, len(loops.stack))
        is_new_epoch = len(loops.stack) == self._depth and loops.stack[-1] is not self._loop
        if is_new_epoch:
            self._loop = loops.stack[-1]
        self._epochs.append((self._epochs[-1] if self._epochs else 0) + is_new_epoch)
        self._fingerprints.append(fingerprint)
        last_epoch = 2 if len(self._epochs) > _LONG_EPOCH else 3
        if self._wanted_steps or self._depth == 1:
            is_over = self.steps >= (self._wanted_steps or _STEPS_WITHOUT_EPOCHS)
        else:
            is_over = len(self._epochs) > _FEW and self._epochs[-_FEW] >= last_epoch
        if is_over:
            self._save()
            self._leave()

    def _save(self) -> None:
        if len(self._epochs) <= 2 * _FEW:
            self._worker.refuse(
                f"a rehearsal needs a loop with more steps, but rank {self._worker.rank} came to "
                f"the top of one only {len(self._epochs)} times after an optimizer's step"
            )
        self._file.parent.mkdir(exist_ok=True)
        self._file.write_text(json.dumps([self._epochs, self._fingerprints]))

    def _fail(self, reason: str) -> NoReturn:
        cause = (
            "Something that the loop changes was not restored"
            if self._has_resumed
            else "Nothing was killed yet, so the script differs from run to run by itself, or has "
            "loaded a checkpoint that the calm run left"
        )
        self._worker.refuse(f"on rank {self._worker.rank}, {reason}. {cause}")

    def refuse(self, reason: str) -> NoReturn:
        self._worker.refuse(f"rank {self._worker.rank} {reason}")

    def _leave(self) -> NoReturn:
        """Ends the process at once, so that the script does not save a half-trained model."""
        if dist.is_available() and dist.is_initialized():
            dist.barrier()
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(0)

    def on_end(self) -> None:
        if self._is_calm:
            self._save()
        else:
            self._fail(f"the script has ended after step {self.steps}, before the calm run did")
