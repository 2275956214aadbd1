"""The kinds for objects that are not written in Python, and for those that are of no concern."""

from __future__ import annotations

import contextlib
import ctypes
import io
import pickle
import random
import re
import sys
import time
import warnings
import zlib
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from .. import randomness
from ..packing import on_host
from ..record import Live, Node, Value
from ..values import Lost, device_of, find_class
from .base import ABSENT, DATASET, LIBRARY, Aim, Depth, Kind
from .iterators import Replayed

if TYPE_CHECKING:
    from ..capture import Capture
    from ..restore import Restore

_LARGEST_BUFFER, _LARGEST_FOREIGN_BUFFER = 1 << 26, 1 << 20
# A class whose instance takes longer to pickle is taken for a table of data, and left alone.
_SLOW_PICKLE_SECONDS = 0.02
# The objects of these packages' C extensions are handles or data, which training does not change.
_TRUSTED = ("torch", "tokenizers", "sentencepiece", "tiktoken", "regex", "pyarrow", "h5py", "lmdb")


class Unconcerned(Kind):
    """The restarted script keeps whatever it has in this place."""

    name = "unconcerned"
    reuses_originals = True

    def make(self, node: Node, restore: Restore) -> Live:
        return ABSENT


class RandomGenerator(Kind):
    name = "random"

    def capture(self, live: Live, number: int, origin: int | None, capture: Capture) -> Node:
        device = live.device.type if isinstance(live, torch.Generator) else None
        seeds = getattr(getattr(live, "bit_generator", live), "seed_seq", None)
        spawning = None
        if type(seeds) is np.random.SeedSequence and type(seeds.entropy) is int:
            spawning = [seeds.entropy, list(seeds.spawn_key), seeds.n_children_spawned]
        return self.bare_node(live, origin, randomness.state_of(live), device, spawning)

    def make(self, node: Node, restore: Restore) -> Live:
        cls, state, device, spawning = node.meta
        if device is not None:
            return torch.Generator(device_of(device))
        if cls == ["random", "Random"]:
            return random.Random()
        if type(state) is not dict:
            return super().make(node, restore)
        seeds = spawning and np.random.SeedSequence(spawning[0], spawn_key=spawning[1])
        bits = find_class(["numpy.random", state["bit_generator"]], np.random.BitGenerator)(seeds)
        wrappers: dict[str, Any] = {
            "Generator": np.random.Generator,
            "RandomState": np.random.RandomState,
        }
        return wrappers[cls[1]](bits) if cls[1] in wrappers else bits

    def write(self, live: Live, node: Node, restore: Restore) -> None:
        randomness.set_state(live, node.meta[1])
        if spawning := node.meta[3]:
            bits: Live = getattr(live, "bit_generator", live)
            bits.seed_seq.spawn(max(spawning[2] - bits.seed_seq.n_children_spawned, 0))


class File(Replayed):
    """A file that is open for reading keeps its position. `meta` ends with that, or with null."""

    name = "file"

    def capture(self, live: Live, number: int, origin: int | None, capture: Capture) -> Node:
        position = None
        with contextlib.suppress(OSError, ValueError, AttributeError):
            if live.readable() and not live.writable() and live is not sys.stdin:
                try:
                    position = live.tell()
                except OSError:
                    # A text file does not tell while it is iterated over.
                    node = super().capture(live, number, origin, capture)
                    return node._replace(meta=[*node.meta, None])
        return self.bare_node(live, origin, 0, 0, True, position)

    def make(self, node: Node, restore: Restore) -> Live:
        return (
            ABSENT if node.meta[4] is None and not node.meta[1] else Kind.make(self, node, restore)
        )

    def match(self, live: Live, node: Node, restore: Restore) -> None:
        if node.meta[1] != 0:
            super().match(live, node, restore)
        elif node.meta[4] is not None and restore.aim in (Aim.EXACT, Aim.LOOPS):
            if live.closed:
                raise Lost("a file that the restarted script has closed")
            live.seek(node.meta[4], io.SEEK_SET)


