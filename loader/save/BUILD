load("//bazel:cc.bzl", "cc_library", "cc_test")

package(default_visibility = ["//loader:users"])

cc_library(
    name = "save",
    srcs = [
        "file_set.cc",
        "held_tensors.cc",
        "merge.cc",
        "save_plan.cc",
        "transaction.cc",
        "window_writer.cc",
    ],
    hdrs = [
        "file_set.h",
        "held_tensors.h",
        "merge.h",
        "save_plan.h",
        "transaction.h",
        "window_writer.h",
    ],
    deps = [
        "//base:json_tree",
        "//base:static_pattern",
        "//loader/cache",
        "//loader/checkpoint:scan_steps",
        "//loader/family",
        "//loader/live",
        "//loader/plan",
        "//loader/plan:spec",
        "//loader/storage:writable_folder",
        "//proto:save",
    ],
)

cc_test(
    name = "save_test",
    size = "small",
    srcs = ["transaction_test.cc"],
    deps = [
        ":save",
        "//base:testing",
        "//loader/checkpoint:scan",
        "//loader/storage/local:local_folder",
        "//loader/storage/local:local_storage",
    ],
)
