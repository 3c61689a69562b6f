load("//tests:unit_test.bzl", "unit_test")

package(default_testonly = True)

cc_library(
    name = "targets",
    srcs = [
        "file_targets.cc",
        "message_targets.cc",
    ],
    hdrs = ["targets.h"],
    deps = [
        "//checkpoint",
        "//data",
        "//server:key_store",
        "//tests/simulation:cluster",
        "//tools/launcher:hosts_file",
        "//tools/selftest",
    ],
)

unit_test(
    name = "fuzz",
    deps = [":targets"],
)

# Needs Clang; `tools/dev fuzz` builds it.
cc_binary(
    name = "fuzzer",
    srcs = ["fuzzer.cc"],
    tags = ["manual"],
    deps = [
        ":targets",
        "//job:environment",
    ],
)
