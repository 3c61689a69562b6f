package(default_visibility = ["//tests:__subpackages__"])

cc_library(
    name = "core",
    srcs = [
        "core.cc",
        "opening.cc",
        "opening.h",
        "reporter.cc",
        "roster.cc",
        "straggler.cc",
        "survey.cc",
        "training.cc",
        "transfer.cc",
    ],
    hdrs = [
        "core.h",
        "effects.h",
        "reporter.h",
        "roster.h",
        "straggler.h",
        "survey.h",
        "training.h",
        "transfer.h",
    ],
    deps = [
        "//job",
        "//kvstore:plan",
        "//kvstore:starting_weights",
        "//net:protocol",
        "//proto:status",
    ],
)

cc_binary(
    name = "lockstep-scheduler",
    srcs = [
        "driver.cc",
        "driver.h",
        "main.cc",
        "results.cc",
        "results.h",
    ],
    visibility = ["//:__pkg__"],
    deps = [
        ":core",
        "//base:console",
        "//job:environment",
        "//job:run_folder",
        "//net",
        "//proto:events",
    ],
)
