"""Trainers and nodes that die, freeze, hang, leave and arrive."""

import os
import re
import signal
from pathlib import Path

import pytest
from harness import probe
from harness.cli import refusal, run
from harness.jobs import contents, write_job
from harness.processes import descendants, is_alive, kill
from harness.programs import Cluster, until

SMALL = {"global_batch": 12, "micro_batch": 3, "weights_seed": 1, "noisy": True}
ENDLESS = SMALL | {"epochs": 10**6, "quiet": True, "forward_microseconds": 1000}


def start(cluster, folder, nodes, settings=ENDLESS, job=(), **workers):
    """Submits a probe job to a worker for each of `nodes`, and waits for its first step."""
    started = {name: cluster.worker(name) for name in nodes}
    keys = {"workers": {"max": len(nodes)} | workers} | dict(job)
    watch = cluster.watch(
        cluster.submit(probe.write_job(folder, probe.make_data(120), keys, **settings))
    )
    watch.event("step")
    return watch, started


def training(watch, size, after):
    """The next generation of that size to commit a step."""
    step = watch.event(
        "step", lambda e: e["world_size"] == size and e["generation"] > after["generation"], after
    )
    return watch.event("generation", lambda e: e["generation"] == step["generation"])


def pids(generation):
    return {member["node"]: member["pid"] for member in generation["members"]}


def assert_nothing_redone(watch):
    events = watch.events()
    assert events.of("rollback") == []
    assert set(events.values("recovery", "steps_redone")) == {0}


@pytest.mark.parametrize("victims", [[0], [2], [0, 1]])
@pytest.mark.real_processes
def test_survivors_keep_their_processes_and_the_dead_are_replaced(tmp_path, cluster, victims):
    watch, _ = start(cluster, tmp_path, "abc")
    first = watch.event("generation")
    for rank in victims:
        kill(first["members"][rank])
    whole = training(watch, 3, first)
    assert [pids(whole)[node] == pid for node, pid in pids(first).items()] == [
        rank not in victims for rank in range(3)
    ]
    assert max(watch.events().values("recovery", "steps_redone")) <= 1

    story = cluster.cli("events", "job")
    assert re.search(rf"rank {victims[0]} on {'abc'[victims[0]]} was killed by SIGKILL", story)
    assert re.search(r"stood still for \d+\.\d+ s and redid [01] step", story)
    assert 0 < cluster.status("job")["goodput"] < 1


def test_dead_node_is_dropped_without_waiting_for_the_heartbeat_timeout(tmp_path):
    with Cluster(tmp_path / "state", "--heartbeat-timeout", 3600) as cluster:
        watch, workers = start(cluster, tmp_path, "ab", ENDLESS | {"global_batch": 6})
        first = watch.event("generation")
        workers["a"].signal_all(signal.SIGKILL)
        assert pids(training(watch, 1, first)) == {"b": pids(first)["b"]}


@pytest.mark.real_processes
def test_frozen_node_is_dropped_and_joins_again_in_the_same_process(tmp_path, impatient_cluster):
    watch, workers = start(impatient_cluster, tmp_path, "ab")
    first = watch.event("generation")
    workers["a"].signal_all(signal.SIGSTOP)
    alone = training(watch, 1, first)
    assert "rank 0 on a was silent" in alone["reason"]
    workers["a"].signal_all(signal.SIGCONT)
    assert pids(training(watch, 2, alone)) == pids(first)


def test_training_goes_on_without_the_coordinator_and_misses_no_step(tmp_path, cluster):
    # One epoch, so that there is no barrier to wait at.
    faults = [{"at": "body", "step": 2, "do": "wait"}]
    watch, _ = start(
        cluster, tmp_path, "ab", {"global_batch": 2, "micro_batch": 1, "faults": faults}
    )
    cluster.coordinator.signal(signal.SIGKILL)
    cluster.coordinator.wait()
    (tmp_path / "go-on").touch()
    until(lambda: 60 in [note["step"] for note in probe.notes(tmp_path, "step")])
    cluster.start_coordinator()
    assert watch.wait() == 0
    assert watch.events().values("step", "step") == list(range(1, 61))
    assert len(watch.events().of("generation")) == 1


