load("//bazel:cc.bzl", "cc_library")
load("//loader/device/stand_in:test.bzl", "stand_in_cc_test")

package(default_visibility = [
    "//fuzz:__pkg__",
    "//worker:__subpackages__",
])

cc_library(
    name = "exchange",
    srcs = [
        "chunk_header.cc",
        "exchange.cc",
        "inbox.cc",
        "outbox.cc",
        "payload.cc",
        "read_schedule.cc",
        "readers.cc",
        "rebuilder.cc",
        "resident_source.cc",
        "slots.cc",
        "storage_source.cc",
    ],
    hdrs = [
        "block_source.h",
        "chunk_header.h",
        "exchange.h",
        "inbox.h",
        "outbox.h",
        "overflows.h",
        "payload.h",
        "read_schedule.h",
        "readers.h",
        "rebuilder.h",
        "resident_source.h",
        "slots.h",
        "storage_source.h",
    ],
    deps = [
        "//loader/pipeline",
        "//loader/plan:exchange",
        "//proto:exchange",
        "//transport",
    ],
)

stand_in_cc_test(
    name = "exchange_test",
    srcs = [
        "exchange_fixture.h",
        "exchange_test.cc",
    ],
    tags = ["concurrent"],
    deps = [
        ":exchange",
        "//loader/device:devices",
        "//loader/layout:rules",
        "//loader/layout:testing",
        "//transport/testing:fake_transport",
        "//worker/testing:faulty_storage",
    ],
)
