"""One replica under torchft, with the tuned peer's model, optimizer and data.

usage: torchft_peer.py KIND DEVICE LIGHTHOUSE REPLICA. It prints step events like Lockstep's.
"""

import sys
from datetime import timedelta
from typing import Any

import torch
import torchft
import workloads
from peers import CPU, Samples, StepPrinter, build, indexed_batches
from reference_models import cross_entropy
from torch._C._distributed_c10d import GradBucket, TCPStore
from torchft.checkpointing.pg_transport import PGTransport

TIMEOUT = timedelta(seconds=60)


class SurvivingDataParallel(torchft.DistributedDataParallel):  # type: ignore[misc]
    """On Gloo, torchft's hook raises after a failed all-reduce, which would end the survivor."""

    @staticmethod
    def _comm_hook(
        state: torchft.Manager, bucket: GradBucket
    ) -> torch.futures.Future[torch.Tensor]:
        future: torch.futures.Future[torch.Tensor]
        try:
            future = torchft.DistributedDataParallel._comm_hook(state, bucket)
        except (AssertionError, AttributeError):
            if not state.errored():
                raise
            # The manager will not commit this step.
            future = torch.futures.Future()
            future.set_result(bucket.buffer())
        return future


def main(kind: str, device_type: str, lighthouse: str, replica: int) -> None:
    device = CPU if device_type == "cpu" else torch.device("cuda", replica)
    if device != CPU:
        torch.cuda.set_device(device)
    model, optimizer = build("floor", kind, device)
    batches = indexed_batches(
        Samples(kind, device), workloads.MICRO_BATCH[kind], replica, workloads.TRAINERS
    )

    def load(state: dict[str, Any]) -> None:
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])

    # What torchrun's agent would host.
    store = TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    group = (torchft.ProcessGroupGloo if device == CPU else torchft.ProcessGroupNCCL)(
        timeout=TIMEOUT
    )
    manager = torchft.Manager(
        pg=group,
        load_state_dict=load,
        state_dict=lambda: {"model": model.state_dict(), "optimizer": optimizer.state_dict()},
        min_replica_size=1,
        rank=0,
        world_size=1,
        store_addr="127.0.0.1",
        store_port=store.port,
        lighthouse_addr=f"http://{lighthouse}",
        replica_id=f"replica_{replica}",
        hostname="127.0.0.1",
        checkpoint_transport=PGTransport(group, timeout=TIMEOUT, device=device),
    )
    wrapped = SurvivingDataParallel(manager, model, gradient_as_bucket_view=True)
    guarded = torchft.Optimizer(manager, optimizer)
    print_step, committed = StepPrinter(), 0
    for inputs, targets in batches:
        guarded.zero_grad()
        torch.autograd.backward(cross_entropy(wrapped(inputs), targets))
        guarded.step()
        if replica == 0 and manager.current_step() > committed:
            committed = manager.current_step()
            print_step(world_size=group.size(), node="stays")


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], sys.argv[3], int(sys.argv[4]))
