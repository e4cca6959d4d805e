load("//bazel:cc.bzl", "cc_library")

package(default_visibility = ["//loader/storage:__subpackages__"])

cc_library(
    name = "s3",
    srcs = [
        "aws_chain.cc",
        "aws_errors.cc",
        "aws_errors.h",
        "aws_issuers.cc",
        "aws_settings.cc",
        "aws_sso.cc",
        "aws_sso.h",
        "s3_storage.cc",
    ],
    hdrs = [
        "aws_chain.h",
        "aws_issuers.h",
        "aws_settings.h",
        "s3_client.h",
    ],
    deps = [
        "//base:encoding",
        "//base:json_tree",
        "//loader/cache",
        "//loader/storage:registry",
        "//loader/storage/cloud",
        "@env//:pugixml",
    ],
    alwayslink = True,
)

cc_library(
    name = "s3_folder",
    srcs = ["s3_folder.cc"],
    hdrs = ["s3_folder.h"],
    visibility = ["//loader:users"],
    deps = [
        ":s3",
        "//loader/storage:writable_folder",
    ],
)
