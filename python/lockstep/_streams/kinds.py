"""Recognizes the kind of a stream, without importing a library that the script does not use."""

import sys
from typing import Any

from .. import _extras, _native
from .shards import OwnShards, Shards


def shards_of(dataset: Any) -> Shards | None:  # noqa: ANN401
    """Returns None if `dataset` is no stream that Lockstep knows."""
    shards: Shards
    if hasattr(dataset, "read_shard"):
        shards = OwnShards(dataset)
    elif _is_instance(dataset, "datasets", "IterableDataset"):
        _extras.warn_if_untested("datasets")
        from .hugging_face import HuggingFaceShards

        shards = HuggingFaceShards(dataset)
    elif _is_instance(dataset, "webdataset", "DataPipeline"):
        _extras.warn_if_untested("webdataset")
        from .web_dataset import WebDatasetShards

        shards = WebDatasetShards(dataset)
    elif _is_instance(dataset, "datasets", "IterableDatasetDict"):
        _native.refuse(f"the data set is a dict of the splits {list(dataset)}; give one of them")
    else:
        return None
    if not shards.names:
        _native.refuse("the stream has no shards; check the list that names them, and any skip()")
    return shards


def _is_instance(value: object, library: str, class_name: str) -> bool:
    # A script may have a module of its own with the library's name.
    return isinstance(value, getattr(sys.modules.get(library), class_name, ()))
