# Real MXNet, for the tests of its file formats. It needs an old NumPy, and so an environment of its own.
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.11
  - numpy=1.23.5
  - libgfortran5
  - pip
  - pip:
      - mxnet==1.9.1
