"""Checkpoints on a real S3 server."""

import http.server
import json
import re
import threading
from pathlib import Path

import pytest
from harness.cli import lockstep, refusal, run
from harness.jobs import write_job
from harness.programs import BUILD, Cluster, Program, environment, until
from harness.services import Relay, call, s3_request, s3_server


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    with s3_server(tmp_path_factory.mktemp("s3") / "server") as variables:
        yield environment(**variables)


@pytest.fixture
def relayed(s3):
    with Relay(int(s3["AWS_ENDPOINT_URL"].rpartition(":")[2])) as relay:
        yield relay, s3 | {"AWS_ENDPOINT_URL": f"http://{relay.address}"}


def listed(source, env):
    return json.loads(lockstep("checkpoints", source, "--json", env=env).stdout)["checkpoints"]


def everything(s3, query):
    return re.findall("<Key>(.*?)</Key>", call(*s3_request(s3, f"/bucket?{query}")))


def test_contract_of_the_local_store_holds(s3):
    env = s3 | {"LOCKSTEP_TEST_STORAGE": "s3://bucket/contract"}
    call(BUILD / "tests/unit_tests", "--gtest_filter=CheckpointStore.*", env=env)
    assert everything(s3, "prefix=contract")


def test_job_resumes_and_exports_from_s3_and_another_starts_from_its_weights(tmp_path, s3):
    job = write_job(tmp_path, checkpoint={"dir": "s3://bucket/first", "every_steps": 4, "keep": 2})
    run(job, 1, "--set", "max_steps=7", env=s3)
    events = run(job, 1, env=s3)
    assert events.values("resumed", "step") == [7]
    local = run(job, 1, "--set", "checkpoint.dir=local")
    assert events.finished["weights_hash"] == local.finished["weights_hash"]
    checkpoints = listed(job, s3)
    assert [c["state"] for c in checkpoints] == ["whole"] * 2
    assert checkpoints[-1]["path"] == events.finished["checkpoint"]

    for source, name in (("s3://bucket/first", "a"), (tmp_path / "local", "b")):
        lockstep("export", source, tmp_path / name, env=s3)
    assert (tmp_path / "a/model.safetensors").read_bytes() == (
        tmp_path / "b/model.safetensors"
    ).read_bytes()
    lockstep("export", checkpoints[0]["path"], tmp_path / "a/model.pt", env=s3)
    assert sorted(path.name for path in (tmp_path / "a").iterdir()) == [
        "model.pt",
        "model.safetensors",
    ]

    heir = write_job(
        tmp_path / "heir",
        init_from="s3://bucket/first",
        optimizer={"kind": "sgd", "lr": 0},
        max_steps=2,
    )
    inherited = run(heir, 2, env=s3)
    assert inherited.values("step", "step") == [1, 2]
    assert inherited.finished["weights_hash"] == events.finished["weights_hash"]
    call(*s3_request(s3, "/bucket/model.pt"), "-T", tmp_path / "a/model.pt")
    from_file = run(heir, 1, "--fresh", "--init-from", "s3://bucket/model.pt", env=s3)
    assert from_file.finished["weights_hash"] == events.finished["weights_hash"]
    branch = ("--resume-from", checkpoints[0]["path"], "--set", "checkpoint.dir=branch")
    assert run(job, 1, *branch, env=s3).finished["weights_hash"] == events.finished["weights_hash"]
    with_slash = ("--resume-from", checkpoints[0]["path"] + "/", "--json")
    assert "in place of resume_from" in refusal("run", job, "-w", 1, *with_slash, env=s3)
    wider = ("--set", "model.hidden=[17]", "--set", "checkpoint.dir=wider", "--json")
    assert "init_from: s3://bucket/first/" in refusal("run", heir, "-w", 1, *wider, env=s3)


def test_wrong_keys_or_bucket_fail_before_the_first_step(tmp_path, s3):
    job = write_job(tmp_path, checkpoint={"dir": "s3://bucket/refused"})
    assert "check the AWS credentials" in refusal(
        "run", job, "-w", 1, env=s3 | {"AWS_SECRET_ACCESS_KEY": "wrong"}
    )
    assert "s3://absent/x" in refusal("checkpoints", "s3://absent/x", env=s3)


