"""One test program for each folder."""

def unit_test(name, deps):
    native.cc_test(
        name = name,
        size = "medium",
        srcs = native.glob(["*_test.cc"]),
        copts = ["-O1"],  # Compiling them takes longer than running them.
        deps = deps + ["//tests/support"],
    )
