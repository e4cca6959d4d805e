# The oldest Python that the package supports, for the tests that install it.
channels: [conda-forge]
dependencies:
  - python=3.10
