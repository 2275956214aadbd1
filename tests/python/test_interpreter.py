"""Tests `lockstep._interpreter`, which relies on details of CPython that any release may change.

It needs only the standard library, so run it under every supported Python:

    python3.12 tests/python/test_interpreter.py
"""

import contextlib
import itertools
import subprocess
import sys
import sysconfig
import types
import unittest
import weakref
from pathlib import Path

SOURCE = Path(__file__).resolve().parents[2] / "python/lockstep/_interpreter.py"
# The interpreter has specialized an instruction after this many rounds.
ROUNDS = 100


def load(source, package, filename="<test>", **names):
    """Runs source as a module of a package, without importing that package, which needs torch."""
    scope = {"__name__": f"{package}.module", "__package__": package, **names}
    exec(compile(source, filename, "exec"), scope)
    return types.SimpleNamespace(**scope)


interpreter = load(SOURCE.read_text(), "lockstep", str(SOURCE))
LoopExit = interpreter.LoopExit

# This stands in for the package's generators, whose frames the module must skip.
driver = load(
    """
def steps(exits, make_witness=lambda flag: object(), detector=None):
    detector = detector or LoopExitDetector()
    return detector.wrap(generate(detector, exits), make_witness)

def generate(detector, exits):
    try:
        while True:
            detector.record_request()
            yield
    except GeneratorExit:
        exits.append(detector.classify_exit())
        raise

def variables():
    hidden = "the package's own"
    return user_variables()
""",
    "lockstep._loop",
    LoopExitDetector=interpreter.LoopExitDetector,
    user_variables=interpreter.user_variables,
)


class UserError(Exception):
    pass


def failing():
    yield from range(ROUNDS)
    raise UserError


# These imitate the ways in which progress bars wrap an iterable.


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


# These are the shapes of loops. Each name begins with the exit that must be found.


def breaks_plainly(steps):
    for number, _ in enumerate(steps()):
        if number == ROUNDS:
            break


def breaks_after_an_inner_for(steps):
    for _ in steps():
        for _ in bar(range(2)):
            pass
        break


def breaks_in_a_generator_with_the_body(steps):
    def train():
        for _ in steps():
            yield
            break

    for _ in train():
        pass


def exhausts_within_a_generator(steps):
    for _ in bar(itertools.islice(steps(), ROUNDS)):
        pass


def breaks_by_return_from_with(steps):
    for _ in steps():
        with contextlib.nullcontext():
            return 1
    return 0


def breaks_in_handler(steps):
    for _ in steps():
        try:
            list(failing())
        except UserError:
            break


def exhausts_in_zip(steps):
    for _ in zip(steps(), range(ROUNDS), strict=False):
        pass


def exhausts_in_islice(steps):
    return [None for _ in itertools.islice(steps(), ROUNDS)]


def breaks_by_generator_that_returns(steps):
    def first():
        for number, step in enumerate(steps()):
            if number == ROUNDS:
                return
            yield step

    for _ in first():
        pass


def breaks_with_the_function_that_holds_it(steps):
    held = enumerate(steps())
    for _ in held:
        break


def raises_in_body(steps):
    for _ in steps():
        raise UserError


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
    with contextlib.suppress(UserError):
        for _ in held:
            raise UserError


def raises_while_holding_it(steps):
    held = enumerate(steps())
    for _ in held:
        raise UserError


def raises_when_native_code_drops_it(steps):
    # Nothing shows whether a native function has returned or raised, so the safe answer is given.
    next(iter(steps()))


WRAPPERS = (iter, bar, bar_with_inner_cleanup, bar_that_returns_when_closed, delegating, Bar)


def exits_of(shape, wrapper=iter, **options):
    exits = []
    with contextlib.suppress(UserError):
        shape(lambda: wrapper(driver.steps(exits, **options)))
    return exits


