"""Whatever happens to its trainers, a reproducible job ends on the undisturbed run's bits."""

import contextlib
import os
import random
import signal
import statistics
import time
from pathlib import Path

import pytest
from harness import chaos, probe
from harness.processes import descendants, memory_mb, running_pid
from harness.programs import Cluster, until

# An epoch has ten steps.
SAMPLES = 148
# Each is a fault's `at`, its `do` and further conditions; see harness/probe.py.
# The job cannot outrun them, as it waits for all three.
FAULTS = [
    ("forward", "kill", {"step": 3}),
    ("forming", "kill", {"after": 0, "joiner": False}),
    ("transferring", "kill", {"after": 1, "joiner": True}),
    ("waiting", "kill", {"step": 20}),  # The barrier.
    ("evaluation", "kill", {"step": 26}),  # In a step's body.
    ("backward", "kill", {"step": 33}),
    ("reducing", "kill", {"step": 41}),
    ("summing", "kill", {"step": 44}),  # In the shared memory.
    ("summing", "freeze", {"step": 47, "seconds": 2}),
    ("body", "kill", {"step": 55}),
    ("saving", "kill", {"step": 63}),
    ("after_steps", "throw", {"step": 70}),
    ("evaluation", "freeze", {"step": 80, "seconds": 2}),
    ("before_steps", "kill", {"step": 90}),
    ("transferring", "freeze", {"step": 91, "joiner": False, "seconds": 2}),
    ("body", "freeze", {"step": 94}),
    ("body", "kill", {"step": 97}),
    ("saving", "kill", {"step": probe.END}),
    ("after_loop", "kill", {}),
]


def test_fault_in_every_phase(tmp_path, impatient_cluster, either_probe):
    for node in "abc":
        impatient_cluster.worker(node)
    faults = [{"at": at, "do": do, **more} for at, do, more in FAULTS]
    settings = {"epochs": 11, "command": either_probe}
    job = chaos.write_job(tmp_path, SAMPLES, {"min": 3, "max": 3}, faults=faults, **settings)
    watch = impatient_cluster.watch(impatient_cluster.submit(job))
    assert watch.wait() == 0
    assert sorted(int(path.name[6:]) for path in tmp_path.glob("fault-*")) == list(
        range(len(FAULTS))
    )
    events, expected = watch.events(), chaos.undisturbed(tmp_path, SAMPLES, **settings)
    chaos.assert_same_run(events, expected)
    assert events.values("epoch", "eval") == expected.values("epoch", "eval")


