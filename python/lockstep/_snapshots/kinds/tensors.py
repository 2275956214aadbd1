"""The kinds for tensors and arrays. Their memory is a node of its own, so views stay views."""

from __future__ import annotations

import functools
import mmap
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from .. import values
from ..record import Live, Node, Value, as_tensor, checksum
from ..values import Lost, device_of, find_class
from .base import ABSENT, DATASET, OPTIMIZER, Aim, Depth, Kind

if TYPE_CHECKING:
    from ..capture import Capture
    from ..restore import Restore

# Memory up to this size is copied without asking whether it has changed, at each depth.
_SMALL = {
    Depth.SHALLOW: 1 << 12,
    Depth.LIGHT: 1 << 20,
    Depth.BASELINE: 1 << 12,
    Depth.FULL: 1 << 12,
}
# Of a dataset's larger arrays, only so many evenly spaced blocks are checked for a change.
_LARGE_DATASET, _BLOCKS, _BLOCK_BYTES = 1 << 22, 64, 1 << 12
_MANY_ITEMS = 1000
# These are the roles of memory that data-parallel ranks have alike.
WEIGHTS, GRADIENTS = "weights", "gradients"


def bytes_of(storage: torch.UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def _digest(data: Tensor, is_sampled: bool) -> str:
    if is_sampled:
        stride = len(data) // _BLOCKS
        data = data[: stride * _BLOCKS].view(_BLOCKS, stride)[:, :_BLOCK_BYTES].reshape(-1)
    return checksum(data)


def capture_memory(
    data: Tensor, number: int, origin: int | None, role: str | None, capture: Capture
) -> Value:
    """Returns a blob's number; or [DIGEST, SAMPLED] if all is as in the baseline; or None."""
    if capture.depth < Depth.BASELINE:
        is_wanted = len(data) <= _SMALL[capture.depth] and role is None
        in_dataset = capture.context & DATASET and len(data) > _SMALL[Depth.SHALLOW]
        return capture.add_blob(data) if is_wanted and not in_dataset else None
    if len(data) <= _SMALL[capture.depth]:
        return capture.add_blob(data) if capture.depth == Depth.FULL else None
    if capture.depth == Depth.BASELINE:
        is_sampled = bool(capture.context & DATASET) and len(data) > _LARGE_DATASET
        capture.marks[number] = [_digest(data, is_sampled), is_sampled]
        return None
    mark, digest = capture.mark_of(origin), None
    if mark is not None and not (role and capture.baseline and capture.baseline.has_trained):
        if (digest := _digest(data, mark[1])) == mark[0]:
            return mark
        # What has changed once is copied from now on.
        assert capture.baseline is not None
        assert origin is not None
        del capture.baseline.marks[origin]
        digest = None if mark[1] else digest
    blob = capture.add_blob(data)
    if role is not None:
        capture.shared[role][blob] = digest or checksum(data)
    return blob


def write_memory(data: Tensor, contents: Value, restore: Restore) -> None:
    if type(contents) is int:
        data.copy_(as_tensor(restore.record.blobs[contents]))
    elif contents is not None and _digest(data, contents[1]) != contents[0]:
        raise Lost("data that the restarted script has made with other values")


class Storage(Kind):
    """`meta` is the kind of device, the size, and the contents or the offset within an array."""

    name = "storage"
    has_children = False

    def capture(self, live: Live, number: int, origin: int | None, capture: Capture) -> Node:
        about = live.device.type, live.nbytes()
        may_be_array = origin is None and not live.resizable() and capture.depth > Depth.SHALLOW
        for array in capture.arrays if may_be_array else ():
            if 0 <= (offset := live.data_ptr() - array.ctypes.data) <= array.nbytes - live.nbytes():
                return Node(self.name, origin, [*about, offset], {}, [capture.encode(array)])
        role = capture.roles.get(id(live))
        contents = capture_memory(bytes_of(live), number, origin, role, capture)
        return Node(self.name, origin, [*about, contents], {}, [])

    def fits(self, live: Live, node: Node) -> bool:
        return not node.items and [live.device.type, live.nbytes()] == node.meta[:2]

    def make(self, node: Node, restore: Restore) -> Live:
        device, size, contents = node.meta
        if node.items:
            memory = np.asarray(restore.value(node.items[0])).ravel("K").view(np.uint8)
            return _flat_bytes(memory[contents : contents + size]).untyped_storage()
        if type(contents) is not int:
            raise Lost("data that the restarted script has not made")
        return torch.empty(size, dtype=torch.uint8, device=device_of(device)).untyped_storage()

    def write(self, live: Live, node: Node, restore: Restore) -> None:
        if not node.items:
            write_memory(bytes_of(live), node.meta[2], restore)


class _Severed(torch.autograd.Function):
    """Stands in for a graph, which a record cannot hold. Most graphs are never used again."""

    @staticmethod
    def forward(context: Live, value: Tensor, refuse: Callable[[], None]) -> Tensor:
        context.refuse = refuse
        return value.clone()

    @staticmethod
    def backward(context: Live, *_: Live) -> Live:
        return context.refuse()


def _is_dense(tensor: Tensor) -> bool:
    """Returns whether the tensor is nothing but a view of its storage."""
    if tensor.layout != torch.strided or tensor.is_meta or tensor.is_nested or tensor.is_quantized:
        return False
    if hasattr(type(tensor), "__tensor_flatten__"):
        return False
    # FSDP frees the memory under a parameter that it has gathered.
    return tensor.numel() == 0 or tensor.untyped_storage().nbytes() > 0


class TensorKind(Kind):
    """`meta` is the class, whether it requires a gradient or "graph", and the view or null."""

    name = "tensor"

    def fields(self, live: Live) -> dict[str, Live]:
        fields = dict(vars(live))
        if live.is_leaf and live.requires_grad:
            fields["grad"] = live.grad
            for hooks in ("_backward_hooks", "_post_accumulate_grad_hooks"):
                if getattr(live, hooks, None):
                    fields[hooks] = getattr(live, hooks)
        elif live.is_leaf and live.grad is not None:
            fields["grad"] = live.grad
        return fields

    def note_roles(self, live: Live, capture: Capture) -> None:
        if isinstance(live, torch.nn.Parameter) or capture.context & OPTIMIZER:
            capture.roles[id(live.untyped_storage())] = WEIGHTS
        if live.is_leaf and live.grad is not None and _is_dense(live.grad):
            capture.roles.setdefault(id(live.grad.untyped_storage()), GRADIENTS)

    def capture(self, live: Live, number: int, origin: int | None, capture: Capture) -> Node:
        is_trained = live.requires_grad if live.is_leaf else "graph"
        if capture.depth < Depth.BASELINE and isinstance(live, torch.nn.Parameter):
            return self.bare_node(live, origin, None, None)
        if live.layout == torch.sparse_coo:
            node = self.node(
                live, origin, capture, is_trained, None, list(live.shape), live.is_coalesced()
            )
            node.items.extend(capture.encode(part) for part in (live._indices(), live._values()))
            return node
        if not _is_dense(live):
            return self.node(live, origin, capture, is_trained, None)
        self.note_roles(live, capture)
        self._note_version(live, number, origin, capture)
        view = [
            str(live.dtype).removeprefix("torch."),
            live.storage_offset(),
            list(live.shape),
            list(live.stride()),
        ]
        node = self.node(live, origin, capture, is_trained, view)
        dense = live.resolve_conj().resolve_neg() if live.is_complex() else live
        node.items.append(capture.encode(dense.untyped_storage()))
        return node

    def _note_version(self, live: Live, number: int, origin: int | None, capture: Capture) -> None:
        """A large dataset's digest is of a sample, so this catches the writes that miss that."""
        if live.is_inference():
            return
        if capture.depth == Depth.BASELINE:
            capture.marks[number] = live._version
        elif capture.baseline and capture.mark_of(origin) not in (None, live._version):
            memory = capture.baseline.origin_of(live.untyped_storage())
            if memory is not None and (mark := capture.mark_of(memory)) and mark[1]:
                del capture.baseline.marks[memory]

    def fits(self, live: Live, node: Node) -> bool:
        if node.meta[1] == "graph" and node.origin is None:
            return False
        is_sparse = len(node.meta) > 3
        if (
            is_sparse
            or not super().fits(live, node)
            or (node.meta[2] is not None and not _is_dense(live))
        ):
            return False
        # Only a leaf can be given other memory, or be told to require a gradient.
        return bool(live.is_leaf and not live.is_inference()) or node.origin is not None

    def match(self, live: Live, node: Node, restore: Restore) -> None:
        super().match(live, node, restore)
        if node.meta[2] is not None:
            # A tensor that has no origin may be a view of anything, but a parameter is not.
            owns = (
                restore.aim is Aim.REWIND
                or isinstance(live, torch.nn.Parameter)
                or restore.record.nodes[node.items[0][0]].meta[2] is None
            )
            restore.match(node.items[0], live.untyped_storage() if owns else ABSENT)

    def _view(self, node: Node, restore: Restore) -> Tensor:
        dtype, offset, shape, strides = node.meta[2]
        storage = restore.value(node.items[0])
        empty = torch.empty(0, dtype=values.decode(["torch", dtype]), device=storage.device)
        return empty.set_(storage, offset, shape, strides)

    def make(self, node: Node, restore: Restore) -> Live:
        if len(node.meta) > 3:
            indices, entries = map(restore.value, node.items)
            return torch.sparse_coo_tensor(
                indices, entries, node.meta[3], is_coalesced=node.meta[4], check_invariants=True
            )
        if node.meta[2] is None:
            return super().make(node, restore)
        cls = find_class(node.meta[0], Tensor)
        view = self._view(node, restore)
        if node.meta[1] == "graph":
            reason = "cannot go on: a backward pass reaches a graph from before the snapshot"
            with torch.enable_grad():
                refuse = functools.partial(restore.tripwire.trip, reason)
                return _Severed.apply(view.requires_grad_(), refuse)
        return view if cls is Tensor else Tensor._make_subclass(cls, view)

    def write(self, live: Live, node: Node, restore: Restore) -> None:
        if node.meta[1] is None:
            return
        if node.meta[2] is not None and live.is_leaf:
            view = self._view(node, restore)
            if (
                live.dtype != view.dtype
                or live.device != view.device
                or not _is_same_view(live, view)
            ):
                live.grad = None
                live.data = view
        if live.is_leaf and type(node.meta[1]) is bool and live.requires_grad != node.meta[1]:
            live.requires_grad_(node.meta[1])
        if live.is_leaf and "grad" not in node.fields:
            live.grad = None
        for name, value in self.restored_fields(live, node, restore).items():
            setattr(live, name, value)


def _is_same_view(a: Tensor, b: Tensor) -> bool:
    is_alike = (a.storage_offset(), a.shape, a.stride()) == (
        b.storage_offset(),
        b.shape,
        b.stride(),
    )
    return is_alike and a.untyped_storage() is b.untyped_storage()


def _owner(array: np.ndarray) -> np.ndarray:
    """Returns the array whose memory this one is a view of, if that is in one piece."""
    owner = array
    while isinstance(owner.base, np.ndarray):
        owner = owner.base
    return owner if owner.flags.forc else array


def _flat_bytes(array: np.ndarray) -> Tensor:
    flat = np.asarray(array).ravel("K" if array.flags.forc else "C").view(np.uint8)
    if not flat.flags.writeable:
        # torch warns of memory that it could write to, but this is only read.
        flat = np.asarray(_Writable(flat))
    return torch.from_numpy(flat)


class _Writable:
    def __init__(self, array: np.ndarray) -> None:
        self.array = array
        self.__array_interface__ = array.__array_interface__ | {"data": (array.ctypes.data, False)}


def _source(array: Live) -> Value:
    is_mapped = isinstance(array, np.memmap) and isinstance(array.base, mmap.mmap)
    if is_mapped and array.mode == "r" and array.filename:
        return [str(array.filename), array.offset]
    return None


class Array(Kind):
    """`meta` is the class, the type, the shape, the contents or a view's place, the order, and
    the file and offset of a memory map that is only read.

    The items are the objects in an array of such, or else what it is a view of.
    """

    name = "array"

    def is_late(self, live: Live) -> bool:
        return bool(live.size > _MANY_ITEMS)

    def capture(self, live: Live, number: int, origin: int | None, capture: Capture) -> Node:
        owner: Live = _owner(live)
        start = owner.ctypes.data
        if origin is None and capture.depth == Depth.FULL and isinstance(owner.base, Tensor):
            owner = owner.base.untyped_storage()
            start = owner.data_ptr()
        about = live.dtype.str, list(live.shape)
        if live.dtype.hasobject:
            return self._capture_objects(live, number, origin, capture)
        if owner is not live:
            place = {"offset": live.ctypes.data - start, "strides": list(live.strides)}
            node = self.bare_node(live, origin, *about, place)
            node.items.append(capture.encode(owner))
            return node
        contents = None
        if isinstance(live.base, mmap.mmap):
            capture.context |= DATASET
        # What is mapped from a file for reading is in the file.
        if live.flags.writeable or not isinstance(live.base, mmap.mmap):
            contents = capture_memory(_flat_bytes(live), number, origin, None, capture)
        if live.flags.forc and live.flags.owndata:
            capture.arrays.append(live)
        return self.bare_node(
            live, origin, *about, contents, bool(np.isfortran(live)), _source(live)
        )

    def _capture_objects(
        self, live: Live, number: int, origin: int | None, capture: Capture
    ) -> Node:
        is_data = capture.context & DATASET and live.size > _MANY_ITEMS
        is_held = not is_data and capture.depth > Depth.SHALLOW and not live.dtype.fields
        if live.dtype.fields:
            capture.unseen[number] = "a structured array of objects"
        node = self.bare_node(
            live, origin, live.dtype.str, list(live.shape), "objects" if is_held else None
        )
        node.items.extend(map(capture.encode, live.flat) if is_held else ())
        return node

    def fits(self, live: Live, node: Node) -> bool:
        if not super().fits(live, node) or [live.dtype.str, list(live.shape)] != node.meta[1:3]:
            return False
        if node.origin is not None or node.meta[3] is None:
            return node.origin is not None or node.meta[5:] in ([], [_source(live)])
        return type(node.meta[3]) is not dict and live.flags.owndata and live.flags.writeable

    def match(self, live: Live, node: Node, restore: Restore) -> None:
        if node.meta[3] == "objects":
            for item, current in zip(node.items, live.flat, strict=True):
                restore.match(item, current)

    def make(self, node: Node, restore: Restore) -> Live:
        _, dtype, shape, contents = node.meta[:4]
        if contents == "objects":
            return np.empty(shape, object)
        if any(node.meta[5:]) and np.dtype(dtype).kind != "V":
            file, offset = node.meta[5]
            return np.memmap(file, dtype, "r", offset, tuple(shape), "F" if node.meta[4] else "C")
        if np.dtype(dtype).kind in "OV" or type(contents) not in (int, dict):
            return super().make(node, restore)
        if type(contents) is int:
            return np.empty(shape, dtype, "F" if node.meta[4] else "C")
        owner = restore.value(node.items[0])
        memory = (
            np.asarray(owner).ravel("K")
            if isinstance(owner, np.ndarray)
            else bytes_of(owner).numpy()
        )
        return np.ndarray(shape, dtype, memory, contents["offset"], contents["strides"])

    def write(self, live: Live, node: Node, restore: Restore) -> None:
        contents = node.meta[3]
        if contents == "objects":
            for index, item in zip(np.ndindex(live.shape), node.items, strict=True):
                live[index] = restore.child(node, "", item, live[index])
        elif type(contents) is list or (type(contents) is int and live.flags.writeable):
            data = _flat_bytes(live)
            write_memory(data, contents, restore)
            if not live.flags.forc and type(contents) is int:
                live[...] = data.numpy().view(live.dtype).reshape(live.shape)