def test_frozen_coordinator_drops_nobody_and_misses_no_step(tmp_path, impatient_cluster):
    # One epoch, so that there is no barrier to wait at.
    settings = {"global_batch": 2, "micro_batch": 1, "forward_microseconds": 60_000}
    watch, _ = start(
        impatient_cluster,
        tmp_path,
        "ab",
        settings,
        {"checkpoint": {"dir": "out", "every_steps": 5}},
    )
    impatient_cluster.coordinator.signal(signal.SIGSTOP)
    until(lambda: 60 in [note["step"] for note in probe.notes(tmp_path, "step")])
    impatient_cluster.coordinator.signal(signal.SIGCONT)
    assert watch.wait() == 0
    assert watch.events().values("step", "step") == list(range(1, 61))
    assert len(watch.events().of("generation")) == 1


@pytest.mark.parametrize(
    ("point", "words"), [("forward", "the forward pass"), ("body", "the step's body")]
)
def test_hung_trainer_is_named_with_its_phase_and_replaced(
    tmp_path, impatient_cluster, point, words
):
    settings = ENDLESS | {"faults": [{"at": point, "step": 4, "do": "sleep"}]}
    watch, _ = start(impatient_cluster, tmp_path, "ab", settings, hang_timeout=1)
    whole = training(watch, 2, watch.event("generation"))
    (fault,) = probe.notes(tmp_path, "fault")
    assert re.fullmatch(rf"rank \d on \w hung for .* in {words}", watch.event("warning")["message"])
    assert len(set(pids(watch.event("generation")).values()) - set(pids(whole).values())) == 1
    assert not is_alive(fault["pid"])


def test_slow_transfer_first_step_evaluation_and_epoch_end_are_no_hang(tmp_path, impatient_cluster):
    faults = [
        {"at": at, "do": "sleep", "seconds": 3} for at in ("body", "evaluation", "after_steps")
    ]
    # Each of the transfer's five pieces is within the limit, and their sum is beyond it.
    faults.append({"at": "transferring", "do": "sleep", "seconds": 0.3, "everyone": True})
    watch, _ = start(
        impatient_cluster, tmp_path, "ab", SMALL | {"epochs": 2, "faults": faults}, hang_timeout=1
    )
    assert watch.wait() == 0
    assert len(list(tmp_path.glob("fault-*"))) == 4
    assert len(watch.events().of("generation")) == 1
    assert watch.events().of("warning") == []


def test_join_scale_drain_and_sigterm_redo_nothing(tmp_path, cluster):
    watch, workers = start(cluster, tmp_path, "ab", max=3)
    generation = watch.event("generation")
    changes = [
        (lambda: cluster.worker("c"), "abc"),
        (lambda: cluster.cli("scale", "job", "--max", 1), "a"),
        (lambda: cluster.cli("scale", "job", "--min", 2, "--max", 3), "abc"),
        (lambda: cluster.cli("drain", "a"), "bc"),
        (
            lambda: (
                cluster.restart_coordinator(),
                until(lambda: cluster.status()["nodes"][0]["state"] == "drained"),
                cluster.cli("drain", "a", "--undo"),
            ),
            "abc",
        ),
        (lambda: workers["b"].signal(signal.SIGTERM), "ac"),
    ]
    for change, nodes in changes:
        change()
        generation = training(watch, len(nodes), generation)
        assert sorted(pids(generation)) == list(nodes)
    assert workers["b"].wait() == 0
    assert_nothing_redone(watch)
    assert "workers.max is 1" in refusal(
        "scale", "job", "--min", 2, "--max", 1, "--coordinator", cluster.address
    )
    assert "no connected worker" in refusal("drain", "z", "--coordinator", cluster.address)


def test_spare_takes_a_dead_members_rank_without_starting_anew(tmp_path, cluster):
    # The third slot is beyond K = 2.
    watch, _ = start(
        cluster, tmp_path, "abc", ENDLESS | {"micro_batch": 6, "recut": False}, spares=1
    )
    first = watch.event("generation")
    spare = until(
        lambda: [
            t for t in cluster.status("job")["trainers"] if t["activity"] == "waiting for a seat"
        ]
    )[0]
    assert len(first["members"]) == 2
    kill(first["members"][0])
    assert spare["pid"] in pids(training(watch, 2, first)).values()


