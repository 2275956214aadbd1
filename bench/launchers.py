"""The mlp on nodes that come and go: elastic_peer.py under torchrun or Lockstep, or torchft.

Each function starts the node "stays", and gives the script's step events and a way to add the node
"goes". `goes_first` makes that one hold rank 0.
"""

import contextlib
import json
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from contenders import Torchft
from harness.programs import Cluster, Program, environment, free_port

SCRIPT = str(Path(__file__).with_name("elastic_peer.py"))

Nodes = tuple[Program, Callable[[], Program]]


@contextlib.contextmanager
def script_folder() -> Iterator[tuple[Path, Program]]:
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "steps").touch()
        with Program("/usr/bin/env", "tail", "-n+1", "-f", f"{scratch}/steps") as steps:
            yield Path(scratch), steps


@contextlib.contextmanager
def under_torchrun(goes_first: bool, nodes: str = "1:2") -> Iterator[Nodes]:
    with script_folder() as (folder, steps), contextlib.ExitStack() as stack:
        endpoint = f"127.0.0.1:{free_port()}"

        def add_node(name: str = "goes") -> Program:
            # These take whole seconds. With fewer attempts a live node counts as dead, and the two
            # train apart. torchrun could not survive the loss of the node that hosts its store.
            tight = "last_call_timeout=1,keep_alive_interval=1,keep_alive_max_attempt=3"
            flags = {
                "nnodes": nodes,
                "rdzv-backend": "c10d",
                "rdzv-id": "bench",
                "rdzv-endpoint": endpoint,
                "rdzv-conf": f"{tight},is_host={name == 'stays'}",
                # Ranks follow the order of the addresses.
                "local-addr": "127.0.0.1" if (name == "goes") == goes_first else "127.0.0.2",
                "monitor-interval": 0.05,
                "max-restarts": 10**6,
            }
            arguments = ["-m", "torch.distributed.run", *(f"--{k}={v}" for k, v in flags.items())]
            # With a shared store, a restarted group would read the last one's addresses.
            env = environment(
                GLOO_SOCKET_IFNAME="lo", TORCH_DISABLE_SHARE_RDZV_TCP_STORE="1", NODE=name
            )
            agent = Program(
                sys.executable, *arguments, SCRIPT, folder, env=env, stderr=subprocess.DEVNULL
            )
            return stack.enter_context(agent)

        add_node("stays")
        yield steps, add_node


@contextlib.contextmanager
def under_lockstep(goes_first: bool) -> Iterator[Nodes]:
    with script_folder() as (folder, steps), Cluster(folder / "state") as cluster:

        def add_node(name: str = "goes") -> Program:
            # Ranks follow the order of the names.
            place = "a" if (name == "goes") == goes_first else "b"
            return cluster.worker(
                f"{place}-{name}", env=environment(GLOO_SOCKET_IFNAME="lo", NODE=name)
            )

        add_node("stays")
        job = {
            "command": [sys.executable, SCRIPT, str(folder)],
            "working_dir": ".",
            "workers": {"max": 2},
        }
        (folder / "job.yaml").write_text(json.dumps(job))
        cluster.submit(folder / "job.yaml")
        yield steps, add_node


@contextlib.contextmanager
def under_torchft(_goes_first: bool) -> Iterator[Nodes]:
    with Torchft("mlp", min_replicas=1) as torchft:
        yield torchft.add_replica(), torchft.add_replica


LAUNCHERS = {"torchrun": under_torchrun, "lockstep": under_lockstep, "torchft": under_torchft}
