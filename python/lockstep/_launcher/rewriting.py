"""Rewrites a module's loops, so that `_snapshots` sees them run. Lines keep their numbers.

for x in items:        becomes    for x in __lockstep__.over("train:12", FLAGS, items):
while condition:                  for () in __lockstep__.over("train:15", FLAGS, FOREVER):
                                      if not condition: break
yield from items                  yield from __lockstep__.delegate("train:18", items)
next(iterator)                    next(__lockstep__.count_pull(iterator))
cycle(items)                      __lockstep__.stand_in(cycle)(items)
"""

import ast
import re
from collections.abc import Callable, Iterator
from types import CodeType
from typing import NamedTuple

from .._snapshots import loops

# These functions run within a step, and may be traced by a compiler.
_LEFT_ALONE = {"forward", "backward", "__getitem__"}
_ITERATING = {"list", "tuple", "iter", "enumerate", "zip"}
_TRAINING_WORDS = re.compile("epoch|fold|train|optim|step|stage|phase|fit", re.IGNORECASE)


class Rewritten(NamedTuple):
    """A module's code, with what it adds to the sets of the same names in `followed`."""

    code: CodeType
    assigned_attributes: set[str]
    iterated_names: set[str]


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
        self.assigned_attributes: set[str] = set()
        self.iterated_names: set[str] = set()

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        return node if node.name in _LEFT_ALONE else self.generic_visit(node)

    def visit_AsyncFunctionDef(self, node: ast.AsyncFunctionDef) -> ast.AST:
        return node

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        if self.is_own and isinstance(node.ctx, ast.Store):
            way = (part.attr for part in ast.walk(node) if isinstance(part, ast.Attribute))
            self.assigned_attributes.update(way)
        return self.generic_visit(node)

    def _note_order(self, source: ast.expr) -> None:
        if self.is_own and (name := getattr(source, "id", None) or getattr(source, "attr", None)):
            self.iterated_names.add(name)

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
            case ast.Call(ast.Name("cycle") | ast.Attribute(_, "cycle")):
                node.func = ast.Call(_ours("stand_in"), [node.func], [])
        return node

    def _site(self, node: ast.stmt | ast.expr) -> ast.expr:
        return ast.Constant(f"{self.module}:{node.lineno}")

    def visit_YieldFrom(self, node: ast.YieldFrom) -> ast.AST:
        self.generic_visit(node)
        node.value = ast.Call(_ours("delegate"), [self._site(node), node.value], [])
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
        return ast.Call(_ours("over"), [self._site(loop), ast.Constant(flags), iterable()], [])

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


def rewrite(source: bytes, file: str, module: str, is_own: bool) -> Rewritten:
    rewriter = _Rewriter(module, is_own)
    tree = ast.fix_missing_locations(rewriter.visit(ast.parse(source, file)))
    code = compile(tree, file, "exec", dont_inherit=True)
    assert isinstance(code, CodeType)
    return Rewritten(code, rewriter.assigned_attributes, rewriter.iterated_names)
