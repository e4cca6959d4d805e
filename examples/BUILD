load("//bazel:cc.bzl", "cc_binary")

cc_binary(
    name = "attach",
    srcs = ["attach.cc"],
    visibility = ["//tests:__pkg__"],
    deps = [
        "//base",
        "//worker/client",
    ],
)