class LoopExitTest(unittest.TestCase):
    def check_shapes(self, prefix, expected):
        shapes = [shape for name, shape in globals().items() if name.startswith(prefix)]
        assert shapes
        for shape, wrapper in itertools.product(shapes, WRAPPERS):
            with self.subTest(shape=shape.__name__, wrapper=wrapper.__name__):
                exits = exits_of(shape, wrapper)
                assert exits == [expected], exits

    def test_break_and_return_are_found(self):
        self.check_shapes("breaks_", LoopExit.BREAK)

    def test_exhausted_wrappers_are_found(self):
        self.check_shapes("exhausts_", LoopExit.WRAPPER_EXHAUSTED)

    def test_exceptions_and_unclear_exits_count_as_exceptions(self):
        self.check_shapes("raises_", LoopExit.EXCEPTION)

    def test_witness_is_dropped_before_the_generator_and_overrules_other_clues(self):
        class Witness:
            def __init__(self, flag):
                self.flag = flag

            def __del__(self):
                self.flag[0] = True

        assert exits_of(breaks_plainly, make_witness=Witness) == [LoopExit.EXCEPTION]

    def test_handler_around_a_held_iterator_is_noticed(self):
        detector = interpreter.LoopExitDetector()
        held = driver.steps([], detector=detector)

        def without_handler():
            for _ in held:
                break
            return detector.may_have_caught_exception()

        def with_handler():
            with contextlib.suppress(UserError):
                for _ in held:
                    break
            return detector.may_have_caught_exception()

        assert not without_handler()
        assert with_handler()


class Thing:
    pass


class UserVariablesTest(unittest.TestCase):
    def test_locals_of_all_callers_precede_globals_and_the_packages_own_are_left_out(self):
        def outer(outer_local):
            return inner(Thing())

        def inner(inner_local):
            return driver.variables()

        names = [name for name, _ in outer(Thing())]
        assert names.index("inner_local") < names.index("outer_local") < names.index("ROUNDS")
        assert "hidden" not in names

    def test_selftest_scripts_count_as_user_code(self):
        script = load("def train(read, model=1): return read()", "lockstep._selftest")
        assert ("model", 1) in script.train(driver.variables)

    def test_library_is_read_only_where_it_runs_the_loop(self):
        library = load(
            """
def launch(function, of_launcher=1): return function()
def train(steps, of_loop=1): return next(steps)
def progress_bar(read, of_bar=1): yield read()
""",
            "framework",
            str(Path(sysconfig.get_path("purelib"), "framework.py")),
        )
        found = dict(library.launch(lambda: library.train(library.progress_bar(driver.variables))))
        assert "of_loop" in found
        assert "of_bar" not in found
        assert "of_launcher" not in found

    def test_reading_keeps_no_deleted_variable_alive(self):
        thing = Thing()
        reference = weakref.ref(thing)
        driver.variables()
        del thing
        assert reference() is None

    def test_reading_leaves_the_scripts_own_locals_dict_alone(self):
        thing = Thing()
        own = locals()
        driver.variables()
        assert own["thing"] is thing

    def test_reading_under_a_debugger_changes_no_variable(self):
        def traced():
            thing = Thing()
            driver.variables()
            return thing

        def trace(*_):
            return trace

        previous = sys.gettrace()
        sys.settrace(trace)
        try:
            assert isinstance(traced(), Thing)
        finally:
            sys.settrace(previous)


class InstancesTest(unittest.TestCase):
    def test_only_live_objects_of_exactly_these_classes_are_found(self):
        class Base:
            pass

        class Derived(Base):
            pass

        base, derived = Base(), Derived()
        assert interpreter.instances_of(Base) == [base]
        assert set(interpreter.instances_of(Base, Derived)) == {base, derived}
        del base
        assert interpreter.instances_of(Base) == []


class ShutdownTest(unittest.TestCase):
    def stderr_lines(self, ending):
        script = f"""
import atexit, runpy, sys, types
interpreter = types.SimpleNamespace(**runpy.run_path({str(SOURCE)!r}))
atexit.register(print, "atexit", file=sys.stderr)
interpreter.call_before_atexit_handlers(
    lambda: print("failing:", interpreter.is_failing(), file=sys.stderr)
)
atexit.register(print, "atexit", file=sys.stderr)
{ending}
"""
        result = subprocess.run(
            [sys.executable, "-I", "-c", script], capture_output=True, text=True
        )
        return result.stderr.splitlines()

    def test_call_comes_between_the_exit_message_and_the_atexit_handlers(self):
        lines = self.stderr_lines("sys.exit('message')")
        assert lines == ["message", "failing: False", "atexit", "atexit"], lines

    def test_uncaught_exception_is_noticed_at_exit(self):
        assert "failing: True" in self.stderr_lines("raise OSError")


if __name__ == "__main__":
    unittest.main()
