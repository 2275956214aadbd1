"""Gives a check a folder and a cluster on loopback, and ends every process that it starts."""

import importlib.util
import io
import json
import os
import secrets
import subprocess
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeAlias

import torch

from . import processes
from .check import Failed, require
from .machine import Machine

# These hold the keys of a job file, and the fields of an event.
Spec: TypeAlias = dict[str, Any]
Event: TypeAlias = dict[str, Any]


def module_command(module: str, *arguments: object) -> list[str]:
    """Returns the command that runs a module of this package."""
    return [sys.executable, "-m", f"{__package__}.{module}", *map(str, arguments)]


class Program:
    """A child process. Its standard error goes to a log, and so does its output if `unread`."""

    def __init__(
        self, command: list[str], environment: Mapping[str, str], log: Path, *, unread: bool
    ) -> None:
        self._log = log
        with log.open("w") as errors:
            self.process = subprocess.Popen(
                command,
                cwd=log.parent,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=errors if unread else subprocess.PIPE,
                stderr=errors,
                text=True,
            )
        self.output = self.process.stdout or io.StringIO()

    def read_line(self) -> str:
        if not (line := self.output.readline()):
            raise self._failure()
        return line.strip()

    def wait(self) -> str:
        """Waits for the process to succeed, and returns the rest of its output."""
        output = self.output.read()
        if self.process.wait() != 0:
            raise self._failure()
        return output.strip()

    def _failure(self) -> Failed:
        ending = f"{self._log.stem} ended with status {self.process.wait()}"
        last_line = self._log.read_text(errors="replace").strip().splitlines()[-1:]
        return Failed(": ".join([ending, *last_line]))


class Job:
    """A job's events, as far as the check has read them."""

    def __init__(self, name: str, watcher: Program) -> None:
        self.name = name
        self.events: list[Event] = []
        self.generation = 0
        self.pids: list[int] = []
        """The process ids of the latest generation's members, by rank."""
        self._watcher = watcher

    def events_of(self, kind: str) -> list[Event]:
        return [event for event in self.events if event["event"] == kind]

    def next(self, kind: str) -> Event:
        """Reads up to the next event of this kind. It fails if the job finishes first."""
        while True:
            event: Event = json.loads(self._watcher.read_line())
            self.events.append(event)
            if event["event"] == "generation":
                self.generation = event["generation"]
                self.pids = [member["pid"] for member in event["members"]]
            if event["event"] == kind:
                return event
            if event["event"] == "finished":
                raise Failed(f"the job has {event['state']} early: {event.get('error')}")

    def step(self, wanted: Callable[[list[int]], bool]) -> Event:
        """Returns the next step of a generation whose members' process ids satisfy `wanted`."""
        while True:
            step = self.next("step")
            if step["generation"] == self.generation and wanted(self.pids):
                return step

    def step_on(self, trainers: int) -> Event:
        return self.step(lambda pids: len(pids) == trainers)

    def finish(self, state: str = "succeeded") -> Event:
        end = self.next("finished")
        require(end["state"] == state, f"the job has {end['state']}: {end.get('error')}")
        return end

    def require_undisturbed(self) -> None:
        reasons = [
            event["reason"]
            for event in self.events_of("generation")[1:] + self.events_of("skipped")
        ]
        require(not reasons, "the job regrouped or skipped a step: " + "; ".join(reasons[:3]))


