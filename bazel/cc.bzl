"""C++ rules that compile the sources of a target several at a time.

Most of a source's compile time goes to the libraries' headers, which a unit parses once for all of
its sources. In return, the names in one target's unnamed namespaces must differ.
"""

load(":precompiled.bzl", "PRECOMPILED_COPTS", "PRECOMPILED_DEPS")

_MAX_SOURCES = 8

def _unit_impl(ctx):
    lines = [
        '#include "{}"  // NOLINT(bugprone-suspicious-include)\n'.format(source.path)
        for source in ctx.files.srcs
    ]
    ctx.actions.write(ctx.outputs.out, "".join(lines))

_unit = rule(
    _unit_impl,
    attrs = {"out": attr.output(), "srcs": attr.label_list(allow_files = [".cc"])},
)

def _in_units(define, name, srcs = [], deps = [], copts = [], **kwargs):
    deps = deps + PRECOMPILED_DEPS
    kwargs["copts"] = copts + PRECOMPILED_COPTS
    sources = [src for src in srcs if src.endswith(".cc")]
    if len(sources) < 2:
        define(name = name, srcs = srcs, deps = deps, **kwargs)
        return
    count = (len(sources) + _MAX_SOURCES - 1) // _MAX_SOURCES
    units = ["{}_unit{}.cc".format(name, i) for i in range(count)]
    for i, unit in enumerate(units):
        share = sources[len(sources) * i // count:len(sources) * (i + 1) // count]
        _unit(name = unit + "_write", srcs = share, out = unit, visibility = ["//visibility:private"])
    native.cc_library(name = name + "_sources", textual_hdrs = sources, visibility = ["//visibility:private"])
    define(
        name = name,
        srcs = units + [src for src in srcs if src not in sources],
        deps = deps + [name + "_sources"],
        **kwargs
    )

# Tests gain nothing from the optimiser and compile in half the time without it.
_UNOPTIMISED = ["-O0"]

def cc_library(name, copts = [], **kwargs):
    # The tests of a conformance suite are in a library that is always linked.
    copts = copts + (_UNOPTIMISED if kwargs.get("alwayslink") and kwargs.get("testonly") else [])
    _in_units(native.cc_library, name, copts = copts, **kwargs)

def cc_library_for_avx2(name, **kwargs):
    """Without the precompiled headers, whose inline functions the linker might take for everyone."""
    native.cc_library(name = name, copts = ["-mavx2"], **kwargs)

def cc_binary(name, **kwargs):
    _in_units(native.cc_binary, name, **kwargs)

def cc_test(name, copts = [], **kwargs):
    _in_units(native.cc_test, name, copts = copts + _UNOPTIMISED, **kwargs)
