"""Decides what happens at each loop's entry and top: resuming, and taking snapshots."""

import contextlib
import dataclasses
import gc
import os
import sys
import time
import traceback
from collections.abc import Iterator
from typing import Any, NoReturn

import torch
from torch.utils.hooks import RemovableHandle

from . import followed, loaders, loops, peers, scopes, shard, witness
from .capture import Baseline, Capture
from .files import FileWatch
from .kinds.base import Depth
from .kinds.parallel import wrappers_of
from .loops import Loop
from .resume import Resume, Scopes
from .schedule import Schedule
from .worker import Invitation, Worker

# An inner loop with no more steps than this is taken for a part of one step, as in a GAN.
_FEW_STEPS = 8
# An outermost loop gets a baseline this many times, if none of them turns out to train.
_BASELINES_IN_VAIN = 2
_WAY_OUT = "The snapshot is kept, and --fresh starts over"


@dataclasses.dataclass
class _Taking:
    """A snapshot whose state is with the worker, and whose next step is being watched."""

    invitation: Invitation
    step: int
    parts: list[str]
    size: int
    cost: float
    witness: witness.Witness


class _TorchScope(scopes.Scope):
    """PyTorch's own global state, apart from its generators."""

    def read(self) -> dict[str, Any]:
        return {"next hook": RemovableHandle.next_id}

    def write(self, values: dict[str, Any]) -> None:
        # A new hook must not take the key of one that was restored.
        RemovableHandle.next_id = max(RemovableHandle.next_id, values.get("next hook", 0))


