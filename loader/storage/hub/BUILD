load("//bazel:cc.bzl", "cc_library", "cc_test")

cc_library(
    name = "hub",
    srcs = [
        "api.cc",
        "cache.cc",
        "catalogue.cc",
        "documents.cc",
        "hub_address.cc",
        "hub_storage.cc",
        "login.cc",
        "login.h",
        "settings.cc",
    ],
    hdrs = [
        "api.h",
        "cache.h",
        "catalogue.h",
        "documents.h",
        "hub_address.h",
        "settings.h",
    ],
    visibility = ["//loader:users"],
    deps = [
        "//base",
        "//base:json_tree",
        "//loader/cache",
        "//loader/checkpoint:scan_steps",
        "//loader/storage",
        "//loader/storage:address",
        "//loader/storage:registry",
        "//loader/storage/cloud",
        "//loader/storage/http:remote",
        "//loader/storage/local:local_storage",
        "@env//:simdjson",
    ],
    alwayslink = True,
)

cc_test(
    name = "hub_test",
    size = "small",
    srcs = ["hub_test.cc"],
    deps = [
        ":hub",
        "//base:testing",
    ],
)
