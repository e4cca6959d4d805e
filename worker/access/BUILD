load("//bazel:cc.bzl", "cc_library", "cc_test")

package(default_visibility = [
    "//cli:__subpackages__",
    "//job:__subpackages__",
    "//python:__subpackages__",
    "//worker:__subpackages__",
])

cc_library(
    name = "access",
    srcs = [
        "allowed_addresses.cc",
        "allowed_storage.cc",
    ],
    hdrs = [
        "allowed_addresses.h",
        "allowed_storage.h",
    ],
    deps = [
        "//loader/checkpoint:manifest",
        "//loader/storage",
        "//loader/storage/http:remote",
    ],
)

cc_test(
    name = "access_test",
    size = "small",
    srcs = ["allowed_storage_test.cc"],
    tags = ["concurrent"],
    deps = [
        ":access",
        "//loader/checkpoint:scan",
        "//loader/checkpoint:testing",
        "//loader/storage/local:local_storage",
    ],
)
