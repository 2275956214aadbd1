"""Whole jobs on GPUs."""

import pytest
import torch
from differential.checks import KNOWN_TRAPS, check_trap
from harness import scripts
from harness.cli import run
from harness.jobs import write_job
from harness.processes import kill
from harness.programs import Cluster, Program, environment

MODEL = {"kind": "cnn", "channels": [8], "hidden": [4096], "classes": 4, "batch_norm": True}
ON_GPUS = environment(gpus=True)


def needs(count):
    found = torch.cuda.device_count()
    return pytest.mark.skipif(found < count, reason=f"needs {count} GPU(s), and found {found}")


def small_job(folder, **keys):
    return write_job(folder, **{"model": MODEL, "optimizer": {"kind": "sgd", "lr": 0.002}} | keys)


@pytest.mark.parametrize("gpus", [pytest.param(count, marks=needs(count)) for count in (1, 2)])
@pytest.mark.real_processes
def test_gpus_match_the_cpu(tmp_path, gpus):
    expected = run(small_job(tmp_path / "cpu"), 1).values("step", "loss")
    events = run(small_job(tmp_path / "gpu"), gpus, "--device", "cuda", env=ON_GPUS)
    # cuDNN computes in TF32.
    assert events.values("step", "loss") == pytest.approx(expected, rel=0.02)


@needs(1)
@pytest.mark.real_processes
def test_checkpoint_moves_from_gpu_to_cpu_and_back(tmp_path):
    job = small_job(tmp_path, optimizer={"kind": "adamw"}, precision="bf16", clip_grad_norm=1)
    run(job, 1, "--device", "cuda", "--set", "max_steps=5", env=ON_GPUS)
    run(job, 1, "--set", "max_steps=12")
    events = run(job, 1, "--device", "cuda", env=ON_GPUS)
    assert events.values("resumed", "step") == [12]
    assert events.of("epoch")[-1]["eval"]["accuracy"] > 0.9


@pytest.fixture(scope="module")
def on_one_gpu(tmp_path_factory):
    """NCCL lets two ranks share a GPU if it takes them for ranks on two hosts."""
    with Cluster(tmp_path_factory.mktemp("state")) as cluster:
        for name in "ab":
            nccl = {"NCCL_HOSTID": name, "NCCL_MNNVL_ENABLE": "0", "NCCL_SOCKET_IFNAME": "lo"}
            cluster.worker(name, 1, "--device", "cuda", env=environment(gpus=True, **nccl))
        yield cluster


@needs(1)
@pytest.mark.parametrize("trap", KNOWN_TRAPS)
def test_known_trap_of_the_differential_test(on_one_gpu, tmp_path, trap):
    check_trap(tmp_path / "job", trap, cluster=on_one_gpu)


@needs(1)
@pytest.mark.parametrize("steps_after_it", [0, 100])
def test_flipped_bit_is_noticed(on_one_gpu, tmp_path, steps_after_it):
    script = f"""
model = nn.Linear(4, 400, device=lockstep.device())
optimizer = torch.optim.SGD(model.parameters(), 0)
run = lockstep.Run(model, optimizer, torch.ones(6000, 4), global_batch=6, micro_batch=3)
for step in run.steps(loss, max_steps={5 + steps_after_it}):
    optimizer.step()
    if step.number == 5 and run.is_leader and first_to("flipped"):
        model.weight.data.view(torch.int32)[7, 1] ^= 1
"""
    (tmp_path / "train.py").write_text(scripts.PRELUDE + script)
    events = scripts.run(tmp_path, 2, "train.py", cluster=on_one_gpu)
    assert events.finished["state"] == "succeeded"
    (warning,) = (text for text in events.values("warning", "message") if "differed" in text)
    assert "in the model's weight" in warning
    assert ("the trainers differed" in warning) == (steps_after_it > 0)


@needs(2)
@pytest.mark.real_processes
def test_reproducible_job_has_one_hash_on_one_and_two_gpus(tmp_path):
    def final_hash(gpus):
        job = small_job(tmp_path / str(gpus), model=MODEL | {"dropout": 0.2}, reproducible=True)
        return run(job, gpus, "--device", "cuda", env=ON_GPUS).finished["weights_hash"]

    assert final_hash(1) == final_hash(2)


@needs(2)
@pytest.mark.real_processes
def test_survivor_aborts_nccl_and_keeps_its_process(tmp_path):
    job = small_job(tmp_path, epochs=10**6)
    with Program(
        "lockstep", "run", job, "-w", 2, "--device", "cuda", "--json", env=ON_GPUS
    ) as running:
        step = running.event("step")
        victim, survivor = running.event("generation")["members"]
        kill(victim)
        whole = running.event("generation", lambda e: len(e["members"]) == 2, after=step)
        running.event("step", after=whole)
        assert survivor["pid"] in [member["pid"] for member in whole["members"]]
