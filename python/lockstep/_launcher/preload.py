"""Imports a script's libraries ahead of the script, as far as that changes nothing.

A library may read the environment or `sys.path` when it is imported. So the scan follows the
script's statements, and those of its own modules, only up to the first that might change those.
"""

import ast
import contextlib
import importlib
import importlib.machinery
import os
import random
import re
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .script import Script

# Every optimizer imports the compiler, which takes as long as torch itself.
WITH_COMPILER = "import torch._dynamo"
# These differ between the processes of one job.
_PER_PROCESS = re.compile(
    rb"(LOCAL_|GROUP_|ROLE_)?(RANK|WORLD_SIZE)|ROLE_NAME|MASTER_(ADDR|PORT)|CUDA_VISIBLE_DEVICES"
    rb"|(TORCHELASTIC|LOCKSTEP)_.*"
)
# PyTorch and its libraries read variables with these prefixes while they are loaded.
_READ_BY_TORCH = re.compile(
    rb"G?OMP_|KMP_|MKL_|OPENBLAS_|(ONE)?DNNL?_|ATEN_|TORCH|CUDA_|\w*_ALLOC_CONF"
)
_READ_BY_COMPILER = re.compile(rb"TORCH(INDUCTOR|DYNAMO|_COMPILE|_DYNAMO)_")
# A call of these functions cannot change what a later import does.
_HARMLESS_CALLS = {"getLogger", "get_logger", "filterwarnings", "simplefilter", "TypeVar", "Path"}
_HARMLESS_CALLS |= {"get", "getenv", "int", "with_name", "resolve", "check_min_version"}


class _Barrier(Exception):
    """Nothing more can be imported ahead. The message says why."""


def _sets_a_fixed_variable(node: ast.stmt) -> bool:
    text = r"'[^']*'"
    pattern = rf"os\.environ(\[{text}\] = {text}|\.setdefault\({text}, {text}\))"
    return re.fullmatch(pattern, ast.unparse(node)) is not None


def _is_harmless(node: ast.stmt) -> bool:
    if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
        return True
    for inner in ast.walk(node):
        if isinstance(inner, ast.Call):
            if getattr(inner.func, "attr", getattr(inner.func, "id", "")) not in _HARMLESS_CALLS:
                return False
        elif isinstance(inner, ast.Attribute | ast.Subscript) and type(inner.ctx) is not ast.Load:
            return False
    return True


def _only_imports(node: ast.Try) -> bool:
    """Returns whether nothing that matters depends on the success of the block's imports."""
    clauses = (
        *node.body,
        *node.orelse,
        *node.finalbody,
        *(s for h in node.handlers for s in h.body),
    )
    return all(isinstance(statement, ast.Raise) or _is_harmless(statement) for statement in clauses)


class Scan:
    def __init__(self, script: Script) -> None:
        self.script = script
        self.seen: set[str] = set()
        self.sets_up_compiler = False
        # This says why the scan has ended before torch was imported, if it has.
        self.obstacle: str | None = None

    def module(self, name: str, statement: str) -> Iterator[str]:
        """Yields `statement` if it imports a library, and else what the user's modules import."""
        path, prefix = None, ""
        for part in name.split("."):
            prefix += f".{part}" if prefix else part
            spec = importlib.machinery.PathFinder.find_spec(prefix, path)
            if prefix == "lockstep":
                # The engine reads the environment when it is loaded.
                yield "import torch"
                return
            where = spec and (spec.origin or next(iter(spec.submodule_search_locations or ""), ""))
            if path is None and not (where and self.script.owns(prefix, where)):
                # Another finder may know the name, as for a package that is installed editable.
                if spec or prefix in sys.stdlib_module_names:
                    yield statement
                return
            if spec is None:
                return
            path = list(spec.submodule_search_locations or [])
            if spec.origin and spec.origin.endswith(".py") and prefix not in self.seen:
                self.seen.add(prefix)
                yield from self.file(Path(spec.origin), spec.parent or "")

    def file(self, file: Path, package: str) -> Iterator[str]:
        try:
            source = file.read_bytes()
            self.sets_up_compiler |= bool(_READ_BY_COMPILER.search(source))
            body = ast.parse(source).body
        except (OSError, SyntaxError, ValueError) as error:
            raise _Barrier(f"{file.name} cannot be read") from error
        yield from self.statements(body, file, package)

    def statements(self, body: list[ast.stmt], file: Path, package: str) -> Iterator[str]:
        for node in body:
            if isinstance(node, ast.Import):
                for alias in node.names:
                    yield from self.module(alias.name, f"import {alias.name}")
            elif isinstance(node, ast.ImportFrom) and node.module != "__future__":
                base = package.rsplit(".", node.level - 1)[0] if node.level else ""
                name = ".".join(filter(None, (base, node.module)))
                for alias in node.names if name else ():
                    yield from self.module(
                        f"{name}.{alias.name}", f"from {name} import {alias.name}"
                    )
            elif isinstance(node, ast.Try) and _only_imports(node):
                yield from self.statements(node.body, file, package)
            elif file != self.script.file and ast.unparse(node).startswith(
                "if __name__ == '__main__'"
            ):
                continue
            elif _sets_a_fixed_variable(node):
                yield f"import os; {ast.unparse(node)}"
            elif not _is_harmless(node):
                raise _Barrier(
                    f"line {node.lineno} of {file.name} comes before its import of torch"
                )

    def __iter__(self) -> Iterator[str]:
        """Yields the statements that can run ahead of the script. Run each before the next."""
        try:
            if self.script.module:
                yield from self.module(f"{self.script.module}.__main__", "")
            elif self.script.file and self.script.is_source():
                yield from self.file(self.script.file, "")
        except _Barrier as barrier:
            self.obstacle = None if "torch" in sys.modules else str(barrier)
        if "torch" in sys.modules and not self.sets_up_compiler:
            yield WITH_COMPILER


