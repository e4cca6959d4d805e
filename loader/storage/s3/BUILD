load("//bazel:cc.bzl", "cc_library")

package(default_visibility = ["//loader/storage:__subpackages__"])

cc_library(
    name = "s3",
    srcs = [
        "aws_chain.cc",
        "aws_issuers.cc",
        "aws_settings.cc",
        "s3_storage.cc",
    ],
    hdrs = [
        "aws_chain.h",
        "aws_issuers.h",
        "aws_settings.h",
    ],
    deps = [
        "//base:encoding",
        "//base:json_tree",
        "//loader/storage:registry",
        "//loader/storage/cloud",
        "@env//:pugixml",
    ],
    alwayslink = True,
)
