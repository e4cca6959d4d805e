load("//bazel:cc.bzl", "cc_binary")

# What `./run bench` builds.
filegroup(
    name = "programs",
    testonly = True,
    srcs = [
        ":read_probe",
        ":tls_probe",
        "//tests:attach_probe",
        "//transport:throughput",
    ],
)

cc_binary(
    name = "read_probe",
    srcs = ["read_probe.cc"],
    visibility = ["//tools:__pkg__"],
    deps = [
        "@env//:absl",
        "@env//:crypto",
    ],
)

cc_binary(
    name = "tls_probe",
    srcs = ["tls_probe.cc"],
    deps = ["//transport/tcp"],
)
