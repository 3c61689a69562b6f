package(default_visibility = ["//tests:__subpackages__"])

DRIVER = [
    "carrier.cc",
    "carrier.h",
    "driver.cc",
    "driver.h",
    "journal_file.cc",
    "journal_file.h",
    "main.cc",
    "recorder.cc",
    "recorder.h",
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
        "//base",
        "//base:unicode",
        "//checkpoint",
        "//job",
        "//job:run_folder",
        "//net:protocol",
        "//net:session",
        "//proto:checkpoint",
        "//proto:control",
        "//proto:status",
        "//protocol:cargo",
        "//protocol:layout",
        "//protocol:outcome",
        "//protocol:plan",
        "//protocol:script",
        "//protocol:starting_weights",
        "@conda//:abseil",
        "@conda//:protobuf",
    ],
)

cc_binary(
    name = "lockstep-scheduler",
    srcs = DRIVER,
    visibility = ["//:__pkg__"],
    deps = [
        ":core",
        "//base",
        "//base:console",
        "//base:host",
        "//base:task_queue",
        "//checkpoint",
        "//job",
        "//job:environment",
        "//job:run_folder",
        "//net",
        "//net:protocol",
        "//proto:events",
        "//proto:status",
        "//protocol:cargo",
        "//protocol:starting_weights",
        "@conda//:abseil",
        "@conda//:json",
    ],
)
