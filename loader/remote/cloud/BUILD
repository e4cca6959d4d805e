load("//bazel:cc.bzl", "cc_library", "cc_test")

cc_library(
    name = "parts",
    srcs = [
        "aws_chain.cc",
        "aws_issuers.cc",
        "aws_settings.cc",
        "bucket_store.cc",
        "google_credentials.cc",
        "issuers.cc",
        "jwt.cc",
        "jwt.h",
        "program_output.cc",
    ],
    hdrs = [
        "aws_chain.h",
        "aws_issuers.h",
        "aws_settings.h",
        "bucket_store.h",
        "google_credentials.h",
        "issuers.h",
        "program_output.h",
        "renewing.h",
    ],
    implementation_deps = [
        "//loader/base:fork_lock",
        "//loader/base:static_pattern",
    ],
    deps = [
        "//loader/base",
        "//loader/checkpoint:manifest",
        "//loader/family:json_tree",
        "//loader/remote",
        "@env//:crypto",
        "@env//:pugixml",
        "@env//:re2",
    ],
)

cc_library(
    name = "cloud",
    srcs = [
        "gcs_storage.cc",
        "s3_storage.cc",
    ],
    visibility = ["//loader:users"],
    deps = [
        ":parts",
        "//loader/base",
        "//loader/checkpoint:manifest",
        "//loader/family:json_tree",
        "//loader/remote",
        "@env//:pugixml",
    ],
)

cc_test(
    name = "cloud_test",
    size = "small",
    srcs = [
        "renewing_test.cc",
        "settings_test.cc",
    ],
    deps = [
        ":parts",
        "//loader/base:testing",
    ],
)
