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
        "//feed:__pkg__",
        "//tests:__subpackages__",
    ],
    deps = [
        "//base:host",
        "//kernels/reference",
        "@conda//:highway",
        "@conda//:onednn",
    ],
)
