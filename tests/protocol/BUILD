load("//tests:unit_test.bzl", "unit_test")

unit_test(
    name = "protocol",
    deps = [
        "//base",
        "//protocol:compression",
        "//protocol:half_pull",
        "//protocol:layout",
        "//protocol:piece_batch",
        "//protocol:plan",
        "//tests/support:fixtures",
    ],
)
