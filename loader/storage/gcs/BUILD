load("//bazel:cc.bzl", "cc_library")

package(default_visibility = ["//loader/storage:__subpackages__"])

cc_library(
    name = "gcs",
    srcs = [
        "gcs_storage.cc",
        "google_credentials.cc",
    ],
    hdrs = ["google_credentials.h"],
    deps = [
        "//base:json_tree",
        "//loader/storage:registry",
        "//loader/storage/cloud",
    ],
    alwayslink = True,
)
