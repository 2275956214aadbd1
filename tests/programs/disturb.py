"""Runs a recipe as it is, and holds it up at the points where a test has to step in.

usage: disturb.py SCRIPT ARGUMENT..., in a folder that serves for signals.

In the body of step 2, one trainer dies once the file may-die exists. Another goes on alone up to
step 4, and waits there until the file joiner-ready exists. If the joiner compiles, it is held up
within the compiler until the survivor has done one more step.
"""

import atexit
import os
import runpy
import signal
import sys
import time
from pathlib import Path

from torch._dynamo.callback import on_compile_start
from torch._dynamo.utils import counters
from torch.optim.optimizer import register_optimizer_step_post_hook

joiner = Path("died").exists()
steps = 0


def wait_for(*names):
    while not any(Path(name).exists() for name in names):
        time.sleep(0.01)


def note_graphs(when):
    Path(f"graphs-{when}").write_text(str(counters["stats"]["unique_graphs"]))


def after_step(*_):
    global steps
    steps += 1
    if joiner:
        if steps == 1:
            note_graphs("at-first-step")
            atexit.register(note_graphs, "at-end")
    elif steps == 2 and "VICTIM" in os.environ:
        wait_for("may-die")
        Path("died").touch()
        os.kill(os.getpid(), signal.SIGKILL)
    elif steps == 3:
        wait_for("joiner-compiles", "joiner-ready")
    elif steps == 4:
        Path("survivor-advanced").touch()
        wait_for("joiner-ready")


@on_compile_start
def before_compiling(*_):
    if joiner:
        Path("joiner-compiles").touch()
        wait_for("survivor-advanced")


register_optimizer_step_post_hook(after_step)
sys.argv.pop(0)
runpy.run_path(sys.argv[0], run_name="__main__")
