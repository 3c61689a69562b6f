load("@cuda//:found.bzl", "CUDA_FOUND")

filegroup(
    name = "programs",
    srcs = [
        "//client:liblockstep.so",
        "//scheduler:lockstep-scheduler",
        "//server:lockstep-server",
        "//tools/cli:lockstep",
        "//worker:lockstep-worker",
    ] + (["//kernels/cuda:liblockstep_cuda.so"] if CUDA_FOUND else []),
)
