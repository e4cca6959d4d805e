package(default_visibility = [
    "//cli:__subpackages__",
    "//coordinator:__subpackages__",
])

cc_library(
    name = "load",
    srcs = [
        "admission.cc",
        "digests.cc",
        "fleet.cc",
        "load.cc",
        "model_view.cc",
    ],
    hdrs = [
        "admission.h",
        "digests.h",
        "fleet.h",
        "load.h",
        "model_view.h",
    ],
    deps = [
        "//loader/checkpoint:manifest_wire",
        "//loader/plan:spec",
        "//proto:control",
    ],
)

cc_library(
    name = "group",
    srcs = [
        "group.cc",
        "mpi_library.cc",
        "mpi_library.h",
    ],
    hdrs = ["group.h"],
    deps = ["//loader/base"],
)

cc_library(
    name = "coordinator",
    srcs = ["coordinator.cc"],
    hdrs = ["coordinator.h"],
    deps = [":load"],
)
