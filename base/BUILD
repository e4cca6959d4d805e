load("//bazel:cc.bzl", "cc_library", "cc_test")

package(default_visibility = ["//visibility:public"])

cc_library(
    name = "base",
    srcs = [
        "machine.cc",
        "parallel.cc",
        "small_file.cc",
        "status.cc",
        "text.cc",
    ],
    hdrs = [
        "clock.h",
        "descriptor.h",
        "fallbacks.h",
        "limits.h",
        "machine.h",
        "no_thread.h",
        "parallel.h",
        "range.h",
        "small_file.h",
        "status.h",
        "text.h",
        "totals.h",
        "units.h",
        "waker.h",
    ],
    deps = [
        "@env//:absl",
        "@env//:utf8",
    ],
)

cc_library(
    name = "encoding",
    srcs = ["encoding.cc"],
    hdrs = ["encoding.h"],
    implementation_deps = ["@env//:simdutf"],
    deps = ["@env//:absl"],
)

cc_library(
    name = "json_tree",
    srcs = ["json_tree.cc"],
    hdrs = ["json_tree.h"],
    implementation_deps = [
        ":encoding",
        "@env//:simdjson",
    ],
    deps = [":base"],
)

cc_library(
    name = "fork_lock",
    srcs = ["fork_lock.cc"],
    hdrs = ["fork_lock.h"],
)

cc_library(
    name = "static_pattern",
    hdrs = ["static_pattern.h"],
    deps = [
        ":fork_lock",
        "@env//:re2",
    ],
)

cc_library(
    name = "unix_socket",
    srcs = ["unix_socket.cc"],
    hdrs = ["unix_socket.h"],
    deps = [":base"],
)

cc_library(
    name = "testing",
    testonly = True,
    hdrs = ["testing.h"],
    deps = [
        ":base",
        "@env//:gtest",
    ],
)

cc_test(
    name = "encoding_test",
    size = "small",
    srcs = ["encoding_test.cc"],
    deps = [
        ":encoding",
        ":testing",
    ],
)

cc_test(
    name = "json_tree_test",
    size = "small",
    srcs = ["json_tree_test.cc"],
    deps = [
        ":json_tree",
        ":testing",
        "@env//:simdjson",
    ],
)

cc_test(
    name = "fork_lock_test",
    size = "small",
    srcs = ["fork_lock_test.cc"],
    deps = [
        ":fork_lock",
        ":testing",
    ],
)

cc_test(
    name = "text_test",
    size = "small",
    srcs = ["text_test.cc"],
    deps = [":testing"],
)

cc_test(
    name = "unix_socket_test",
    size = "small",
    srcs = ["unix_socket_test.cc"],
    tags = ["concurrent"],
    deps = [
        ":testing",
        ":unix_socket",
    ],
)
