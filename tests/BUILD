# What the pytest scenarios in this folder need built, beside the command.
filegroup(
    name = "programs",
    testonly = True,
    srcs = [
        ":libread_gate.so",
        ":restrict",
        "//loader/device/stand_in:libcuda.so.1",
        "//tools:gpu_kit_programs",
    ],
)

cc_binary(
    name = "libread_gate.so",
    testonly = True,
    srcs = ["support/read_gate.cc"],
    linkshared = True,
)

cc_binary(
    name = "restrict",
    testonly = True,
    srcs = ["support/restrict.cc"],
)
