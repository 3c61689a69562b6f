package(default_visibility = [
    "//tests:__subpackages__",
    "//tools:__subpackages__",
])

cc_library(
    name = "hosts_file",
    srcs = ["hosts_file.cc"],
    hdrs = ["hosts_file.h"],
    deps = ["//job"],
)

cc_library(
    name = "launcher",
    srcs = glob(
        ["*.cc"],
        exclude = ["hosts_file.cc"],
    ),
    hdrs = glob(
        ["*.h"],
        exclude = ["hosts_file.h"],
    ),
    deps = [
        ":hosts_file",
        "//base:console",
        "//checkpoint",
        "//job:run_folder",
        "//net:scheduler_link",
        "//proto:agent",
    ],
)
