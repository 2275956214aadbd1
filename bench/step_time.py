"""Times a step of the built-in trainer and of the Python module beside PyTorch DDP, on the CPU.

Each round runs every contender once, in an order that rotates, so that a slow spell of the machine
hits all alike. A run's figure is its mean time per step after the warm-up, pauses included.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path
from statistics import median

import workloads
from programs import Events, environment, free_port

OURS = ("built-in", "python")
CONTENDERS = (*OURS, "stock", "tuned", "floor")
WARM_UP_STEPS = 15
# Some four seconds of each.
TIMED_STEPS = {"mlp": 150, "cnn": 80, "gpt": 40}
ENVIRONMENT = environment()


def run_lockstep(contender: str, kind: str, steps: int) -> list[float]:
    with tempfile.TemporaryDirectory() as folder:
        command = ["lockstep", "run", "--workers", str(workloads.TRAINERS), "--json"]
        if contender == "python":
            command += [str(Path(__file__).with_name("module_trainer.py")), kind, str(steps)]
        else:
            command.append(str(workloads.write_job(Path(folder), kind, max_steps=steps)))
        output = subprocess.check_output(command, cwd=folder, env=ENVIRONMENT, text=True)
    return Events.parse(output.splitlines()).values("step", "time")


def run_peer(peer: str, kind: str, steps: int) -> list[float]:
    variables = {
        **ENVIRONMENT,
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(free_port()),
        "WORLD_SIZE": str(workloads.TRAINERS),
        "GLOO_SOCKET_IFNAME": "lo",
    }
    command = [sys.executable, str(Path(__file__).with_name("peers.py")), peer, kind, str(steps)]
    ranks = [
        subprocess.Popen(command, env={**variables, "RANK": str(rank)}, stdout=subprocess.PIPE)
        for rank in range(workloads.TRAINERS)
    ]
    try:
        output = ranks[0].communicate()[0]
        if any(rank.wait() != 0 for rank in ranks):
            sys.exit(f"bench: the {peer} peer failed on {kind}")
    finally:
        for rank in ranks:
            rank.kill()
    times: list[float] = json.loads(output.splitlines()[-1])
    return times


def measure(contender: str, kind: str, timed_steps: int) -> float:
    """Milliseconds per step."""
    steps = WARM_UP_STEPS + timed_steps
    times = (run_lockstep if contender in OURS else run_peer)(contender, kind, steps)
    if len(times) != steps:
        sys.exit(f"bench: {contender} ran {len(times)} steps of {kind} instead of {steps}")
    return 1000 * (times[-1] - times[WARM_UP_STEPS - 1]) / timed_steps


def report(results: dict[str, dict[str, list[float]]]) -> None:
    def row(label: str, cells: Iterable[str]) -> None:
        print(f"{label:20}" + "".join(f"{cell:24}" for cell in cells).rstrip())

    print("ms per step: median (fastest to slowest round)")
    row("", results)
    for name in CONTENDERS:
        times = (runs[name] for runs in results.values())
        row(name, (f"{median(ms):.1f} ({min(ms):.1f} to {max(ms):.1f})" for ms in times))
    print("\nratios of the medians")
    for ours in OURS:
        for above, below in (("stock", ours), ("tuned", ours), (ours, "floor")):
            ratios = (median(runs[above]) / median(runs[below]) for runs in results.values())
            row(f"{above} / {below}", (f"{ratio:.2f}" for ratio in ratios))


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def main() -> None:
    parser = argparse.ArgumentParser(prog="./dev bench", description=__doc__)
    parser.add_argument("--rounds", type=positive, default=5)
    parser.add_argument("--steps", type=positive, help="timed steps per run")
    parser.add_argument("--workload", action="append", choices=list(TIMED_STEPS))
    arguments = parser.parse_args()
    kinds = arguments.workload or list(TIMED_STEPS)
    results: dict[str, dict[str, list[float]]] = {
        kind: {name: [] for name in CONTENDERS} for kind in kinds
    }
    for number in range(arguments.rounds):
        shift = number % len(CONTENDERS)
        for kind in results:
            for name in CONTENDERS[shift:] + CONTENDERS[:shift]:
                ms = measure(name, kind, arguments.steps or TIMED_STEPS[kind])
                results[kind][name].append(ms)
                print(f"round {number + 1}: {kind} {name} {ms:.1f} ms", file=sys.stderr)
    report(results)


if __name__ == "__main__":
    main()