class _WatchedVariables(dict[bytes, bytes]):
    """Stands in for the storage of `os.environ`, and notes what is asked of it."""

    per_process: str | None = None
    set_before_torch = False

    def __getitem__(self, name: bytes) -> bytes:
        # A copy of the whole environment is no use of any one variable.
        copying = sys._getframe(2).f_code.co_name in ("__iter__", "copy")
        if _PER_PROCESS.fullmatch(name) and not copying:
            self.per_process = self.per_process or name.decode()
        return super().__getitem__(name)

    def __setitem__(self, name: bytes, value: bytes) -> None:
        self.set_before_torch |= "torch" not in sys.modules and bool(_READ_BY_TORCH.match(name))
        super().__setitem__(name, value)


def _devices_and_sockets() -> set[str]:
    found = set()
    for entry in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(OSError):
            if str(target := entry.readlink()).startswith(("socket:", "pipe:", "/dev/nvidia")):
                found.add(str(target))
    return found


def _has_threads() -> bool:
    if len(list(Path("/proc/self/task").iterdir())) == 1:
        return False
    # Some libraries, such as OpenBLAS, end their threads for a fork.
    with warnings.catch_warnings(action="ignore"):
        if (child := os.fork()) == 0:
            os._exit(0)
    os.waitpid(child, 0)
    return len(list(Path("/proc/self/task").iterdir())) > 1


def _is_seeded() -> bool:
    torch: Any = sys.modules.get("torch")
    numpy_random: Any = sys.modules.get("numpy.random")
    # A seed from the system has 53 bits or more, and leaves this word in NumPy's state.
    return bool(torch and torch.initial_seed() < 2**32) or bool(
        numpy_random and numpy_random.get_state()[1][0] != 2**31
    )


class Importer:
    """Runs statements, and tells whether the forks of this process would still look fresh."""

    def __init__(self) -> None:
        self._files = _devices_and_sockets()
        self._random = random.getstate()
        self._variables = _WatchedVariables(os.environb)

    def run(self, statement: str) -> str | None:
        """Returns what the statement has done that a fork must not inherit."""
        environ: Any = os.environ
        plain, environ._data = environ._data, self._variables
        try:
            # The script meets the same error, where it can handle or report it.
            with contextlib.suppress(Exception, SystemExit):
                exec(statement, {})
        finally:
            plain.clear()
            plain.update(self._variables)
            environ._data = plain
        if self._variables.per_process:
            return f"reads {self._variables.per_process}"
        if _has_threads():
            return "starts a thread"
        if _devices_and_sockets() - self._files:
            return "opens a device or a connection"
        return "seeds a generator" if _is_seeded() or random.getstate() != self._random else None

    def has_imported_torch_as_is(self) -> bool:
        return "torch" in sys.modules and not self._variables.set_before_torch
