cc_library(
    name = "link",
    srcs = ["link.cc"],
    hdrs = ["link.h"],
    visibility = ["//cli:__pkg__"],
    deps = [
        "//proto:fleet_grpc",
        "//rpc:connection",
        "//worker",
    ],
)
