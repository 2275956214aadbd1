"""This is the file that a worker has Python run, with the arguments that `main` describes.

It loads the package around it under another name. So a script's `import lockstep` still finds
whatever its own environment has, if anything.
"""

import importlib
import sys
import types
from pathlib import Path

# A job may choose a Python that is too old for this package.
if sys.version_info < (3, 11):  # noqa: UP036
    sys.exit("lockstep: snapshots and warm starts need Python 3.11 or later")

package = sys.modules["_lockstep"] = types.ModuleType("_lockstep")
package.__path__ = [str(Path(__file__).resolve().parents[1])]
del sys.path[: not sys.flags.safe_path]
importlib.import_module("_lockstep._launcher.main").main(sys.argv[1:])
