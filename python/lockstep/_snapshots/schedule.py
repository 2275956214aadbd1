"""Decides at which boundaries this rank takes a snapshot. snapshot.proto has the protocol."""

import collections
import math
import os
import statistics
import time

from .worker import Invitation, Worker

# Snapshots are to take this share of the time.
_SHARE_OF_TIME = 0.014
# The workers and the coordinator, which may share the cores, spend about this many seconds on each.
_COST_TO_OTHERS = 0.01
_PAUSE_AFTER_FAILURE = 1.5
_FIRST_COSTS_MORE = 3
# A proposal gets this many seconds to reach all ranks, and twice as long after each that failed.
_USUAL_LEAD, _LONGEST_LEAD = 0.05, 10.0
# DDP has its final buckets only in its second step.
_FIRST_BOUNDARY = 3


class Schedule:
    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._last_boundary_at: float | None = None
        # This is a moving average of the seconds between two boundaries.
        self._pace = math.inf
        self._lead = _USUAL_LEAD
        self._due_at = 0.0
        self._costs: collections.deque[float] = collections.deque(maxlen=3)
        self._proposed = 0
        self._answered = 0
        self._taken = 0
        chosen = os.environ.get("LOCKSTEP_SNAPSHOT_INTERVAL")
        self._chosen_interval = float(chosen) if chosen else None

    def is_due(self, boundary: int) -> Invitation | None:
        """Call this at each boundary. Returns the invitation if its snapshot is to be taken now."""
        self._worker.poll()
        invitation = self._worker.invitation
        if self._worker.rank == 0:
            self._propose(invitation, boundary)
        if not 0 < invitation.boundary <= boundary or invitation.id == self._answered:
            return None
        self._answered = invitation.id
        if invitation.boundary < boundary:
            self._worker.report(missed=invitation.id)
            return None
        return invitation

    def _propose(self, invitation: Invitation, boundary: int) -> None:
        now = time.monotonic()
        if self._last_boundary_at is not None:
            # An evaluation between two boundaries says nothing of when the next will come.
            seconds = max(now - self._last_boundary_at, 1e-6)
            self._pace = min(seconds, 0.8 * self._pace + 0.2 * seconds)
        self._last_boundary_at = now
        if invitation.id in (0, self._proposed) or self._pace == math.inf:
            return
        if not (invitation.last or now + self._lead >= self._due_at):
            return
        failed = self._proposed != self._taken
        self._lead = (
            min(2 * self._lead, _LONGEST_LEAD) if failed else max(0.9 * self._lead, _USUAL_LEAD)
        )
        self._proposed = invitation.id
        target = max(boundary + math.ceil(self._lead / self._pace), _FIRST_BOUNDARY)
        self._worker.report(proposal={"id": invitation.id, "boundary": target})

    def note_taken(self, invitation: Invitation, cost: float) -> None:
        self._taken = invitation.id
        # The first two snapshots need new memory, and any may meet a busy machine.
        self._costs.append(cost if len(self._costs) >= 2 else cost / _FIRST_COSTS_MORE)
        interval = (statistics.median_low(self._costs) + _COST_TO_OTHERS) / _SHARE_OF_TIME
        self._due_at = time.monotonic() + (
            interval if self._chosen_interval is None else self._chosen_interval
        )

    def note_failure(self) -> None:
        self._due_at = time.monotonic() + _PAUSE_AFTER_FAILURE

    def wait_if_last(self, invitation: Invitation) -> None:
        """After a job's last snapshot, any further step would only have to be redone."""
        while invitation.last and self._worker.invitation.id == invitation.id:
            if self._worker.invitation.exit:
                raise SystemExit(143)
            self._worker.wait()
