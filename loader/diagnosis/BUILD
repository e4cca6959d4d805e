load("//bazel:cc.bzl", "cc_library", "cc_test")

cc_library(
    name = "recorder",
    srcs = [
        "recorder.cc",
        "sleep_gauge.cc",
        "span_log.cc",
    ],
    hdrs = [
        "recorder.h",
        "sleep_gauge.h",
        "span_log.h",
    ],
    visibility = ["//loader:users"],
    deps = [
        "//base",
        "//proto:exchange",
    ],
)

cc_library(
    name = "verdict",
    srcs = ["verdict.cc"],
    hdrs = ["verdict.h"],
    visibility = ["//loader:users_of_pure_stages"],
    deps = [
        "//base",
        "//proto:exchange",
    ],
)

cc_test(
    name = "diagnosis_test",
    size = "small",
    srcs = [
        "span_log_test.cc",
        "verdict_test.cc",
    ],
    deps = [
        ":recorder",
        ":verdict",
        "//base:testing",
    ],
)
