"""Tells a `break` from an exception.

A `break` ends the job with a final checkpoint, but an exception may have left the state half
updated. Python tells an iterator neither: it only drops it. The interpreter leaves clues, though.
Native code sees the exception, unless a generator lies in between. And there is the instruction
that drops the iterator, with a traceback if it has raised. Whatever these leave in doubt is taken
for an exception, which loses nothing.

This module imports nothing but the standard library, so any interpreter can test it.
"""

import dis
import enum
import functools
import gc
import inspect
import itertools
import operator
from collections.abc import Callable, Iterator
from types import CodeType, FrameType, TracebackType
from typing import TypeVar

_T = TypeVar("_T")

# `break` and `return` pop the iterator.
_POPS = {"POP_TOP", "POP_ITER"}
# A generator that is being closed stands at one of these.
_YIELDS = {"YIELD_VALUE", "RESUME"}


def user_frames() -> Iterator[FrameType]:
    """Gives this thread's frames outside the package, the innermost first."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_globals.get("__package__") != __package__:
            yield frame
        frame = frame.f_back


def _start(code: CodeType, offset: int) -> int:
    """During a call, a frame may point into the inline cache that follows its instruction."""
    instructions = code.co_code
    while offset > 0 and dis.opname[instructions[offset]] == "CACHE":
        offset -= 2
    return offset


def _name(code: CodeType, offset: int) -> str:
    return dis.opname[code.co_code[_start(code, offset)]]


def _handler(code: CodeType, offset: int) -> int | None:
    """Finds where an exception from this instruction would go within its frame."""
    entries = dis.Bytecode(code).exception_entries  # type: ignore[attr-defined]
    return next((entry.target for entry in entries if entry.start <= offset < entry.end), None)


def _is_generator(code: CodeType) -> bool:
    return bool(code.co_flags & inspect.CO_GENERATOR)


def _is_iterator(code: CodeType) -> bool:
    return _is_generator(code) or code.co_name == "__next__"


def _has_run_out(code: CodeType, asked_at: int, here: int) -> bool:
    """Says whether `here` is where the `for` that asks at `asked_at` finds its iterator empty."""
    asking = next(each for each in dis.get_instructions(code) if each.offset >= asked_at)
    if asking.opname != "FOR_ITER":
        return False
    end = asking.argval
    return here == asked_at or (_name(code, end) == "END_FOR" and here in (end, end + 2))


class Ending(enum.Enum):
    BREAK = enum.auto()
    # An iterator around ours has run out, as a zip() does with its shortest.
    RUN_OUT = enum.auto()
    EXCEPTION = enum.auto()


class Consumer:
    """The code that takes items from one of the package's generators."""

    def __init__(self) -> None:
        # It keeps no frames, since those would keep their variables alive.
        self._calls: list[tuple[CodeType, int]] = []
        self._saw_exception = [False]

    def hand_out(
        self, items: Iterator[_T], make_witness: Callable[[list[bool]], object]
    ) -> Iterator[_T]:
        """Wraps the generator in a filter that passes all, and drops a witness just before it."""
        return filter(functools.partial(operator.is_not, make_witness(self._saw_exception)), items)

    def note_request(self) -> None:
        """Call it before each `yield`, while the code that asked for the item is on the stack."""
        self._calls = [(frame.f_code, frame.f_lasti) for frame in user_frames()]

    def judge(self) -> Ending:
        """Call it while the generator handles GeneratorExit."""
        if self._saw_exception[0]:
            return Ending.EXCEPTION
        frames = []
        for frame in user_frames():
            frames.append(frame)
            if not _is_generator(frame.f_code):
                break
        else:
            return Ending.EXCEPTION
        # The interpreter adds a frame to a traceback before it drops that frame's iterators.
        tracebacks = [each for each in gc.get_referrers(*frames) if type(each) is TracebackType]
        endings = []
        for frame in frames:
            code, here = frame.f_code, _start(frame.f_code, frame.f_lasti)
            raised = {_start(code, each.tb_lasti) for each in tracebacks if each.tb_frame is frame}
            # A generator around the loop, such as a progress bar, is being closed itself.
            if _is_generator(code) and any(_name(code, at) in _YIELDS for at in (here, *raised)):
                continue
            endings.append(Ending.EXCEPTION if here in raised else self._read(code, here))
        return Ending.EXCEPTION if Ending.EXCEPTION in endings else endings[0]

    def _read(self, code: CodeType, here: int) -> Ending:
        """Judges an instruction that has dropped the iterator, and has left no traceback."""
        asked_at = {_start(code, offset) for caller, offset in self._calls if caller is code}
        if any(_has_run_out(code, offset, here) for offset in asked_at):
            return Ending.RUN_OUT
        if _name(code, here) in _POPS and any(_name(code, at) == "FOR_ITER" for at in asked_at):
            return Ending.BREAK
        # A native function drops its arguments before there is a traceback, but a Python function
        # that has raised keeps its variables. So only one of those is known to have returned.
        callees = itertools.takewhile(lambda call: call[0] is not code, self._calls)
        has_returned = here in asked_at and not all(_is_iterator(each) for each, _ in callees)
        return Ending.BREAK if has_returned and not self.may_have_caught() else Ending.EXCEPTION

    def may_have_caught(self) -> bool:
        """Says whether a handler lies between the last request and the code that runs now.

        An iterator that a variable holds outlives its loop, so nothing else tells how that ended.
        """
        now: dict[CodeType, int] = {}
        for frame in user_frames():
            now.setdefault(frame.f_code, frame.f_lasti)
        for code, offset in self._calls:
            # An iterator's own frames are not on the stack while a body runs.
            if code not in now and _is_iterator(code):
                continue
            handler = _handler(code, offset)
            if handler is not None and (code not in now or handler != _handler(code, now[code])):
                return True
            if now.get(code) == offset:
                break
        return False
