"""The kinds for a few classes of other libraries, in which scripts like to keep state."""

from __future__ import annotations

import io
import sys
import zlib
from typing import TYPE_CHECKING

from ..packing import on_host
from ..record import Live, Node, Value
from ..values import Lost
from .base import ABSENT, DATASET, Depth, Kind
from .objects import SKIPPED, Instance

if TYPE_CHECKING:
    from ..capture import Capture
    from ..restore import Restore

# A table with more cells than the first is not held, and one with more than the second is compared
# only by its shape.
_LARGEST_HELD_TABLE, _LARGEST_HASHED_TABLE = 100_000, 1_000_000


class ProgressBar(Kind):
    """Of a tqdm bar only the count is kept, by which some scripts count their steps."""

    name = "bar"
    reuses_originals = True

    def fields(self, live: Live) -> dict[str, Live]:
        return {"n": vars(live).get("n", 0)}

    def make(self, node: Node, restore: Restore) -> Live:
        return ABSENT

    def write(self, live: Live, node: Node, restore: Restore) -> None:
        live.__dict__.update(self.restored_fields(live, node, restore))


class Strategy(Instance):
    """Lightning's metrics hold deep copies of its strategy, only to call `reduce` on them."""

    name = "strategy"

    def capture(self, live: Live, number: int, origin: int | None, capture: Capture) -> Node:
        nodes = capture.baseline.record.nodes if capture.baseline and origin is None else []
        originals = [n for n, node in enumerate(nodes) if node.kind == self.name]
        if len(originals) == 1:
            return self.bare_node(live, originals[0], SKIPPED)
        return super().capture(live, number, origin, capture)


class MemoryFile(Kind):
    """This is for BytesIO and StringIO. `meta` is the class, a blob's number and the position."""

    name = "memory file"

    def capture(self, live: Live, number: int, origin: int | None, capture: Capture) -> Node:
        if capture.depth != Depth.FULL or live.closed:
            return self.bare_node(live, origin, None, None)
        contents = live.getvalue()
        if isinstance(contents, str):
            contents = contents.encode(errors="surrogatepass")
        return self.bare_node(live, origin, capture.add_blob(contents), live.tell())

    def make(self, node: Node, restore: Restore) -> Live:
        if node.meta[1] is None:
            return ABSENT
        return io.StringIO(newline="") if node.meta[0][1] == "StringIO" else io.BytesIO()

    def write(self, live: Live, node: Node, restore: Restore) -> None:
        if node.meta[1] is not None:
            contents = bytes(on_host(restore.record.blobs[node.meta[1]]))
            is_text = isinstance(live, io.StringIO)
            live.seek(0)
            live.truncate()
            live.write(contents.decode(errors="surrogatepass") if is_text else contents)
            live.seek(node.meta[2])


class WeakMapping(Kind):
    """This is for the two dictionaries of `weakref`. The items are keys and values in turns."""

    name = "weak mapping"

    def capture(self, live: Live, number: int, origin: int | None, capture: Capture) -> Node:
        node = self.bare_node(live, origin)
        node.items.extend(capture.encode(part) for pair in list(live.items()) for part in pair)
        return node

    def write(self, live: Live, node: Node, restore: Restore) -> None:
        parts = [restore.child(node, "", item, ABSENT) for item in node.items]
        pairs = zip(parts[::2], parts[1::2], strict=True)
        live.update(pair for pair in pairs if not any(part is ABSENT for part in pair))


class Table(Kind):
    """This is for pandas' DataFrame and Series. `meta` is the class, a digest and the dtypes.

    A table that has changed has its index, its columns' names and then its columns as the items.
    """

    name = "table"

    def _digest(self, live: Live, is_data: bool) -> Value:
        if is_data or live.size > _LARGEST_HASHED_TABLE:
            return str(live.shape)
        hash_rows = sys.modules["pandas"].util.hash_pandas_object
        try:
            return [str(live.shape), zlib.crc32(hash_rows(live).to_numpy())]
        except TypeError:
            # A cell may be a list.
            return [str(live.shape), zlib.crc32(hash_rows(live.astype(str)).to_numpy())]

    def capture(self, live: Live, number: int, origin: int | None, capture: Capture) -> Node:
        if capture.depth < Depth.BASELINE:
            return self.bare_node(live, origin, None, None)
        mark = capture.mark_of(origin)
        is_data = mark[1] if mark else bool(capture.context & DATASET)
        digest = [self._digest(live, is_data), is_data]
        if capture.depth == Depth.BASELINE:
            capture.marks[number] = digest
        if capture.depth == Depth.BASELINE or digest == mark:
            return self.bare_node(live, origin, digest, None)
        if live.size > _LARGEST_HELD_TABLE:
            if origin is not None:
                capture.unheld[number] = "a large table that the loop changes"
            return self.bare_node(live, origin, digest, None)
        frame = live.to_frame() if live.ndim == 1 else live
        columns = [frame.iloc[:, index] for index in range(frame.shape[1])]
        node = self.bare_node(live, origin, digest, [str(column.dtype) for column in columns])
        names = [live.name] if live.ndim == 1 else list(frame.columns)
        lists = (list(frame.index), names, *(column.tolist() for column in columns))
        node.items.extend(["tuple", *map(capture.encode, values)] for values in lists)
        return node

    def make(self, node: Node, restore: Restore) -> Live:
        if not node.items or "pandas" not in sys.modules:
            return super().make(node, restore)
        pandas = sys.modules["pandas"]
        return pandas.Series(dtype=object) if node.meta[0][1] == "Series" else pandas.DataFrame()

    def write(self, live: Live, node: Node, restore: Restore) -> None:
        digest, dtypes = node.meta[1:]
        if not node.items:
            if digest is not None and self._digest(live, digest[1]) != digest[0]:
                raise Lost("a table that the restarted script has with other contents")
            return
        pandas = sys.modules["pandas"]
        index, names, *columns = (list(restore.value(item)) for item in node.items)
        typed = {n: pandas.array(column, dtype=dtypes[n]) for n, column in enumerate(columns)}
        frame = pandas.DataFrame(typed, index=index)
        frame.columns = names
        if live.ndim == 1:
            live.__init__(frame.iloc[:, 0], name=names[0])
        else:
            live.__init__(frame)
