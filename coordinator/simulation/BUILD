load("//bazel:cc.bzl", "cc_library", "cc_test")

cc_library(
    name = "simulation",
    testonly = True,
    srcs = [
        "chaos.cc",
        "cluster.cc",
        "fault_injector.cc",
        "fault_injector.h",
        "model_sender.cc",
        "model_worker.cc",
        "model_worker_exchange.cc",
        "model_world.cc",
    ],
    hdrs = [
        "chaos.h",
        "cluster.h",
        "model_sender.h",
        "model_worker.h",
        "model_world.h",
    ],
    deps = [
        "//coordinator",
        "//loader/plan:name_history",
        "//loader/plan:record",
    ],
)

cc_test(
    name = "coordinator_test",
    size = "small",
    srcs = [
        "coordinator_test.cc",
        "exchange_test.cc",
        "fixture.h",
        "missing_rank_test.cc",
        "naming_test.cc",
    ],
    deps = [
        ":simulation",
        "//base:testing",
    ],
)
