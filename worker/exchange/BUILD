load("//bazel:cc.bzl", "cc_library")
load("//loader/device/stand_in:test.bzl", "stand_in_cc_test")

package(default_visibility = [
    "//fuzz:__pkg__",
    "//worker:__subpackages__",
])

cc_library(
    name = "exchange",
    srcs = [
        "agenda.cc",
        "envelope.cc",
        "exchange.cc",
        "inbox.cc",
        "outbox.cc",
        "payload.cc",
        "readers.cc",
        "rebuilder.cc",
        "resident_source.cc",
        "slots.cc",
        "storage_source.cc",
    ],
    hdrs = [
        "agenda.h",
        "block_source.h",
        "envelope.h",
        "exchange.h",
        "inbox.h",
        "outbox.h",
        "overflows.h",
        "payload.h",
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
        "//worker/transport",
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
        "//worker:faulty_storage",
        "//worker/transport:fake_transport",
    ],
)
