load("//bazel:cc.bzl", "cc_library", "cc_test")

cc_library(
    name = "manifest",
    srcs = [
        "dtype.cc",
        "manifest.cc",
        "tiling.cc",
    ],
    hdrs = [
        "dims.h",
        "dtype.h",
        "manifest.h",
        "messages.h",
        "tiling.h",
    ],
    visibility = ["//loader:users_of_pure_stages"],
    deps = [
        "//base",
        "@env//:absl",
    ],
)

cc_library(
    name = "manifest_wire",
    srcs = [
        "manifest_wire.cc",
        "shared_manifest.cc",
    ],
    hdrs = [
        "manifest_wire.h",
        "shared_manifest.h",
    ],
    implementation_deps = ["//base:fork_lock"],
    visibility = ["//loader:users_of_pure_stages"],
    deps = [
        ":manifest",
        "//base",
        "//proto:manifest",
        "@env//:zstd",
    ],
)

cc_library(
    name = "scan_steps",
    srcs = [
        "assembly.cc",
        "config.cc",
        "formats.cc",
        "header.cc",
        "index.cc",
        "json.cc",
        "names.cc",
        "no_weights.cc",
        "place.cc",
        "save_record.cc",
        "selection.cc",
    ],
    hdrs = [
        "assembly.h",
        "config.h",
        "formats.h",
        "header.h",
        "index.h",
        "json.h",
        "names.h",
        "no_weights.h",
        "place.h",
        "save_record.h",
        "selection.h",
    ],
    implementation_deps = [
        "//base:encoding",
        "//base:json_tree",
        "//base:static_pattern",
    ],
    visibility = [
        "//loader/family:__pkg__",
        "//loader/save:__pkg__",
        "//loader/storage/hub:__pkg__",
    ],
    deps = [
        ":manifest",
        "//base",
        "//loader/storage",
        "@env//:re2",
        "@env//:simdjson",
        "@env//:xxhash",
    ],
)

cc_library(
    name = "hash_cache",
    srcs = ["hash_cache.cc"],
    hdrs = ["hash_cache.h"],
    visibility = ["//loader:__subpackages__"],
    deps = [
        "//base",
        "@env//:xxhash",
    ],
)

cc_library(
    name = "scan",
    srcs = [
        "content_hash.cc",
        "scan.cc",
        "verify.cc",
    ],
    hdrs = [
        "content_hash.h",
        "scan.h",
        "verify.h",
    ],
    visibility = ["//loader:users"],
    deps = [
        ":hash_cache",
        ":manifest",
        ":scan_steps",
        "//base",
        "//loader/cache",
        "//loader/storage",
    ],
)

cc_library(
    name = "testing",
    testonly = True,
    hdrs = ["testing.h"],
    visibility = ["//loader:users_of_pure_stages"],
    deps = [
        ":manifest",
        "//base:testing",
    ],
)

cc_test(
    name = "checkpoint_test",
    size = "small",
    srcs = [
        "assembly_test.cc",
        "header_test.cc",
        "scan_fixture.h",
        "selection_test.cc",
        "shared_manifest_test.cc",
        "verify_test.cc",
    ],
    deps = [
        ":manifest_wire",
        ":scan",
        ":scan_steps",
        ":testing",
        "//loader/storage/local:local_storage",
    ],
)