def test_outage_in_mid_save_leaves_training_running_and_nothing_behind(
    tmp_path, cluster, s3, relayed
):
    relay, env = relayed
    cluster.worker("a", env=env)
    # The optimizer's file is large enough to go up in parts.
    model = {"kind": "mlp", "hidden": [1500, 1500], "classes": 4}
    checkpoint = {"dir": "s3://bucket/outage", "every_steps": 20, "keep": 1}
    job = write_job(tmp_path, model=model, micro_batch=24, epochs=10**6, checkpoint=checkpoint)
    watch = cluster.watch(cluster.submit(job))
    watch.event("checkpoint")

    def fail_at_a_part(data, _):
        if b"partNumber=2" in data:
            relay.passes = lambda *_: False
        return b"partNumber=2" not in data

    relay.passes = fail_at_a_part
    warning = watch.event("warning")
    assert re.search(
        r"Last save failed: +cannot write s3://bucket/outage/", cluster.cli("status", "small")
    )
    watch.event("step", after=warning)
    assert [c["step"] for c in listed("s3://bucket/outage", s3)] == watch.events().values(
        "checkpoint", "step"
    )[-1:]
    assert everything(s3, "uploads=")

    relay.passes = lambda *_: True
    until(lambda: "checkpoint_error" not in cluster.status("small"))
    cluster.cli("cancel", "small")
    watch.wait()
    assert len(watch.events().of("generation")) == 1
    final = watch.events().finished["checkpoint"].removeprefix("s3://bucket/")
    assert {key.rpartition("/")[0] for key in everything(s3, "prefix=outage")} == {final}
    assert everything(s3, "uploads=") == []


def test_outage_at_a_restore_is_waited_out(tmp_path, cluster, s3, relayed):
    relay, env = relayed
    job = write_job(tmp_path, checkpoint={"dir": "s3://bucket/restore"})
    run(job, 1, "--set", "max_steps=7", env=s3)
    relay.passes = lambda *_: False
    cluster.worker("a", env=env)
    watch = cluster.watch(cluster.submit(job))
    until(lambda: "cannot list s3://bucket/restore" in cluster.status("small")["waiting_for"])
    relay.passes = lambda *_: True
    assert watch.wait() == 0
    assert watch.events().values("resumed", "step") == [7]


@pytest.mark.slow
def test_outage_of_the_credential_service_at_a_restore_is_waited_out(
    tmp_path: Path, cluster: Cluster, s3: dict[str, str]
) -> None:
    job = write_job(tmp_path, checkpoint={"dir": "s3://bucket/credentials"})
    run(job, 1, "--set", "max_steps=7", env=s3)
    env = s3 | {"HOME": str(tmp_path), "no_proxy": "*"}
    keys = {
        "AccessKeyId": env.pop("AWS_ACCESS_KEY_ID"),
        "SecretAccessKey": env.pop("AWS_SECRET_ACCESS_KEY"),
    }
    body = json.dumps(keys | {"Token": "", "Expiration": "2100-01-01T00:00:00Z"}).encode()
    works = threading.Event()

    class Service(http.server.BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            status, answer = (200, body) if works.is_set() else (503, b"")
            self.send_response(status)
            self.send_header("Content-Length", str(len(answer)))
            self.end_headers()
            self.wfile.write(answer)

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Service) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        env["AWS_CONTAINER_CREDENTIALS_FULL_URI"] = f"http://127.0.0.1:{server.server_port}/"
        cluster.worker("a", env=env)
        watch = cluster.watch(cluster.submit(job))
        assert "AWS credentials" in watch.event("warning")["message"]
        works.set()
        assert watch.wait() == 0
        server.shutdown()
    assert watch.events().values("resumed", "step") == [7]


@pytest.mark.slow
def test_later_job_in_a_live_prefix_is_refused(tmp_path: Path, s3: dict[str, str]) -> None:
    job = write_job(tmp_path, epochs=10**6, checkpoint={"dir": "s3://bucket/live"})
    with Program("lockstep", "run", job, "-w", 1, "--json", env=s3) as first:
        first.event("step")
        flags = ("--fresh", "--set", "max_steps=2", "--set", "checkpoint.dir=s3://bucket/live/")
        assert "still using the checkpoint folder" in refusal("run", job, *flags, env=s3)
