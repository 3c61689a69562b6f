cc_binary(
    name = "lockstep",
    srcs = glob([
        "*.cc",
        "*.h",
    ]),
    visibility = ["//:__pkg__"],
    deps = [
        "//feed:engine",
        "//kernels/cpu",
        "//kvstore:starting_weights",
        "//tools/launcher",
    ],
)