def test_samples_and_warm_up_rates_are_those_of_an_undisturbed_run(tmp_path, cluster):
    settings = SMALL | {
        "epochs": 4,
        "recut": False,
        "warmup_steps": 35,
        "forward_microseconds": 15_000,
    }
    data = probe.make_data(120)
    run(probe.write_job(tmp_path / "calm", data, **settings | {"forward_microseconds": 0}), 1)

    folder = tmp_path / "stormy"
    held = {"max_steps": 25, "faults": [{"at": "body", "step": 2, "do": "wait"}]}
    watch, workers = start(cluster, folder, "abc", settings | held)
    workers["b"].signal(signal.SIGTERM)
    until(lambda: "to halt" in cluster.status("job")["waiting_for"])
    (folder / "go-on").touch()
    assert watch.wait() == 0
    assert watch.events().values("step", "world_size")[-1] == 2
    run(probe.write_job(folder, data, **settings | {"forward_microseconds": 0}), 3)

    assert probe.samples_by_step(folder) == probe.samples_by_step(tmp_path / "calm")
    # Stopping at step 25 ran the code after that epoch's steps, which lowers the rate, once more.
    calm, stormy = (
        {(n["step"], n["lr"]) for n in probe.notes(f, "lr") if n["step"] <= 25}
        for f in (tmp_path / "calm", folder)
    )
    assert stormy == calm


def test_below_the_minimum_the_survivor_saves_waits_and_hands_over(tmp_path, cluster):
    watch, _ = start(
        cluster, tmp_path, "ab", job={"checkpoint": {"dir": "out", "every_steps": 0}}, min=2
    )
    first = watch.event("generation")
    cluster.cli("drain", "b")
    saved = watch.event("checkpoint")
    until(lambda: "workers.min is 2" in cluster.status("job")["waiting_for"])
    assert (cluster.status("job")["state"], cluster.status("job")["step"]) == (
        "waiting",
        saved["step"],
    )
    cluster.worker("c")
    second = training(watch, 2, first)
    assert (second["step"], pids(second)["a"]) == (saved["step"], pids(first)["a"])
    assert watch.events().of("resumed") == []


def test_crashing_joiners_do_not_keep_a_fresh_node_out(tmp_path, cluster):
    faults = [{"at": "body", "step": 3, "do": "kill"}]
    faults += [{"at": "forming", "joiner": True, "after": i, "do": "kill"} for i in range(3)]
    watch, _ = start(cluster, tmp_path, "ab", ENDLESS | {"faults": faults}, max=3)
    until((tmp_path / "fault-1").exists)
    cluster.worker("c")
    training(watch, 3, watch.event("generation"))
    assert len(probe.notes(tmp_path, "fault")) == 4
    assert not any(
        "process group failed" in reason for reason in watch.events().values("generation", "reason")
    )


def test_death_at_the_same_step_every_time_ends_the_job(tmp_path):
    faults = [{"at": "body", "step": 7, "do": "kill", "everyone": True}]
    keys = {"workers": {"max_restarts": 2}, "checkpoint": {"dir": "out", "every_steps": 2}}
    job = probe.write_job(
        tmp_path, probe.make_data(120), keys, **SMALL, forward_microseconds=20_000, faults=faults
    )
    error = run(job, 2, check=False).finished["error"]
    assert re.search(r"killed by SIGKILL \(3 attempts in a row did not get past step \d\)", error)


def test_drained_and_lost_nodes_use_up_no_attempts(tmp_path, cluster):
    watch, workers = start(cluster, tmp_path, "ab", max_restarts=0)
    generation, worker = watch.event("generation"), workers["b"]
    for number in [signal.SIGTERM] * 5 + [signal.SIGKILL]:
        worker.signal(number)
        generation = training(watch, 1, generation)
        worker = cluster.worker("b")
        generation = training(watch, 2, generation)
    assert watch.events().of("warning") == []


def test_writer_killed_in_mid_save_leaves_the_last_good_checkpoint(tmp_path):
    keys = {"checkpoint": {"dir": "out", "every_steps": 4}}
    job = probe.write_job(
        tmp_path,
        probe.make_data(120),
        keys,
        **SMALL,
        forward_microseconds=20_000,
        faults=[{"at": "saving", "file": "step00000008", "do": "kill"}],
    )
    events = run(job, 1)
    assert events.values("resumed", "step") == [4]
    assert "SIGKILL" in events.values("warning", "message")[0]
    assert all((folder / "COMMITTED").exists() for folder in (tmp_path / "out").iterdir())


