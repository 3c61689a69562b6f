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
        "//feed:engine",
        "//kvstore:client",
        "//net:scheduler_link",
    ],
)

cc_binary(
    name = "lockstep-worker",
    srcs = [
        "driver.cc",
        "driver.h",
        "main.cc",
    ],
    visibility = ["//:__pkg__"],
    deps = [
        ":trainer",
        "//feed:hardware",
    ],
)
