load("//bazel:cc.bzl", "cc_binary", "cc_library")
load(":test.bzl", "stand_in_cc_test")

package(default_testonly = True)

# A strict imitation of the NVIDIA driver. Put its folder on LD_LIBRARY_PATH: see docs/gpu.md.
cc_binary(
    name = "libcuda.so.1",
    srcs = [
        "device_access.h",
        "devices.cc",
        "kernels.cc",
        "memory.cc",
        "settings.cc",
        "settings.h",
        "state.cc",
        "state.h",
        "streams.cc",
        "video_memory.cc",
        "video_memory.h",
    ],
    additional_linker_inputs = ["exports.lds"],
    linkopts = [
        "-Wl,-soname,libcuda.so.1",
        "-Wl,--version-script=$(location exports.lds)",
    ],
    linkshared = True,
    visibility = ["//loader:users"],
    deps = ["//loader/cast:kernel"],
)

cc_library(
    name = "testing",
    hdrs = ["testing.h"],
    visibility = ["//loader:users"],
    deps = ["//base:testing"],
)

stand_in_cc_test(
    name = "stand_in_test",
    srcs = [
        "kernels_test.cc",
        "stand_in_fixture.h",
        "stand_in_test.cc",
    ],
    deps = [
        "//loader/cast:kernel",
        "//loader/device:cuda_driver",
    ],
)
