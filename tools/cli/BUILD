cc_binary(
    name = "lockstep",
    srcs = glob([
        "*.cc",
        "*.h",
    ]),
    visibility = ["//:__pkg__"],
    deps = [
        "//client:keys",
        "//feed:engine",
        "//feed:hardware",
        "//kvstore:starting_weights",
        "//tools/launcher",
        "//tools/selftest",
        "@conda//:highway",
    ],
)
