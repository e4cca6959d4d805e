load("//bazel:cc.bzl", "cc_binary", "cc_library")

cc_library(
    name = "loading",
    srcs = [
        "engine/checkpoint.cc",
        "engine/memory.cc",
        "engine/slab_pool.cc",
        "engine/tensor_stream.cc",
    ],
    hdrs = [
        "engine/checkpoint.h",
        "engine/memory.h",
        "engine/slab_pool.h",
        "engine/tensor_stream.h",
    ],
    deps = [
        "//base:fork_lock",
        "//job",
        "//loader/storage:drivers",
        "//proto:group",
        "@env//:xxhash",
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
        "engine/bind_save.cc",
        "engine/bind_stream.cc",
        "engine/bind_update.cc",
        "engine/closable.h",
        "engine/given_tensors.cc",
        "engine/given_tensors.h",
        "engine/glue.cc",
        "engine/glue.h",
        "engine/module.cc",
        "engine/static_guards.cc",
    ],
    additional_linker_inputs = ["engine/exports.lds"],
    linkopts = ["-Wl,--version-script=$(location engine/exports.lds)"],
    linkshared = True,
    deps = [
        ":loading",
        "//base:fork_lock",
        "//coordinator",
        "//job/grpc",
        "//job/save",
        "//job/update",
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
