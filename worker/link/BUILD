cc_library(
    name = "link",
    srcs = ["link.cc"],
    hdrs = ["link.h"],
    visibility = [
        "//cli:__pkg__",
        "//python:__subpackages__",
    ],
    deps = [
        "//proto:fleet_grpc",
        "//rpc:connection",
        "//worker",
    ],
)
