"""Scripts as people write them lose a rank, a node and every node, and end on torchrun's bits."""

import importlib.util

import pytest
from harness.programs import ROOT
from harness.snapshots import SCRIPTS, SnapshotJob, assert_same_bits, under_torchrun

pytestmark = pytest.mark.real_processes

TEXTBOOK = ROOT / "examples/textbook_ddp.py"
NEEDS = {
    "hf_trainer": "transformers",
    "lightning_trainer": "lightning",
    "accelerate_loop": "accelerate",
}
BY_DEFAULT = {("class_based", 3)}


def cases():
    for script in [TEXTBOOK, *sorted(SCRIPTS.glob("*.py"))]:
        for ranks in (2, 3):
            marks = [] if (script.stem, ranks) in BY_DEFAULT else [pytest.mark.slow]
            yield pytest.param(script, ranks, id=f"{script.stem}-{ranks}", marks=marks)


@pytest.mark.parametrize(("script", "ranks"), list(cases()))
def test_script_ends_on_the_bits_of_its_undisturbed_run(tmp_path, cluster, script, ranks):
    if (library := NEEDS.get(script.stem)) and not importlib.util.find_spec(library):
        pytest.skip(f"needs {library}")
    command = (script, 4) if script == TEXTBOOK else (script,)
    under_torchrun(ranks, *command, tmp_path / "theirs.pt")

    checkpoint = {"dir": "out", "every_steps": 1}
    job = SnapshotJob(cluster, tmp_path, ranks, *command, "ours.pt", checkpoint=checkpoint)
    for _ in range(ranks + 1):
        job.add_node()
    job.submit()

    first = job.snapshot(10)
    job.kill_rank(ranks - 1)
    after_rank = job.next("resumed")
    second = job.snapshot(after_rank["step"] + 12)
    job.kill_nodes([job.members()[0]["node"]])
    after_node = job.next("resumed")
    stored = job.next("snapshot", lambda e: "path" in e and e["step"] >= after_node["step"] + 12)
    job.kill_nodes(job.nodes)
    job.add_node(slots=ranks)
    after_all = job.next("resumed")

    assert job.finish() == 0, job.events.finished
    assert_same_bits(tmp_path / "ours.pt", tmp_path / "theirs.pt")
    assert (after_rank["step"] >= first["step"], after_rank["path"]) == (True, "")
    assert (after_node["step"] >= second["step"], after_node["path"]) == (True, "")
    assert (after_all["step"] >= stored["step"], after_all["path"] != "") == (True, True)
    assert job.events.values("resumed", "exact") == [True] * 3
    assert [text for text in job.events.values("warning", "message") if "cannot" in text] == []
    assert list((tmp_path / "out").iterdir()) == []
