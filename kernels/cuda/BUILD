load("@cuda//:found.bzl", "CUDA_FOUND", "CUDA_ROOT", "HOST_COMPILER")

package(default_visibility = ["//tests:__subpackages__"])

NEEDS_CUDA = [] if CUDA_FOUND else ["@platforms//:incompatible"]

OWN_KERNELS = [
    "activation.h",
    "cell.h",
    "digest.h",
    "geometry.h",
    "movement.h",
    "normalization.h",
    "numbers.h",
    "score.h",
    "window.h",
]

# Machine code from Turing to Hopper, and PTX for what came after. Like the CPU, it flushes denormals.
genrule(
    name = "launch_object",
    srcs = OWN_KERNELS + [
        "launch.cu",
        "launch.h",
        "//base:bfloat16.h",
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

# It leaves open who defines LaunchOn and the calls of the CUDA runtime and cuBLAS, so that tests can
# link it against doubles.
cc_library(
    name = "cuda",
    srcs = glob(["*.cc"]),
    hdrs = glob(["*.h"]),
    target_compatible_with = NEEDS_CUDA,
    deps = [
        "//base",
        "//kernels:device",
        "//kernels/reference",
        "@conda//:abseil",
        "@cuda//:cudnn",
    ],
    alwayslink = True,
)

cc_binary(
    name = "liblockstep_cuda.so",
    srcs = [":launch_object"],
    linkshared = True,
    visibility = ["//:__pkg__"],
    deps = [
        ":cuda",
        "@cuda//:runtime_and_cublas",
    ],
)
