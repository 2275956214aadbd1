"""Runs a script in this process, so that it cannot tell that from the `python` command."""

import builtins
import contextlib
import importlib.machinery
import os
import runpy
import site
import sys
import sysconfig
from collections.abc import Callable
from pathlib import Path
from types import CodeType

_PACKAGE = Path(__file__).resolve().parents[1]
_LIBRARY_FOLDERS = tuple(
    f"{Path(folder).resolve()}/"
    for folder in (sysconfig.get_path("stdlib"), *site.getsitepackages(), str(_PACKAGE))
)


def _is_installed(file: Path) -> bool:
    """Returns whether a module was put where it is by Python's or a package's installer."""
    if f"{file}".startswith(_LIBRARY_FOLDERS) or {"site-packages", "dist-packages"} & {*file.parts}:
        return True
    # `pip install --target` leaves such folders too, unlike an editable install.
    return any(
        entry and file.is_relative_to(entry) and any(Path(entry).glob("*.dist-info"))
        for entry in sys.path[1:]
    )


class Script:
    """A script's file or "-m MODULE", with its arguments. Making one sets up `sys`."""

    def __init__(self, words: list[str]) -> None:
        self.module = words[1] if words[0] == "-m" else None
        self.file = None if self.module else Path(words[0]).absolute()
        self.launcher_command = [sys.executable, *sys.orig_argv[1:]]
        self._interpreter = sys.orig_argv[: len(sys.orig_argv) - len(sys.argv)]
        self.set_arguments(words)
        if not sys.flags.safe_path:
            sys.path.insert(0, str(self.file.resolve().parent if self.file else Path.cwd()))
        self._own_packages: dict[str, bool] = {"lockstep": False, "_lockstep": False}
        if self.module:
            self._own_packages[self.module.partition(".")[0]] = True

    def set_arguments(self, words: list[str]) -> None:
        sys.orig_argv = [*self._interpreter, *words]
        sys.argv[:] = ["-m", *words[2:]] if self.module else words

    def is_source(self) -> bool:
        """Returns whether the script is a module or a file of text, and not an archive."""
        if self.file is None:
            return True
        with contextlib.suppress(OSError), self.file.open("rb") as file:
            return b"\0" not in file.read(1024) and self.file.suffix not in (".pyc", ".pyz")
        return False

    def owns(self, module: str, file: str) -> bool:
        """Returns whether a module is the user's own code, as opposed to a library."""
        package = module.partition(".")[0]
        if package not in self._own_packages:
            self._own_packages[package] = not _is_installed(Path(file).resolve())
        return self._own_packages[package]

    def run(self, compile_main: Callable[[bytes, str], CodeType] | None = None) -> None:
        if not self.is_source():
            os.execv(sys.executable, sys.orig_argv)
        namespace = vars(sys.modules["__main__"])
        namespace.clear()
        namespace.update(__name__="__main__", __doc__=None, __package__=None, __spec__=None)
        namespace.update(__annotations__={}, __builtins__=builtins)
        try:
            if self.file is None:
                runpy._run_module_as_main(self.module)  # type: ignore[attr-defined]
            else:
                name = str(self.file)
                loader = importlib.machinery.SourceFileLoader("__main__", name)
                namespace.update(__file__=name, __cached__=None, __loader__=loader)
                exec(
                    (compile_main or loader.source_to_code)(loader.get_data(name), name), namespace
                )
        except Exception as error:
            stack = error.__traceback__
            while stack and stack.tb_frame.f_code.co_filename.startswith(f"{_PACKAGE}/_launcher/"):
                stack = stack.tb_next
            sys.last_type, sys.last_value, sys.last_traceback = type(error), error, stack
            sys.excepthook(type(error), error.with_traceback(stack), stack)
            raise SystemExit(1) from error
