"""Makes the loops of a script visible to `_snapshots`, by rewriting its modules as they load.

    for x in items:        becomes    for x in __lockstep__.over("train:12", FLAGS, items):
    while condition:                  for () in __lockstep__.over("train:15", FLAGS, FOREVER):
                                          if not condition: break
    next(iterator)                    next(__lockstep__.count_pull(iterator))

Lines keep their numbers, and no file is written. A module that is rewritten is called *followed*.
"""

import ast
import atexit
import builtins
import importlib.abc
import importlib.machinery
import re
import sys
import zlib
from collections.abc import Callable, Iterator, Sequence
from types import CodeType, ModuleType
from typing import Any

from .._snapshots import followed, loops
from .._snapshots.automatic import Automatic
from .script import Script

# These libraries run the training loop, or wrap its data in generators.
_FOLLOWED_LIBRARIES = re.compile(
    r"transformers\.trainer|accelerate\.data_loader|tqdm\.(std|asyncio|auto|notebook)"
    r"|(lightning\.pytorch|pytorch_lightning)\.loops\.(fit_loop|training_epoch_loop)"
)
# These functions run within a step, and may be traced by a compiler.
_LEFT_ALONE = {"forward", "backward", "__getitem__"}
_ITERATING = {"list", "tuple", "iter", "enumerate", "zip"}
_TRAINING_WORDS = re.compile("epoch|fold|train|optim|step|stage|phase|fit", re.IGNORECASE)


def _own_nodes(node: ast.AST) -> Iterator[ast.AST]:
    """Walks a statement without entering the functions that it defines."""
    for child in ast.iter_child_nodes(node):
        yield child
        if not isinstance(child, ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda):
            yield from _own_nodes(child)


def _ours(name: str) -> ast.expr:
    return ast.Attribute(ast.Name("__lockstep__", ast.Load()), name, ast.Load())


class _Rewriter(ast.NodeTransformer):
    def __init__(self, module: str, is_own: bool) -> None:
        self.module = module
        self.is_own = is_own

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        return node if node.name in _LEFT_ALONE else self.generic_visit(node)

    def visit_AsyncFunctionDef(self, node: ast.AsyncFunctionDef) -> ast.AST:
        return node

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        if self.is_own and isinstance(node.ctx, ast.Store):
            way = (part.attr for part in ast.walk(node) if isinstance(part, ast.Attribute))
            followed.assigned_attributes.update(way)
        return self.generic_visit(node)

    def _note_order(self, source: ast.expr) -> None:
        if self.is_own and (name := getattr(source, "id", None) or getattr(source, "attr", None)):
            followed.iterated_names.add(name)

    def visit_comprehension(self, node: ast.comprehension) -> ast.AST:
        self._note_order(node.iter)
        return self.generic_visit(node)

    def visit_Starred(self, node: ast.Starred) -> ast.AST:
        self._note_order(node.value)
        return self.generic_visit(node)

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        match node:
            case ast.Call(ast.Name(name), [source, *_]) if name in _ITERATING:
                self._note_order(source)
            case ast.Call(ast.Attribute(source, "pop"), []):
                self._note_order(source)
        match node:
            case ast.Call(ast.Name("next"), [ast.Name() | ast.Attribute() | ast.Subscript(), *_]):
                node.args[0] = ast.Call(_ours("count_pull"), [node.args[0]], [])
        return node

    def _over(self, loop: ast.For | ast.While, iterable: Callable[[], ast.expr]) -> ast.expr | None:
        """Rewrites the loop's body. Returns its new iterable, or None if it can run no step."""
        nodes = list(_own_nodes(loop))
        self.generic_visit(loop)
        flags = 0
        if any(isinstance(node, ast.Yield | ast.YieldFrom) for node in nodes):
            flags = loops.YIELDS
        elif not any(isinstance(node, ast.Call) for node in nodes) and type(loop) is ast.While:
            return None
        elif self.is_own and any(
            _TRAINING_WORDS.search(getattr(node, "id", "") or getattr(node, "attr", ""))
            for node in nodes
        ):
            flags = loops.LOOKS_LIKE_TRAINING
        site = ast.Constant(f"{self.module}:{loop.lineno}")
        return ast.Call(_ours("over"), [site, ast.Constant(flags), iterable()], [])

    def visit_For(self, node: ast.For) -> ast.AST:
        self._note_order(node.iter)
        node.iter = self._over(node, lambda: node.iter) or node.iter
        return node

    def visit_While(self, node: ast.While) -> ast.AST:
        # A `break` in the `else` clause belongs to an outer loop, so that clause cannot move.
        if any(
            isinstance(inner, ast.Break | ast.Continue)
            for statement in node.orelse
            for inner in ast.walk(statement)
        ):
            return self.generic_visit(node)
        if (iterable := self._over(node, lambda: _ours("FOREVER"))) is None:
            return node
        test = ast.If(ast.UnaryOp(ast.Not(), node.test), [*node.orelse, ast.Break()], [])
        return ast.copy_location(
            ast.For(ast.Tuple([], ast.Store()), iterable, [test, *node.body], []), node
        )


def _compile(source: bytes, file: str, module: str, is_own: bool) -> CodeType:
    tree = _Rewriter(module, is_own).visit(ast.parse(source, file))
    code = compile(ast.fix_missing_locations(tree), file, "exec", dont_inherit=True)
    assert isinstance(code, CodeType)
    followed.files[file] = followed.Module(module, is_own, zlib.crc32(source), code)
    return code


class _RewritingLoader(importlib.machinery.SourceFileLoader):
    def __init__(self, module: str, file: str, is_own: bool) -> None:
        super().__init__(module, file)
        self.is_own = is_own

    def get_code(self, fullname: str) -> CodeType:
        return _compile(self.get_data(self.path), self.path, fullname, self.is_own)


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
        self._automatic.run(
            lambda: self._script.run(lambda source, file: _compile(source, file, "__main__", True))
        )
