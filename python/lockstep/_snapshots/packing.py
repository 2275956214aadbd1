"""Puts blobs into a safetensors file, as tensors of bytes that are named by their numbers."""

import json
import struct
from collections.abc import Iterator, Sequence
from typing import Any

# A blob is bytes, a memoryview of them, or a flat tensor of them on any device.
Blob = Any


def on_host(blob: Blob) -> memoryview:
    return memoryview(blob if isinstance(blob, bytes | memoryview) else blob.cpu().numpy())


def pack(blobs: Sequence[Blob]) -> Iterator[memoryview]:
    """Yields the file in pieces. A blob leaves its device only when its turn comes."""
    entries, start = {}, 0
    for number, size in enumerate(map(len, blobs)):
        entries[number] = {"dtype": "U8", "shape": [size], "data_offsets": [start, start + size]}
        start += size
    header = json.dumps(entries, separators=(",", ":")).encode()
    yield memoryview(struct.pack("<Q", len(header)) + header)
    yield from map(on_host, blobs)


def unpack(file: memoryview) -> list[memoryview]:
    (length,) = struct.unpack_from("<Q", file)
    data = file[8 + length :]
    entries = json.loads(bytes(file[8 : 8 + length]))
    return [data[slice(*entry["data_offsets"])] for entry in entries.values()]
