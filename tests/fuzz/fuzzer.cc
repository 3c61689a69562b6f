// The libFuzzer entry for the target that LOCKSTEP_FUZZ_TARGET names. Without one it lists them.

#include <cstdio>
#include <cstdlib>

#include "base/file.h"
#include "job/environment.h"
#include "tests/fuzz/targets.h"

namespace {
bool (*run)(std::string_view) = nullptr;
}  // namespace

extern "C" int LLVMFuzzerInitialize(int* /*argc*/, char*** /*argv*/) {
  const std::string wanted = lockstep::Variable("LOCKSTEP_FUZZ_TARGET");
  for (const lockstep::FuzzTarget& target : lockstep::AllFuzzTargets()) {
    if (wanted.empty()) std::puts(target.name.c_str());
    if (target.name != wanted) continue;
    run = target.run;
    for (size_t i = 0; i < target.seeds.size(); ++i) {
      lockstep::ReplaceFile(absl::StrCat(lockstep::Variable("LOCKSTEP_FUZZ_CORPUS"), "/seed-", i),
                            {{target.seeds[i]}})
          .IgnoreError();
    }
  }
  if (run == nullptr) std::exit(wanted.empty() ? 0 : lockstep::kExitBadInput);
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const char* data, size_t size) {
  run({data, size});
  return 0;
}
