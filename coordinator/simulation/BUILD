cc_library(
    name = "simulation",
    testonly = True,
    srcs = [
        "chaos.cc",
        "cluster.cc",
        "model_worker.cc",
    ],
    hdrs = [
        "chaos.h",
        "cluster.h",
        "model_worker.h",
    ],
    deps = [
        "//coordinator",
        "//loader/layout:testing",
    ],
)

cc_test(
    name = "coordinator_test",
    size = "small",
    srcs = ["coordinator_test.cc"],
    deps = [
        ":simulation",
        "//loader/base:testing",
    ],
)
