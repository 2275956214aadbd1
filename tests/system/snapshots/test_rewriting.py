"""The rewritten code of a script's own modules is cached, and the cache is never in the way."""

import os
import subprocess
import sys

import pytest
from harness.cli import lockstep
from harness.snapshots import script_environment

pytestmark = pytest.mark.real_processes

ENGINE = """
def count():
    for number in [1]:
        print(number, "__lockstep__" in count.__code__.co_names)
"""


def test_cache_serves_only_the_source_that_it_was_made_from(tmp_path):
    (tmp_path / "train.py").write_text("import engine\nengine.count()\n")
    (engine := tmp_path / "engine.py").write_text(ENGINE)
    options = {"cwd": tmp_path, "env": script_environment(PYTHONDONTWRITEBYTECODE="")}

    def followed():
        return lockstep("run", "--snapshots", "--nproc-per-node", 1, "train.py", **options).stdout

    assert "1 True" in followed()
    (cache,) = (tmp_path / "__pycache__").iterdir()
    written = cache.stat().st_ino
    assert "1 True" in followed()
    assert cache.stat().st_ino == written

    # Python's own cache would miss an edit that keeps the size and the time.
    before = engine.stat()
    engine.write_text(ENGINE.replace("[1]", "[2]"))
    os.utime(engine, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert "2 True" in followed()
    cache.write_bytes(cache.read_bytes()[:100])
    assert "2 True" in followed()
    assert subprocess.check_output([sys.executable, "train.py"], **options) == b"2 False\n"
