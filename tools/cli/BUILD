cc_binary(
    name = "lockstep",
    srcs = glob([
        "*.cc",
        "*.h",
    ]),
    visibility = ["//:__pkg__"],
    deps = [
        "//feed:engine",
        "//feed:hardware",
        "//kvstore:starting_weights",
        "//tools/launcher",
        "//tools/selftest",
    ],
)
