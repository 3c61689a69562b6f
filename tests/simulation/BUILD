load("//tests:unit_test.bzl", "unit_test")

package(
    default_testonly = True,
    default_visibility = ["//tests:__subpackages__"],
)

cc_library(
    name = "cluster",
    srcs = [
        "cluster.cc",
        "network.cc",
        "worker.cc",
    ],
    hdrs = [
        "cluster.h",
        "network.h",
        "worker.h",
    ],
    deps = [
        "//kvstore:client",
        "//scheduler:core",
        "//server:core",
        "//tests/support:fixtures",
    ],
)

unit_test(
    name = "simulation_test",
    deps = [
        ":cluster",
        "//job:environment",
    ],
)
