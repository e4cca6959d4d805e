load("//bazel:cc.bzl", "cc_library")

package(default_visibility = [
    "//fuzz:__pkg__",
    "//job:__subpackages__",
    "//worker:__subpackages__",
])

cc_library(
    name = "faulty_storage",
    testonly = True,
    hdrs = ["faulty_storage.h"],
    deps = ["//loader/storage/local:local_storage"],
)

cc_library(
    name = "worker_fixture",
    testonly = True,
    hdrs = ["worker_fixture.h"],
    deps = [
        ":faulty_storage",
        "//loader/checkpoint:testing",
        "//worker/resident:share_server",
    ],
)
