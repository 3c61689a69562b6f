cc_library(
    name = "cpu",
    srcs = glob(["*.cc"]) + [
        "cpu_kernels.h",
        "onednn.h",
        "vector_kernels.h",
    ],
    hdrs = ["cpu.h"],
    copts = ["-fopenmp"],
    visibility = [
        "//tests:__subpackages__",
        "//tools:__subpackages__",
        "//worker:__pkg__",
    ],
    deps = [
        "//base:host",
        "//kernels/reference",
        "@conda//:highway",
        "@conda//:onednn",
    ],
)
