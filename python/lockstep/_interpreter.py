"""All the code that looks into CPython: its frames, bytecode, garbage collector and shutdown.

Little of this is a documented interface, so any release of Python may change it. Two rules keep
that safe:

- The module imports only the standard library, so tests/python/test_interpreter.py runs under
  every supported Python, without PyTorch or a build.
- Where the evidence is unclear, the answer is the one that cannot corrupt a job.
"""

import dis
import enum
import functools
import gc
import inspect
import itertools
import operator
import sys
import sysconfig
import threading
from collections.abc import Callable, Iterator
from types import CodeType, FrameType, TracebackType
from typing import TypeVar

_T = TypeVar("_T")

_LIBRARY_FOLDERS = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})
# `break` and `return` drop a loop's iterator with one of these instructions.
_POP_OPCODES = {"POP_TOP", "POP_ITER"}
# A generator that is being closed is suspended at one of these instructions.
_YIELD_OPCODES = {"YIELD_VALUE", "RESUME"}


def instances_of(*classes: type[_T]) -> list[_T]:
    """Returns the live objects whose type is exactly one of these Python classes."""
    return [each for each in gc.get_referrers(*classes) if type(each) in classes]


def is_failing() -> bool:
    """Returns whether an exception is being handled, or an uncaught one has ended the script."""
    return hasattr(sys, "last_value") or sys.exception() is not None


def is_user_code(code: CodeType) -> bool:
    """Returns whether the code is neither the standard library's nor an installed package's."""
    return not code.co_filename.startswith(_LIBRARY_FOLDERS)


def call_before_atexit_handlers(function: Callable[[], None]) -> None:
    """Schedules a call for after sys.exit() has printed its message, but before `atexit` runs."""
    threading._register_atexit(function)  # type: ignore[attr-defined]


def user_variables() -> list[tuple[str, object]]:
    """Returns the variables of the frame that runs the loop, and of its callers outside libraries.

    Locals come before globals. The loop itself may be in a library, such as a training framework,
    but a library's generator, such as a progress bar, only passes the steps on.
    """
    local_variables: list[tuple[str, object]] = []
    global_scopes: dict[int, dict[str, object]] = {}
    found_loop = False
    for frame in _user_frames():
        in_library = frame.f_code.co_filename.startswith(_LIBRARY_FOLDERS)
        if in_library and (found_loop or _is_generator(frame.f_code)):
            continue
        found_loop = True
        local_variables += _read_locals(frame)
        global_scopes[id(frame.f_globals)] = frame.f_globals
    return local_variables + [
        item for scope in global_scopes.values() for item in list(scope.items())
    ]


class LoopExit(enum.Enum):
    """The reason why a `for` loop dropped its iterator before the last item."""

    BREAK = enum.auto()
    """The loop was left by `break` or `return`."""
    WRAPPER_EXHAUSTED = enum.auto()
    """An iterator around ours has ended, as zip() does with its shortest argument."""
    EXCEPTION = enum.auto()
    """The loop was left by an exception, or an exception cannot be ruled out."""


