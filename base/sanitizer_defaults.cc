// Defaults for builds under a sanitizer. They are compiled in so that they also hold on a remote
// host. The environment's libraries are not instrumented, which is the reason for each.

// NOLINTBEGIN(bugprone-reserved-identifier): the sanitizers choose these names.

// Protobuf's library grows the arrays whose ends its inline code has marked.
extern "C" const char* __asan_default_options() { return "detect_container_overflow=0"; }

extern "C" const char* __tsan_default_options() { return "halt_on_error=1"; }

// ZeroMQ's queues, OpenMP's barriers and glibc's lock on the time zone are invisible to TSan, so
// what they hand over looks like a race.
extern "C" const char* __tsan_default_suppressions() {
  return "called_from_lib:libzmq.so.5\n"
         "called_from_lib:libsodium.so.26\n"
         "called_from_lib:libgomp.so.1\n"
         "called_from_lib:libdnnl.so.3\n"
         "race:LogMessageTime\n"
         "race:ReleasePayload\n"
         "race:_omp_fn\n";
}

// NOLINTEND(bugprone-reserved-identifier)
