cc_library(
    name = "selftest",
    srcs = glob(["*.cc"]),
    hdrs = glob(["*.h"]),
    visibility = [
        "//tests:__subpackages__",
        "//tools:__subpackages__",
    ],
    deps = [
        "//kernels/reference",
        "//kvstore:starting_weights",
        "//nn:build",
        "//nn:executor",
    ],
)
