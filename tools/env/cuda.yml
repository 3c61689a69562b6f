# A CUDA toolkit with cuDNN, for building the GPU back end where the system has none. CI uses it.
channels:
  - conda-forge
  - nodefaults
dependencies:
  - cuda-version=13.0
  - cuda-cudart-dev
  - cuda-cudart-static
  - cuda-nvcc-impl
  - cuda-nvcc-tools
  - libcublas-dev
  - libcudnn-dev=9
