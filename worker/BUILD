package(default_visibility = [
    "//cli:__subpackages__",
    "//tests:__subpackages__",
])

cc_library(
    name = "worker",
    srcs = [
        "holding.cc",
        "part.cc",
        "part.h",
        "worker.cc",
    ],
    hdrs = [
        "holding.h",
        "worker.h",
    ],
    deps = [
        "//loader/checkpoint:manifest_wire",
        "//loader/checkpoint:scan",
        "//loader/device:host_memory",
        "//loader/pipeline",
        "//loader/plan:spec",
        "//proto:control",
    ],
)
