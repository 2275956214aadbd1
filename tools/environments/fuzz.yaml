# Clang, for libFuzzer. The libraries are those of cpu.yaml.
channels:
  - conda-forge
  - nodefaults
dependencies:
  - clangxx=22.1
  - compiler-rt=22.1
