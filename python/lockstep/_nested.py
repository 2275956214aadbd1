"""Walks nested values, such as a batch or a state_dict."""

import collections
import dataclasses
from collections.abc import Iterator, Mapping

_MAX_DEPTH = 8


def leaves(value: object, path: str = "", depth: int = _MAX_DEPTH) -> Iterator[tuple[str, object]]:
    """Yields each value that is no container, with the expression that leads to it from `path`."""
    if depth == 0:
        return
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from leaves(item, f"{path}[{key!r}]", depth - 1)
    elif isinstance(value, list | tuple | collections.deque):
        for index, item in enumerate(value):
            yield from leaves(item, f"{path}[{index}]", depth - 1)
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        for field in dataclasses.fields(value):
            yield from leaves(getattr(value, field.name, None), f"{path}.{field.name}", depth - 1)
    else:
        yield path, value
