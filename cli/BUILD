cc_library(
    name = "flags",
    srcs = ["flags.cc"],
    hdrs = ["flags.h"],
    copts = ["-O0"],  # CLI11 takes most of a minute to optimise, to save microseconds.
    deps = [
        "//loader/base",
        "//loader/storage:address",
        "//rpc:endpoint",
    ],
)

cc_library(
    name = "output",
    srcs = [
        "console.cc",
        "progress_display.cc",
        "report_output.cc",
        "table.cc",
    ],
    hdrs = [
        "console.h",
        "progress_display.h",
        "report_output.h",
        "table.h",
    ],
    deps = [
        "//loader/base",
        "//loader/request",
        "//proto:load",
    ],
)

cc_library(
    name = "request",
    srcs = ["request.cc"],
    hdrs = ["request.h"],
    deps = [
        ":flags",
        ":output",
        "//coordinator",
        "//loader/device:devices",
        "//loader/plan:spec",
        "//loader/request",
    ],
)

cc_library(
    name = "signals",
    srcs = ["signals.cc"],
    hdrs = ["signals.h"],
    deps = ["//loader/base"],
)

cc_library(
    name = "dry_run",
    srcs = ["dry_run.cc"],
    hdrs = ["dry_run.h"],
    deps = [
        ":request",
        "//loader/any_storage",
        "//loader/checkpoint:scan",
        "//loader/request",
    ],
)

cc_library(
    name = "launch",
    srcs = [
        "child.cc",
        "child.h",
        "group_job.cc",
        "group_job.h",
        "launch.cc",
        "roll_call.cc",
        "roll_call.h",
    ],
    hdrs = ["launch.h"],
    deps = [
        ":request",
        ":signals",
        ":station",
        "//coordinator",
        "//loader/any_storage",
        "//mpi:group",
        "//proto:group",
        "//worker",
        "//worker/transport:mpi_transport",
        "@env//:xxhash",
    ],
)

cc_library(
    name = "station",
    srcs = ["station.cc"],
    hdrs = ["station.h"],
    deps = [
        "//loader/device:devices",
        "//worker",
        "//worker:share_server",
        "//worker/transport",
    ],
)

cc_library(
    name = "serve",
    srcs = ["serve.cc"],
    hdrs = ["serve.h"],
    deps = [
        ":request",
        ":signals",
        ":station",
        "//coordinator/server",
        "//loader/any_storage",
        "//worker:allowed_storage",
        "//worker/link",
        "//worker/transport:socket_transport",
        "@env//:xxhash",
    ],
)

cc_library(
    name = "remote",
    srcs = [
        "remote.cc",
        "status_output.cc",
        "status_output.h",
    ],
    hdrs = ["remote.h"],
    deps = [
        ":request",
        ":signals",
        "//rpc:client",
    ],
)

cc_binary(
    name = "weightlift",
    srcs = ["main.cc"],
    visibility = ["//visibility:public"],
    deps = [
        ":dry_run",
        ":launch",
        ":remote",
        ":serve",
    ],
)