def test_full_disk_at_the_last_save_is_reported_and_retried(tmp_path, cluster):
    run(probe.write_job(tmp_path, probe.make_data(120), **SMALL), 1)
    before = contents(tmp_path / "out")
    (tmp_path / "disk-is-full").touch()
    watch, _ = start(cluster, tmp_path, "a", SMALL | {"epochs": 2})
    warning = watch.event("warning")
    assert re.search(f"{tmp_path}/out/.*No space left", warning["message"])
    watch.event("warning", after=warning)
    assert "No space left" in cluster.status("job")["waiting_for"]
    assert {path: path.read_bytes() for path in before} == before
    (tmp_path / "disk-is-full").unlink()
    assert watch.wait() == 0
    assert watch.events().values("checkpoint", "step") == [20]


def test_old_owner_that_wakes_in_mid_save_touches_nothing_committed(tmp_path, impatient_cluster):
    settings = ENDLESS | {"faults": [{"at": "saving", "step": 20, "do": "wait"}]}
    keys = {"checkpoint": {"dir": "out", "every_steps": 20, "keep": 10**6}}
    watch, workers = start(impatient_cluster, tmp_path, "ab", settings, keys)
    until((tmp_path / "fault-0").exists)
    workers["a"].signal_all(signal.SIGSTOP)
    alone = training(watch, 1, watch.event("generation"))
    watch.event("checkpoint", after=alone)
    committed = {path: contents(Path(path)) for path in watch.events().values("checkpoint", "path")}
    (tmp_path / "go-on").touch()
    workers["a"].signal_all(signal.SIGCONT)
    training(watch, 2, alone)
    impatient_cluster.cli("cancel", "job")
    watch.wait()
    assert {path: contents(Path(path)) for path in committed} == committed
    marked = {str(mark.parent) for mark in tmp_path.glob("out/*/COMMITTED")}
    assert marked == set(watch.events().values("checkpoint", "path"))


def test_trainer_with_another_seed_is_refused_and_the_others_go_on(tmp_path, cluster):
    watch, _ = start(cluster, tmp_path, "a", ENDLESS | {"odd_seed": 9}, max=2)
    (tmp_path / "be-odd").touch()
    cluster.worker("b")
    warning = watch.event("warning")
    assert "of b differs from the job: seed is 9, not 0" in warning["message"]
    assert watch.event("step", after=warning)["generation"] == 1


@pytest.mark.real_processes
def test_advertise_overrides_the_address_that_peers_use(tmp_path, cluster):
    workers = [cluster.worker("a"), cluster.worker("b", 1, "--advertise", "127.0.0.9")]
    watch = cluster.watch(cluster.submit(write_job(tmp_path, epochs=10**6)))
    assert watch.event("step")["world_size"] == 2
    for worker, address in zip(workers, ["127.0.0.1", "127.0.0.9"], strict=True):
        (trainer,) = descendants(worker.process.pid)
        assert f"LOCKSTEP_ADDRESS={address}" in Path(f"/proc/{trainer}/environ").read_text().split(
            "\0"
        )


def test_reproducible_job_has_one_hash_on_any_trainers_and_across_a_resume(tmp_path):
    model = {
        "kind": "cnn",
        "channels": [4],
        "hidden": [16],
        "classes": 4,
        "batch_norm": True,
        "dropout": 0.3,
    }

    def final_hash(name, *plan):
        job = write_job(
            tmp_path / name, model=model, reproducible=True, global_batch=25, micro_batch=5
        )
        # Left to itself, a worker gives one trainer more threads than it gives two.
        env = {k: v for k, v in os.environ.items() if k != "OMP_NUM_THREADS"}
        for trainers, steps in plan:
            events = run(job, trainers, "--device", "cpu", "--set", f"max_steps={steps}", env=env)
        return events.finished["weights_hash"]

    hashes = {final_hash(str(trainers), (trainers, 20)) for trainers in (1, 2, 3, 4)}
    assert hashes == {final_hash("resumed", (3, 7), (2, 10), (4, 20))}
    assert "micro_batch is 25, not 5" in refusal(
        "run", tmp_path / "1/job.yaml", "--set", "micro_batch=25"
    )
