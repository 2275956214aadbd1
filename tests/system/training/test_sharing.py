"""How trainers share a step: its cut, their number, their speeds, and their host's memory."""

import itertools
import json
import os
import subprocess
from pathlib import Path

import pytest
import torch
from harness import chaos, probe
from harness.cli import lockstep, refusal, run
from harness.jobs import write_job
from harness.programs import BUILD, Events, environment, until

SEED = 5


def test_seven_trainers_share_eight_micro_batches_evenly(tmp_path):
    inputs, labels = probe.make_data(128)
    labels[::5] = probe.IGNORED
    sizes = {"global_batch": 128, "micro_batch": 16}
    run(probe.write_job(tmp_path, (inputs, labels), **sizes, weights_seed=SEED), 7)
    # The first of each is the warm-up.
    shares = [[n["trained"] for n in notes if "trained" in n][1:] for notes in probe.read(tmp_path)]
    assert sorted(sum(map(len, share)) for share in shares) == [18] * 5 + [19] * 2
    assert sorted(i for share in shares for ids in share for i in ids) == list(range(128))
    expected = probe.reference(inputs, labels, SEED)[1].trunk.weight.grad.flatten()
    for note in probe.notes(tmp_path, "gradients"):
        torch.testing.assert_close(torch.tensor(note["gradients"]["trunk.weight"]), expected)


def test_whole_micro_batches_take_only_useful_slots_and_get_advice(tmp_path, cluster):
    cluster.worker("a", 3)
    job = write_job(tmp_path, epochs=10**6, recut=False)
    result = lockstep("submit", job, "--coordinator", cluster.address)
    assert "as short on 2 of the 3 slots; with micro_batch 4 the busiest" in result.stderr
    watch = cluster.watch(result.stdout.strip())
    watch.event("step", lambda e: e["world_size"] == 2)
    assert cluster.status()["nodes"][0]["used_slots"] == 2
    cluster.worker("b")
    watch.event("step", lambda e: e["world_size"] == 4)


def test_command_gives_back_the_slots_that_turn_out_useless(tmp_path, cluster):
    cluster.worker("a", 3)
    settings = {
        "global_batch": 24,
        "micro_batch": 6,
        "recut": False,
        "epochs": 10**6,
        "quiet": True,
    }
    job = probe.write_job(tmp_path, probe.make_data(120), {"workers": {"max": 3}}, **settings)
    watch = cluster.watch(cluster.submit(job))
    assert "with micro_batch 4" in watch.event("warning")["message"]
    watch.event("step", lambda e: e["world_size"] == 2)
    assert cluster.status()["nodes"][0]["used_slots"] == 2


def test_straggler_gets_less_is_named_and_shows_in_the_profile(tmp_path, cluster):
    cluster.worker("fast")
    cluster.worker("slow", env=environment(SLOW="1"))
    settings = {"global_batch": 16, "micro_batch": 1}
    job = chaos.write_job(
        tmp_path, 3000, {"min": 2}, 0, epochs=10**6, forward_microseconds=8000, **settings
    )
    watch = cluster.watch(cluster.submit(job))

    def is_relieved():
        trainers = {t["node"]: t for t in cluster.status("job")["trainers"] if "speed" in t}
        return len(trainers) == 2 and trainers["slow"]["micro_batches"] < 8 and trainers

    trainers = until(is_relieved)
    assert ["slow:" in trainers[node]["activity"] for node in ("fast", "slow")] == [False, True]

    trace = tmp_path / "trace.json"
    profile = json.loads(cluster.cli("profile", "job", "--json", "--trace", trace))
    fast, slow = sorted(profile["ranks"], key=lambda rank: rank["node"])
    assert fast["waiting_ms"] > slow["waiting_ms"]
    slices = [e for e in json.loads(trace.read_text())["traceEvents"] if e["ph"] == "X"]
    steps = range(profile["first_step"], profile["last_step"] + 1)
    assert sum(e["name"] == "forward" for e in slices) == 16 * len(steps)
    own = [e for e in slices if e["pid"] == slow["rank"] + 1]
    assert all(a["ts"] + a["dur"] <= b["ts"] for a, b in itertools.pairwise(own))
    assert sum(e["dur"] for e in own) / 1000 / len(steps) == pytest.approx(slow["step_ms"], abs=0.1)
    assert "OPTIMIZER" in cluster.cli("profile", "job")
    address = ("--coordinator", cluster.address)
    assert "pass --force" in refusal("profile", "job", "--trace", trace, *address)

    cluster.cli("cancel", "job")
    watch.wait()
    assert "has ended" in refusal("profile", "job", *address)
    events = watch.events()
    steps = events.finished["step"]
    chaos.assert_same_run(
        events, chaos.undisturbed(tmp_path, 3000, epochs=10**6, max_steps=steps, **settings)
    )


@pytest.mark.real_processes
def test_shared_memory_never_has_a_name(tmp_path, cluster):
    cluster.worker("a", 2)
    watch = cluster.watch(cluster.submit(write_job(tmp_path, epochs=10**6, workers={"min": 2})))
    watch.event("step")
    files = [
        [
            line.split()[4:]
            for line in Path(f"/proc/{member['pid']}/maps").read_text().splitlines()
            if "/dev/shm" in line
        ]
        for member in watch.event("generation")["members"]
    ]
    ((inode, *name),) = files[0]
    assert name == [f"/dev/shm/#{inode}", "(deleted)"]
    assert files[1] == files[0]


def test_small_dev_shm_falls_back_with_a_warning(tmp_path):
    if os.geteuid() != 0 or subprocess.run(["unshare", "--mount", "true"], check=False).returncode:
        pytest.skip("needs the right to make a mount namespace")
    cramped = [
        "unshare",
        "--mount",
        "sh",
        "-ec",
        'mount -t tmpfs -o size=256k none /dev/shm; exec "$@"',
        "sh",
    ]
    job = write_job(tmp_path / "cramped", reproducible=True)
    command = [*cramped, BUILD / "bin/lockstep", "run", job, "--workers", "2", "--json"]
    events = Events.parse(
        subprocess.check_output(command, env=environment(), text=True).splitlines()
    )
    (warning,) = events.values("warning", "message")
    assert "in /dev/shm: No space left on device, so its trainers reduce over TCP" in warning
    roomy = run(write_job(tmp_path / "roomy", reproducible=True), 2)
    assert (roomy.of("warning"), roomy.finished["weights_hash"]) == (
        [],
        events.finished["weights_hash"],
    )


def test_bf16_gradients_train_between_hosts_and_are_never_reproducible(tmp_path, cluster):
    cluster.worker("a")
    cluster.worker("b", 1, "--advertise", "127.0.0.2")
    watch = cluster.watch(
        cluster.submit(write_job(tmp_path, bf16_gradients=True, workers={"min": 2}))
    )
    assert watch.wait() == 0
    losses = watch.events().values("step", "loss")
    exact = run(write_job(tmp_path / "exact"), 2).values("step", "loss")
    assert losses == pytest.approx(exact, rel=0.02)
    assert losses != pytest.approx(exact, rel=1e-6)
    assert "remove it or reproducible" in refusal(
        "run", tmp_path / "job.yaml", "--set", "reproducible=true"
    )
