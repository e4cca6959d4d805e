load("//bazel:cc.bzl", "cc_library", "cc_test")

package(default_visibility = ["//loader:users_of_pure_stages"])

cc_library(
    name = "sharding",
    srcs = [
        "casting.cc",
        "mesh.cc",
        "shard_spec.cc",
    ],
    hdrs = [
        "casting.h",
        "mesh.h",
        "shard_spec.h",
        "sharding.h",
    ],
    deps = [
        "//base",
        "//loader/cast",
        "//loader/checkpoint:manifest",
    ],
)

cc_library(
    name = "rules",
    srcs = [
        "apply.cc",
        "join.cc",
        "join.h",
        "rule_matcher.cc",
        "rule_matcher.h",
        "rules.cc",
        "splitting.cc",
        "splitting.h",
    ],
    hdrs = [
        "apply.h",
        "rules.h",
    ],
    implementation_deps = [
        "//base:encoding",
        "//base:fork_lock",
        "//base:json_tree",
    ],
    deps = [
        ":sharding",
        "//proto:layout",
        "@env//:re2",
        "@env//:simdjson",
    ],
)

cc_library(
    name = "select",
    srcs = ["select.cc"],
    hdrs = ["select.h"],
    deps = [
        ":sharding",
        "@env//:re2",
    ],
)

cc_library(
    name = "boxes",
    srcs = ["boxes.cc"],
    hdrs = ["boxes.h"],
    deps = [
        ":sharding",
        "//proto:boxes",
    ],
)

cc_library(
    name = "testing",
    testonly = True,
    hdrs = ["testing.h"],
    deps = ["//loader/checkpoint:manifest"],
)

cc_test(
    name = "layout_test",
    size = "small",
    srcs = [
        "layout_test.cc",
        "rule_testing.h",
        "transform_test.cc",
    ],
    deps = [
        ":boxes",
        ":rules",
        ":testing",
        "//base:testing",
    ],
)
