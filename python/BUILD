load("//bazel:cc.bzl", "cc_binary", "cc_library")

cc_library(
    name = "fill_job",
    srcs = ["engine/fill_job.cc"],
    hdrs = ["engine/fill_job.h"],
    deps = [
        ":local_load",
        "//coordinator",
        "//job/grpc",
        "//loader/device:devices",
        "//loader/request",
        "//loader/storage:registry",
        "//proto:boxes",
        "//transport:socket_transport",
        "//transport/grpc:pinned_tls",
        "//worker",
        "//worker/link",
    ],
)

cc_library(
    name = "local_load",
    srcs = [
        "engine/local_load.cc",
        "engine/memory.cc",
        "engine/tensor_stream.cc",
    ],
    hdrs = [
        "engine/local_load.h",
        "engine/memory.h",
        "engine/tensor_stream.h",
    ],
    deps = [
        "//loader/checkpoint:scan",
        "//loader/device:devices",
        "//loader/device:host_memory",
        "//loader/pipeline",
        "//loader/plan:spec",
        "//loader/request",
        "//loader/storage:registry",
    ],
)

# The interpreter supplies Python's symbols. Ours are hidden, so that none meets a namesake in
# torch or grpcio, but for the entry point and those of static_guards.cc.
cc_binary(
    name = "_engine.abi3.so",
    srcs = [
        "engine/bind_attach.cc",
        "engine/bind_buffer.cc",
        "engine/bind_fill_job.cc",
        "engine/bind_loading.cc",
        "engine/bind_requests.cc",
        "engine/closable.h",
        "engine/glue.cc",
        "engine/glue.h",
        "engine/module.cc",
        "engine/static_guards.cc",
    ],
    additional_linker_inputs = ["engine/exports.lds"],
    linkopts = ["-Wl,--version-script=$(location engine/exports.lds)"],
    linkshared = True,
    deps = [
        ":fill_job",
        ":local_load",
        "//base:fork_lock",
        "//coordinator",
        "//loader/request",
        "//transport/grpc:client",
        "//worker/client",
        "@env//:python_headers",
        "@env//:re2",
        "@headers//:dlpack",
    ],
)

alias(
    name = "extension",
    actual = ":_engine.abi3.so",
    visibility = ["//visibility:public"],
)
