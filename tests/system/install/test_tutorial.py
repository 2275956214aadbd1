"""Follows docs/tutorial.md as a reader would, and checks what the page says will happen.

The page's `console` blocks are typed into one shell, and a block after "Save this as `NAME`:" is
written to that file. The installation is an `sh` block, and test_packages.py covers it.
"""

import contextlib
import os
import re
import signal
import subprocess
import time
from pathlib import Path

from harness.programs import BUILD, ROOT, TIMEOUT, environment

PAGE = (ROOT / "docs/tutorial.md").read_text()
BLOCK = re.compile(r"(?:Save this as `(\S+)`:\n\n)?```(\w+)\n(.*?)```", re.DOTALL)
COMMAND_AND_OUTPUT = re.compile(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", re.MULTILINE)
# These only look at the cluster, so a reader repeats them until it has caught up.
REPEATABLE = ("lockstep nodes", "lockstep status", "lockstep events")
END_OF_OUTPUT = "<exit status>"


@contextlib.contextmanager
def shell(home):
    """Yields a function that runs a command, which must succeed, and returns its output."""
    variables = environment(HOME=str(home), PATH=f"{BUILD / 'bin'}:{os.environ['PATH']}")
    variables.pop("XDG_STATE_HOME", None)
    bash = subprocess.Popen(
        ["timeout", "--signal=KILL", str(TIMEOUT), "bash"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        bufsize=1,
        env=variables,
        start_new_session=True,
    )

    def run(command):
        bash.stdin.write(f'{command}\necho "{END_OF_OUTPUT}$?"\n')
        output = ""
        while (line := bash.stdout.readline()) and not line.startswith(END_OF_OUTPUT):
            output += line
        assert line == f"{END_OF_OUTPUT}0\n", f"{command}\n{output}"
        return output

    with bash:
        try:
            yield run
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(bash.pid, signal.SIGKILL)


def line_shapes(output):
    """Returns the lines without what differs between two runs: folders, ids and numbers."""
    output = re.sub(r"/\S*/lockstep-tutorial", "~", output)
    output = re.sub(r"\b[0-9a-f]{12,}\b|\d+( steps?\b)?", "#", output)
    return {" ".join(line.split()) for line in output.splitlines()} - {"..."}


def type_command(run, command, shown):
    """Runs a command, and returns its output once that has all the lines that the page shows."""
    deadline = time.monotonic() + TIMEOUT
    while True:
        output = run(command)
        missing = line_shapes(shown) - line_shapes(output)
        if not missing:
            print(f"$ {command}\n{output}", end="")  # pytest shows the transcript on a failure.
            return output
        may_catch_up = command.startswith(REPEATABLE) and not re.search("failed|succeeded", output)
        assert may_catch_up, f"{command} did not print {missing}:\n{output}"
        assert time.monotonic() < deadline, f"{command} never printed {missing}:\n{output}"
        time.sleep(0.2)


def member_pids(status):
    """Returns the process id of each node's member, from the output of `lockstep status`."""
    return dict(re.findall(r"^\d+ +(node-\w) +\d+ +(\d+) ", status, re.MULTILINE))


def weights_hash(output):
    (found,) = re.findall(r"^succeeded after step 256; weights (\w+)", output, re.MULTILINE)
    return found


def test_a_killed_node_leaves_no_trace_in_the_weights(tmp_path):
    outputs = {}
    with shell(tmp_path) as run:
        for file, language, text in BLOCK.findall(PAGE):
            if file:
                (Path(run("pwd").strip()) / file).write_text(text)
            elif language == "console":
                for command, shown in COMMAND_AND_OUTPUT.findall(text):
                    name = " ".join(command.split()[:2])
                    outputs.setdefault(name, []).append(type_command(run, command, shown))

    (undisturbed,), (disturbed,) = outputs["lockstep run"], outputs["lockstep watch"]
    assert weights_hash(disturbed) == weights_hash(undisturbed)

    before, after = map(member_pids, outputs["lockstep status"])
    assert before.keys() == {"node-a", "node-b"}
    assert after == {"node-a": before["node-a"]}
    assert max(map(int, re.findall(r"redid (\d+) step", disturbed))) <= 1
    assert not re.search("resumed after|went back", disturbed)
    assert (tmp_path / "lockstep-tutorial/model.pt").is_file()
