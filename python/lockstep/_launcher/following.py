"""Runs a script with snapshots, and has its modules rewritten as they load.

A module that is rewritten is called *followed*.
"""

import atexit
import builtins
import contextlib
import hashlib
import importlib.abc
import importlib.machinery
import importlib.util
import marshal
import re
import sys
import zlib
from collections.abc import Sequence
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from .._snapshots import followed, loops
from .._snapshots.automatic import Automatic
from . import rewriting
from .script import Script

# These libraries run the training loop, or wrap its data in generators.
_FOLLOWED_LIBRARIES = re.compile(
    r"transformers\.trainer|accelerate\.data_loader|tqdm\.(std|asyncio|auto|notebook)"
    r"|(lightning\.pytorch|pytorch_lightning)\.loops\.(fit_loop|training_epoch_loop)"
)
# Cached code serves only the Python and the rewriter that made it.
_MAKER = (
    importlib.util.MAGIC_NUMBER,
    sys.flags.optimize,
    *(zlib.crc32(Path(str(module.__file__)).read_bytes()) for module in (rewriting, loops)),
)


def _follow(rewritten: rewriting.Rewritten, source: bytes, module: str, is_own: bool) -> CodeType:
    code = rewritten.code
    followed.files[code.co_filename] = followed.Module(module, is_own, zlib.crc32(source), code)
    followed.assigned_attributes.update(rewritten.assigned_attributes)
    followed.iterated_names.update(rewritten.iterated_names)
    return code


def _compile_main(source: bytes, file: str) -> CodeType:
    return _follow(rewriting.rewrite(source, file, "__main__", True), source, "__main__", True)


class _RewritingLoader(importlib.machinery.SourceFileLoader):
    """Caches its code in `__pycache__`, under a name that a plain import never reads."""

    def __init__(self, module: str, file: str, is_own: bool) -> None:
        super().__init__(module, file)
        self.is_own = is_own

    def get_code(self, fullname: str) -> CodeType:
        source = self.get_data(self.path)
        return _follow(self._rewrite(source, fullname), source, fullname, self.is_own)

    def _rewrite(self, source: bytes, module: str) -> rewriting.Rewritten:
        inputs = (source, self.path, module, self.is_own)
        key = hashlib.sha256(repr((_MAKER, inputs)).encode()).digest()
        cache = importlib.util.cache_from_source(self.path, optimization="lockstep")
        with contextlib.suppress(OSError, EOFError, ValueError):
            if (cached := self.get_data(cache)).startswith(key):
                return rewriting.Rewritten(*marshal.loads(cached.removeprefix(key)))
        rewritten = rewriting.rewrite(*inputs)
        if not sys.dont_write_bytecode:
            # The cache is no more readable than the source. A failure to write it is ignored.
            contents = key + marshal.dumps(tuple(rewritten))
            self._cache_bytecode(self.path, cache, contents)  # type: ignore[attr-defined]
        return rewritten


def _outlast_the_builtins() -> None:
    """Python resets its builtins before the last finalizers run, which may have loops."""
    for name in ("__main__", *(module.name for module in followed.files.values())):
        getattr(sys.modules.get(name), "__dict__", {})["__lockstep__"] = loops


class Follower(importlib.abc.MetaPathFinder):
    """Rewrites modules from its making on, and runs the script with snapshots."""

    def __init__(self, script: Script) -> None:
        self._script = script
        self._automatic = Automatic()
        builtins.__lockstep__ = loops  # type: ignore[attr-defined]
        sys.meta_path.insert(0, self)
        atexit.register(_outlast_the_builtins)

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        others = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (
            getattr(finder, "find_spec", lambda *_: None)(name, path, target) for finder in others
        )
        spec: importlib.machinery.ModuleSpec | None = next(filter(None, specs), None)
        if spec is None or type(spec.loader) is not importlib.machinery.SourceFileLoader:
            return spec
        file = spec.loader.path
        if name in Automatic.AWAITED_MODULES:
            self._announce_import(spec.loader, name)
        elif (is_own := self._script.owns(name, file)) or _FOLLOWED_LIBRARIES.fullmatch(name):
            spec.loader = _RewritingLoader(name, file, is_own)
        return spec

    def _announce_import(self, loader: Any, name: str) -> None:  # noqa: ANN401
        def execute(module: ModuleType) -> None:
            del loader.exec_module
            loader.exec_module(module)
            self._automatic.on_import(name)

        loader.exec_module = execute

    def run(self) -> None:
        if not self._script.is_source():
            sys.exit(f"lockstep: snapshots need Python source, which {self._script.file} is not")
        self._automatic.run(lambda: self._script.run(_compile_main))
