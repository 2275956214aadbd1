"""Defines a record: a graph of Python objects as JSON, with the bytes of their tensors beside it.

A *value* is null, a boolean, a number or a string, which stand for themselves; or [N], which refers
to node N; or a list that begins with a word, for something immutable such as ["tuple", ...]. A node
has an identity, and `kinds` says what its parts mean.

Stored snapshots hold this format. A change needs a new `shard.FORMAT`.
"""

import collections
import dataclasses
import json
import zlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .packing import Blob, on_host, pack, unpack

# An object of the script's, of any type.
Live = Any
Value = Any

# Both are primes, so that they do not line up with a tensor's shape.
_ROWS, _COLUMNS = 31, 509
_BLOCK_BYTES = 8 * _ROWS * _COLUMNS


class Node(NamedTuple):
    kind: str
    # This is the object's number in the baseline, if it was there. See `capture`.
    origin: int | None
    meta: Value
    fields: dict[str, Value]
    items: list[Value]


@dataclasses.dataclass
class Record:
    """Node 0 is the root."""

    nodes: list[Node] = dataclasses.field(default_factory=list)
    blobs: list[Blob] = dataclasses.field(default_factory=list)
    # These are the states of the global random generators.
    generators: dict[str, Value] = dataclasses.field(default_factory=dict)

    def tree(self) -> bytes:
        return json.dumps([self.nodes, self.generators], separators=(",", ":")).encode()

    @classmethod
    def from_tree(cls, tree: bytes | memoryview, blobs: Sequence[Blob] = ()) -> "Record":
        nodes, generators = json.loads(bytes(tree))
        return cls([Node(*node) for node in nodes], list(blobs), generators)

    def to_bytes(self) -> bytes:
        return b"".join(pack([self.tree(), *self.blobs]))

    @classmethod
    def from_bytes(cls, file: Blob) -> "Record":
        tree, *blobs = unpack(on_host(file))
        return cls.from_tree(tree, blobs)

    def name(self, wanted: int) -> str:
        """Returns the shortest way in which the script reaches a node, such as "self.ema[3]"."""
        names = {0: ""}
        waiting = collections.deque([0])
        while waiting and wanted not in names:
            number = waiting.popleft()
            for label, value in self._edges(self.nodes[number]):
                for child in references(value):
                    if child not in names:
                        # The root's fields are scopes, whose names the script does not write.
                        names[child] = f"{names[number]}{label}" if number else ""
                        waiting.append(child)
        return names.get(wanted, "").lstrip(".") or "the loop's iterator"

    def _edges(self, node: Node) -> Iterator[tuple[str, Value]]:
        for name, value in node.fields.items():
            yield "" if name in ("_modules", "_parameters", "_buffers") else f".{name}", value
        for index, value in enumerate(node.items):
            if node.kind != "mapping":
                yield f"[{index}]", value
            elif index % 2 == 0 or type(key := node.items[index - 1]) is list:
                yield "[...]", value
            else:
                yield f".{key}" if str(key).isidentifier() else f"[{key!r}]", value


def references(value: Value) -> Iterator[int]:
    if type(value) is list and type(value[0]) is int:
        yield value[0]
    elif type(value) is list and value[0] in ("tuple", "method"):
        for item in value[1:]:
            yield from references(item)


def as_tensor(blob: Blob) -> Tensor:
    if isinstance(blob, Tensor):
        return blob
    if len(blob) == 0:
        return torch.empty(0, dtype=torch.uint8)
    return torch.frombuffer(
        bytearray(blob) if memoryview(blob).readonly else blob, dtype=torch.uint8
    )


def checksum(data: Tensor) -> str:
    """Returns a digest of a flat tensor of bytes, at the speed of the memory that it is in.

    Sums over the columns of each block change with any value, and with nearly any reordering.
    """
    is_aligned = data.data_ptr() % 8 == 0 and data.storage_offset() % 8 == 0
    while is_aligned and len(data) >= _BLOCK_BYTES:
        end = len(data) - len(data) % _BLOCK_BYTES
        sums = data[:end].view(torch.int64).view(-1, _ROWS, _COLUMNS).sum(1)
        data = torch.cat([sums.view(-1).view(torch.uint8), data[end:]])
    return f"{zlib.crc32(on_host(data)):08x}"
