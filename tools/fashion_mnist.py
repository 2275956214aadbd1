"""Prints a folder that holds Fashion-MNIST's four IDX files, fetching them into CACHE if need be.

usage: fashion_mnist.py CACHE

Fashion-MNIST is by Zalando Research, under the MIT licence.
"""

import gzip
import hashlib
import shutil
import subprocess
import sys
import tempfile
import urllib.request
import zlib
from pathlib import Path

DEBIAN_PACKAGE = "dataset-fashion-mnist"
DEBIAN_FOLDER = "usr/share/datasets/fashion-mnist"
UPSTREAM_URL = "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com"

# These are the hashes of the decompressed contents, since Debian compresses the files anew.
SHA256 = {
    "t10k-images-idx3-ubyte.gz": (
        "5b4141f0afbad91edebe8549f8fcffe087ea10ca49f1dbef5c9a5cd8815ce37b"
    ),
    "t10k-labels-idx1-ubyte.gz": (
        "0402a96d92fd2663957122ceb108a494c5af83dab82d92729df917d7dec38c34"
    ),
    "train-images-idx3-ubyte.gz": (
        "c59f468a2f672dc815687fe0f83887768d799fd8a3f3276145d20f83aa44d888"
    ),
    "train-labels-idx1-ubyte.gz": (
        "bad3541b69d912435c50bb6ba87bec294ff4f6a2e1246121d8633921760443d9"
    ),
}


def has_valid_files(folder: Path) -> bool:
    try:
        return all(
            hashlib.sha256(gzip.decompress((folder / name).read_bytes())).hexdigest() == expected
            for name, expected in SHA256.items()
        )
    except (OSError, EOFError, zlib.error):
        return False


def unpack_debian_package(scratch: Path) -> Path:
    """Unpacks without root. apt's lists are fetched into `scratch`, as a bare machine has none."""
    (scratch / "lists/partial").mkdir(parents=True)
    apt = ["apt-get", "-qq", "-o", f"Dir::State::lists={scratch}/lists"]
    apt += ["-o", f"Dir::Cache={scratch}"]
    # One unreachable source fails the update, though the package may be in another.
    subprocess.run([*apt, "update"], capture_output=True, check=False)
    subprocess.run([*apt, "download", DEBIAN_PACKAGE], cwd=scratch, capture_output=True, check=True)
    for package in scratch.glob("*.deb"):
        subprocess.run(["dpkg-deb", "--extract", package, scratch], capture_output=True, check=True)
    return scratch / DEBIAN_FOLDER


def download_from_upstream(scratch: Path) -> Path:
    for name in SHA256:
        with urllib.request.urlopen(f"{UPSTREAM_URL}/{name}", timeout=60) as response:
            (scratch / name).write_bytes(response.read())
    return scratch


def find(cache: Path) -> Path:
    for folder in (Path("/", DEBIAN_FOLDER), cache):
        if has_valid_files(folder):
            return folder
    print(f"dev: fetching Fashion-MNIST into {cache}", file=sys.stderr)
    cache.mkdir(parents=True, exist_ok=True)
    failures = []
    sources = {"Debian's package": unpack_debian_package, UPSTREAM_URL: download_from_upstream}
    for source, fetch in sources.items():
        with tempfile.TemporaryDirectory(dir=cache) as scratch:
            try:
                folder = fetch(Path(scratch))
            except (OSError, subprocess.CalledProcessError) as error:
                failures.append(f"{source}: {error}")
                continue
            if has_valid_files(folder):
                for name in SHA256:
                    shutil.move(folder / name, cache / name)
                return cache
            failures.append(f"{source}: wrong checksum")
    sys.exit(f"dev: cannot get Fashion-MNIST ({'; '.join(failures)}); put its files in {cache}")


if __name__ == "__main__":
    print(find(Path(sys.argv[1]).absolute()))
