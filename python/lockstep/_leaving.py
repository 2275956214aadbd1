"""Tells a `break` from an exception.

A `break` ends the job with a final checkpoint, but an exception may have left the state half
updated. Python tells an iterator neither: it only drops it. So this looks at the instruction that
drops it, and takes anything that it does not know for an exception, which loses nothing.
"""

import dis
import inspect

# `break` and `return` pop the iterator. One that is inside islice() or zip() goes when those end.
_LEAVING = {"POP_TOP", "POP_ITER", "FOR_ITER", "END_FOR"}
# A generator around the loop, such as a progress bar, is being closed itself.
_PASSING_ON = {"YIELD_VALUE", "RESUME"}


def by_exception() -> bool:
    """Call it while a generator of this package handles GeneratorExit."""
    frame = inspect.currentframe()
    while frame is not None:
        instruction = dis.opname[frame.f_code.co_code[frame.f_lasti]]
        if frame.f_globals.get("__package__") != __package__ and instruction not in _PASSING_ON:
            return instruction not in _LEAVING
        frame = frame.f_back
    return True
