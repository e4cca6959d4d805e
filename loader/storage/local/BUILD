load("//bazel:cc.bzl", "cc_library", "cc_test")

cc_library(
    name = "local_file",
    srcs = [
        "cache_probe.cc",
        "file_handle.cc",
        "handle_keeper.cc",
        "huge_fetch.cc",
        "local_file.cc",
        "medium.cc",
        "thread_queue.cc",
        "uring_queue.cc",
        "writers.cc",
        "writers.h",
    ],
    hdrs = [
        "cache_probe.h",
        "file_handle.h",
        "handle_keeper.h",
        "huge_fetch.h",
        "local_file.h",
        "local_queues.h",
        "medium.h",
    ],
    implementation_deps = ["//base:fork_lock"],
    deps = [
        "//loader/storage",
        "@env//:uring",
    ],
)

cc_library(
    name = "local_storage",
    srcs = ["local_storage.cc"],
    hdrs = ["local_storage.h"],
    visibility = ["//loader:users"],
    deps = [":local_file"],
)

cc_library(
    name = "local_folder",
    srcs = ["local_folder.cc"],
    hdrs = ["local_folder.h"],
    visibility = ["//loader:users"],
    deps = ["//loader/storage:writable_folder"],
)

cc_test(
    name = "storage_test",
    size = "small",
    srcs = [
        "many_files_test.cc",
        "storage_test.cc",
    ],
    tags = ["concurrent"],
    deps = [
        ":local_storage",
        "//base:testing",
    ],
)
