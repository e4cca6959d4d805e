load("//bazel:cc.bzl", "cc_binary")

# What the pytest scenarios in this folder need built, beside the command.
filegroup(
    name = "programs",
    testonly = True,
    srcs = [
        ":attach_probe",
        ":frozen_client",
        ":liblate_departure.so",
        ":libread_gate.so",
        ":libwrite_fault.so",
        ":restrict",
        "//examples:attach",
        "//loader/cast:kernel.ptx",
        "//loader/device/stand_in:libcuda.so.1",
        "//loader/storage:conformance",
        "//tools:gpu_kit_programs",
        "//transport:throughput",
        "//transport/mpi:group_suite",
        "//transport/mpi:libchecker.so",
        "//transport/testing:transport_suite",
    ],
)

cc_binary(
    name = "attach_probe",
    testonly = True,
    srcs = ["support/attach_probe.cc"],
    visibility = [
        "//bench:__subpackages__",
        "//tools:__pkg__",
    ],
    deps = [
        "//loader/device:devices",
        "//worker/client",
        "@env//:crypto",
    ],
)

cc_binary(
    name = "frozen_client",
    testonly = True,
    srcs = ["compatibility/client.cc"],
    deps = ["//worker/client"],
)

cc_binary(
    name = "liblate_departure.so",
    testonly = True,
    srcs = ["support/late_departure.cc"],
    linkshared = True,
)

cc_binary(
    name = "libread_gate.so",
    testonly = True,
    srcs = ["support/read_gate.cc"],
    linkshared = True,
)

cc_binary(
    name = "libwrite_fault.so",
    testonly = True,
    srcs = ["support/write_fault.cc"],
    linkshared = True,
)

cc_binary(
    name = "restrict",
    testonly = True,
    srcs = ["support/restrict.cc"],
)
