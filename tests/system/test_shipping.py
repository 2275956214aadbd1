"""`submit` brings a job's folder to the workers."""

import json
import shutil
import subprocess
from pathlib import Path

from harness import lockstep, refusal, until
from programs import environment

LIST = "find . ! -type d | sort"


def make(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def printed(cluster, job):
    lines = map(json.loads, cluster.cli("logs", job, "-f", "--json").splitlines())
    return [line["text"] for line in lines]


def test_code_is_as_submitted_and_outlives_the_folder_and_the_coordinator(tmp_path, cluster):
    make(tmp_path, {"data/big": "outside"})
    script = '#!/bin/sh\ncat "lib/a b" link data/big; echo " $@"'
    job = {"command": ["build/go"], "code": {"ignore": ["*.log"]}, "checkpoint": {"dir": "out"}}
    files = {
        "job.yaml": json.dumps(job),
        "build/go": f"{script}; {LIST}",
        "lib/a b": "inside ",
        ".gitignore": "build/\n*.bin",
        ".lockstepignore": "!keep.bin",
    }
    left_out = [
        "build/go.o",
        "x.bin",
        "lib/x.log",
        "out/old",
        ".git/HEAD",
        "env/pyvenv.cfg",
        "lib/__pycache__/a.pyc",
    ]
    folder = make(tmp_path / "project", files | dict.fromkeys([*left_out, "keep.bin"], ""))
    (folder / "build/go").chmod(0o755)
    (folder / "link").symlink_to("lib/a b")
    (folder / "data").symlink_to("../data")
    job = lockstep(
        "submit", "--coordinator", cluster.address, folder / "job.yaml", "--", "--lr", "$(1)"
    ).stdout.strip()
    for entry in folder.iterdir():
        shutil.move(entry, tmp_path / f"gone{entry.name}")
    cluster.restart_coordinator()

    temporary = make(tmp_path / "temporary", {"mark": ""})
    worker = cluster.worker("a", env=environment(TMPDIR=str(temporary)))
    first, *listing = printed(cluster, job)
    assert first == "inside inside outside --lr $(1)"
    assert set(listing) == {f"./{name}" for name in [*files, "keep.bin", "link", "data"]}
    worker.signal(15)
    worker.wait()
    assert [path.name for path in temporary.iterdir()] == ["mark"]


def test_what_a_job_writes_into_its_copy_is_kept(tmp_path, cluster):
    folder = make(
        tmp_path / "project",
        {
            "helper.py": "X = 'result'",
            "train.py": "import helper; open('model.pt', 'w').write(helper.X)",
        },
    )
    worker = cluster.worker("a", env=environment(TMPDIR=str(tmp_path)))
    job = lockstep(
        "submit", "--coordinator", cluster.address, "train.py", cwd=folder
    ).stdout.strip()
    (notice,) = printed(cluster, job)
    until(lambda: cluster.status(job)["state"] == "succeeded")
    worker.signal(15)
    worker.wait()
    assert (Path(notice.partition("kept: ")[2]) / "model.pt").read_text() == "result"


def test_ignore_rules_agree_with_git(tmp_path, cluster):
    rules = [
        "# a comment",
        "/top",
        "*.tmp ",
        "!precious.tmp",
        "logs/",
        "a/**/z",
        "deep/**",
        "\\#hash",
        "f?le[0-9]",
        "**/sub/x",
    ]
    names = "top a/top x.tmp a/x.tmp a/precious.tmp logs/1 a/logs a/z a/b/c/z b/z "
    names += "deep/d/e #hash file1 fileA sub/x b/sub/x b/y b/c/y y"
    files = {
        ".gitignore": "\r\n".join(rules),
        "b/.gitignore": "/y\n!z",
        "job.yaml": json.dumps({"command": ["sh", "-c", LIST]}),
    }
    folder = make(tmp_path / "project", dict.fromkeys(names.split(), "") | files)
    subprocess.check_call(["git", "init", "-q", folder])
    kept = subprocess.check_output(
        ["git", "ls-files", "--others", "--exclude-per-directory=.gitignore"], cwd=folder, text=True
    ).split()
    assert 8 < len(kept) < 14
    cluster.worker("a")
    assert sorted(printed(cluster, cluster.submit(folder / "job.yaml"))) == sorted(
        f"./{name}" for name in kept
    )


def test_folder_over_the_limit_is_refused_with_its_largest_part(tmp_path):
    folder = make(tmp_path, {"train.py": "", "weights/old.pt": ""})
    with (folder / "weights/old.pt").open("r+") as file:
        file.truncate(60 << 20)
    assert "60 of them in weights, but the limit is 50" in refusal("submit", "train.py", cwd=folder)
