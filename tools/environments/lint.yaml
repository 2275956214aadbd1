# The linters, kept apart so that their LLVM constrains neither toolchain.
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.13
  - clang-tools=22.1
  - clang=22.1
  - buf=1.66
  - ruff=0.16
  - mypy=1.20
  - shellcheck=0.11
