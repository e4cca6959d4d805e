# Header-only libraries. They are apart from environment.yml, any change to which rebuilds everything.
channels: [conda-forge]
dependencies:
  - dlpack=1
