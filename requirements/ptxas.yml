# NVIDIA's assembler, with which a test checks the PTX of the GPU kernel. Nothing is built with it.
channels: [conda-forge]
dependencies:
  - cuda-nvcc-tools=12.9
