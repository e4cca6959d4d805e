load("//bazel:cc.bzl", "cc_binary")

cc_binary(
    name = "copy_probe",
    srcs = ["copy_probe.cc"],
    visibility = ["//tools:__pkg__"],
    deps = [
        "//base",
        "//loader/device:devices",
        "//loader/device:host_memory",
    ],
)
