package(default_visibility = [
    "//tests:__subpackages__",
    "//tools:__subpackages__",
    "//worker:__pkg__",
])

cc_library(
    name = "problem",
    srcs = [
        "problem.cc",
        "statistics.cc",
    ],
    hdrs = [
        "problem.h",
        "statistics.h",
    ],
    deps = [
        "//base",
        "//data",
        "//job",
        "//nn:build",
        "//proto:job",
        "//proto:tensor",
        "@conda//:abseil",
    ],
)

cc_library(
    name = "engine",
    srcs = [
        "engine.cc",
        "feeder.cc",
    ],
    hdrs = [
        "engine.h",
        "feeder.h",
    ],
    deps = [
        ":problem",
        "//data",
        "//nn:executor",
        "//protocol:layout",
        "@conda//:abseil",
    ],
)

cc_library(
    name = "hardware",
    srcs = [
        "gpu_library.cc",
        "gpu_library.h",
        "hardware.cc",
    ],
    hdrs = ["hardware.h"],
    linkopts = ["-ldl"],
    deps = [
        "//base",
        "//base:host",
        "//job:environment",
        "//kernels:device",
        "//kernels:threaded_device",
        "//kernels/cpu",
        "//proto:job",
        "@conda//:abseil",
    ],
)
