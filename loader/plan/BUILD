load("//bazel:cc.bzl", "cc_library", "cc_test")

package(default_visibility = ["//loader:users_of_pure_stages"])

cc_library(
    name = "plan",
    srcs = [
        "block_stream.cc",
        "fills.cc",
        "host_plan.cc",
        "placement.cc",
        "plan.cc",
        "read_volume.cc",
        "read_volume.h",
        "strided_copy.cc",
        "wanted_ranges.cc",
    ],
    hdrs = [
        "block_stream.h",
        "fills.h",
        "host_plan.h",
        "placement.h",
        "plan.h",
        "strided_copy.h",
        "wanted_ranges.h",
    ],
    deps = [
        "//base",
        "//loader/checkpoint:manifest",
        "//loader/device:device_kind",
        "//loader/layout:sharding",
    ],
)

cc_test(
    name = "plan_test",
    size = "small",
    srcs = ["plan_test.cc"],
    deps = [
        ":plan",
        "//base:testing",
        "//loader/layout:rules",
        "//loader/layout:testing",
    ],
)

cc_library(
    name = "exchange",
    srcs = [
        "chunks.cc",
        "exchange_plan.cc",
        "read_assignments.cc",
        "relays.cc",
        "replicas.cc",
        "source_map.cc",
        "wants.cc",
    ],
    hdrs = [
        "chunks.h",
        "exchange_plan.h",
        "read_assignments.h",
        "relays.h",
        "replicas.h",
        "source_map.h",
        "wants.h",
    ],
    deps = [
        ":plan",
        "//proto:exchange",
    ],
)

cc_test(
    name = "exchange_test",
    size = "small",
    srcs = [
        "exchange_test.cc",
        "relays_test.cc",
    ],
    deps = [
        ":exchange",
        "//base:testing",
        "//loader/layout:rules",
        "//loader/layout:testing",
    ],
)

cc_library(
    name = "name_history",
    srcs = ["name_history.cc"],
    hdrs = ["name_history.h"],
    deps = [
        "//proto:control",
        "@env//:xxhash",
    ],
)

cc_library(
    name = "record",
    srcs = ["record.cc"],
    hdrs = ["record.h"],
    deps = [
        ":exchange",
        ":spec",
        "//loader/layout:boxes",
        "//proto:control",
    ],
)

cc_library(
    name = "strategy",
    srcs = ["strategy.cc"],
    hdrs = ["strategy.h"],
    deps = [
        ":exchange",
        ":spec",
        "//proto:exchange",
    ],
)

cc_library(
    name = "spec",
    srcs = ["spec.cc"],
    hdrs = ["spec.h"],
    deps = [
        ":plan",
        "//loader/layout:rules",
        "//loader/layout:select",
        "//loader/storage:address",
        "//proto:load",
    ],
)

cc_test(
    name = "strategy_test",
    size = "small",
    srcs = ["strategy_test.cc"],
    deps = [
        ":strategy",
        "//base:testing",
        "//loader/layout:testing",
    ],
)