class LoopExitDetector:
    """Finds out why the user's code abandoned one of this package's generators.

    A `break` ends the job with a final checkpoint, but an exception may have left the state half
    updated. Python tells a generator neither, and only closes it. There are three clues:

    1. Native code that runs while the iterator is dropped sees a pending exception, unless another
       generator lies in between.
    2. A frame that has raised has a traceback, which names the instruction.
    3. The instruction that drops the iterator differs between `break` and the end of a `for`.

    An exit that these leave open counts as an exception, which loses no work. A detector serves
    one iterator, on the thread that iterates.
    """

    def __init__(self) -> None:
        # This is the stack of the latest request for an item, as code and instruction offsets.
        # Frames would keep their variables alive.
        self._request_stack: list[tuple[CodeType, int]] = []
        self._saw_exception = [False]

    def wrap(
        self, generator: Iterator[_T], make_witness: Callable[[list[bool]], object]
    ) -> Iterator[_T]:
        """Returns the iterator to give to the user's loop.

        `make_witness(flag)` returns an object that sets `flag[0]` if it is dropped while an
        exception is pending. The filter passes every item, and drops its predicate, and so the
        witness, just before the generator.
        """
        witness = make_witness(self._saw_exception)
        return filter(functools.partial(operator.is_not, witness), generator)

    def record_request(self) -> None:
        """Call this before each `yield`, while the code that asked for the item is on the stack."""
        self._request_stack = [(frame.f_code, frame.f_lasti) for frame in _user_frames()]

    def classify_exit(self) -> LoopExit:
        """Call this while the generator handles GeneratorExit."""
        if self._saw_exception[0]:
            return LoopExit.EXCEPTION
        # The iterator was dropped by the innermost plain function, or by a generator within that.
        frames = []
        for frame in _user_frames():
            frames.append(frame)
            if not _is_generator(frame.f_code):
                break
        else:
            return LoopExit.EXCEPTION
        # The interpreter adds a frame to a traceback before it drops that frame's iterators.
        tracebacks = [each for each in gc.get_referrers(*frames) if type(each) is TracebackType]
        exits = []
        for frame in frames:
            code, here = frame.f_code, _instruction_start(frame.f_code, frame.f_lasti)
            raised_at = {
                _instruction_start(code, each.tb_lasti)
                for each in tracebacks
                if each.tb_frame is frame
            }
            # A generator around ours, such as a progress bar, is itself being closed.
            if _is_generator(code) and any(
                _opcode(code, offset) in _YIELD_OPCODES for offset in (here, *raised_at)
            ):
                continue
            exits.append(
                LoopExit.EXCEPTION if here in raised_at else self._classify_instruction(code, here)
            )
        return LoopExit.EXCEPTION if LoopExit.EXCEPTION in exits else exits[0]

    def may_have_caught_exception(self) -> bool:
        """Returns whether a handler lies between the latest request and the code that is running.

        An iterator that a variable holds outlives its loop, so there is no other evidence of how
        that loop ended.
        """
        running: dict[CodeType, int] = {}
        for frame in _user_frames():
            running.setdefault(frame.f_code, frame.f_lasti)
        for code, offset in self._request_stack:
            # An iterator's own frames are not on the stack while the loop's body runs.
            if code not in running and _is_iterator(code):
                continue
            handler = _exception_handler(code, offset)
            if handler is not None and (
                code not in running or handler != _exception_handler(code, running[code])
            ):
                return True
            if running.get(code) == offset:
                break
        return False

    def _classify_instruction(self, code: CodeType, here: int) -> LoopExit:
        """Classifies an instruction that has dropped the iterator without leaving a traceback."""
        requested_at = {
            _instruction_start(code, offset)
            for caller, offset in self._request_stack
            if caller is code
        }
        if any(_is_end_of_for(code, offset, here) for offset in requested_at):
            return LoopExit.WRAPPER_EXHAUSTED
        if _opcode(code, here) in _POP_OPCODES and any(
            _opcode(code, offset) == "FOR_ITER" for offset in requested_at
        ):
            return LoopExit.BREAK
        # A native function drops its arguments before there is a traceback, but a Python function
        # that has raised keeps its variables. So only a Python function is known to have returned.
        callees = itertools.takewhile(lambda call: call[0] is not code, self._request_stack)
        has_returned = here in requested_at and not all(_is_iterator(each) for each, _ in callees)
        if has_returned and not self.may_have_caught_exception():
            return LoopExit.BREAK
        return LoopExit.EXCEPTION


def _user_frames() -> Iterator[FrameType]:
    """Yields this thread's frames outside Lockstep, the innermost first."""
    frame = inspect.currentframe()
    while frame is not None:
        top_level, _, subpackage = str(frame.f_globals.get("__package__")).partition(".")
        # The selftest's training scripts use the package as any user's script does.
        if top_level != __package__ or subpackage == "_selftest":
            yield frame
        frame = frame.f_back


def _read_locals(frame: FrameType) -> list[tuple[str, object]]:
    scope = frame.f_locals
    items = list(scope.items())
    # Before Python 3.13, a function's frame keeps this copy of its variables, which would keep
    # alive whatever the function deletes later. The copy must stay if a debugger may write it back,
    # or if the script holds a fourth reference to it, from locals().
    is_copy = type(scope) is dict and frame.f_code.co_flags & inspect.CO_OPTIMIZED
    if is_copy and sys.getrefcount(scope) <= 3 and sys.gettrace() is None:
        scope.clear()
    return items


def _instruction_start(code: CodeType, offset: int) -> int:
    """Skips back over the inline cache after an instruction, where a calling frame may point."""
    bytecode = code.co_code
    while offset > 0 and dis.opname[bytecode[offset]] == "CACHE":
        offset -= 2
    return offset


def _opcode(code: CodeType, offset: int) -> str:
    return dis.opname[code.co_code[_instruction_start(code, offset)]]


def _exception_handler(code: CodeType, offset: int) -> int | None:
    """Returns the offset to which an exception from this instruction would jump, if any."""
    entries = dis.Bytecode(code).exception_entries  # type: ignore[attr-defined]
    return next((entry.target for entry in entries if entry.start <= offset < entry.end), None)


def _is_generator(code: CodeType) -> bool:
    return bool(code.co_flags & inspect.CO_GENERATOR)


def _is_iterator(code: CodeType) -> bool:
    return _is_generator(code) or code.co_name == "__next__"


def _is_end_of_for(code: CodeType, requested_at: int, here: int) -> bool:
    """Returns whether `here` is where the `for` at `requested_at` drops an exhausted iterator."""
    request = next(each for each in dis.get_instructions(code) if each.offset >= requested_at)
    if request.opname != "FOR_ITER":
        return False
    end = request.argval
    return here == requested_at or (_opcode(code, end) == "END_FOR" and here in (end, end + 2))
