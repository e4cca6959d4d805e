load("//bazel:cc.bzl", "cc_test")

cc_test(
    name = "engine_test",
    size = "small",
    srcs = [
        "engine_test.cc",
        "range_server.h",
    ],
    tags = ["concurrent"],
    deps = [
        "//base:testing",
        "//loader/storage/http:remote",
        "@env//:re2",
    ],
)
