"""What is in deploy/."""

import contextlib
import json
import os
import re
import shutil
import signal
import sys

import pytest
import yaml
from harness import chaos
from harness.cli import lockstep
from harness.network import HOSTS
from harness.pods import PATH, Kubelet
from harness.programs import (
    BUILD,
    ROOT,
    Events,
    Program,
    environment,
    free_port,
    program_path,
    until,
)
from harness.services import call, daemon, fetch, installed, s3_server, service

DEPLOY = ROOT / "deploy"


def render(folder):
    objects = yaml.safe_load_all(call(service("kubectl"), "kustomize", folder))
    return {(item["kind"], item["metadata"]["name"]): item for item in objects}


@pytest.fixture(scope="module")
def kubectl(tmp_path_factory):
    """Talks to an API server that has no nodes and no controllers."""
    folder = tmp_path_factory.mktemp("kubernetes")
    lockstep("credentials", folder / "tls", "--host", "localhost")
    certificate, key, authority = (
        folder / "tls/coordinator" / name for name in ("tls.crt", "tls.key", "ca.crt")
    )
    (folder / "users.csv").write_text("the-test-token,tester,1,system:masters\n")
    client, peer = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
    etcd = [
        f"--data-dir={folder}/etcd",
        f"--listen-client-urls={client}",
        f"--advertise-client-urls={client}",
        f"--listen-peer-urls={peer}",
    ]
    flags = {
        "etcd-servers": client,
        "bind-address": "127.0.0.1",
        "advertise-address": "127.0.0.1",
        "secure-port": (port := free_port()),
        "endpoint-reconciler-type": "none",
        "tls-cert-file": certificate,
        "tls-private-key-file": key,
        "token-auth-file": folder / "users.csv",
        "service-account-issuer": "tests",
        "service-account-key-file": certificate,
        "service-account-signing-key-file": key,
        "service-cluster-ip-range": "10.96.0.0/24",
        "disable-admission-plugins": "ServiceAccount",
    }
    url = f"https://127.0.0.1:{port}"

    def ready():
        assert server.process.poll() is None, (folder / "kube-apiserver.log").read_text()[-3000:]
        with contextlib.suppress(OSError):
            return fetch(url + "/readyz", "the-test-token", authority)[0] == 200

    login = [
        f"--server={url}",
        f"--certificate-authority={authority}",
        "--token=the-test-token",
        f"--cache-dir={folder}/cache",
        "--kubeconfig=/dev/null",
    ]
    with (
        daemon(folder, "etcd", *etcd),
        daemon(folder, "kube-apiserver", *(f"--{k}={v}" for k, v in flags.items())) as server,
    ):
        until(ready)
        yield lambda *arguments, **options: call(service("kubectl"), *login, *arguments, **options)


@pytest.mark.parametrize("overlay", ["cpu", "gpu"])
def test_overlay_applies_and_its_pods_pass_the_restricted_level(kubectl, overlay):
    strictly = ("--validate=strict", "--warnings-as-errors")
    kubectl("apply", *strictly, "-k", DEPLOY / "kubernetes" / overlay)
    for name in ("statefulset/lockstep-coordinator", "deployment/lockstep-worker"):
        spec = json.loads(kubectl("get", "-n", "lockstep", name, "-o", "json"))["spec"]
        pod = {
            "apiVersion": "v1",
            "kind": "Pod",
            "metadata": {"name": "pod"},
            "spec": spec["template"]["spec"],
        }
        for claim in spec.get("volumeClaimTemplates", []):
            pod["spec"]["volumes"].append(
                {"name": claim["metadata"]["name"], "persistentVolumeClaim": {"claimName": "claim"}}
            )
        create = ("create", *strictly, "-n", "lockstep", "--dry-run=server", "-f", "-")
        kubectl(*create, input=json.dumps(pod))
        (container,) = pod["spec"]["containers"]
        del container["securityContext"]
        with pytest.raises(AssertionError, match='violates PodSecurity "restricted'):
            kubectl(*create, input=json.dumps(pod))
    assert ("nvidia.com/gpu" in container["resources"]["limits"]) == (overlay == "gpu")
    (grace,) = (
        int(word.partition("=")[2]) for word in container["args"] if word.startswith("--grace=")
    )
    assert grace < pod["spec"]["terminationGracePeriodSeconds"]
    kubectl("scale", "-n", "lockstep", "deployment/lockstep-worker", "--replicas=3")


