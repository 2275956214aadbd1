"""`lockstep selftest`, and that its checks can fail."""

import json
import os
import signal
import sys
from pathlib import Path

import pytest
import torch
from harness.cli import lockstep, refusal
from harness.processes import descendants, is_alive
from harness.programs import BUILD, Events, Program, environment, until

from lockstep._selftest import cnn, main, models, recovers, runner, works
from lockstep._selftest.check import Figure, Hung, Skipped, deadline
from lockstep._selftest.machine import Gpu, Machine

pytestmark = pytest.mark.real_processes

# This script takes the package from its own folder, which spares it the import of PyTorch.
HANGING = f"""
import sys, threading
sys.path.append({str(Path(main.__file__).parents[1])!r})
from _selftest import stacks
stacks.enable()
def waits_forever(): threading.Event().wait()
threading.Thread(target=waits_forever).start()
threading.Event().wait()
"""


@pytest.fixture
def selftest(tmp_path, monkeypatch, capsys):
    """Runs these checks as the part `works`, and gives the status, the results and the report."""
    monkeypatch.chdir(tmp_path)

    def run(*checks):
        monkeypatch.setitem(main.PARTS, "works", checks)
        status = main.main(BUILD / "bin", ["works", "--device", "cpu", "--json"])
        events = Events.parse(capsys.readouterr().out.splitlines())
        assert events.finished["passed"] == (status == 0)
        assert descendants(os.getpid()) == []
        return status, events.of("check"), Path(events.finished["report"]).read_text()

    return run


def test_wrong_results_fail_and_the_next_check_still_runs(selftest, monkeypatch):
    right = cnn.builtin_job

    def changed(spec, **optimizer):
        return spec | {"optimizer": spec["optimizer"] | optimizer}

    def wrong_weights(sandbox):
        with monkeypatch.context() as patch:
            patch.setattr(cnn, "builtin_job", lambda: changed(right(), lr=0.0011))
            yield from works.builtin(sandbox)

    def wrong_hash(sandbox):
        # Only the hash can show so small a difference between the two runs.
        epsilons = iter([0.01, 0.010001])
        trial = recovers._Trial(
            sandbox, lambda steps, **keys: changed(right(steps, **keys), eps=next(epsilons))
        )
        yield trial.conclude()

    status, results, report = selftest(wrong_weights, wrong_hash, works.builtin)
    assert status == 1
    assert [result["state"] for result in results] == ["failed", "failed", "ok"]
    assert "off plain PyTorch's" in results[0]["detail"]
    assert "without the fault" in results[1]["detail"]
    assert f"PyTorch {torch.__version__}" in report


def test_hang_fails_with_every_stack_in_the_report(selftest, monkeypatch):
    def hangs(sandbox):
        yield Figure("before the hang", 1, "s")
        sandbox.start(sys.executable, "-c", HANGING).wait()

    def passes(_):
        yield "fine"

    monkeypatch.setitem(runner.CHECK_SECONDS, "cpu", 3)
    status, (hung, after), report = selftest(hangs, passes)
    assert (status, hung["state"], after["state"]) == (1, "failed", "ok")
    assert hung["detail"] == "the result did not come within 3 s"
    assert len(hung["figures"]) == 1
    assert "in waits_forever" in report


def test_missed_target_and_skipped_check_are_shown_but_are_no_failures(selftest):
    def slow(_):
        yield Figure("kill to next step", 2.5, "s", target=1)

    def unfit(_):
        raise Skipped("it needs more")

    status, (missed, skipped), report = selftest(slow, unfit)
    assert status == 0
    assert missed["figures"] == [
        {"name": "kill to next step", "value": 2.5, "unit": "s", "target": 1}
    ]
    assert "MISSED" in report
    assert (skipped["state"], skipped["detail"]) == ("skipped", "it needs more")


def test_outer_deadline_outlives_an_inner_one():
    def wait():
        with deadline(0.2, "the outer"):
            with deadline(60, "the inner"):
                pass
            signal.pause()

    with pytest.raises(Hung, match="the outer"):
        wait()


def test_without_a_gpu_it_names_the_cure_and_runs_nothing(tmp_path):
    assert "--device cpu" in refusal("selftest", cwd=tmp_path, statuses=[1])
    assert list(tmp_path.iterdir()) == []


def test_ctrl_c_leaves_no_process_and_no_file_but_the_report(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    env = environment(TMPDIR=str(tmp_path))
    with Program("lockstep", "selftest", "works", "--device", "cpu", "--json", env=env) as running:
        until(lambda: list(tmp_path.glob("lockstep-*/*/python*.log")))
        children = until(lambda: descendants(running.process.pid))
        running.signal(signal.SIGINT)
        assert running.wait() == 130
        assert not any(map(is_alive, children))
    assert not running.events().finished["passed"]
    assert [str(path) for path in tmp_path.iterdir()] == [running.events().finished["report"]]


def test_models_have_their_published_sizes():
    with torch.device("meta"):
        sizes = [sum(p.numel() for p in m.parameters()) for m in (models.resnet50(), models.gpt2())]
    assert sizes == [25_557_032, 124_439_808]


def test_workers_pose_as_two_hosts_only_on_one_gpu():
    first, second = (Gpu(index, "H100", "", has_bf16=True) for index in "35")
    shared = [Machine((first,)).environment(worker) for worker in (0, 1)]
    assert [each["CUDA_VISIBLE_DEVICES"] for each in shared] == ["3", "3"]
    assert shared[0]["NCCL_HOSTID"] != shared[1]["NCCL_HOSTID"]
    assert "sharing" in Machine((first,)).placement(2)
    assert Machine((first, second)).environment(1) == {"CUDA_VISIBLE_DEVICES": "5"}


def test_connect_is_told_from_nccls_log():
    line = "host:7:9 [0] NCCL INFO ncclCommInitRankConfig comm 0x1 rank 1 nranks 2 - Init {}\n"
    whole = line.format("START") + line.format("COMPLETE")
    assert recovers.is_connecting(whole + line.format("START"))
    assert not any(map(recovers.is_connecting, ["", whole]))


@pytest.mark.slow
def test_whole_rehearsal_passes(tmp_path):
    output = lockstep("selftest", "--device", "cpu", "--json", cwd=tmp_path).stdout
    *results, _ = map(json.loads, output.splitlines())
    assert [result["state"] for result in results] == ["ok"] * sum(map(len, main.PARTS.values()))
