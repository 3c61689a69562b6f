package(default_visibility = ["//tests:__subpackages__"])

DRIVER = [
    "archive.cc",
    "archive.h",
    "driver.cc",
    "driver.h",
    "main.cc",
    "results.cc",
    "results.h",
    "trace.cc",
    "trace.h",
]

cc_library(
    name = "core",
    srcs = glob(
        ["*.cc"],
        exclude = DRIVER,
    ),
    hdrs = glob(
        ["*.h"],
        exclude = DRIVER,
    ),
    deps = [
        "//checkpoint",
        "//job",
        "//kvstore:plan",
        "//net:protocol",
        "//proto:status",
    ],
)

cc_binary(
    name = "lockstep-scheduler",
    srcs = DRIVER,
    visibility = ["//:__pkg__"],
    deps = [
        ":core",
        "//base:console",
        "//job:environment",
        "//net",
        "//proto:events",
        "@conda//:json",
    ],
)
