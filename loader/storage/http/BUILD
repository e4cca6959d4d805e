load("//bazel:cc.bzl", "cc_library", "cc_test")

cc_library(
    name = "http",
    srcs = [
        "curl_transfer.cc",
        "curl_transfer.h",
        "fetch.cc",
        "http_pool.cc",
        "http_settings.cc",
        "redirect_policy.cc",
        "retry_state.cc",
        "url.cc",
        "variables.cc",
        "zone.cc",
    ],
    hdrs = [
        "http.h",
        "http_pool.h",
        "http_try.h",
        "redirect_policy.h",
        "retry_state.h",
        "url.h",
        "variables.h",
        "zone.h",
    ],
    visibility = ["//loader/storage:__subpackages__"],
    deps = [
        "//base",
        "//loader/storage:address",
        "//loader/storage:server_wait",
        "@env//:curl",
    ],
)

cc_library(
    name = "remote",
    srcs = [
        "index_page.cc",
        "open_object.h",
        "range_check.cc",
        "range_read.cc",
        "range_read.h",
        "read_pacer.cc",
        "remote_storage.cc",
        "web_object.cc",
        "web_object.h",
        "web_store.cc",
    ],
    hdrs = [
        "index_page.h",
        "object_store.h",
        "range_check.h",
        "read_pacer.h",
    ],
    implementation_deps = ["//base:static_pattern"],
    visibility = ["//loader:users"],
    deps = [
        ":http",
        "//loader/storage",
        "//loader/storage:registry",
        "@env//:re2",
    ],
    alwayslink = True,
)

cc_test(
    name = "remote_test",
    size = "small",
    srcs = [
        "redirect_policy_test.cc",
        "remote_test.cc",
    ],
    deps = [
        ":http",
        ":remote",
        "//base:testing",
    ],
)
