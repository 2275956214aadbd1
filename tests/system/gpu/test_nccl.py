"""Whole jobs on the GPU's path, with real processes over the stand-in for NCCL."""

import itertools
import json
import signal
import subprocess

import pytest
from counts import count
from harness import chaos, probe, scripts
from harness.cli import refusal, run
from harness.jobs import write_job
from harness.processes import running_pid
from harness.programs import BUILD, NCCL_STAND_IN, TIMEOUT, Cluster, environment, until

SAMPLES = 148
# With these, a survivor that waited for a timeout would hold the job up for a day.
NO_TIMEOUTS = {"hang_timeout": 0, "connect_timeout": 86400}
ON_NCCL = {"env": {"LD_PRELOAD": str(NCCL_STAND_IN)}}


@pytest.fixture
def patient_cluster(tmp_path):
    with Cluster(tmp_path / "state", "--heartbeat-timeout", 3600) as started:
        yield started


def submit(cluster, folder, faults, size=3, workers=(), **settings):
    nodes = {name: cluster.worker(name) for name in "abc"[:size]}
    workers = NO_TIMEOUTS | {"min": size, "max": size} | dict(workers)
    faults = [{"at": at, "do": do, **more} for at, do, more in faults]
    job = chaos.write_job(folder, SAMPLES, workers, faults=faults, nccl=True, **settings)
    return cluster.watch(cluster.submit(job)), nodes


def assert_undisturbed_result(watch, folder, faults, epochs):
    assert watch.wait() == 0
    assert len(list(folder.glob("fault-*"))) == len(faults)
    chaos.assert_same_run(watch.events(), chaos.undisturbed(folder, SAMPLES, epochs=epochs))
    assert watch.events().of("resumed") == []


def test_kills_in_every_phase_change_nothing_and_nobody_waits_for_a_timeout(
    tmp_path, patient_cluster
):
    faults = [
        ("backward", "kill", {"step": 3}),
        ("nccl_connecting", "kill", {"after": 0, "joiner": True}),
        ("nccl_connecting", "kill", {"after": 1, "joiner": False}),
        ("nccl_kernel", "kill", {"step": 12}),
        ("nccl_lazy_connect", "kill", {"after": 3, "joiner": True}),
        ("reducing", "kill", {"step": 21}),
        ("transferring", "kill", {"after": 5, "joiner": True}),
        ("nccl_kernel", "throw", {"step": 27}),  # A network error.
        ("body", "kill", {"step": 33}),
        ("nccl_aborting", "kill", {"after": 8}),
    ]
    watch, _ = submit(patient_cluster, tmp_path, faults, epochs=4)
    assert_undisturbed_result(watch, tmp_path, faults, epochs=4)


def test_freezes_change_nothing(tmp_path, impatient_cluster):
    faults = [
        ("nccl_kernel", "freeze", {"step": 4, "seconds": 2}),
        ("backward", "kill", {"step": 13}),
        ("nccl_connecting", "freeze", {"after": 1, "seconds": 2}),
        ("reducing", "freeze", {"step": 24}),
    ]
    watch, _ = submit(impatient_cluster, tmp_path, faults, epochs=3)
    assert_undisturbed_result(watch, tmp_path, faults, epochs=3)


def test_dead_node_is_noticed_although_nccl_says_nothing(tmp_path, patient_cluster):
    faults = [("backward", "wait", {"step": 3})]
    watch, nodes = submit(patient_cluster, tmp_path, faults, 2, {"min": 1}, epochs=2)
    (fault,) = until(lambda: probe.notes(tmp_path, "fault"))
    members = watch.event("generation")["members"]
    (node,) = (member["node"] for member in members if running_pid(member["pid"]) == fault["pid"])
    nodes[node].signal_all(signal.SIGKILL)
    assert_undisturbed_result(watch, tmp_path, faults, epochs=2)


