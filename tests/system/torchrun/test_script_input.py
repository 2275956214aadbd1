"""A script gets its arguments and its standard input as under torchrun."""

import json
import os
import pty
import subprocess
import zipapp
from pathlib import Path

import pytest
from harness.cli import lockstep
from harness.programs import BUILD, TIMEOUT, environment

SHOW = "import json, sys\njson.dump(sys.argv[1:], open('seen.json', 'w'))\n"


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("show.py -- --lr 1", "--lr 1"),
        ("show.py -- -- a -- b", "-- a -- b"),
        ("-- show.py -- a", "-- a"),
        ("-m show -- a", "a"),
        ("package/ a", "a"),
        ("package.pyz a", "a"),
    ],
)
def test_arguments_are_those_that_torchrun_passes(
    tmp_path: Path, words: str, expected: str
) -> None:
    (tmp_path / "package").mkdir()
    for name in ("show.py", "package/__main__.py"):
        (tmp_path / name).write_text(SHOW)
    zipapp.create_archive(tmp_path / "package")
    lockstep("run", *words.split(), cwd=tmp_path)
    assert json.loads((tmp_path / "seen.json").read_text()) == expected.split()


@pytest.mark.parametrize("terminal", [True, False])
def test_debugger_shows_its_prompt_and_takes_commands(tmp_path: Path, terminal: bool) -> None:
    (tmp_path / "train.py").write_text("answer = 0\nbreakpoint()\nprint('answer', answer)\n")
    keyboard, stdin = pty.openpty() if terminal else os.pipe()[::-1]
    command = ["timeout", str(TIMEOUT), str(BUILD / "bin/lockstep"), "run", "train.py"]
    with subprocess.Popen(
        command, stdin=stdin, stdout=subprocess.PIPE, text=True, cwd=tmp_path, env=environment()
    ) as run:
        assert run.stdout is not None
        assert "[local rank 0] (Pdb) \n" in run.stdout
        os.write(keyboard, b"answer = 7\ncontinue\n")
        assert "answer 7\n" in run.stdout.read()
    for end in (keyboard, stdin):
        os.close(end)
    assert run.returncode == 0
