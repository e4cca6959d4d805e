load("//bazel:cc.bzl", "cc_library", "cc_library_for_avx2")
load("//loader/device/stand_in:test.bzl", "stand_in_cc_test")

package(default_visibility = [
    "//bench/fleet:__pkg__",
    "//fuzz:__pkg__",
    "//worker:__subpackages__",
])

cc_library(
    name = "exchange",
    srcs = [
        "block_ledger.cc",
        "checksum.cc",
        "chunk_header.cc",
        "chunk_sender.cc",
        "exchange.cc",
        "inbox.cc",
        "outbox.cc",
        "payload.cc",
        "putter.cc",
        "read_schedule.cc",
        "readers.cc",
        "rebuilder.cc",
        "relay_queue.cc",
        "resident_source.cc",
        "slots.cc",
        "storage_source.cc",
        "whole_files.h",
    ],
    hdrs = [
        "block_ledger.h",
        "block_source.h",
        "checksum.h",
        "chunk_header.h",
        "chunk_sender.h",
        "exchange.h",
        "inbox.h",
        "outbox.h",
        "overflows.h",
        "payload.h",
        "putter.h",
        "read_schedule.h",
        "readers.h",
        "rebuilder.h",
        "relay_queue.h",
        "resident_source.h",
        "slots.h",
        "storage_source.h",
    ],
    deps = [
        ":checksum_avx2",
        "//loader/pipeline",
        "//loader/plan:exchange",
        "//proto:control",
        "//transport",
        "@env//:xxhash",
    ],
)

cc_library_for_avx2(
    name = "checksum_avx2",
    srcs = ["checksum_avx2.cc"],
    hdrs = ["checksum_avx2.h"],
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
