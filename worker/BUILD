cc_library(
    name = "trainer",
    srcs = [
        "exchange.cc",
        "lanes.cc",
        "trainer.cc",
    ],
    hdrs = [
        "exchange.h",
        "lanes.h",
        "trainer.h",
    ],
    visibility = ["//tests:__subpackages__"],
    deps = [
        "//client:plans",
        "//engine",
    ],
)

cc_binary(
    name = "lockstep-worker",
    srcs = [
        "main.cc",
    ],
    visibility = ["//:__pkg__"],
    deps = [
        ":trainer",
        "//client:job_connections",
        "//engine:hardware",
        "//engine:problem",
        "//job",
        "//job:environment",
        "//net:protocol",
        "//protocol:outcome",
        "@conda//:glog",
    ],
)
