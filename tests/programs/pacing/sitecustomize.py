"""Slows an unchanged script down from outside, so that a test can act between its steps.

Python imports this at its start if the folder is on PYTHONPATH. While the file that HOLD names
exists, each optimizer step takes a while, and longer with each step past PACED_STEPS. So the script
does not come to its end before the test lets it.
"""

import os
import time
from pathlib import Path

from torch.optim.optimizer import register_optimizer_step_post_hook

PACED_STEPS = int(os.environ.get("PACED_STEPS", "25"))
steps = 0


def pace(*_):
    global steps
    steps += 1
    deadline = time.monotonic() + 0.02 * max(1, steps - PACED_STEPS) ** 2
    while Path(os.environ["HOLD"]).exists() and time.monotonic() < deadline:
        time.sleep(0.01)


register_optimizer_step_post_hook(pace)
