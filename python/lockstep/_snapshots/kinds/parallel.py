"""The kinds for models, and for what DDP and FSDP2 make of them."""

from __future__ import annotations

import gc
import sys
import weakref
from typing import TYPE_CHECKING, Any

import torch

from ..record import Live, Node, Value
from ..values import Lost
from .base import Aim, Depth, Kind
from .objects import SKIPPED, Instance

if TYPE_CHECKING:
    from ..capture import Capture
    from ..restore import Restore


def _reshard(model: Live) -> None:
    """After a forward pass without a backward, FSDP2 may still show the gathered parameters."""
    fsdp = getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", None)
    if fsdp is not None and isinstance(model, fsdp):
        model.reshard()


class Model(Instance):
    name = "model"

    def fields(self, live: Live) -> dict[str, Live]:
        fields = super().fields(live)
        # These belong to FSDP2 and to torch.compile, and have keys that differ in each process.
        return {name: value for name, value in fields.items() if not name.startswith(_PRIVATE)}

    def capture(self, live: Live, number: int, origin: int | None, capture: Capture) -> Node:
        if capture.depth == Depth.LIGHT:
            return self.bare_node(live, origin, SKIPPED)
        _reshard(live)
        return super().capture(live, number, origin, capture)

    def match(self, live: Live, node: Node, restore: Restore) -> None:
        _reshard(live)
        super().match(live, node, restore)


_PRIVATE = ("__composable_api", "_compiled_call_impl", "dynamo_ctx")

_DDP_STATE = ("_modules", "training", "require_backward_grad_sync", "require_forward_param_sync")
# DDP learns the order in its first step, or with a static graph in its second.
_STEPS_TO_REBUILD = 2
_layouts: weakref.WeakKeyDictionary[Any, list[list[int]]] = weakref.WeakKeyDictionary()


def _sparse_weights(ddp: Live) -> set[int]:
    return {id(part.weight) for part in ddp.module.modules() if getattr(part, "sparse", 0) is True}


def _bucket_layout(ddp: Live) -> list[list[int]] | None:
    """Returns the parameters of each bucket by their numbers, once DDP has rebuilt the buckets."""
    if ddp in _layouts or not getattr(ddp, "_has_rebuilt_buckets", False):
        return _layouts.get(ddp)
    parameters = list(ddp.module.parameters())
    if not _sparse_weights(ddp):
        numbers = {id(parameter): n for n, parameter in enumerate(parameters)}
        buckets = ddp.reducer._get_zeros_like_grad_buckets()
        _layouts[ddp] = [[numbers[id(p)] for p in bucket.parameters()] for bucket in buckets]
    # A sparse bucket cannot be shown. The log has the layout too, but only from the next step on.
    elif text := ddp._get_ddp_logging_data().get("rebuilt_per_bucket_param_indices"):
        trained = [n for n, parameter in enumerate(parameters) if parameter.requires_grad]
        _layouts[ddp] = [[trained[int(n)] for n in bucket.split()] for bucket in text.split(",")]
    return _layouts.get(ddp)


def _sizes(model: Live) -> list[int]:
    return [parameter.numel() for parameter in model.parameters()]


def _rebuild_buckets(ddp: Live, node: Node, restore: Restore) -> None:
    """Has a new DDP see the gradients come in the order in which the old one saw them.

    DDP sums its first step in other buckets than the rest. From three ranks on, the place of a
    gradient in its bucket decides the order of the sum, and so its last bits.
    """
    layout, parameters = node.meta[2], list(ddp.module.parameters())
    # Autograd runs the newest operation first.
    order = [parameters[number] for bucket in layout for number in bucket][::-1]
    ddp.require_backward_grad_sync = True
    sparse = _sparse_weights(ddp)

    def use(parameter: Live) -> torch.Tensor:
        if id(parameter) in sparse:
            row = torch.zeros(1, dtype=torch.long, device=parameter.device)
            parameter = torch.nn.functional.embedding(row, parameter, sparse=True)
        return 0 * parameter.sum().real.float()  # type: ignore[no-any-return]

    ddp._run_ddp_forward = lambda *_: sum(map(use, order))
    try:
        with torch.enable_grad(), torch.autocast(order[0].device.type, enabled=False):
            for _ in range(_STEPS_TO_REBUILD):
                ddp.forward(None).backward()
                ddp._has_rebuilt_buckets = ddp.reducer._rebuild_buckets()
                if ddp._has_rebuilt_buckets:
                    break
    finally:
        del ddp._run_ddp_forward
    if (_bucket_layout(ddp) or _layouts.setdefault(ddp, layout)) != layout:
        raise Lost("a DistributedDataParallel whose buckets cannot be brought into their old order")
    if ddp.gradient_as_bucket_view:
        _keep_gradients_in_buckets(order, restore)


