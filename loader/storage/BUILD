load("//bazel:cc.bzl", "cc_binary", "cc_library")

package(default_visibility = ["//loader:users"])

cc_library(
    name = "address",
    srcs = ["address.cc"],
    hdrs = ["address.h"],
    visibility = ["//loader:users_of_pure_stages"],
)

cc_library(
    name = "storage",
    srcs = ["published_hash.cc"],
    hdrs = [
        "cache_place.h",
        "cache_tally.h",
        "published_hash.h",
        "storage.h",
    ],
    deps = [
        ":address",
        "//base",
    ],
)

cc_library(
    name = "writable_folder",
    hdrs = ["writable_folder.h"],
    deps = ["//base"],
)

cc_library(
    name = "server_wait",
    srcs = ["server_wait.cc"],
    hdrs = ["server_wait.h"],
    deps = ["//base"],
)

cc_library(
    name = "registry",
    srcs = ["registry.cc"],
    hdrs = ["registry.h"],
    deps = [
        ":storage",
        "//loader/cache",
        "//loader/storage/local:local_storage",
    ],
)

# The drivers of all schemes, for a program that reads addresses.
cc_library(
    name = "drivers",
    deps = [
        ":registry",
        "//loader/storage/gcs",
        "//loader/storage/http:remote",
        "//loader/storage/hub",
        "//loader/storage/s3",
    ],
)

# Drivers need real servers, so tests/support/conformance.py runs it.
cc_binary(
    name = "conformance",
    testonly = True,
    srcs = ["conformance.cc"],
    visibility = ["//tests:__subpackages__"],
    deps = [
        ":drivers",
        "//base:testing",
    ],
)
