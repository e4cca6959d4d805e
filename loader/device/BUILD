load("//bazel:cc.bzl", "cc_binary", "cc_library")
load("//loader/device/stand_in:test.bzl", "stand_in_cc_test")

cc_library(
    name = "device_kind",
    hdrs = ["device_kind.h"],
    visibility = ["//loader:users_of_pure_stages"],
    deps = ["//base"],
)

cc_library(
    name = "device",
    hdrs = ["device.h"],
    visibility = ["//loader:users"],
    deps = [
        ":device_kind",
        "//base",
        "//loader/cast",
    ],
)

cc_library(
    name = "buffers",
    hdrs = ["buffers.h"],
    deps = [":device"],
)

cc_library(
    name = "host_limits",
    srcs = ["host_limits.cc"],
    hdrs = ["host_limits.h"],
    deps = [":device"],
)

cc_library(
    name = "host_memory",
    srcs = ["host_memory.cc"],
    hdrs = ["host_memory.h"],
    visibility = [
        "//loader:users",
        "//transport:__subpackages__",
    ],
    deps = [
        ":device",
        ":host_limits",
    ],
)

cc_library(
    name = "numa",
    srcs = ["numa.cc"],
    hdrs = ["numa.h"],
    visibility = ["//loader:users"],
    deps = [":device"],
)

cc_library(
    name = "shared_host_region",
    srcs = ["shared_host_region.cc"],
    hdrs = ["shared_host_region.h"],
    visibility = ["//transport:__subpackages__"],
    deps = [":host_memory"],
)

cc_library(
    name = "host_device",
    srcs = ["host_device.cc"],
    hdrs = ["host_device.h"],
    deps = [
        ":buffers",
        ":host_memory",
        ":shared_host_region",
    ],
)

cc_library(
    name = "cuda_driver",
    srcs = ["cuda_driver.cc"],
    hdrs = ["cuda_driver.h"],
    visibility = [
        "//bench:__subpackages__",
        "//loader/device/stand_in:__pkg__",
        "//worker/client:__pkg__",
    ],
    deps = ["//base"],
)

cc_library(
    name = "cuda_device",
    srcs = [
        "cuda_cast.cc",
        "cuda_cast.h",
        "cuda_context.cc",
        "cuda_context.h",
        "cuda_device.cc",
        "cuda_queue.cc",
        "cuda_queue.h",
        "cuda_region.cc",
        "cuda_region.h",
    ],
    hdrs = ["cuda_device.h"],
    visibility = ["//worker/client:__pkg__"],
    deps = [
        ":buffers",
        ":cuda_driver",
        "//loader/cast:kernel",
    ],
)

cc_library(
    name = "devices",
    srcs = [
        "device_spec.cc",
        "divide_devices.cc",
    ],
    hdrs = ["device_spec.h"],
    visibility = ["//loader:users"],
    deps = [
        ":cuda_device",
        ":host_device",
    ],
)

cc_library(
    name = "conformance",
    testonly = True,
    srcs = [
        "cast_conformance_test.cc",
        "conformance_fixture.h",
        "conformance_test.cc",
        "sharing_conformance_test.cc",
    ],
    deps = [
        ":devices",
        ":host_memory",
        "//loader/device/stand_in:testing",
    ],
    alwayslink = True,
)

stand_in_cc_test(
    name = "conformance_test",
    deps = [":conformance"],
)

# The same suite, on whichever driver the machine has.
cc_binary(
    name = "device_suite",
    testonly = True,
    visibility = ["//tools:__pkg__"],
    deps = [":conformance"],
)

stand_in_cc_test(
    name = "unit_test",
    srcs = [
        "cuda_cast_test.cc",
        "cuda_device_test.cc",
        "cuda_process_test.cc",
        "device_spec_test.cc",
        "host_memory_test.cc",
        "numa_test.cc",
        "shared_host_region_test.cc",
    ],
    deps = [
        ":cuda_device",
        ":cuda_driver",
        ":devices",
        ":host_limits",
        ":host_memory",
        ":numa",
    ],
)
