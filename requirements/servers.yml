# The S3 server and the web server that the tests and the benchmark start. Nothing is built with them.
channels: [conda-forge]
dependencies:
  - minio-server
  - nginx