def test_optional_parts_fit_an_overlay(tmp_path, kubectl):
    shutil.copytree(DEPLOY / "kubernetes", tmp_path, dirs_exist_ok=True)
    (tmp_path / "kustomization.yaml").write_text(
        "resources: [gpu]\ncomponents: [scraping, autoscaling]\n"
    )
    objects = render(tmp_path)
    # Its kind is the Prometheus Operator's, which this server does not know.
    monitor = objects.pop(("ServiceMonitor", "lockstep"))["spec"]
    assert (
        monitor["selector"]["matchLabels"] == objects["Service", "lockstep"]["metadata"]["labels"]
    )
    assert "replicas" not in objects["Deployment", "lockstep-worker"]["spec"]
    kubectl(
        "apply",
        "--validate=strict",
        "--warnings-as-errors",
        "-f",
        "-",
        input=yaml.safe_dump_all(objects.values()),
    )


def test_systemd_accepts_the_units(tmp_path):
    for unit in (DEPLOY / "systemd").iterdir():
        text = unit.read_text().replace("/opt/lockstep", str(BUILD))
        (tmp_path / unit.name).write_text(text)
        # It only warns of a key that it does not know.
        verify = (
            "sh",
            "-c",
            '"$0" verify "$1" 2>&1',
            installed("systemd-analyze"),
            tmp_path / unit.name,
        )
        assert unit.name not in call(*verify)
        call(*re.search("ExecStart=(.*)", text)[1].removesuffix("$WORKER_FLAGS").split(), "--help")


def test_sbatch_script_starts_a_worker(tmp_path, cluster):
    (tmp_path / "srun").write_text(
        '#!/bin/sh\nwhile [ "${1#-}" != "$1" ]; do shift; done\nexec "$@"\n'
    )
    (tmp_path / "srun").chmod(0o755)
    env = environment(
        PATH=f"{tmp_path}:{BUILD}/bin:{os.environ['PATH']}",
        LOCKSTEP_COORDINATOR=cluster.address,
        SLURM_JOB_ID="7",
        SLURM_CPUS_PER_TASK="1",
    )
    cluster.start("/bin/bash", DEPLOY / "slurm/workers.sbatch", env=env).expect(
        re.compile("connected").match
    )
    assert cluster.status()["nodes"][0]["labels"] == {"slurm-job": "7"}


def assemble(kind, folder):
    assert f"deploy/assemble.sh {kind} " in (DEPLOY / "Dockerfile").read_text()
    call(DEPLOY / "assemble.sh", kind, folder)
    return {"mounts": {"/opt/lockstep": folder}, "env": {}}


def install(folder):
    """Quicker than a worker's image: the installed programs, beside the toolchain's PyTorch."""
    call("cmake", "--install", BUILD, "--prefix", folder)
    (module,) = folder.rglob("lockstep/py.typed")
    env = {
        "PATH": f"{sys.prefix}/bin:{PATH}",
        "PYTHONPATH": f"/opt/lockstep/{module.parents[1].relative_to(folder)}",
    }
    return {"mounts": {"/opt/lockstep": folder, sys.prefix: sys.prefix}, "env": env}


