# Who may use which stage: the table in docs/architecture.md.

package_group(
    name = "users",
    packages = [
        "//bench/...",
        "//cli/...",
        "//fuzz",
        "//job/...",
        "//loader/...",
        "//python/...",
        "//tests/...",
        "//tools/...",
        "//worker/...",
    ],
)

# The coordinator plans but never touches storage or a device.
package_group(
    name = "users_of_pure_stages",
    includes = [":users"],
    packages = ["//coordinator/..."],
)
