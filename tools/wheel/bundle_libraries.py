"""Makes a wheel's files independent of the machine that built them, but for PyTorch and the system.

usage: bundle_libraries.py PACKAGE SCRIPTS TORCH

It copies the libraries that those files need into PACKAGE/lib, under names that nothing else has.
`auditwheel repair` does that much too, but is not enough, for two reasons:

- It renames files, and not symbols. libtorch exports the symbols of an old Protobuf, and any other
  package may bring its own gRPC or Abseil into the process, so ours must have other names.
- It cannot lower the version of libstdc++ that a library needs. conda-forge's libraries need a
  newer one than many systems have, so `use_additions` binds them to libstdcxx_additions.cc.

patchelf makes every change but one, which `use_additions` explains. The tests of the packages run
`auditwheel show` on the result.
"""

import json
import re
import shutil
import struct
import subprocess
import sys
import tempfile
from pathlib import Path

SUFFIX = "_lockstep"
ADDITIONS = "liblockstep_additions.so"
# The libstdc++ of GCC 11 lacks these symbol versions.
NEWER_VERSIONS = ("GLIBCXX_3.4.30", "GLIBCXX_3.4.31", "GLIBCXX_3.4.32", "CXXABI_1.3.15")
# Every Linux system has these libraries, so they are not bundled.
SYSTEM_LIBRARIES = re.compile(r"ld-linux|lib(c|m|dl|rt|pthread|resolv|gcc_s|stdc\+\+)\.so")
# These are mangled names. Inline functions of these namespaces are compiled into our own files too.
PRIVATE_NAMESPACES = re.compile(r"6google8protobuf|4absl|4grpc")
# The symbols of the C++ library and of the linker are meant to be shared, so they keep their names.
SHARED_SYMBOLS = re.compile(
    r"_Z(T[ISV]|GVZ?|Z)?N?K?(S[tsaiod]|9__gnu_cxx)|_(init|fini|end|edata|_bss_start)$"
)


def output(*command: object) -> str:
    return subprocess.check_output(list(map(str, command)), text=True)


def needed(file: Path) -> dict[str, Path | None]:
    """Returns the libraries that the file names directly, and where the loader finds each."""
    found = dict(re.findall(r"(\S+) => (/.*) \(0x", output("ldd", file)))
    names = output("patchelf", "--print-needed", file).split()
    return {name: Path(found[name]).resolve() if name in found else None for name in names}


def defined(file: Path) -> set[str]:
    lines = output("nm", "--dynamic", "--defined-only", file).splitlines()
    return {line.split()[2].partition("@")[0] for line in lines if line.split()[1] != "A"}


def private_name(name: str) -> str:
    return name.replace(".so", f"{SUFFIX}.so", 1)


def use_additions(file: Path, additions: set[str]) -> None:
    """Drops each version of libstdc++ that the file needs only for symbols among `additions`."""
    by_version: dict[str, set[str]] = {}
    for symbol, version in re.findall(
        r"(\S+)@(\S+)", output("nm", "--dynamic", "--undefined-only", file)
    ):
        by_version.setdefault(version, set()).add(symbol)
    for version in NEWER_VERSIONS:
        if version not in by_version or not by_version[version] <= additions:
            continue
        for symbol in by_version[version]:
            output("patchelf", "--clear-symbol-version", symbol, file)
        if ADDITIONS not in output("patchelf", "--print-needed", file).split():
            output("patchelf", "--add-needed", ADDITIONS, file)
        # patchelf cannot remove the version's entry in .gnu.version_r, which the loader would still
        # check. So the entry is overwritten with the hash and the name of the oldest version.
        table = output("readelf", "--version-info", "--wide", file).partition("Version needs")[2]
        start = int(re.findall(r"Offset: (\w+)", table)[0], 16)
        entries = {
            name: start + int(at, 16) for at, name in re.findall(r"(\w+): +Name: (\S+)", table)
        }
        if version in entries:
            data = bytearray(file.read_bytes())
            oldest = entries.get("GLIBCXX_3.4") or entries["CXXABI_1.3"]
            name_hash, _, name = struct.unpack_from("III", data, oldest)
            _, flags_and_index = struct.unpack_from("II", data, entries[version])
            struct.pack_into("III", data, entries[version], name_hash, flags_and_index, name)
            file.write_bytes(data)


def copy_licences(libraries: set[Path], target: Path) -> None:
    """Copies the licences of the libraries that came from conda, out of its package cache."""
    for prefix in {library.parents[1] for library in libraries}:
        for path in prefix.glob("conda-meta/*.json"):
            record = json.loads(path.read_text())
            if libraries.isdisjoint(prefix / file for file in record["files"]):
                continue
            texts = Path(record["extracted_package_dir"], "info/licenses")
            if texts.is_dir():
                shutil.copytree(texts, target / record["name"])
            else:
                print(f"the licence of {record['name']} is not in {texts}", file=sys.stderr)


def is_elf(file: Path) -> bool:
    if not file.is_file():
        return False
    with file.open("rb") as stream:
        return stream.read(4) == b"\x7fELF"


def bundle(package: Path, scripts: Path, torch: Path) -> None:
    own = [file for file in (*scripts.iterdir(), *package.rglob("*")) if is_elf(file)]
    sources = {file: file for file in own}
    renamed: dict[Path, list[str]] = {}
    queue = list(own)
    while queue:
        file = queue.pop()
        renamed[file] = []
        for name, source in needed(sources[file]).items():
            if SYSTEM_LIBRARIES.match(name) or package / "lib" / name in own:
                continue
            # `import torch` loads these, and the trainer's launcher says where they are.
            if (torch / "lib" / name).exists():
                continue
            if source is None:
                sys.exit(f"{file.name} needs {name}, which cannot be found")
            renamed[file].append(name)
            if (copy := package / "lib" / private_name(name)) not in sources:
                sources[shutil.copyfile(source, copy)] = source
                queue.append(copy)

    copy_licences(set(sources.values()) - set(own), package / "lib/licences")

    additions = defined(package / "lib" / ADDITIONS)
    symbols: set[str] = set()
    for file in sources:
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
            search_path = (
                [path for path in rpath if path.startswith("$ORIGIN")]
                if file in own
                else ["$ORIGIN"]
            )
            replacements = [
                word for name in names for word in ("--replace-needed", name, private_name(name))
            ]
            use_additions(file, additions)
            output("patchelf", "--rename-dynamic-symbols", table.name, file)
            output("patchelf", *replacements, file)
            # Unlike a RUNPATH, an RPATH comes before LD_LIBRARY_PATH.
            output("patchelf", "--force-rpath", "--set-rpath", ":".join(search_path), file)
            if file not in own:
                output("patchelf", "--set-soname", file.name, file)


if __name__ == "__main__":
    bundle(*(Path(argument).resolve() for argument in sys.argv[1:]))
