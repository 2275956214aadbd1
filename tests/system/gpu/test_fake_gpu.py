"""The built-in trainer on a fake GPU, which runs the engine's branches for a device."""

import pytest
from harness.cli import run
from harness.jobs import write_job
from harness.processes import kill
from harness.programs import BUILD

MODEL = {"kind": "mlp", "hidden": [600, 600], "classes": 4, "batch_norm": True}


def on_fake_gpu(folder, **keys):
    """Writes a job whose trainers note their waits for the device in `folder`."""
    env = {"LD_PRELOAD": str(BUILD / "lib/libfake_gpu.so"), "HOST_WAITS": str(folder / "waits-")}
    return write_job(folder, **{"model": MODEL, "env": env} | keys)


def host_waits(folder):
    return sum(path.stat().st_size for path in folder.glob("waits-*"))


@pytest.mark.parametrize(
    ("trainers", "keys"),
    [(1, {}), (2, {}), (2, {"reproducible": True}), (2, {"bf16_gradients": True})],
)
def test_step_has_no_wait_but_the_groups(tmp_path, trainers, keys):
    """A group of one waits on its stream, and a larger one on its own thread."""

    def waits_in(steps):
        folder = tmp_path / str(steps)
        saves = {"dir": "out", "every_steps": 2}
        job = on_fake_gpu(folder, max_steps=steps, clip_grad_norm=1, checkpoint=saves, **keys)
        run(job, trainers)
        return host_waits(folder)

    assert waits_in(8) - waits_in(3) == (5 if trainers == 1 else 0)


def test_checkpoint_moves_to_the_device_and_back(tmp_path):
    expected = run(write_job(tmp_path / "cpu", model=MODEL), 2)
    folder = tmp_path / "moving"
    losses = run(write_job(folder, model=MODEL, max_steps=5), 2).values("step", "loss")
    losses += run(on_fake_gpu(folder, max_steps=12), 2).values("step", "loss")
    losses += run(write_job(folder, model=MODEL), 2).values("step", "loss")
    assert host_waits(folder) > 0
    assert losses == pytest.approx(expected.values("step", "loss"), rel=1e-3, abs=1e-6)


def test_reproducible_job_comes_through_kills_to_the_cpus_hash(tmp_path, cluster):
    keys = {"model": MODEL, "reproducible": True, "epochs": 10**6}
    cluster.worker("a", 3)
    workers = {"min": 3, "max": 3}
    watch = cluster.watch(cluster.submit(on_fake_gpu(tmp_path / "job", workers=workers, **keys)))
    generation = watch.event("generation")
    for rank in (0, 2):
        step = watch.event("step", after=generation)
        kill(generation["members"][rank])
        generation = watch.event("generation", after=step)
    watch.event("step", after=generation)
    cluster.cli("cancel", "small")
    watch.wait()
    end = watch.events().finished
    undisturbed = run(write_job(tmp_path / "cpu", max_steps=end["step"], **keys), 1)
    assert (end["state"], watch.events().of("resumed")) == ("cancelled", [])
    assert end["weights_hash"] == undisturbed.finished["weights_hash"]