def test_survivor_reports_during_a_slow_abort_but_computes_only_after_it(tmp_path, patient_cluster):
    # The survivor has a kernel in flight when its peer dies.
    faults = [
        ("nccl_kernel", "wait", {"step": 3}),
        ("nccl_kernel", "kill", {"after": 0}),
        ("nccl_aborting", "wait", {"after": 1}),
    ]
    watch, _ = submit(patient_cluster, tmp_path, faults, 2, {"min": 1}, epochs=1, quiet=False)
    watch.event("generation", lambda event: event["generation"] == 2)
    (tmp_path / "go-on").touch()
    assert_undisturbed_result(watch, tmp_path, faults, epochs=1)

    (survivor,) = (notes for notes in probe.read(tmp_path) if {"nccl": "nccl_late_write"} in notes)
    begin = survivor.index({"nccl": "nccl_aborting"})
    meanwhile = survivor[begin : survivor.index({"nccl": "nccl_late_write"})]
    assert not [note for note in meanwhile[1:] if "trained" in note or "nccl" in note]


def test_trainer_whose_abort_never_returns_is_replaced(tmp_path, patient_cluster):
    faults = [("backward", "kill", {"step": 3}), ("nccl_aborting", "sleep", {"after": 0})]
    watch, _ = submit(patient_cluster, tmp_path, faults, workers={"connect_timeout": 6}, epochs=1)
    assert_undisturbed_result(watch, tmp_path, faults, epochs=1)
    warnings = watch.events().values("warning", "message")
    assert any("NCCL did not abort within 3s" in warning for warning in warnings)


def test_all_is_connected_before_the_first_step(tmp_path):
    run(chaos.write_job(tmp_path, SAMPLES, {"min": 3}, nccl=True, epochs=1, quiet=False), 3)
    for notes in probe.read(tmp_path):
        kinds = [note.get("nccl", "pass") for note in notes if "trained" in note or "nccl" in note]
        # The first pass is the warm-up.
        first_step = kinds.index("pass", 1)
        assert "nccl_lazy_connect" in kinds[:first_step]
        assert "nccl_lazy_connect" not in kinds[first_step:]


# Its trainers warm up on different orders of gradients. Some of its micro-batches have no labels,
# and so a weight of 0 and gradients that are NaN.
AWKWARD_MODEL = """
def build():
    torch.manual_seed(0)
    layers = {name: nn.Linear(4, 4) for name in ("left", "right", "never")}
    layers |= {"wide": nn.Linear(4, 1 << 16), "exact": nn.Linear(4, 4).double()}
    return nn.ModuleDict(layers)

def loss_of(model, inputs, order=("left", "right")):
    hidden = sum(model[name](inputs).tanh() for name in order)
    errors = model["exact"](hidden.double()).square().sum(1) + model["wide"](hidden).mean(1)
    labelled = inputs[:, 0] > 0
    return (errors * labelled).sum() / labelled.sum(), labelled.sum()

points = torch.randn(120, 4, generator=torch.Generator().manual_seed(1))
"""
AWKWARD_LOOP = """
model = build()
optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
run = lockstep.Run(model, optimizer, points, global_batch=12, micro_batch=2, shuffle=False)
order = ("left", "right") if first_to("first") else ("right", "left")

def loss(inputs):
    value, weight = loss_of(model, inputs, order)
    return lockstep.Loss(value, weight=weight, metrics={"one": 1.0})

addresses = set()
for step in run.steps(loss, max_steps=10):
    addresses.add(tuple(p.grad.data_ptr() for p in model.parameters() if p.grad is not None))
    assert (len(addresses), step.metrics) == (1, {"one": 1.0})
    optimizer.step()
    if step.number == 4 and not run.is_leader and first_to("died"):
        die()
    if step.number == 6:
        wait_for("joiner-ready")
score = run.evaluate(points, loss, batch_size=2)["loss"]
if run.is_leader:
    torch.save((model.state_dict(), score), "result.pt")
"""