class Sandbox:
    """Owns the processes of one check, until `close` kills them."""

    def __init__(self, machine: Machine, programs: Path, folder: Path) -> None:
        """`programs` has Lockstep's executables. `folder` is new, and checks share its parent."""
        self.machine = machine
        self.folder = folder
        self._bin = programs
        self._programs: list[Program] = []
        self._jobs: list[Job] = []
        self._workers = 0
        self._environment = os.environ | {
            "LOCKSTEP_TOKEN": secrets.token_hex(),
            "LOCKSTEP_CREDENTIALS": "",
            # What killed processes leave behind goes with the folder.
            "TMPDIR": str(folder),
            "GLOO_SOCKET_IFNAME": "lo",
            "NCCL_SOCKET_IFNAME": "lo",
            "NCCL_NET": "Socket",
            "NCCL_DEBUG": "INFO",
            "NCCL_DEBUG_SUBSYS": "INIT,BOOTSTRAP,ENV",
            "NCCL_DEBUG_FILE": str(folder / "nccl-%p.log"),
            # TF32's rounding would hide small errors from the comparisons.
            "NVIDIA_TF32_OVERRIDE": "0",
        }
        if not Path(importlib.util.cache_from_source(torch.__file__)).exists():
            # Each of some thirty starts of Python would otherwise compile PyTorch's sources.
            self._environment["PYTHONPYCACHEPREFIX"] = str(folder.parent / "bytecode")
            self._environment["PYTHONDONTWRITEBYTECODE"] = ""

    def start(
        self, name: str, *arguments: object, worker: int = 0, unread: bool = False
    ) -> Program:
        """Starts one of Lockstep's programs, or any by its absolute path, on a worker's device."""
        command = [str(self._bin / name), *map(str, arguments)]
        log = self.folder / f"{Path(name).name}-{len(self._programs)}.log"
        environment = self._environment | self.machine.environment(worker)
        self._programs.append(Program(command, environment, log, unread=unread))
        return self._programs[-1]

    def lockstep(self, *arguments: object) -> str:
        return self.start("lockstep", *arguments).wait()

    def add_workers(self, count: int) -> None:
        """Starts workers with one slot each, and a coordinator before the first of them."""
        if self._workers == 0:
            flags = ("--listen=127.0.0.1:0", "--http=off", "--state-dir=state")
            greeting = self.start("lockstep-coordinator", *flags).read_line()
            self._environment["LOCKSTEP_COORDINATOR"] = greeting.removeprefix("listening on ")
        for worker in range(self._workers, self._workers + count):
            flags = (f"--name=worker{worker}", "--slots=1", f"--device={self.machine.device}")
            self.start("lockstep-worker", *flags, worker=worker).read_line()
            self._workers += 1

    def submit(self, spec: Spec) -> Job:
        name = self.lockstep("submit", self._write_job_file(spec))
        self.start("lockstep", "logs", name, "--follow", unread=True)
        return self._start_job(name, "watch", name)

    def run(self, spec: Spec, device: str | None = None) -> Job:
        """Starts the job on one trainer, without the cluster."""
        file = self._write_job_file(spec)
        flags = ("--workers", 1, "--device", device or self.machine.device)
        return self._start_job(file.stem, "run", file, *flags)

    def nccl_log(self, pid: int) -> str:
        path = self.folder / f"nccl-{pid}.log"
        return path.read_text(errors="replace") if path.exists() else ""

    def pids(self) -> list[int]:
        running = [each.process.pid for each in self._programs if each.process.poll() is None]
        return processes.with_descendants(running)

    def logs(self) -> dict[str, str]:
        """Returns the programs' and NCCL's logs, and the jobs' events without steps, by title."""
        logs = {
            f"events of {job.name}": "\n".join(
                json.dumps(e) for e in job.events if e["event"] != "step" or e is job.events[-1]
            )
            for job in self._jobs
        }
        files = sorted(self.folder.glob("*.log"))
        return logs | {path.name: path.read_text(errors="replace") for path in files}

    def close(self) -> None:
        processes.kill(self.pids())
        for program in self._programs:
            program.process.poll()
            program.output.close()

    def _write_job_file(self, spec: Spec) -> Path:
        path = self.folder / f"job{len(self._jobs)}.yaml"
        # By default a trainer's failure is the job's, so that no replacement can hide it.
        spec = {"checkpoint": {"dir": path.stem, "every_steps": 0}} | spec
        spec["workers"] = {"max_restarts": 0} | spec.get("workers", {})
        if "command" in spec:
            spec["working_dir"] = str(self.folder)
        path.write_text(json.dumps(spec))
        return path

    def _start_job(self, name: str, *arguments: object) -> Job:
        self._jobs.append(Job(name, self.start("lockstep", *arguments, "--json")))
        return self._jobs[-1]
