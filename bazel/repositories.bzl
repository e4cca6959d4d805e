"""The repositories of the build, all made from what `./run` has installed."""

def _installed_toolchain(ctx):
    prefix = ctx.getenv("WEIGHTLIFT_TOOLCHAIN")
    if not prefix:
        fail("the toolchain is not active: use `./run bazel ...`")

    # An input of every action, so that other versions rebuild everything.
    ctx.file("versions", ctx.read(ctx.attr.versions))
    for tool in ["protoc", "grpc_cpp_plugin"]:
        ctx.symlink(prefix + "/bin/" + tool, tool)
    for folder in ctx.path(prefix + "/include").readdir():
        if folder.basename.startswith("python3."):
            ctx.symlink(folder, "python")

    libraries = [f.basename for f in ctx.path(prefix + "/lib").readdir()]
    abseil = [
        "-l" + name.removeprefix("lib").removesuffix(".so")
        for name in sorted(libraries)
        if name.startswith("libabsl_") and name.endswith(".so") and
           not any([word in name for word in ["test", "mock", "matchers"]])
    ]
    ctx.template("BUILD", Label("//bazel:env.BUILD"), {
        "%{abseil}": " ".join(abseil),
        "%{prefix}": prefix,
    })

installed_toolchain = repository_rule(
    _installed_toolchain,
    attrs = {"versions": attr.label()},
    doc = "The compiler and the libraries of environment.yml.",
    local = True,
)

def _installed_headers(ctx):
    prefix = ctx.getenv("WEIGHTLIFT_HEADERS")
    if not prefix:
        fail("the toolchain is not active: use `./run bazel ...`")
    ctx.symlink(prefix + "/include", "include")
    ctx.template("BUILD", Label("//bazel:headers.BUILD"))

installed_headers = repository_rule(
    _installed_headers,
    doc = "The libraries of requirements/headers.yml.",
    local = True,
)

def _empty_rule_set(ctx):
    ctx.file(ctx.attr.file, "".join(["def %s(**_):\n    pass\n" % m for m in ctx.attr.macros]))
    ctx.file("/".join(ctx.attr.file.split("/")[:-1] + ["BUILD"]))

_empty = repository_rule(
    _empty_rule_set,
    attrs = {"file": attr.string(), "macros": attr.string_list()},
)

# buildifier: disable=unnamed-macro
def unused_rule_sets():
    """Defines, as empty, the rule sets that Bazel's built-in files load and would download."""
    _empty(name = "bazel_skylib", file = "bzl_library.bzl", macros = ["bzl_library"])
    _empty(name = "rules_cc", file = "cc/defs.bzl", macros = ["cc_library"])
    _empty(name = "rules_python", file = "python/defs.bzl", macros = ["py_binary", "py_test"])
