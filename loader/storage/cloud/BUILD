load("//bazel:cc.bzl", "cc_library", "cc_test")

package(default_visibility = ["//loader/storage:__subpackages__"])

# What the drivers of S3 and GCS share.
cc_library(
    name = "cloud",
    srcs = [
        "bucket_store.cc",
        "issuers.cc",
        "jwt.cc",
        "program_output.cc",
    ],
    hdrs = [
        "bucket_store.h",
        "issuers.h",
        "jwt.h",
        "program_output.h",
        "renewing.h",
    ],
    implementation_deps = [
        "//base:fork_lock",
        "//base:json_tree",
        "//base:static_pattern",
    ],
    deps = [
        "//loader/checkpoint:manifest",
        "//loader/storage/http:remote",
        "@env//:crypto",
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
        "//base:testing",
        "//loader/storage/gcs",
        "//loader/storage/s3",
    ],
)