def _keep_gradients_in_buckets(parameters: list[Live], restore: Restore) -> None:
    """DDP rounds otherwise when it has to copy a gradient into its bucket."""
    nodes, numbers = restore.record.nodes, restore.numbers()
    for parameter in parameters:
        gradient = (
            nodes[numbers[id(parameter)]].fields.get("grad") if id(parameter) in numbers else None
        )
        if gradient and parameter.grad is not None and not parameter.grad.is_sparse:
            (memory,), bucket = nodes[gradient[0]].items[0], parameter.grad.untyped_storage()
            if nodes[memory].meta[1] == bucket.nbytes():
                restore.objects |= {gradient[0]: parameter.grad, memory: bucket}


def wrappers_of(models: dict[str, Live]) -> dict[str, Live]:
    """Finds the DDPs around some models, since their buckets are state too."""
    names = {id(model): name for name, model in models.items()}
    return {
        f"DDP of {names[id(found.module)]}": found
        for found in gc.get_objects()
        if issubclass(type(found), torch.nn.parallel.DistributedDataParallel)
        and id(found.module) in names
    }


class DataParallel(Model):
    """`meta` ends with the layout of the buckets."""

    name = "ddp"

    def fields(self, live: Live) -> dict[str, Live]:
        states = tuple(state for _, state in getattr(live, "_comm_hooks", ()))
        return {name: vars(live)[name] for name in _DDP_STATE} | {"hook states": states}

    def capture(self, live: Live, number: int, origin: int | None, capture: Capture) -> Node:
        node = super().capture(live, number, origin, capture)
        node.meta.append(_bucket_layout(live) if capture.depth == Depth.FULL else None)
        return node

    def make(self, node: Node, restore: Restore) -> Live:
        return Kind.make(self, node, restore)

    def match(self, live: Live, node: Node, restore: Restore) -> None:
        super().match(live, node, restore)
        if restore.aim is Aim.EXACT and node.meta[2] and _bucket_layout(live) is None:
            restore.add_collective(_sizes(live), live, _rebuild_buckets)

    def write(self, live: Live, node: Node, restore: Restore) -> None:
        changes = self.restored_fields(live, node, restore)
        live.__dict__.update({name: value for name, value in changes.items() if name in _DDP_STATE})


def _describe(tensor: Live) -> Value:
    mesh = tensor.device_mesh
    return [repr(tensor.placements), list(mesh.shape), list(mesh.mesh_dim_names or ())]


class Distributed(Kind):
    """This is for DTensor. `meta` is the class, the sharding, the shape, the strides and a flag."""

    name = "dtensor"

    def fields(self, live: Live) -> dict[str, Live]:
        local = live._local_tensor
        # A collective's result may still be on its way.
        fields = {"_local_tensor": local.wait() if hasattr(local, "wait") else local}
        return fields | ({"grad": live.grad} if live.is_leaf else {})

    def capture(self, live: Live, number: int, origin: int | None, capture: Capture) -> Node:
        if capture.depth < Depth.BASELINE:
            return self.bare_node(live, origin, _describe(live), list(live.shape), None)
        about = list(live.shape), list(live.stride()), live.is_leaf and live.requires_grad
        return self.node(live, origin, capture, _describe(live), *about)

    def fits(self, live: Live, node: Node) -> bool:
        is_alike = [_describe(live), list(live.shape)] == node.meta[1:3]
        return is_alike and (node.origin is not None or isinstance(live, torch.nn.Parameter))

    def match(self, live: Live, node: Node, restore: Restore) -> None:
        super().match(live, node, restore)
        if node.fields:
            # FSDP2 refers to a parameter's memory in ways of its own, so that has to stay.
            local = restore.record.nodes[node.fields["_local_tensor"][0]]
            restore.match(local.items[0], live._local_tensor.untyped_storage())

    def make(self, node: Node, restore: Restore) -> Live:
        from torch.distributed.tensor import DTensor, Partial, Replicate

        _, sharding, shape, strides = node.meta[:4]
        for other in restore.objects.values() if node.fields else ():
            if type(other) is not DTensor or _describe(other)[1:] != sharding[1:]:
                continue
            mesh = other.device_mesh
            usual = ((placement,) * mesh.ndim for placement in (Replicate(), Partial()))
            for placements in (other.placements, *usual):
                if repr(placements) == sharding[0]:
                    local = restore.value(node.fields["_local_tensor"])
                    size, stride = torch.Size(shape), tuple(strides)
                    return DTensor.from_local(local, mesh, placements, shape=size, stride=stride)
        return super().make(node, restore)

    def write(self, live: Live, node: Node, restore: Restore) -> None:
        changes = self.restored_fields(live, node, restore)
        if node.fields and live.is_leaf and live.requires_grad != node.meta[4]:
            live.requires_grad_(node.meta[4])
        if "grad" in changes:
            live.grad = changes["grad"]
