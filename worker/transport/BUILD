package(default_visibility = [
    "//bench:__subpackages__",
    "//cli:__subpackages__",
    "//worker:__subpackages__",
])

cc_library(
    name = "transport",
    hdrs = ["transport.h"],
    deps = ["//loader/base"],
)

cc_library(
    name = "port_core",
    srcs = ["port_core.cc"],
    hdrs = ["port_core.h"],
    visibility = ["//visibility:private"],
    deps = [
        ":transport",
        "//loader/device:host_memory",
    ],
)

cc_library(
    name = "fake_transport",
    testonly = True,
    srcs = ["fake_transport.cc"],
    hdrs = ["fake_transport.h"],
    deps = [":port_core"],
)
