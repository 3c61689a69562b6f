HEADERS = [
    "correlation.h",
    "cpu.h",
    "direct_conv.h",
    "held_weights.h",
    "output_marks.h",
    "panel.h",
    "scratch.h",
    "small_image_conv.h",
    "winograd.h",
]

cc_library(
    name = "cpu",
    srcs = glob(
        [
            "*.cc",
            "*.h",
        ],
        exclude = HEADERS,
    ),
    hdrs = HEADERS,
    copts = ["-fopenmp"],
    visibility = [
        "//engine:__pkg__",
        "//tests:__subpackages__",
    ],
    deps = [
        "//base",
        "//base:host",
        "//kernels:device",
        "//kernels/reference",
        "@conda//:abseil",
        "@conda//:highway",
        "@conda//:onednn",
    ],
)
