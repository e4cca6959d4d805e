# What `./run gpu-kit` packs. gpu_kit.py lists where each goes.
filegroup(
    name = "gpu_kit_programs",
    testonly = True,
    srcs = [
        "//bench:read_probe",
        "//bench/gpu:copy_probe",
        "//cli:weightlift",
        "//loader/device:device_suite",
        "//loader/device/stand_in:libcuda.so.1",
        "//python:extension",
        "//tests:attach_probe",
    ],
    visibility = ["//tests:__pkg__"],
)
