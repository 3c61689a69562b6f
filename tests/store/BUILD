load("//tests:unit_test.bzl", "unit_test")

unit_test(
    name = "store",
    deps = [
        "//store",
        "//store:work_sharing",
        "@conda//:highway",
    ],
)