class Storm:
    """Random faults on the nodes b and c and on the coordinator. Node a is left alone."""

    SAMPLES = 3000
    TIMEOUT = 0.6

    def __init__(self, cluster, folder, seed):
        self.random = random.Random(seed)
        self.cluster = cluster
        self.anchor = cluster.worker("a")
        workers = {"min": 1, "max": 3}
        job = chaos.write_job(
            folder, self.SAMPLES, workers, 100, epochs=10**6, forward_microseconds=3000
        )
        self.watch = cluster.watch(cluster.submit(job))
        chaos.next_step(self.watch)
        self.workers = {name: self.start_node(name) for name in "bc"}

    def start_node(self, name):
        """Node c counts as another host, so that both Gloo and the shared memory are hit."""
        return self.cluster.worker(name, 1, "--advertise", f"127.0.0.{1 + (name == 'c')}")

    def pause(self):
        """Sleeps for a random while, so that only some faults outlast the heartbeat timeout."""
        time.sleep(self.random.uniform(0, 1.6 * self.TIMEOUT))

    def kill_trainer(self, node):
        for pid in descendants(self.workers[node].process.pid):
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)

    def kill_both_trainers(self, _):
        self.kill_trainer("b")
        time.sleep(self.random.uniform(0, 0.02))  # The second lands within the regroup.
        self.kill_trainer("c")

    def replace_node(self, node, number):
        self.workers[node].signal(number)
        self.workers[node].wait()
        self.workers[node] = self.start_node(node)

    def kill_node(self, node):
        self.replace_node(node, signal.SIGKILL)

    def terminate_node(self, node):
        self.replace_node(node, signal.SIGTERM)

    def freeze(self, program):
        program.signal_all(signal.SIGSTOP)
        self.pause()
        program.signal_all(signal.SIGCONT)

    def freeze_node(self, node):
        self.freeze(self.workers[node])

    def freeze_coordinator(self, _):
        self.freeze(self.cluster.coordinator)

    def restart_coordinator(self, _):
        self.cluster.restart_coordinator()

    def shrink_and_grow(self, _):
        self.cluster.cli("scale", "job", "--max", 2)
        chaos.next_step(self.watch, lambda e: e["world_size"] <= 2)
        self.cluster.cli("scale", "job", "--max", 3)

    def inject_fault(self, may_restart):
        # Mostly a fault meets a whole job, and now and then one that is still recovering.
        size = 3 if self.random.random() < 0.7 else 1
        chaos.next_step(self.watch, lambda e: e["world_size"] >= size)
        faults = [self.kill_trainer, self.kill_both_trainers, self.kill_node, self.terminate_node]
        faults += [
            self.freeze_node,
            self.freeze_node,
            self.freeze_coordinator,
            self.shrink_and_grow,
        ]
        self.random.choice(faults + [self.restart_coordinator] * may_restart)(
            self.random.choice("bc")
        )

    def resources(self):
        (trainer,) = map(running_pid, descendants(self.anchor.process.pid))
        processes = {
            "trainer": trainer,
            "worker": self.anchor.process.pid,
            "coordinator": self.cluster.coordinator.process.pid,
        }
        used = {"trainer pid": trainer}
        for name, pid in processes.items():
            used[f"{name} MB"] = memory_mb(pid, "VmRSS")
            used[f"{name} threads"] = len(list(Path(f"/proc/{pid}/task").iterdir()))
            used[f"{name} descriptors"] = len(list(Path(f"/proc/{pid}/fd").iterdir()))
        return used

    def resources_when_whole(self):
        chaos.next_step(self.watch, lambda e: e["world_size"] == 3)
        return self.resources()


@contextlib.contextmanager
def surviving_storm(folder):
    """Yields a Storm, which must neither change the result nor cost node a its trainer."""
    seed = int(os.environ.get("LOCKSTEP_SEED", 1))
    with Cluster(folder / "state", "--heartbeat-timeout", Storm.TIMEOUT) as cluster:
        storm = Storm(cluster, folder, seed)
        survivor = storm.resources()["trainer pid"]
        yield storm
        assert storm.resources()["trainer pid"] == survivor
        events = chaos.stop_and_compare(cluster, storm.watch, folder, Storm.SAMPLES)
    print(f"\n{len(events.of('generation'))} generations, {events.finished['step']} steps")


def test_random_faults(tmp_path):
    with surviving_storm(tmp_path) as storm:
        for _ in range(15):
            storm.inject_fault(may_restart=True)


@pytest.mark.slow
@pytest.mark.real_processes
def test_soak(tmp_path):
    # A group whose peer died while it connected keeps these until Gloo gives up. So their number
    # follows the rate of the faults, and a leak shows only once the faults have stopped.
    held_by_groups = {"trainer descriptors", "trainer threads"}
    most_growth = 4
    with surviving_storm(tmp_path) as storm:
        before = storm.resources_when_whole()
        used = []
        for number in range(500):
            # The coordinator has to live long enough for a leak to show.
            storm.inject_fault(may_restart=number < 150)
            used.append(storm.resources())

        def released():
            now = storm.resources_when_whole()
            return all(now[name] - before[name] <= most_growth for name in held_by_groups) and now

        after = until(released)
    for name in sorted(held_by_groups):
        print(f"{name}: {before[name]} at first, {used[-1][name]} after 500, {after[name]} at rest")

    growth = {}
    for name in sorted(used[0].keys() - held_by_groups - {"trainer pid"}):
        early, late = (
            statistics.median(s[name] for s in part) for part in (used[200:280], used[420:])
        )
        growth[name] = late - early
        print(f"{name}: {early:.0f} after 240 faults, {late:.0f} after 460")
    assert {name: more for name, more in growth.items() if more > most_growth} == {}