def test_awkward_python_job_equals_plain_pytorch_and_its_gradients_stay_put(tmp_path, cluster):
    import torch

    cluster.worker("a", 2)
    job = scripts.write_job(
        tmp_path, AWKWARD_MODEL + AWKWARD_LOOP, workers={"min": 1, "max": 2}, **ON_NCCL
    )
    watch = cluster.watch(cluster.submit(job))
    watch.event("step", lambda event: event["step"] == 5)
    until(lambda: "waiting for a seat" in cluster.cli("status", "job"))
    (tmp_path / "joiner-ready").touch()
    assert watch.wait() == 0
    sizes = watch.events().values("step", "world_size")
    assert [size for size, _ in itertools.groupby(sizes)] == [2, 1, 2]
    assert len(watch.events().of("generation")) == 3

    plain = {"torch": torch, "nn": torch.nn}
    exec(AWKWARD_MODEL, plain)
    model, points = plain["build"](), plain["points"]
    assert (points[:, 0] <= 0).view(10, 2, 6).all(1).any()
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
    for inputs in points.split(12):
        optimizer.zero_grad()
        plain["loss_of"](model, inputs)[0].backward()
        optimizer.step()
    weights, score = torch.load(tmp_path / "result.pt")
    torch.testing.assert_close(weights, dict(model.state_dict()), rtol=1e-5, atol=1e-6)
    assert score == pytest.approx(plain["loss_of"](model, points)[0].item(), rel=1e-5)


COMPILED = """
import json
from torch._dynamo.utils import counters

torch.manual_seed(0)
model = torch.compile(nn.Sequential(*(nn.Linear(600, 600) for _ in range(3))), backend="aot_eager")
optimizer = torch.optim.SGD(model.parameters(), 0.01)
run = lockstep.Run(model, optimizer, torch.randn(60, 600), global_batch=12, micro_batch=4)
sizes = set()

def loss(inputs):
    sizes.add(len(inputs))
    return model(inputs).square().mean()

with torch.autograd.profiler.profile() as recording:
    for step in run.steps(loss, max_steps=2):
        optimizer.step()
names = {"CompiledFunctionBackward": "backward", "aten::dot": "sealed"}
events = [
    names[event.name]
    for event in recording.function_events
    if event.name in names and event.name != getattr(event.cpu_parent, "name", None)
]
Path(f"seen-{os.getpid()}").write_text(json.dumps([events[-4:], sorted(sizes)]))
"""


def test_compiled_model_overlaps_and_sees_one_shape_on_an_uneven_number_of_trainers(tmp_path):
    run(scripts.write_job(tmp_path, COMPILED, workers={"min": 2}, **ON_NCCL), 2)
    seen = [json.loads(path.read_text()) for path in tmp_path.glob("seen-*")]
    assert seen == 2 * [[["backward", "sealed", "backward", "sealed"], [4]]]


def test_step_waits_once_and_its_operator_calls_do_not_grow_with_the_model(tmp_path):
    calls, waits = count(tmp_path / "small", "lockstep", 2, 4)
    assert waits == 1
    assert count(tmp_path / "large", "lockstep", 40, 4) == (calls, 1)


def test_reproducible_step_waits_once(tmp_path):
    assert count(tmp_path / "job", "lockstep", 2, 3, "reproducible")[1] == 1


@pytest.mark.parametrize("command", ["lockstep run", "lockstep-worker"])
@pytest.mark.real_processes
def test_broken_driver_is_an_error_and_no_reason_to_use_cpus(tmp_path, cluster, command):
    env = environment(gpus=True, LD_LIBRARY_PATH=str(BUILD / "tests/broken_driver"))
    env.pop("CUDA_VISIBLE_DEVICES", None)
    if command == "lockstep run":
        message = refusal("run", write_job(tmp_path), env=env)
        assert run(write_job(tmp_path), 1, "--device", "cpu", env=env).finished["step"] == 20
    else:
        arguments = [BUILD / "bin" / command, "--coordinator", cluster.address]
        result = subprocess.run(arguments, env=env, capture_output=True, text=True, timeout=TIMEOUT)
        assert result.returncode != 0
        message = result.stderr
    assert "unsupported display driver / cuda driver combination (CUDA error 803)" in message
    assert "--device cpu" in message


@pytest.mark.real_processes
def test_gpu_slot_that_pytorch_cannot_use_is_an_error(tmp_path):
    job = scripts.write_job(tmp_path, 'os.environ["LOCKSTEP_DEVICE"] = "cuda:0"\nstart()')
    assert "pass --device cpu" in refusal("run", job, "--json")
