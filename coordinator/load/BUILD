load("//bazel:cc.bzl", "cc_library")

package(default_visibility = [
    "//cli:__subpackages__",
    "//coordinator:__subpackages__",
    "//job:__subpackages__",
    "//python:__subpackages__",
])

cc_library(
    name = "load",
    srcs = [
        "digests.cc",
        "file_report.cc",
        "file_report.h",
        "load.cc",
        "load_advance.cc",
        "missing_ranks.cc",
        "model_view.cc",
        "orphans.cc",
        "recovery.cc",
        "registry.cc",
        "requests.cc",
        "scheduler.cc",
        "tracer.cc",
    ],
    hdrs = [
        "digests.h",
        "load.h",
        "missing_ranks.h",
        "model_view.h",
        "orphans.h",
        "recovery.h",
        "registry.h",
        "requests.h",
        "scheduler.h",
        "tracer.h",
    ],
    deps = [
        "//coordinator/transfer",
        "//loader/checkpoint:manifest_wire",
        "//loader/diagnosis:verdict",
        "//loader/plan:name_history",
    ],
)
