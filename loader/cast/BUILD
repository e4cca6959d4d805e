load("//bazel:cc.bzl", "cc_library", "cc_test")

cc_library(
    name = "cast",
    srcs = [
        "avx2.cc",
        "cast.cc",
        "element.h",
        "paths.h",
        "portable.cc",
    ],
    hdrs = ["cast.h"],
    # Without both, GCC leaves some of the portable loops scalar.
    copts = [
        "-O3",
        "-fno-trapping-math",
    ],
    visibility = ["//loader:users_of_pure_stages"],
)

# For the oldest GPUs that CUDA 12 drives. The driver compiles it for the one that it has.
genrule(
    name = "ptx",
    srcs = [
        "cast.h",
        "element.h",
        "kernel.cu",
        "kernel.h",
        "@env//:versions",
    ],
    outs = ["kernel.ptx"],
    cmd = """
        gcc=$$(dirname $(CC))/x86_64-conda-linux-gnu-gcc
        library=$$($$gcc -print-file-name=include/c++)
        $$(dirname $(CC))/clang-22 -std=c++20 -O2 -Wall -Wextra -Werror -iquote . \\
            --sysroot=$$($$gcc -print-sysroot) -nostdinc++ \\
            -isystem $$library -isystem $$library/$$($$gcc -dumpmachine) \\
            --cuda-device-only --cuda-gpu-arch=sm_50 --cuda-feature=+ptx60 \\
            --cuda-path=/nonexistent -nocudainc -nocudalib -S $(location kernel.cu) -o $@
    """,
    toolchains = ["@bazel_tools//tools/cpp:current_cc_toolchain"],
    visibility = ["//tests:__pkg__"],
)

genrule(
    name = "embedded_ptx",
    srcs = ["kernel.ptx"],
    outs = ["kernel_ptx.cc"],
    cmd = """(
        echo '#include "loader/cast/kernel.h"'
        echo 'const char* weightlift::CastKernelPtx() { return R"ptx('
        cat $<
        echo ')ptx"; }'
    ) >$@""",
)

cc_library(
    name = "kernel",
    srcs = ["kernel_ptx.cc"],
    hdrs = [
        "element.h",
        "kernel.h",
    ],
    visibility = ["//loader/device:__subpackages__"],
    deps = [":cast"],
)

cc_test(
    name = "cast_test",
    size = "small",
    srcs = ["cast_test.cc"],
    deps = [
        ":cast",
        "//base:testing",
    ],
)