class Unreachable(Kind):
    """This is for a queue and a C library, whose state is in another thread or in C."""

    name = "unreachable"
    reuses_originals = True

    def capture(self, live: Live, number: int, origin: int | None, capture: Capture) -> Node:
        if capture.depth == Depth.FULL and not capture.context & LIBRARY:
            if isinstance(live, ctypes.CDLL):
                # A library has an attribute for each function that has been looked up.
                is_used = any(not name.startswith("_") for name in vars(live))
                if is_used and not re.search("cuda|nvidia|nvTools", str(live._name)):
                    capture.unheld[number] = "a C library, which may keep state of its own"
            elif not live.empty():
                capture.unheld[number] = "a queue that another thread fills"
        return self.bare_node(live, origin, capture.unheld.get(number))

    def make(self, node: Node, restore: Restore) -> Live:
        return ABSENT

    def write(self, live: Live, node: Node, restore: Restore) -> None:
        if node.meta[1]:
            raise Lost(node.meta[1])


_slow_classes: set[type[Any]] = set()


def _fingerprint(live: Live) -> Value:
    """Returns something that changes with the object's state, or None. Nothing is unpickled."""
    if type(live).__module__ in ("_hashlib", "_blake2", "_sha3"):
        with contextlib.suppress(TypeError):
            return live.hexdigest()
    if type(live).__module__ == "sqlite3":
        with contextlib.suppress(Exception):
            connection: Live = getattr(live, "connection", live)
            return connection.total_changes
    if type(live) not in _slow_classes:
        began = time.perf_counter()
        with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"):
            digest = zlib.crc32(pickle.dumps(live))
            if time.perf_counter() - began > _SLOW_PICKLE_SECONDS:
                _slow_classes.add(type(live))
            return digest
    return None


def _buffer(live: Live) -> memoryview | None:
    """Returns the memory of a bytearray, an array.array or a ctypes array."""
    with contextlib.suppress(TypeError, ValueError, NotImplementedError):
        view = memoryview(live)
        if (
            not view.readonly
            and view.nbytes <= _LARGEST_BUFFER
            and not set("OPzZ&") & set(view.format)
        ):
            return view.cast("B")
    return None


class Opaque(Kind):
    """This is for any other object. A restart can only go on if it has not changed.

    `meta` is the class, the number of a blob or null, a fingerprint if it has changed, and whether
    the script can do without it.
    """

    name = "opaque"
    reuses_originals = True

    def capture(self, live: Live, number: int, origin: int | None, capture: Capture) -> Node:
        is_minor = type(live).__module__.startswith(_TRUSTED)
        is_foreign = is_minor or capture.context & (LIBRARY | DATASET)
        memory = None if is_minor else _buffer(live)
        if memory is not None and (not is_foreign or len(memory) <= _LARGEST_FOREIGN_BUFFER):
            blob = capture.add_blob(bytes(memory)) if capture.depth == Depth.FULL else None
            return self.bare_node(live, origin, blob, None, False)
        if is_foreign:
            return self.bare_node(live, origin, None, None, True)
        changed = None
        if capture.depth == Depth.BASELINE:
            capture.marks[number] = _fingerprint(live)
        elif capture.depth == Depth.FULL:
            now, what = _fingerprint(live), f"a {type(live).__name__} from {type(live).__module__}"
            if now is None and type(live) not in _slow_classes:
                capture.unseen[number] = what
            elif now is not None and now != capture.mark_of(origin):
                changed = now
                if origin is not None:
                    capture.unheld[number] = f"{what}, which the loop changes"
        return self.bare_node(live, origin, None, changed, False)

    def make(self, node: Node, restore: Restore) -> Live:
        if node.meta[0] == ["builtins", "bytearray"] and node.meta[1] is not None:
            return bytearray(len(restore.record.blobs[node.meta[1]]))
        # The script can do without a library's handle, but a new object must not lack a part.
        is_handle = node.meta[0][0].startswith(_TRUSTED) or not restore.is_making
        return ABSENT if node.meta[3] and is_handle else super().make(node, restore)

    def write(self, live: Live, node: Node, restore: Restore) -> None:
        _, blob, fingerprint, _ = node.meta
        if blob is not None:
            contents, memory = on_host(restore.record.blobs[blob]), _buffer(live)
            if memory is None or len(memory) != len(contents):
                raise Lost(f"a {type(live).__name__} that has changed its size")
            memory[:] = contents
        elif fingerprint is not None and _fingerprint(live) != fingerprint:
            raise Lost(
                f"a {type(live).__name__} from {type(live).__module__}, which the loop had changed"
            )
