"""Starts a workload under Lockstep or one of its peers."""

import contextlib
import dataclasses
import json
import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import workloads
from harness.programs import Program, environment, free_port, program_path

HERE = Path(__file__).parent
OURS = ("built-in", "reproducible", "python")
# After a pause, these refill the caches.
WAKING_STEPS = 2


@dataclasses.dataclass
class Training:
    # Prints step events.
    output: Program
    # Rank 0's.
    pid: int
    # All that it runs besides `output`.
    others: Sequence[Program] = ()

    def step_times(self, steps: int) -> list[float]:
        """When each step ended, once that many have."""
        self.output.event("step", lambda step: step["step"] == steps)
        return self.output.events().values("step", "time")[:steps]

    def milliseconds_per_step(self, warm_up: int, timed: int) -> float:
        times = self.step_times(warm_up + timed)
        return 1000 * (times[-1] - times[warm_up - 1]) / timed

    def pause(self) -> None:
        for program in (self.output, *self.others):
            program.signal_all(signal.SIGSTOP)

    def take_turn(self, timed: int) -> float:
        """Goes on from a pause to the next, and returns the milliseconds per step."""
        seen, began = len(self.output.lines), time.time()
        times: list[float] = []

        def collect(line: str) -> bool | None:
            event = json.loads(line)
            if event["event"] == "generation":
                raise RuntimeError(f"the job regrouped: {event['reason']}")
            if event["event"] == "step" and event["time"] > began:
                times.append(event["time"])
            return len(times) == WAKING_STEPS + timed or None

        for program in (*self.others, self.output):
            program.signal_all(signal.SIGCONT)
        self.output.expect(collect, seen)
        self.pause()
        return 1000 * (times[-1] - times[WAKING_STEPS - 1]) / timed


@contextlib.contextmanager
def lockstep(
    contender: str,
    kind: str,
    device: str = "cpu",
    trainers: int = workloads.TRAINERS,
    **keys: object,
) -> Iterator[Training]:
    """`keys` are those of a job file. The job has no end."""
    with tempfile.TemporaryDirectory() as folder:
        keys = {"checkpoint": {"every_steps": 0}, "workers": {"min": trainers}} | keys
        if contender == "python":
            keys["command"] = [program_path("python"), str(HERE / "module_trainer.py"), kind]
            job = workloads.write_keys(Path(folder), keys)
        else:
            keys |= {"epochs": 10**6, "reproducible": contender == "reproducible"}
            job = workloads.write_job(Path(folder), kind, **keys)
        flags = ("--workers", trainers, "--device", device, "--json")
        env = environment(gpus=device == "cuda", TMPDIR=folder)
        with Program("lockstep", "run", job, *flags, env=env) as run:
            yield Training(run, run.event("generation")["members"][0]["pid"])


@contextlib.contextmanager
def pytorch(
    peer: str,
    kind: str,
    *flags: object,
    device: str = "cpu",
    prefixes: Sequence[Sequence[str]] = ((),) * workloads.TRAINERS,
) -> Iterator[Training]:
    """peers.py, with one rank behind each of `prefixes`."""
    variables = {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(free_port()),
        "WORLD_SIZE": str(len(prefixes)),
        "GLOO_SOCKET_IFNAME": "lo",
    }
    with contextlib.ExitStack() as stack:
        ranks = []
        for rank, prefix in enumerate(prefixes):
            env = environment(device == "cuda", **variables, RANK=str(rank))
            arguments = (HERE / "peers.py", peer, kind, "--device", device, *flags)
            ranks.append(stack.enter_context(Program("python", *arguments, env=env, prefix=prefix)))
        training = Training(ranks[0], ranks[0].process.pid, ranks[1:])
        # Or the last to end would report its peers' deaths.
        stack.callback(training.pause)
        yield training


class Torchft(contextlib.ExitStack):
    """A lighthouse, and the replicas that are added to it."""

    def __init__(self, kind: str, min_replicas: int, device: str = "cpu") -> None:
        super().__init__()
        self.kind, self.device, self.replicas = kind, device, 0
        self.programs = Path(os.environ["TORCHFT_ENVIRONMENT"], "bin")
        self.address = f"127.0.0.1:{free_port()}"
        # As in torchft's README, but for the heartbeat timeout, whose default is ten times this.
        flags = {
            "bind": self.address,
            "min_replicas": min_replicas,
            "quorum_tick_ms": 100,
            "join_timeout_ms": 10000,
            "heartbeat_timeout_ms": 500,
        }
        self.lighthouse = self._start(
            "torchft_lighthouse", *(f"--{name}={value}" for name, value in flags.items())
        )

    def _start(self, name: str, *arguments: object) -> Program:
        env = environment(self.device == "cuda", GLOO_SOCKET_IFNAME="lo")
        program = Program(str(self.programs / name), *arguments, env=env, stderr=subprocess.DEVNULL)
        return self.enter_context(program)

    def add_replica(self) -> Program:
        self.replicas += 1
        arguments = (self.kind, self.device, self.address, min(self.replicas, 2) - 1)
        return self._start("python", HERE / "torchft_peer.py", *arguments)


@contextlib.contextmanager
def start(contender: str, kind: str, device: str = "cpu") -> Iterator[Training]:
    if contender == "torchft":
        with Torchft(kind, workloads.TRAINERS, device) as torchft:
            first, *rest = (torchft.add_replica() for _ in range(workloads.TRAINERS))
            yield Training(first, first.process.pid, [torchft.lighthouse, *rest])
    else:
        with (lockstep if contender in OURS else pytorch)(
            contender, kind, device=device
        ) as training:
            yield training
