# Formatters and linters, and the compiler that has libFuzzer.
channels:
  - conda-forge
  - nodefaults
dependencies:
  - buildifier=8.5.1
  - clang-tools=22.1.0
  - clangxx=23.1.3
  - compiler-rt=23.1.3
  - ruff=0.16.9
  - shellcheck=0.11.0
