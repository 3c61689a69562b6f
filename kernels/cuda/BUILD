load("@cuda//:found.bzl", "CUDA_FOUND", "CUDA_ROOT", "HOST_COMPILER")

package(default_visibility = ["//tests:__subpackages__"])

NEEDS_CUDA = [] if CUDA_FOUND else ["@platforms//:incompatible"]

OWN_KERNELS = [
    "activation.h",
    "cell.h",
    "geometry.h",
    "movement.h",
    "normalization.h",
    "score.h",
]

# Plain C++ too, so its tests need no toolkit.
cc_library(
    name = "own_kernels",
    hdrs = OWN_KERNELS + ["own_kernels.h"],
    deps = ["//kernels:device"],
)

# Machine code from Turing to Hopper, and PTX for what came after. Like the CPU, it flushes denormals.
genrule(
    name = "launch_object",
    srcs = OWN_KERNELS + [
        "launch.cu",
        "launch.h",
        "//base:cuda_mark.h",
        "//base:random.h",
        "//kernels:device_ptr.h",
        "//kernels:specs.h",
    ],
    outs = ["launch.pic.o"],
    cmd = " ".join([
        "'%s/bin/nvcc' -ccbin '%s' -c $(location launch.cu) -o $@ -I." % (CUDA_ROOT, HOST_COMPILER),
        "-std=c++20 -O2 --expt-relaxed-constexpr -ftz=true -Werror all-warnings -Xcompiler -fPIC",
        "-gencode arch=compute_75,code=sm_75 -gencode arch=compute_80,code=sm_80",
        "-gencode arch=compute_90,code=sm_90 -gencode arch=compute_90,code=compute_90",
    ]),
    target_compatible_with = NEEDS_CUDA,
)

cc_library(
    name = "cuda",
    srcs = glob(["*.cc"]) + [":launch_object"],
    hdrs = [
        "algorithm.h",
        "backend.h",
        "cuda_device.h",
        "cuda_kernels.h",
        "descriptors.h",
        "errors.h",
        "launch.h",
    ],
    target_compatible_with = NEEDS_CUDA,
    deps = [
        ":own_kernels",
        "@cuda",
    ],
    alwayslink = True,
)

cc_binary(
    name = "liblockstep_cuda.so",
    linkshared = True,
    visibility = ["//:__pkg__"],
    deps = [":cuda"],
)
