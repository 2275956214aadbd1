"""Lists the modules whose loops and variables are followed. The launcher fills this in."""

import dataclasses
from types import CodeType, GeneratorType


@dataclasses.dataclass(frozen=True)
class Module:
    name: str
    # The module is the user's own code, and not one of the few libraries that are followed.
    is_own: bool
    checksum: int
    code: CodeType


# These are by the file name in their code objects.
files: dict[str, Module] = {}
# These are the names of all attributes that the user's own code assigns to, or through.
assigned_attributes: set[str] = set()
# These are the names of the variables and attributes that it goes through in their own order.
iterated_names: set[str] = set()


def is_own(code: CodeType) -> bool:
    return code.co_filename in files and files[code.co_filename].is_own


def own_modules() -> dict[str, Module]:
    return {module.name: module for module in files.values() if module.is_own}


def is_generator(value: object) -> bool:
    """Returns whether `value` is a generator whose loops are followed."""
    if type(value) is not GeneratorType:
        return False
    return value.gi_code.co_filename in files and value.gi_code.co_name != "<genexpr>"
