load("//tests:unit_test.bzl", "unit_test")

package(
    default_testonly = True,
    default_visibility = ["//tests:__subpackages__"],
)

cc_library(
    name = "cluster",
    srcs = glob(
        ["*.cc"],
        exclude = ["*_test.cc"],
    ),
    hdrs = glob(["*.h"]),
    deps = [
        "//base",
        "//client:connections",
        "//client:keys",
        "//client:plans",
        "//client:scripts",
        "//job",
        "//job:run_folder",
        "//net",
        "//net:session",
        "//proto:control",
        "//proto:exchange",
        "//protocol:cargo",
        "//protocol:layout",
        "//protocol:outcome",
        "//protocol:plan",
        "//scheduler:core",
        "//server:services",
        "//store",
        "//tests/support:fixtures",
        "//tests/support:memory_file_system",
        "@conda//:abseil",
    ],
)

unit_test(
    name = "simulation_test",
    deps = [
        ":cluster",
        "//job:environment",
        "@conda//:abseil",
    ],
)
