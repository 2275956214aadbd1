"""Jobs whose Python trainers start at once, as forks of a server that has imported PyTorch."""

import contextlib
import json
import re
import sys
import tempfile

from programs import ROOT, Program, environment

SERVER = ROOT / "tests/programs/fork_server.py"


class Forks(contextlib.ExitStack):
    """Every trainer has the library `preload` in its LD_PRELOAD."""

    def __init__(self, preload=None, gpus=False):
        super().__init__()
        # A socket's path must be short.
        self._address = self.enter_context(tempfile.TemporaryDirectory()) + "/socket"
        # Asking CUDA itself whether there is a GPU would keep the forks from using it.
        variables = environment(gpus, PYTORCH_NVML_BASED_CUDA_CHECK="1")
        variables |= {"LD_PRELOAD": str(preload)} if preload else {}
        server = Program(sys.executable, SERVER, "serve", self._address, env=variables)
        self.enter_context(server).expect(re.compile("ready").match)

    def command(self, script, *arguments):
        words = (sys.executable, "-I", "-S", SERVER, "run", self._address, script, *arguments)
        return [*map(str, words)]

    def run(self, folder, trainers, script, *arguments, **keys):
        """The events of a job in `folder`, however it ends. By default it needs all trainers."""
        job = {
            "command": self.command(script, *arguments),
            "working_dir": ".",
            "recovery": "in_place",
            "checkpoint": {"dir": "out", "every_steps": 0} | keys.pop("checkpoint", {}),
            "workers": {"min": trainers, "max": trainers, "take_all": True}
            | keys.pop("workers", {}),
        }
        (folder / "job.yaml").write_text(json.dumps(job | keys))
        with self.start(folder / "job.yaml", trainers) as running:
            running.wait()
            return running.events()

    def start(self, job, trainers):
        return Program("lockstep", "run", job, "--workers", trainers, "--json")
