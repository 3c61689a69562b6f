cc_library(
    name = "trainer",
    srcs = [
        "control_thread.cc",
        "exchange.cc",
        "lanes.cc",
        "meter.cc",
        "trainer.cc",
    ],
    hdrs = [
        "control_thread.h",
        "exchange.h",
        "lanes.h",
        "meter.h",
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
