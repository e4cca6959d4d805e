load("//bazel:cc.bzl", "cc_library")

cc_library(
    name = "save",
    srcs = [
        "save_job.cc",
        "save_leader.cc",
    ],
    hdrs = [
        "save_job.h",
        "save_leader.h",
    ],
    visibility = ["//python:__subpackages__"],
    deps = [
        "//job/grpc",
        "//loader/save",
        "//loader/storage:registry",
        "//loader/storage/local:local_folder",
        "//loader/storage/s3:s3_folder",
    ],
)
