# For the mounts of bench/rig. It is apart from environment.yml because nothing is built with it.
channels: [conda-forge]
dependencies:
  # With 3.18.2, a statx that asks for the birth time never returns.
  - libfuse3=3.17
