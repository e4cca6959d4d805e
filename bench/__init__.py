"""The benchmarks. Run them with `./run bench`."""
