filegroup(
    name = "programs",
    srcs = [
        "//scheduler:lockstep-scheduler",
        "//server:lockstep-server",
        "//tools/cli:lockstep",
        "//worker:lockstep-worker",
    ],
)
