# What the end-to-end tests and the benchmarks need. Lockstep itself needs no Python.
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.12
  - huggingface_hub=1.32.0
  - mypy=1.20.0
  - numpy=2.5.4
  - pillow=12.3.0
  - psutil=7
  - pytest=9.1.1
  - pytorch-cpu=2.10.0
  - safetensors=0.8.0
  - setuptools=80  # TensorBoard imports pkg_resources, which later versions lack.
  - tensorboard=2.20.0
