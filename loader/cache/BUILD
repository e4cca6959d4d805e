load("//bazel:cc.bzl", "cc_library", "cc_test")

package(default_visibility = ["//loader:users"])

cc_library(
    name = "cache",
    srcs = [
        "cache_writer.cc",
        "cached_file.cc",
        "file_pass.cc",
        "hasher.cc",
        "hashes.cc",
        "ordered_pass.cc",
        "version_cache.cc",
    ],
    hdrs = [
        "cache_writer.h",
        "cached_file.h",
        "file_pass.h",
        "hasher.h",
        "hashes.h",
        "ordered_pass.h",
        "version_cache.h",
    ],
    deps = [
        "//base:fork_lock",
        "//loader/checkpoint:hash_cache",
        "//loader/storage",
        "//loader/storage:address",
        "//loader/storage/local:local_storage",
        "@env//:crypto",
        "@env//:isal",
    ],
)

cc_test(
    name = "cache_test",
    size = "small",
    srcs = ["cache_test.cc"],
    tags = ["concurrent"],
    deps = [
        ":cache",
        "//base:testing",
    ],
)
