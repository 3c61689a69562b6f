cc_library(
    name = "data",
    srcs = glob(["*.cc"]),
    hdrs = glob(["*.h"]),
    copts = [
        "-O3",
    ],
    visibility = [
        "//engine:__pkg__",
        "//tests:__subpackages__",
        "//tools:__subpackages__",
        "//worker:__pkg__",
    ],
    deps = [
        "//base",
        "//base:file_watch",
        "//base:unicode",
        "//job",
        "//proto:job",
        "@conda//:abseil",
        "@conda//:highway",
        "@conda//:jpeg",
        "@conda//:png",
        "@conda//:webp",
        "@conda//:zip",
        "@conda//:zlib",
    ],
)
