"""The GPU benchmark, which the GPU kit runs."""
