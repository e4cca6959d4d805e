load("//bazel:cc.bzl", "cc_library", "cc_test")

# Apart from the server, so that the Python package needs no Prometheus.
cc_library(
    name = "monitor",
    hdrs = [
        "device_use.h",
        "log_subject.h",
        "monitor.h",
    ],
    visibility = [
        "//cli:__pkg__",
        "//coordinator:__subpackages__",
        "//job:__subpackages__",
        "//worker/link:__pkg__",
    ],
    deps = [
        "//base",
        "//proto:control",
    ],
)

cc_library(
    name = "server",
    srcs = [
        "coordinator_metrics.cc",
        "coordinator_metrics.h",
        "exposition.cc",
        "exposition.h",
        "page_server.cc",
        "page_server.h",
        "start_monitor.cc",
        "worker_metrics.cc",
        "worker_metrics.h",
    ],
    hdrs = ["start_monitor.h"],
    visibility = ["//cli:__pkg__"],
    deps = [
        ":monitor",
        "//transport/grpc:endpoint",
        "@env//:prometheus",
    ],
)

cc_test(
    name = "monitor_test",
    size = "small",
    srcs = ["monitor_test.cc"],
    tags = ["concurrent"],
    deps = [
        ":server",
        "//base:testing",
    ],
)
