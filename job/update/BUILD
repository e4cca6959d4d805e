load("//bazel:cc.bzl", "cc_library", "cc_test")

cc_library(
    name = "update",
    srcs = [
        "delta.cc",
        "directory.cc",
        "mirror.cc",
        "published_source.cc",
        "publisher.cc",
        "pulls.cc",
        "relay_table.cc",
        "slices.cc",
        "snapshots.cc",
        "subscriber.cc",
        "wire.cc",
    ],
    hdrs = [
        "delta.h",
        "directory.h",
        "mirror.h",
        "published_source.h",
        "publisher.h",
        "pulls.h",
        "relay_table.h",
        "slices.h",
        "snapshots.h",
        "subscriber.h",
        "wire.h",
    ],
    visibility = [
        "//cli:__pkg__",
        "//python:__subpackages__",
    ],
    deps = [
        "//job/grpc",
        "//loader/save",
        "//proto:update",
        "//transport/tcp",
    ],
)

cc_test(
    name = "update_test",
    size = "small",
    srcs = [
        "relay_table_test.cc",
        "update_test.cc",
    ],
    tags = ["concurrent"],
    deps = [
        ":update",
        "//base:testing",
    ],
)
