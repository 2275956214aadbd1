"""Makes a wheel's files independent of the machine that built them, in all but PyTorch and glibc.

usage: bundle_libraries.py PACKAGE SCRIPTS SITE_PACKAGES

It copies the libraries that they need into PACKAGE/lib, under names that nothing else has. Their
symbols are renamed too, which auditwheel does not do: libtorch exports an old Protobuf's, and any
other package may bring its own gRPC or Abseil into the process.
"""

import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

SUFFIX = "_lockstep"
OF_EVERY_SYSTEM = re.compile(r"ld-linux|lib(c|m|dl|rt|pthread|resolv|gcc_s)\.so")
# Inline functions of these are also compiled into our own files.
PRIVATE_NAMESPACES = re.compile(r"6google8protobuf|4absl|4grpc")
# Those of the C++ library and of the linker are meant to be shared.
SHARED_SYMBOLS = re.compile(
    r"_Z(T[ISV]|GVZ?|Z)?N?K?(S[tsaiod]|9__gnu_cxx)|_(init|fini|end|edata|_bss_start)$"
)


def output(*command: object) -> str:
    return subprocess.check_output(list(map(str, command)), text=True)


def needed(file: Path) -> dict[str, Path | None]:
    """The libraries that it names, and where each is found now."""
    found = dict(re.findall(r"(\S+) => (/.*) \(0x", output("ldd", file)))
    names = output("patchelf", "--print-needed", file).split()
    return {name: Path(found[name]).resolve() if name in found else None for name in names}


def defined(file: Path) -> set[str]:
    lines = output("nm", "--dynamic", "--defined-only", file).splitlines()
    return {line.split()[2].partition("@")[0] for line in lines if line.split()[1] != "A"}


def private_name(name: str) -> str:
    return name.replace(".so", f"{SUFFIX}.so", 1)


def bundle(package: Path, scripts: Path, site_packages: Path) -> None:
    own = [*scripts.iterdir(), *package.rglob("*.so")]
    sources = {file: file for file in own}
    renamed: dict[Path, list[str]] = {}
    torch_folders: set[Path] = set()
    queue = list(own)
    while queue:
        file = queue.pop()
        renamed[file] = []
        for name, source in needed(sources[file]).items():
            if OF_EVERY_SYSTEM.match(name) or package / "lib" / name in own:
                continue
            if source is None:
                sys.exit(f"{file.name} needs {name}, which cannot be found")
            if source.is_relative_to(site_packages):
                torch_folders.add(source.parent.relative_to(site_packages))
                continue
            renamed[file].append(name)
            if (copy := package / "lib" / private_name(name)) not in sources:
                sources[shutil.copyfile(source, copy)] = source
                queue.append(copy)

    symbols: set[str] = set()
    for file in sources:
        # It only adds what the system's own lacks, so the two must share their symbols.
        if file.name.startswith("libstdc++"):
            continue
        symbols |= {
            symbol
            for symbol in defined(file)
            if PRIVATE_NAMESPACES.search(symbol)
            or (file not in own and not SHARED_SYMBOLS.match(symbol))
        }

    with tempfile.NamedTemporaryFile("w") as table:
        table.writelines(f"{symbol} {symbol}{SUFFIX}\n" for symbol in symbols)
        table.flush()
        for file, names in renamed.items():
            rpath = output("patchelf", "--print-rpath", file).strip().split(":")
            homes = (
                [path for path in rpath if path.startswith("$ORIGIN")]
                if file in own
                else ["$ORIGIN"]
            )
            homes += [
                f"{home}/../../{folder}" for home in homes for folder in sorted(torch_folders)
            ]
            replacements = [
                word for name in names for word in ("--replace-needed", name, private_name(name))
            ]
            output("patchelf", "--rename-dynamic-symbols", table.name, file)
            output("patchelf", *replacements, file)
            # Unlike a RUNPATH, an RPATH comes before LD_LIBRARY_PATH.
            output("patchelf", "--force-rpath", "--set-rpath", ":".join(homes), file)
            if file not in own:
                output("patchelf", "--set-soname", file.name, file)


if __name__ == "__main__":
    bundle(*(Path(argument).resolve() for argument in sys.argv[1:]))
