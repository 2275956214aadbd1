"""Ways of leaving a loop, for lockstep's `_leaving` alone. Any Python can run it, without torch.

It prints each shape that is misjudged.
"""

import contextlib
import itertools
import sys
import types
from pathlib import Path

package = sys.modules["bare"] = types.ModuleType("bare")
package.__path__ = [str(Path(__file__).parents[2] / "python/lockstep")]
scope = {"__package__": "bare", "verdicts": []}
exec(
    """
from ._leaving import Consumer

def steps():
    consumer = Consumer()
    return consumer.hand_out(generate(consumer), lambda _: object())

def generate(consumer):
    try:
        while True:
            consumer.note_request()
            yield
    except GeneratorExit:
        verdicts.append(consumer.judge().name)
        raise
""",
    scope,
)
# The interpreter specialises an instruction after this many rounds.
ROUNDS = 100
# A shape's name begins with what it should be taken for.
EXPECTED = {"ends": "BREAK", "runs": "RUN_OUT", "raises": "EXCEPTION"}


class Mine(Exception):
    pass


def failing():
    yield from range(ROUNDS)
    raise Mine


def bar(items):
    try:
        for item in items:  # noqa: UP028
            yield item
    finally:
        pass


def bar_with_inner_cleanup(items):
    for item in items:
        try:
            yield item
        finally:
            pass


def bar_that_returns_when_closed(items):
    for item in items:
        try:
            yield item
        except GeneratorExit:
            return


def delegating(items):
    yield from items


class Bar:
    def __init__(self, items):
        self.items = iter(items)

    def __iter__(self):
        return self

    def __next__(self):
        try:
            return next(self.items)
        except StopIteration:
            raise


def ends_by_break(steps):
    for number, _ in enumerate(steps()):
        if number == ROUNDS:
            break


def ends_by_break_after_an_inner_for(steps):
    for _ in steps():
        for _ in bar(range(2)):
            pass
        break


def ends_by_break_in_a_generator_with_the_body(steps):
    def train():
        for _ in steps():
            yield
            break

    for _ in train():
        pass


def runs_out_within_a_generator(steps):
    for _ in bar(itertools.islice(steps(), ROUNDS)):
        pass


def ends_by_return_from_with(steps):
    for _ in steps():
        with contextlib.nullcontext():
            return 1
    return 0


def ends_by_break_in_handler(steps):
    for _ in steps():
        try:
            list(failing())
        except Mine:
            break


def runs_out_in_zip(steps):
    for _ in zip(steps(), range(ROUNDS), strict=False):
        pass


def runs_out_in_islice(steps):
    return [None for _ in itertools.islice(steps(), ROUNDS)]


def ends_by_generator_that_returns(steps):
    def first():
        for number, step in enumerate(steps()):
            if number == ROUNDS:
                return
            yield step

    for _ in first():
        pass


def ends_with_the_function_that_holds_it(steps):
    held = enumerate(steps())
    for _ in held:
        break


def raises_in_body(steps):
    for _ in steps():
        raise Mine


def raises_in_inner_for(steps):
    for _ in steps():
        for _ in failing():
            pass


def raises_in_inner_for_within_with(steps):
    for _ in steps():
        with contextlib.nullcontext():
            for _ in failing():
                pass


def raises_through_finally(steps):
    for _ in steps():
        try:
            list(failing())
        finally:
            pass


def raises_in_zip(steps):
    for _ in zip(steps(), failing(), strict=False):
        pass


def raises_in_map(steps):
    items = failing()
    list(map(lambda _: next(items), steps()))  # noqa: C417


def raises_in_generator_with_the_body(steps):
    def train():
        for _ in zip(steps(), failing(), strict=False):
            yield

    for _ in train():
        pass


def raises_and_catches_while_holding_it(steps):
    held = enumerate(steps())
    with contextlib.suppress(Mine):
        for _ in held:
            raise Mine


def raises_while_holding_it(steps):
    held = enumerate(steps())
    for _ in held:
        raise Mine


def judge(shape, wrap):
    scope["verdicts"].clear()
    with contextlib.suppress(Mine):
        shape(lambda: wrap(scope["steps"]()))
    return scope["verdicts"]


for name, shape in list(globals().items()):
    if expected := EXPECTED.get(name.partition("_")[0]):
        for wrap in (
            iter,
            bar,
            bar_with_inner_cleanup,
            bar_that_returns_when_closed,
            delegating,
            Bar,
        ):
            if (verdicts := judge(shape, wrap)) != [expected]:
                print(name, wrap.__name__, verdicts)