class Session:
    """Observes the loops of one process. `state` returns the scopes that hold its state."""

    def __init__(self, worker: Worker, start: shard.Shard | None, seed: int, state: Scopes) -> None:
        self.has_optimizer = False
        self.steps = 0
        self.boundary = 0
        self.schedule = Schedule(worker)
        self._worker = worker
        self._seed = seed
        self._state = state
        self._environment: scopes.Scope = scopes.Scope({})
        self._baseline: Baseline | None = None
        self._steps_at_boundary = 0
        # Snapshots are taken at the tops of the first kind of site, within the second.
        self._step_sites: set[str] = set()
        self._outer_sites: set[str] = set()
        self._tops: dict[Loop, bytes | memoryview] = {}
        self._taking: _Taking | None = None
        self._is_busy = False
        self.resume = Resume(start, self._scopes, self.refuse, worker.warn) if start else None
        # This watches the step that a resumed process repeats.
        self._repeat: witness.Witness | None = None
        self._files = FileWatch(
            start.position.files if start else {}, self._is_training, self.refuse
        )
        loaders.install()
        loops.is_compiling = torch.compiler.is_compiling
        loops.observer = self

    def _scopes(self) -> dict[str, scopes.Scope]:
        return (
            scopes.of_loops()
            | dict(self._state())
            | {"os.environ": self._environment, "torch": _TorchScope({})}
        )

    @property
    def _seeking(self) -> Resume | None:
        """Is set until a restarted script has come to the place of its snapshot."""
        return self.resume if self._repeat is None else None

    def _is_training(self) -> bool:
        return (
            loops.observer is self
            and (self.steps > 0 or bool(self._baseline and loops.stack))
            and not self._seeking
        )

    def refuse(self, reason: str) -> NoReturn:
        self._worker.refuse(f"rank {self._worker.rank} {reason}. {_WAY_OUT}")

    @contextlib.contextmanager
    def _at_work(self, doing: str) -> Iterator[None]:
        """Lockstep's own failure must not end a run that could go on without snapshots."""
        self._is_busy, collects = True, gc.isenabled()
        # A walk makes many objects but no garbage, and a full collection would take longer than it.
        gc.disable()
        try:
            with torch.no_grad():
                yield
        except Exception as error:
            if self.resume is not None:
                traceback.print_exc()
                if peers.is_about_a_peer(error):
                    # The script must not catch this, and go on with half of its state.
                    peers.leave()
                self.resume.refuse(f"that has failed with {error!r}")
            if os.environ.get("LOCKSTEP_VERBOSE"):
                traceback.print_exc()
            cause = error.strerror if isinstance(error, OSError) else repr(error)
            self._worker.warn(f"rank {self._worker.rank} cannot {doing}: {cause}")
        finally:
            self._is_busy = False
            if collects:
                gc.enable()

    def on_step(self, optimizer: object) -> None:
        if not loops.only_named:
            self.count_step()

    def count_step(self) -> None:
        self.steps += 1
        for loop in loops.stack:
            loop.steps += 1

    def keep_only(self, state: dict[str, Any]) -> None:
        """Takes the state and the loops to be what the script names. The baseline is from now."""
        loops.only_named = True
        kept = {"kept": scopes.Scope(state | wrappers_of(state))}
        self._state = lambda: kept
        self._take_baseline()
        if self.resume is not None:
            with self._at_work("resume"):
                self.resume.restore_objects()

    def _take_baseline(self) -> None:
        self._environment = scopes.EnvironmentScope(dict(os.environb))
        with self._at_work("look at its state"):
            self._baseline = Baseline(self._scopes(), has_trained=self.steps > 0)
            if self.resume is not None:
                self.resume.set_baseline(self._baseline)

    def on_entry(self, loop: Loop) -> None:
        if self._is_busy:
            return
        seeking = self._seeking
        is_on_path = seeking is not None and seeking.is_on_path(loop)
        if len(loops.stack) > 1:
            return
        self._files.watch_safetensors()
        if seeking is None:
            may_train = self.has_optimizer or bool(loop.flags & loops.LOOKS_LIKE_TRAINING)
            has_trained = loop.site in self._step_sites or loop.site in self._outer_sites
            needs_baseline = has_trained or (may_train and loop.occurrence < _BASELINES_IN_VAIN)
        else:
            needs_baseline = is_on_path and seeking.position.baseline is not None
            if is_on_path:
                seeking.check_script()
        if not loops.only_named:
            self._baseline = None
            if needs_baseline:
                self._take_baseline()

    def on_exit(self, loop: Loop) -> None:
        self._tops.pop(loop, None)
        if seeking := self._seeking:
            seeking.on_exit(loop)
        elif self.steps == 0 and not loops.stack:
            self._files.forget()

    def on_top(self, loop: Loop) -> None:
        if self._is_busy:
            return
        if seeking := self._seeking:
            self._seek(loop, seeking)
            return
        if loop.steps == 0:
            return
        is_step_loop = (
            loop.site in self._step_sites or loop.steps > _FEW_STEPS or loop is loops.stack[0]
        )
        if is_step_loop and self.steps > self._steps_at_boundary:
            self._on_boundary(loop)
        if loop.site in self._outer_sites:
            self._record_top(loop)

    def _record_top(self, loop: Loop) -> None:
        self._tops.pop(loop, None)
        with self._at_work("look at its state"):
            self._tops[loop] = Capture(
                self._scopes(), Depth.LIGHT, self._baseline
            ).record.to_bytes()

    def _seek(self, loop: Loop, resume: Resume) -> None:
        if resume.has_gone_astray:
            # A script that is cleaning up after an error will end by itself.
            if sys.exception() is not None:
                return
            resume.refuse("the restarted script has left the loop before it came to that place")
        count = loop.count
        with self._at_work("resume"):
            watched = resume.on_top(loop)
        if watched is None:
            self._files.is_replaying = resume.has_objects
            if loop.count != count:
                # The record that has moved this loop refers to another process's baseline.
                self._record_top(loop)
            return
        position = resume.position
        self.steps = self._steps_at_boundary = position.steps
        self.boundary = position.boundary
        self._step_sites, self._outer_sites = set(position.step_sites), set(position.outer_sites)
        for path in self._files.resume(resume.moved_paths):
            self._worker.warn(
                f"{path} is not what the loop had saved in the folder that it had before; the job "
                "will stop if the script reads that file before it saves it anew"
            )
        self._repeat = witness.Witness(watched)
        if loop.site in self._outer_sites:
            self._record_top(loop)

    def _on_boundary(self, loop: Loop) -> None:
        self._steps_at_boundary = self.steps
        self.boundary += 1
        self._step_sites.add(loop.site)
        self._outer_sites.update(outer.site for outer in loops.stack[:-1])
        if self.resume is not None and self._repeat is not None:
            is_exact = self.resume.check(self._repeat.finish())
            self.resume = self._repeat = None
            self._worker.report(training=True, inexact=not is_exact)
        elif self.boundary == 1:
            self._worker.report(training=True)
        if self._taking is not None:
            self._finish_snapshot(self._taking)
        self.after_boundary()
        if invitation := self.schedule.is_due(self.boundary):
            with self._at_work("take a snapshot, so the last one stays"):
                self._begin_snapshot(invitation)
            if self._taking is None:
                self._give_up(invitation)

    def after_boundary(self) -> None:
        """A rehearsal overrides this."""

    def _give_up(self, invitation: Invitation) -> None:
        self.schedule.note_failure()
        self._worker.report(missed=invitation.id)

    def _position(self) -> shard.Position:
        # The innermost loop's top is the snapshot itself.
        tops = [*map(self._tops.get, loops.stack[:-1]), None]
        return shard.Position(
            seed=self._seed,
            steps=self.steps,
            boundary=self.boundary,
            job=os.environ["LOCKSTEP_JOB"],
            sources={name: module.checksum for name, module in followed.own_modules().items()},
            files=self._files.describe(),
            step_sites=sorted(self._step_sites),
            outer_sites=sorted(self._outer_sites),
            levels=[
                shard.Level(loop.site, loop.occurrence, loop.count, top)
                for loop, top in zip(loops.stack, tops, strict=True)
            ],
            baseline=self._baseline.tree if self._baseline else None,
        )

    def _begin_snapshot(self, invitation: Invitation) -> None:
        began = time.perf_counter()
        capture = Capture(self._scopes(), Depth.FULL, self._baseline)
        self._name_what_is_not_held(capture)
        parts, size = shard.put_state(self._worker, invitation.id, self._position(), capture)
        watched = {number: capture.objects[number] for number in witness.watched(capture.record)}
        cost = time.perf_counter() - began
        self._taking = _Taking(invitation, self.steps, parts, size, cost, witness.Witness(watched))

    def _finish_snapshot(self, taking: _Taking) -> None:
        began, self._taking, is_whole = time.perf_counter(), None, False
        with self._at_work("take a snapshot, so the last one stays"):
            fingerprint = taking.witness.finish()
            cost = taking.cost + time.perf_counter() - began
            self._worker.report(cost_seconds=cost, bytes=taking.size)
            shard.put_witness(
                self._worker, taking.invitation.id, taking.step, taking.parts, fingerprint
            )
            self.schedule.note_taken(taking.invitation, cost)
            is_whole = True
        if is_whole:
            self.schedule.wait_if_last(taking.invitation)
        else:
            self._give_up(taking.invitation)

    def _name_what_is_not_held(self, capture: Capture) -> None:
        for number, what in capture.unheld.items():
            name = capture.record.name(number)
            self._worker.warn(f"a snapshot cannot hold `{name}`, {what}; a restart will stop there")
        for number, what in capture.unseen.items():
            self._worker.warn(
                f"a snapshot cannot look into `{capture.record.name(number)}`, {what}; if the loop "
                "changes it, only the one step that a restart repeats can show that"
            )
        for path in self._files.read_back:
            self._worker.warn(
                f"a snapshot cannot hold the file {path}, which the loop writes and reads back; a "
                "restart will stop if it finds other contents there"
            )

    def on_end(self) -> None:
        """Call this when the script has come to its end without an error."""
        if seeking := self._seeking:
            seeking.refuse("the restarted script has ended before it came to that place")
        if self.resume is not None:
            self.resume.refuse("the restarted script has ended where it had taken another step")
        if self.boundary == 0:
            self._worker.warn(
                "no snapshot was taken, since no optimizer of torch.optim took a step within a "
                "loop of the script's own; lockstep.keep() can name the loop"
            )
