"""Runs a script with Hugging Face's Trainer as it is, and kills its leader at given steps.

usage: disturb_trainer.py STEP[,STEP] SCRIPT ARGUMENT..., in a folder that serves for signals.

The leader dies as it logs the step, before any tracker has the entry and before the step is saved.
The first waits for the file may-die. Two steps later, the survivor waits for the file joiner-ready.
"""

import os
import runpy
import signal
import sys
import time
from pathlib import Path

from transformers.trainer import DEFAULT_CALLBACKS, TrainerCallback

deaths = [int(step) for step in sys.argv[1].split(",")]


def wait_for(name):
    while not Path(name).exists():
        time.sleep(0.01)


class Disturb(TrainerCallback):
    def on_log(self, args, state, control, **_):
        died = Path(f"died-{state.global_step}")
        if state.global_step in deaths and state.is_world_process_zero and not died.exists():
            wait_for("may-die")
            died.touch()
            os.kill(os.getpid(), signal.SIGKILL)

    def on_step_end(self, args, state, control, **_):
        if state.global_step == deaths[0] + 2:
            wait_for("joiner-ready")


DEFAULT_CALLBACKS.append(Disturb)
del sys.argv[:2]
runpy.run_path(sys.argv[0], run_name="__main__")
