"""Follows a job's steps, and times the gaps that faults leave between them."""

import itertools
import json
import random
import statistics
import time
from collections.abc import Callable

from harness.programs import Event, Program

# Before each fault, training runs for at least this many steps and at most twice as many.
CALM_STEPS = 15


class Steps:
    """A job's step events, as they come."""

    def __init__(self, source: Program) -> None:
        self.source = source

    def next(self, wanted: Callable[[Event], bool] = lambda _: True) -> Event:
        def convert(line: str) -> Event | None:
            event: Event = json.loads(line)
            return event if event["event"] == "step" and wanted(event) else None

        return self.source.expect(convert, len(self.source.lines))

    def settle(self, world_size: int) -> Event:
        first = self.next(lambda step: step["world_size"] == world_size)
        target = first["step"] + random.randint(CALM_STEPS, 2 * CALM_STEPS)
        return self.next(lambda step: step["step"] >= target)

    def time_to_recover(self, fault: Callable[[], None]) -> float:
        """From the fault to the first step that the survivor commits alone."""
        self.settle(2)
        # Events arrive just after a step, and the fault should land anywhere in one.
        time.sleep(random.uniform(0, 0.03))
        began = time.time()
        fault()
        return float(self.next(lambda step: step["world_size"] == 1)["time"] - began)

    def pause_for_join(self, join: Callable[[], None]) -> float:
        """The time between the last step alone and the first together, less a usual step."""
        self.settle(1)
        join()
        self.settle(2)
        steps = self.source.events().of("step")
        pairs = list(itertools.pairwise(steps))
        at = max(i for i, (a, b) in enumerate(pairs) if a["world_size"] < b["world_size"])
        gaps = [float(b["time"] - a["time"]) for a, b in pairs[at:]]
        return gaps[0] - statistics.median(gaps[1:])
