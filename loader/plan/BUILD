package(default_visibility = ["//loader:users_of_pure_stages"])

cc_library(
    name = "plan",
    srcs = [
        "block_stream.cc",
        "host_plan.cc",
        "placement.cc",
        "plan.cc",
        "strided_copy.cc",
        "wanted_ranges.cc",
    ],
    hdrs = [
        "block_stream.h",
        "host_plan.h",
        "placement.h",
        "plan.h",
        "strided_copy.h",
        "wanted_ranges.h",
    ],
    deps = [
        "//loader/base",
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
        "//loader/base:testing",
        "//loader/layout:rules",
        "//loader/layout:testing",
    ],
)

cc_library(
    name = "spec",
    srcs = ["spec.cc"],
    hdrs = ["spec.h"],
    deps = [
        ":plan",
        "//loader/layout:rules",
        "//proto:load",
    ],
)
