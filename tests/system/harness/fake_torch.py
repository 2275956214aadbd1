"""As much of a PyTorch as Lockstep reads to tell which it is."""


def fake_torch(site_packages, version, cuda=None):
    folder = site_packages / "torch"
    (folder / "lib").mkdir(parents=True)
    (folder / "__init__.py").touch()
    (folder / "lib/libtorch_cpu.so").touch()
    (folder / "version.py").write_text(f"__version__ = {version!r}\ncuda = {cuda!r}\n")
    return folder
