"""Measures a trainer's peak memory and page faults beside tuned DDP's, and what more data costs."""

import argparse
import gzip
import struct
import tempfile
from collections import defaultdict
from pathlib import Path

import contenders
import workloads
from figures import in_turns, positive, print_row, ratio, spread
from harness.processes import memory_mb

# Each workload runs twice this many, and page faults are counted in the second half.
STEPS = {"mlp": 100, "cnn": 50, "gpt": 20, "wide": 10}


def page_faults(pid: int) -> int:
    return int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[7])


def measure(contender: str, kind: str) -> str:
    with contenders.start(contender, kind) as training:
        training.step_times(STEPS[kind])
        before = page_faults(training.pid)
        training.step_times(2 * STEPS[kind])
        faults = (page_faults(training.pid) - before) / STEPS[kind]
        return f"{memory_mb(training.pid, 'VmHWM'):.0f} MB, {faults:.0f} faults"


def measure_saving() -> None:
    with contenders.lockstep(
        "built-in", "wide", checkpoint={"every_steps": 10, "keep": 1}
    ) as training:
        training.output.event("checkpoint", lambda event: event["step"] >= 20)
        peak, after = (memory_mb(training.pid, field) for field in ("VmHWM", "VmRSS"))
    print(f"wide, saving 1,001 MB: a peak of {peak:.0f} MB, and {after:.0f} MB between saves")


def write_repeated(folder: Path, times: int) -> dict[str, str]:
    """Fashion-MNIST that many times over, in plain IDX files."""
    files = {}
    for key, source in {"inputs": workloads.IMAGES, "targets": workloads.LABELS}.items():
        data = gzip.decompress(source.read_bytes())
        start, (samples,) = 4 + 4 * data[3], struct.unpack(">I", data[4:8])
        path = folder / f"{key}-{times}"
        path.write_bytes(
            data[:4] + struct.pack(">I", times * samples) + data[8:start] + times * data[start:]
        )
        files[key] = str(path)
    return files


def compare_data(rounds: int) -> None:
    ms: dict[str, list[float]] = defaultdict(list)
    private: dict[str, list[float]] = defaultdict(list)
    with tempfile.TemporaryDirectory() as folder:
        splits = {
            f"{47 * times} MB of data": write_repeated(Path(folder), times) for times in (1, 10)
        }
        for _, order in in_turns(list(splits), rounds):
            for name in order:
                with contenders.lockstep(
                    "built-in", "mlp", data={"train": splits[name]}
                ) as training:
                    ms[name].append(training.milliseconds_per_step(10, 200))
                    private[name].append(memory_mb(training.pid, "RssAnon"))
    print_row("mlp", ["ms per step", "private MB"])
    for name in splits:
        print_row(name, [spread(ms[name]), spread(private[name], 0)])
    small, large = splits
    print_row("ratio", [ratio(ms[large], ms[small])])


def main() -> None:
    parser = argparse.ArgumentParser(prog="./dev bench memory", description=__doc__)
    parser.add_argument("--rounds", type=positive, default=7, help="for the sizes of data")
    rounds = parser.parse_args().rounds
    print("rank 0's peak resident memory, and its page faults per step")
    print_row("", STEPS)
    for contender in ("built-in", "python", "tuned"):
        print_row(contender, (measure(contender, kind) for kind in STEPS))
    measure_saving()
    compare_data(rounds)


if __name__ == "__main__":
    main()
