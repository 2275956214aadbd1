"""Packs one rank's share of a snapshot into parts, each of which is a safetensors file of bytes.

  weights-HASH, gradients-HASH   what data-parallel ranks have alike, named after the contents
  rank-R                         the position as JSON, the record's tree, and all other blobs
  witness-R                      the fingerprint of the step after the snapshot, as JSON

This is a stored format, whose version is FORMAT.
"""

import dataclasses
import hashlib
import json
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from .packing import unpack
from .worker import Worker

if TYPE_CHECKING:
    from .capture import Capture

FORMAT = 1


@dataclasses.dataclass
class Level:
    """One of the loops that were running, outermost first."""

    site: str
    occurrence: int
    count: int
    # This is a record from the top of the loop's present iteration, as bytes. Without one, a
    # restarted script runs the earlier iterations again.
    top: bytes | memoryview | None


@dataclasses.dataclass
class Position:
    """Where a script stood at a snapshot, and what it must find again on its way there."""

    seed: int
    steps: int
    boundary: int
    job: str
    # These are the checksums of the user's modules, and the digests of the files that it wrote.
    sources: dict[str, int]
    files: dict[str, Any]
    # These are the sites at which snapshots are taken, and those around them.
    step_sites: list[str]
    outer_sites: list[str]
    levels: list[Level]
    baseline: bytes | memoryview | None


def put_state(
    worker: Worker, snapshot: int, position: Position, capture: "Capture"
) -> tuple[list[str], int]:
    """Hands the worker all parts but the witness. Returns their names, and their size."""
    blobs = capture.record.blobs
    places: dict[int, tuple[str, int]] = {}
    names = []
    for group, digests in capture.shared.items():
        # Ranks meet their tensors in different orders.
        order = sorted(digests, key=digests.__getitem__)
        contents = " ".join(f"{len(blobs[blob])} {digests[blob]}" for blob in order)
        names.append(name := f"{group}-{hashlib.sha256(contents.encode()).hexdigest()[:32]}")
        places |= {blob: (name, index) for index, blob in enumerate(order)}
        worker.put_part(snapshot, name, [blobs[blob] for blob in order])

    own_name = f"rank-{worker.rank}"
    own: list[Any] = [b"", capture.record.tree()]

    def add(blob: object) -> int | None:
        if blob is None:
            return None
        own.append(blob)
        return len(own) - 1

    about = vars(position) | {
        "format": FORMAT,
        "levels": [vars(level) | {"top": add(level.top)} for level in position.levels],
        "baseline": add(position.baseline),
        "blobs": [places.get(n) or (own_name, add(blob)) for n, blob in enumerate(blobs)],
    }
    own[0] = json.dumps(about).encode()
    worker.put_part(snapshot, own_name, own)
    return [*names, own_name], sum(map(len, blobs))


def put_witness(
    worker: Worker, snapshot: int, step: int, parts: list[str], fingerprint: object
) -> None:
    name = f"witness-{worker.rank}"
    worker.put_part(snapshot, name, [json.dumps(fingerprint).encode()])
    worker.put_shard(snapshot, step, [*parts, name])


class Shard:
    """The parts that the worker has given to a restarted process."""

    def __init__(self, parts: Mapping[str, memoryview], rank: int) -> None:
        files = {name: unpack(part) for name, part in parts.items()}
        own = files[f"rank-{rank}"]
        about = json.loads(bytes(own[0]))
        self.format: int = about.pop("format")
        if self.format != FORMAT:
            return
        self.tree = own[1]
        self.blobs = [files[name][index] for name, index in about.pop("blobs")]
        self.fingerprint = json.loads(bytes(files[f"witness-{rank}"][0]))
        about["levels"] = [
            Level(**level | {"top": level["top"] and own[level["top"]]})
            for level in about["levels"]
        ]
        self.position = Position(
            **about | {"baseline": about["baseline"] and own[about["baseline"]]}
        )
