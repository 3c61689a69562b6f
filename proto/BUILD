load(":proto.bzl", "proto_cc_library")

package(default_visibility = [
    "//checkpoint:__pkg__",
    "//client:__pkg__",
    "//data:__pkg__",
    "//engine:__pkg__",
    "//job:__pkg__",
    "//net:__pkg__",
    "//nn:__subpackages__",
    "//node:__pkg__",
    "//protocol:__pkg__",
    "//scheduler:__pkg__",
    "//server:__pkg__",
    "//store:__pkg__",
    "//tests:__subpackages__",
    "//tools:__subpackages__",
    "//worker:__pkg__",
])

proto_cc_library(
    name = "agent",
    imports = [
        "collective",
        "control",
        "job",
        "script",
        "tensor",
    ],
)

proto_cc_library(
    name = "control",
    imports = [
        "collective",
        "job",
        "script",
        "tensor",
    ],
)

proto_cc_library(name = "collective")

proto_cc_library(
    name = "description",
    imports = [
        "job",
        "tensor",
    ],
)

proto_cc_library(name = "events")

proto_cc_library(
    name = "exchange",
    imports = [
        "collective",
        "job",
        "keys",
        "script",
        "tensor",
    ],
)

proto_cc_library(
    name = "keys",
    imports = [
        "job",
        "tensor",
    ],
)

proto_cc_library(
    name = "checkpoint",
    imports = [
        "collective",
        "control",
        "job",
        "script",
        "tensor",
    ],
)

proto_cc_library(name = "job")

proto_cc_library(name = "model")

proto_cc_library(
    name = "script",
    imports = [
        "job",
        "tensor",
    ],
)

proto_cc_library(
    name = "status",
    imports = [
        "collective",
        "control",
        "job",
        "script",
        "tensor",
    ],
)

proto_cc_library(
    name = "tensor",
    imports = ["job"],
)
