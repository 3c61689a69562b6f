package(default_visibility = [
    "//scheduler:__pkg__",
    "//tests:__subpackages__",
    "//tools:__subpackages__",
])

cc_library(
    name = "checkpoint",
    srcs = [
        "checkpoint.cc",
        "writer.cc",
    ],
    hdrs = [
        "checkpoint.h",
        "writer.h",
    ],
    deps = [
        "//job",
        "//job:run_folder",
        "//kvstore:starting_weights",
        "//proto:checkpoint",
    ],
)
