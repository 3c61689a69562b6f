package(default_visibility = [
    "//scheduler:__pkg__",
    "//tests:__subpackages__",
    "//tools:__subpackages__",
])

cc_library(
    name = "checkpoint",
    srcs = [
        "checkpoint.cc",
        "description.cc",
        "file_system.cc",
        "silent_parser.h",
        "writer.cc",
    ],
    hdrs = [
        "checkpoint.h",
        "description.h",
        "file_system.h",
        "writer.h",
    ],
    deps = [
        "//base",
        "//base:weight_files",
        "//job",
        "//job:run_folder",
        "//proto:checkpoint",
        "//proto:description",
        "//protocol:layout",
        "//protocol:starting_weights",
        "@conda//:abseil",
        "@conda//:protobuf",
    ],
)
