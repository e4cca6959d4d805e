load("//bazel:cc.bzl", "cc_binary", "cc_library")

# CLI11 takes most of a minute at -O2, and milliseconds of every start at -O0.
cc_library(
    name = "flags",
    srcs = [
        "flags.cc",
        "flags_service.cc",
        "flags_shared.cc",
    ],
    hdrs = [
        "flags.h",
        "flags_shared.h",
    ],
    copts = ["-O1"],
    deps = [
        "//loader/storage:address",
        "//transport/grpc:endpoint",
    ],
)

# All that needs neither gRPC nor libcurl: see network.h.
cc_library(
    name = "main",
    srcs = [
        "child.cc",
        "console.cc",
        "dry_run.cc",
        "fetch.cc",
        "job_host.cc",
        "json_log.cc",
        "launch.cc",
        "log_output.cc",
        "main.cc",
        "progress_display.cc",
        "report_output.cc",
        "request.cc",
        "signals.cc",
        "table.cc",
        "trace_file.cc",
    ],
    hdrs = [
        "child.h",
        "console.h",
        "dry_run.h",
        "fetch.h",
        "job_host.h",
        "json_log.h",
        "launch.h",
        "log_output.h",
        "network.h",
        "progress_display.h",
        "report_output.h",
        "request.h",
        "signals.h",
        "table.h",
        "trace_file.h",
    ],
    deps = [
        ":flags",
        "//job/mpi",
        "//loader/storage:registry",
        "//worker/resident:share_server",
    ],
    alwayslink = True,
)

cc_binary(
    name = "weightlift",
    srcs = ["network_absent.cc"],
    data = [":weightlift-net"],
    visibility = ["//visibility:public"],
    deps = [":main"],
)

cc_binary(
    name = "weightlift-net",
    srcs = [
        "client.cc",
        "client.h",
        "host_setup.cc",
        "host_setup.h",
        "load_events.cc",
        "load_events.h",
        "network_present.cc",
        "one_shot.cc",
        "one_shot.h",
        "one_shot_setup.cc",
        "one_shot_setup.h",
        "out_of_memory.cc",
        "serve.cc",
        "serve.h",
        "status_output.cc",
        "status_output.h",
    ],
    visibility = ["//visibility:public"],
    deps = [
        ":main",
        "//coordinator/server",
        "//job/grpc",
        "//job/update",
        "//loader/storage:drivers",
        "//monitor:server",
        "//transport/grpc:client",
        "//worker/access",
    ],
)