@pytest.mark.parametrize("whole_image", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_pods_of_the_manifests_reach_the_undisturbed_result(tmp_path, network, whole_image):
    objects = render(DEPLOY / "kubernetes/cpu")
    images = {
        "lockstep-coordinator": assemble("coordinator", tmp_path / "small"),
        "lockstep-worker-cpu": assemble("worker-cpu", tmp_path / "large")
        if whole_image
        else install(tmp_path / "large"),
    }
    assert not list((tmp_path / "small").rglob("*torch*"))
    images["lockstep-worker-cpu"]["env"]["OMP_NUM_THREADS"] = "1"
    credentials = tmp_path / "credentials"
    lockstep("credentials", credentials, "--host", "lockstep")
    (code := tmp_path / "code").mkdir()
    shutil.copy(ROOT / "tests/programs/self_contained.py", code)
    (tmp_path / "pods").mkdir()

    with contextlib.ExitStack() as running:
        storage = running.enter_context(
            s3_server(tmp_path / "s3", HOSTS["hub"], network.inside("hub"))
        )
        secrets = {f"lockstep-{role}": credentials / role for role in ("coordinator", "worker")} | {
            "lockstep-storage": storage
        }
        kubelet = Kubelet(tmp_path / "pods", network, images, secrets, {"lockstep": HOSTS["a"]})

        def start(kind, name, host, first_words):
            pod = running.enter_context(kubelet.start(objects[kind, name], f"{name}-{host}", host))
            pod.expect(re.compile(first_words).match)
            return pod

        def coordinator():
            return start("StatefulSet", "lockstep-coordinator", "a", "listening")

        def worker(host):
            return start("Deployment", "lockstep-worker", host, "connected")

        # As through `kubectl port-forward`.
        beside = {
            "prefix": network.inside("a"),
            "env": environment(LOCKSTEP_CREDENTIALS=str(credentials / "operator"), **storage),
        }

        def cli(*arguments):
            return call(
                *beside["prefix"],
                tmp_path / "small/bin/lockstep",
                *arguments,
                env=beside["env"],
                cwd=code,
            )

        def await_size(size):
            return chaos.next_step(watch, lambda e: e["world_size"] == size)

        first = coordinator()
        probe = objects["StatefulSet", "lockstep-coordinator"]["spec"]["template"]["spec"][
            "containers"
        ][0]
        (port,) = (
            p["containerPort"]
            for p in probe["ports"]
            if p["name"] == probe["readinessProbe"]["httpGet"]["port"]
        )
        url = "{scheme}://{0}:{1}{path}".format(
            HOSTS["a"], port, **probe["readinessProbe"]["httpGet"]
        )
        assert (
            call(*network.inside("hub"), "curl", "--silent", "--insecure", "--noproxy", "*", url)
            == "ok\n"
        )

        workers = [worker(host) for host in "bc"]
        keys = ["checkpoint.dir=s3://bucket/job", "checkpoint.every_steps=25", "workers.max=3"]
        job = cli(
            "submit", *(f"--set={key}" for key in keys), "self_contained.py", "1000000", "0.01"
        ).strip()
        watch = running.enter_context(Program("lockstep", "watch", job, "--json", **beside))
        await_size(2)
        workers.append(worker("d"))
        await_size(3)
        for leaver in workers[:2]:
            leaver.signal(signal.SIGTERM)
        assert [leaver.wait() for leaver in workers[:2]] == [0, 0]
        await_size(1)

        first.signal(9)
        first.wait()
        coordinator()
        watch.event("step", after=watch.event("checkpoint", after=await_size(1)))
        assert watch.events().of("resumed") == []
        workers[2].signal_all(9)
        worker("e")
        watch.event("step", after=watch.event("resumed"))
        cli("cancel", job)
        watch.wait()
        assert "whole" in cli("checkpoints", job)

    events = watch.events()
    steps = events.finished["step"]
    env = environment(PYTHON_EXEC=program_path("python"))
    result = lockstep("run", "-w", 1, "--json", "self_contained.py", steps, 0, cwd=code, env=env)
    undisturbed = Events.parse(result.stdout.splitlines())
    assert events.finished["weights_hash"] == undisturbed.finished["weights_hash"]
    assert chaos.surviving_values(events, "step", "step", "loss") == chaos.surviving_values(
        undisturbed, "step", "step", "loss"
    )
