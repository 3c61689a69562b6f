package(
    default_testonly = True,
    default_visibility = ["//tests:__subpackages__"],
)

cc_library(
    name = "fixtures",
    srcs = ["fixtures.cc"],
    hdrs = ["fixtures.h"],
    deps = [
        "//job",
        "//proto:control",
    ],
)

cc_library(
    name = "support",
    hdrs = ["status.h"],
    deps = [
        ":fixtures",
        "@conda//:gtest",
    ],
)
