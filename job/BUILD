load("//bazel:cc.bzl", "cc_library")

package(default_visibility = [
    "//cli:__subpackages__",
    "//job:__subpackages__",
    "//python:__subpackages__",
])

cc_library(
    name = "job",
    srcs = [
        "job.cc",
        "local_job.cc",
        "resume.cc",
        "worker_runtime.cc",
    ],
    hdrs = [
        "channel.h",
        "job.h",
        "local_job.h",
        "resume.h",
        "worker_runtime.h",
    ],
    deps = [
        "//coordinator",
        "//worker",
    ],
)
