load("//bazel:cc.bzl", "cc_library")

package(default_visibility = ["//coordinator:__subpackages__"])

cc_library(
    name = "membership",
    srcs = [
        "admission.cc",
        "fleet.cc",
        "host_choice.cc",
        "ranks.cc",
    ],
    hdrs = [
        "admission.h",
        "fleet.h",
        "host_choice.h",
        "ranks.h",
    ],
    deps = [
        "//loader/plan:spec",
        "//proto:control",
    ],
)
