# The compiler, the libraries and the linters. `./run` installs them; Bazel downloads nothing.
channels: [conda-forge]
dependencies:
  # Build. Bazel 7 is the last release that reads WORKSPACE by default.
  - bazel=7.7.1
  - gxx_linux-64=14.4
  - sysroot_linux-64=2.28
  - clang-22 # Compiles the cast kernel to PTX.
  - patchelf
  - python=3.12
  - uv
  # Libraries.
  - libgrpc=1.78.1
  - libprotobuf=6.33.5
  - libabseil=20260107.1
  - re2
  - openssl=3
  - libcurl=8.23
  - pugixml=1
  - prometheus-cpp=1.3
  - openmpi=5.0.10
  - liburing=2.14
  - simdjson=4.6.11
  - simdutf=8
  - xxhash=0.8.3
  - isa-l=2.32
  - zstd=1.5
  - cli11=2.7
  - cuda-version=13.0
  - cuda-cudart-dev
  - cuda-driver-dev
  # Tests.
  - gtest=1.17
  - gmock=1.17
  - grpcurl=1.9
  # Linters.
  - clang-tools=22
  - buildifier=8.5
  - shellcheck=0.11
