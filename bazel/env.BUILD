load("@bazel_tools//tools/cpp:unix_cc_toolchain_config.bzl", "cc_toolchain_config")

package(default_visibility = ["//visibility:public"])

PREFIX = "%{prefix}"

TOOLS = "ar cpp dwp gcc gcov ld llvm-cov nm objcopy objdump strip".split(" ")

SYSTEM_FOLDERS = [
    "bin",
    "include",
    "lib",
    "targets",
    "x86_64-conda-linux-gnu",
]

exports_files([
    "grpc_cpp_plugin",
    "protoc",
    "versions",
])

GNU_TOOLS = {tool: PREFIX + "/bin/x86_64-conda-linux-gnu-" + tool for tool in TOOLS}

# GCC builds the product. Clang builds for the sanitizers, in much less time.
COMPILERS = {
    "gcc": {
        "inputs": ["@//bazel:uninstrumented_abi.h"],
        "last_flags": ["-fno-canonical-system-headers"],
        "tools": GNU_TOOLS,
        "untracked": [],
    },
    "clang": {
        "inputs": ["@//bazel:sanitizer_ignorelist.txt"],
        "last_flags": [
            "-O0",  # A precompiled header serves only units of its own level.
            "-DWEIGHTLIFT_SYMBOLIZER=\"" + PREFIX + "/x86_64-conda-linux-gnu/bin/addr2line\"",
        ],
        "tools": GNU_TOOLS | {"gcc": PREFIX + "/bin/clang-22"},
        "untracked": ["/proc/self/cwd/bazel"],  # Where the precompiled header has its sources.
    },
}

[cc_toolchain_config(
    name = name + "_config",
    abi_libc_version = "2.28",
    abi_version = "gcc",
    compile_flags = [
        "-isystem" + PREFIX + "/include",
        "-isystem" + PREFIX + "/targets/x86_64-linux/include",
        "-Wall",
        "-Wextra",
        "-Wno-missing-field-initializers",
        "-Werror",
        "-DNDEBUG",  # The prebuilt Abseil links only with it: use CHECK, never assert.
    ],
    compiler = name,
    cpu = "k8",
    # Bazel tracks no header under these, and its own output base is in PREFIX/share.
    cxx_builtin_include_directories = [PREFIX + "/" + folder for folder in SYSTEM_FOLDERS] +
                                      compiler["untracked"],
    cxx_flags = ["-std=c++20"],
    dbg_compile_flags = ["-g"],
    host_system_name = "local",
    link_flags = [
        "-L" + PREFIX + "/lib",
        "-Wl,-rpath," + PREFIX + "/lib",
        "-Wl,--disable-new-dtags",
        "-Wl,--as-needed",
        "-pthread",
    ],
    link_libs = [
        "-lstdc++",
        "-lm",
        "-ldl",
    ],
    opt_compile_flags = ["-O2"],
    target_libc = "glibc",
    target_system_name = "local",
    tool_paths = compiler["tools"],
    toolchain_identifier = "installed",
    unfiltered_compile_flags = compiler["last_flags"],
) for name, compiler in COMPILERS.items()]

[filegroup(
    name = name + "_inputs",
    srcs = ["versions"] + compiler["inputs"],
) for name, compiler in COMPILERS.items()]

[cc_toolchain(
    name = name + "_cc",
    all_files = name + "_inputs",
    compiler_files = name + "_inputs",
    dwp_files = name + "_inputs",
    linker_files = name + "_inputs",
    objcopy_files = name + "_inputs",
    strip_files = name + "_inputs",
    toolchain_config = name + "_config",
) for name in COMPILERS]

toolchain(
    name = "toolchain",
    toolchain = ":gcc_cc",
    toolchain_type = "@bazel_tools//tools/cpp:toolchain_type",
)

toolchain(
    name = "sanitizer_toolchain",
    toolchain = ":clang_cc",
    toolchain_type = "@bazel_tools//tools/cpp:toolchain_type",
)

# Headers are on the compiler's path, so a library is only its link flags. CUDA and MPI have no
# entry: they are loaded at run time.
[cc_library(
    name = name,
    linkopts = flags.split(" "),
    deps = deps,
) for name, flags, deps in [
    ("absl", "%{abseil}", []),
    ("crypto", "-lcrypto", []),
    (
        "grpc",
        "-lgrpc++ -lgrpc -lgpr",
        [":protobuf"],
    ),
    (
        "grpc_reflection",
        "-lgrpc++_reflection",
        [":grpc"],
    ),
    (
        "protobuf",
        "-lprotobuf",
        [
            ":absl",
            ":utf8",
        ],
    ),
    (
        "re2",
        "-lre2",
        [":absl"],
    ),
    ("curl", "-lcurl", []),
    ("isal", "-lisal", []),
    ("prometheus", "-lprometheus-cpp-pull -lprometheus-cpp-core", []),
    ("pugixml", "-lpugixml", []),
    ("simdjson", "-lsimdjson", []),
    ("simdutf", "-lsimdutf", []),
    (
        "ssl",
        "-lssl",
        [":crypto"],
    ),
    ("uring", "-luring", []),
    ("utf8", "-lutf8_validity", []),
    ("xxhash", "-lxxhash", []),
    ("zstd", "-lzstd", []),
]]

cc_library(
    name = "python_headers",
    hdrs = glob(["python/**/*.h"]),
    includes = ["python"],
)

cc_library(
    name = "gtest",
    testonly = True,
    linkopts = [
        "-lgtest_main",
        "-lgmock",
        "-lgtest",
    ],
)
