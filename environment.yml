# What it takes to build Lockstep. tools/launch and tools/dev create this environment themselves.
channels:
  - conda-forge
  - nodefaults
dependencies:
  - bazel=7.7.1
  - gxx=14.4.0
  - sysroot_linux-64=2.28
  - patchelf=0.19.2
  - cppzmq=4.11.0
  - gflags=2.3.1
  - glog=0.7.1
  - gmock=1.17.0
  - gtest=1.17.0
  - libabseil=20260107.1
  - libhwy=1.4.0
  - libjpeg-turbo=3.2.0
  - libpng=1.6.59
  - libprotobuf=6.33.5
  - libsodium=1.0.22
  - libutf8proc=2.11.3
  - libwebp-base=1.6.0
  - libzip=1.12.1
  - nlohmann_json=3.12.0
  - onednn=3.13.4=omp*
  - zeromq=4.3.5
  - zlib=1.3.2
