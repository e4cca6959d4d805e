load("//bazel:cc.bzl", "cc_library")

package(default_visibility = ["//coordinator:__subpackages__"])

cc_library(
    name = "transfer",
    srcs = [
        "block_runs.cc",
        "file_proofs.cc",
        "rate_watch.cc",
        "relay_watch.cc",
        "repairs.cc",
        "source_peers.cc",
        "source_peers.h",
        "source_selector.cc",
        "task_board.cc",
        "transfer_scheduler.cc",
        "work_stealing.cc",
        "work_stealing.h",
    ],
    hdrs = [
        "block_runs.h",
        "file_proofs.h",
        "rate_watch.h",
        "relay_watch.h",
        "repairs.h",
        "source_selector.h",
        "task_board.h",
        "transfer_scheduler.h",
    ],
    deps = [
        "//coordinator:timeouts",
        "//coordinator/membership",
        "//loader/plan:record",
        "//loader/plan:strategy",
    ],
)
