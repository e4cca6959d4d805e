package(default_visibility = [
    "//cli:__subpackages__",
    "//coordinator:__subpackages__",
])

cc_library(
    name = "coordinator",
    srcs = [
        "admission.cc",
        "coordinator.cc",
        "digests.cc",
        "fleet.cc",
        "listing.cc",
        "load.cc",
        "membership.cc",
        "membership.h",
        "model_view.cc",
        "recovery.cc",
        "recovery.h",
        "registry.cc",
        "requests.cc",
        "scheduler.cc",
    ],
    hdrs = [
        "admission.h",
        "coordinator.h",
        "digests.h",
        "fleet.h",
        "listing.h",
        "load.h",
        "model_view.h",
        "registry.h",
        "requests.h",
        "scheduler.h",
    ],
    deps = [
        "//loader/checkpoint:manifest_wire",
        "//loader/plan:spec",
        "//proto:control",
        "//proto:coordinator",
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
