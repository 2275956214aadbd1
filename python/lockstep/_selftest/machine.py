"""The devices that the checks run on."""

import dataclasses
import os
import platform
import subprocess
import sys

import numpy as np
import torch

import lockstep

_REHEARSE = "or rehearse with --device cpu"


class NoGpu(Exception):
    """No GPU can be used. The message says what to do about it."""


@dataclasses.dataclass(frozen=True)
class Gpu:
    index: str
    """The value of CUDA_VISIBLE_DEVICES that selects this GPU."""
    name: str
    uuid: str
    has_bf16: bool


@dataclasses.dataclass(frozen=True)
class Machine:
    gpus: tuple[Gpu, ...] = ()
    """The checks use at most two GPUs, and none in a rehearsal."""

    @classmethod
    def with_gpus(cls) -> "Machine":
        if not torch.backends.cuda.is_built():
            raise NoGpu(
                f"PyTorch {torch.__version__} has no CUDA; install a CUDA build, {_REHEARSE}"
            )
        try:
            torch.cuda.init()
        except RuntimeError as error:
            cause = str(error).splitlines()[0].split(". ")[0]
            raise NoGpu(
                f"PyTorch can use no GPU ({cause}); check nvidia-smi and CUDA_VISIBLE_DEVICES, "
                + _REHEARSE
            ) from None
        indices = os.environ.get("CUDA_VISIBLE_DEVICES", "0,1").split(",")
        gpus = []
        for number in range(min(2, torch.cuda.device_count())):
            gpu = torch.cuda.get_device_properties(number)
            gpus.append(Gpu(indices[number].strip(), gpu.name, f"GPU-{gpu.uuid}", gpu.major >= 8))
        return cls(tuple(gpus))

    @property
    def device(self) -> str:
        return "cuda" if self.gpus else "cpu"

    def placement(self, trainers: int) -> str:
        """Describes where this many trainers run, for the report."""
        if not self.gpus:
            return "on CPUs"
        if trainers > len(self.gpus):
            return f"sharing one {self.gpus[0].name}, over sockets"
        return "on " + " and ".join(gpu.name for gpu in self.gpus[:trainers])

    def environment(self, worker: int) -> dict[str, str]:
        """Returns the environment variables that give a worker its device."""
        if not self.gpus:
            return {"OMP_NUM_THREADS": "1"}
        variables = {"CUDA_VISIBLE_DEVICES": self.gpus[worker % len(self.gpus)].index}
        if len(self.gpus) == 1:
            # NCCL refuses two ranks on one GPU unless it takes them for ranks on different hosts.
            # It must then not look for NVLink between those hosts.
            variables |= {"NCCL_HOSTID": f"selftest-{worker}", "NCCL_MNNVL_ENABLE": "0"}
        return variables

    def versions(self) -> str:
        lines = [
            f"Lockstep {lockstep.__version__} in {lockstep.__path__[0]}",
            f"Python {platform.python_version()} at {sys.executable}",
            f"PyTorch {torch.__version__}, CUDA {torch.version.cuda}, NumPy {np.__version__}",
            f"{platform.platform()}, {len(os.sched_getaffinity(0))} cores",
            f"Two trainers run {self.placement(2)}.",
        ]
        prefixes = ("CUDA_", "NCCL_", "TORCH_", "PYTORCH_")
        lines += [f"{k}={v}" for k, v in sorted(os.environ.items()) if k.startswith(prefixes)]
        if self.gpus:
            try:
                lines.append(subprocess.check_output("nvidia-smi", text=True, timeout=20))
            except (OSError, subprocess.SubprocessError) as error:
                lines.append(str(error))
        return "\n".join(lines)
