"""Counts what a step on the GPU's path adds to plain PyTorch, beside DDP. It needs no GPU."""

import json
import subprocess
import tempfile
from pathlib import Path

from harness.programs import BUILD, NCCL_STAND_IN, TIMEOUT, environment, program_path
from workloads import write_keys

SCRIPT = Path(__file__).with_name("counted_step.py")


def count(folder: Path, contender: str, *case: object, nccl: bool = True) -> tuple[int, int]:
    """Returns the operator calls and the host waits of the busier of two ranks."""
    job = {
        "command": [program_path("python"), *map(str, (SCRIPT, contender, *case))],
        "working_dir": ".",
        "env": {"LD_PRELOAD": str(NCCL_STAND_IN)} if nccl and contender == "lockstep" else {},
        "workers": {"min": 2, "max": 2},
    }
    folder.mkdir()
    command = [str(BUILD / "bin/lockstep"), "run", str(write_keys(folder, job)), "--workers=2"]
    result = subprocess.run(
        command, env=environment(), capture_output=True, text=True, timeout=TIMEOUT, check=False
    )
    if result.returncode != 0:
        raise RuntimeError(result.stderr)
    ranks = [json.loads(line) for line in (folder / "counts.jsonl").read_text().splitlines()]
    return max(rank["operators"] for rank in ranks), max(rank["waits"] for rank in ranks)


def main() -> None:
    print(
        "| model | micro-batches | contender | operator calls | host waits |\n" + "|---" * 5 + "|"
    )
    for model in ("resnet50", "gpt2"):
        for micro_batches in (1, 4):
            for contender in ("lockstep", "ddp", "tuned-ddp"):
                with tempfile.TemporaryDirectory() as folder:
                    calls, waits = count(Path(folder, "job"), contender, model, micro_batches)
                print(
                    f"| {model} | {micro_batches} | {contender} | {calls} | {waits} |", flush=True
                )


if __name__ == "__main__":
    main()
