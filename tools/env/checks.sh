# shellcheck shell=bash
# Linters, formatters and fuzzers. Sourced by tools/dev, and run in the repository's root.

# Prints the project's files that match any of the name patterns.
sources() {
  local pattern
  for pattern in "$@"; do
    find . \( -name .git -o -path ./build -o -path ./runs \) -prune -o -type f -name "$pattern" -printf '%P\n'
  done | sort
}

shell_scripts() { sources '*.sh' && printf '%s\n' tools/dev tools/launch .ci/run examples/run; }
bazel_files() { sources BUILD '*.BUILD' '*.bzl' WORKSPACE; }

quiet_query() { bazel query --noshow_progress --output=streamed_jsonproto "$1"; }

# Clang, with the build environment's own standard library and headers.
clang_flags() {
  local prefix
  prefix=$(build_prefix)
  printf '%s\n' --no-default-config --target=x86_64-conda-linux-gnu "--gcc-toolchain=$prefix" \
    "--sysroot=$prefix/x86_64-conda-linux-gnu/sysroot" "-isystem$prefix/include"
}

run_tidy() {
  local lint=$1 cuda flags kind choice status=0 others=(-e '^$')
  cuda=$(cuda_toolkit)
  mapfile -t flags < <(clang_flags)
  flags+=("-resource-dir=$("$lint/clang" -print-resource-dir)")
  flags+=(-std=c++20 -I. -Iclient/include -isystembuild/bazel-bin -isystembuild/tidy -fopenmp -D{GLOG_USE_GLOG_EXPORT,GLOG_USE_GFLAGS,HWY_COMPILE_ONLY_STATIC})
  if [[ -n $cuda ]]; then
    flags+=("-isystem$cuda/include" "-isystem$cuda/targets/x86_64-linux/include")
  else
    echo "clang-tidy leaves out the CUDA back end, since there is no CUDA toolkit" >&2
    others=(-e '^kernels/cuda/' -e '^tests/kernels/cuda/')
  fi
  quiet_bazel build //proto/... //nn:built_in_models
  mkdir -p build/tidy
  # Clang lacks this form of the attribute.
  sed 's/__malloc__ (omp_free),//' "$(find "$(build_prefix)/lib/gcc" -name omp.h -print -quit)" >build/tidy/omp.h
  # Most of clang-tidy's time would go into parsing the same large headers for each file.
  printf '#include <%s>\n' algorithm filesystem functional map ranges absl/status/statusor.h absl/strings/str_format.h \
    proto/{checkpoint,exchange,status}.pb.h >build/tidy/source.h
  printf '#include "%s"\n' source.h gmock/gmock.h >build/tidy/test.h
  for kind in source test; do
    [[ $kind == test ]] && choice=(-e '_test\.cc$') || choice=(-v -e '_test\.cc$')
    "$lint/clang" "${flags[@]}" -x c++-header -fpch-instantiate-templates "build/tidy/$kind.h" -o "build/tidy/$kind.pch"
    sources '*.cc' | grep -v "${others[@]}" | grep "${choice[@]}" |
      xargs -P "$(nproc)" -I {} "$lint/clang-tidy" --quiet {} -- "${flags[@]}" -include-pch "build/tidy/$kind.pch" 2>&1 |
      sed '/^[0-9]* warnings\? generated\.$/d' || status=1
  done
  return $status
}

run_lint() {
  local lint python failed=()
  lint=$(lint_prefix)/bin
  python=$(test_prefix)/bin/python
  sources '*.cc' '*.cu' '*.h' '*.proto' | xargs "$lint/clang-format" --dry-run --Werror || failed+=(clang-format)
  bazel_files | xargs "$lint/buildifier" -mode=check -lint=warn \
    -warnings=-native-cc-binary,-native-cc-library,-native-cc-test,-native-cc-toolchain,-native-cc-toolchain-suite,-native-py ||
    failed+=(buildifier)
  quiet_query 'kind(cc_.*, //...)' | "$python" tools/check_includes.py || failed+=(includes)
  sources '*.h' | xargs "$python" tools/check_snapshots.py || failed+=(snapshots)
  shell_scripts | xargs "$lint/shellcheck" --external-sources || failed+=(shellcheck)
  { "$lint/ruff" check --quiet . && "$lint/ruff" format --quiet --check .; } || failed+=(ruff)
  sources '*.py' | grep -v '^tests/' | xargs "$python" -m mypy || failed+=(mypy)
  run_tidy "$lint" || failed+=(clang-tidy)
  ((${#failed[@]} == 0)) || fail "these checks failed: ${failed[*]}"
  echo "All checks pass."
}

run_format() {
  local lint
  lint=$(lint_prefix)/bin
  sources '*.cc' '*.cu' '*.h' '*.proto' | xargs "$lint/clang-format" -i
  bazel_files | xargs "$lint/buildifier"
  "$lint/ruff" check --quiet --select=I --fix .
  "$lint/ruff" format --quiet .
}

# libFuzzer needs Clang, so this build has an output folder of its own.
run_fuzz() {
  local seconds=${1:-10} compiler=$PWD/build/fuzz/clang prefix script target
  local fuzzer=build/fuzz/bazel-bin/tests/fuzz/fuzzer
  prefix=$(build_prefix)
  mkdir -p build/fuzz
  script="#!/usr/bin/env bash
exec $(printf '%q ' "$(lint_prefix)/bin/clang" -Qunused-arguments "-L$prefix/lib" "-Wl,-rpath,$prefix/lib")$(clang_flags | xargs -d '\n' printf '%q ') \"\$@\""
  [[ $(cat "$compiler" 2>/dev/null) == "$script" ]] || { echo "$script" >"$compiler" && chmod +x "$compiler"; }
  bazel --output_base="$prefix/share/bazel/fuzz-$(sha256sum <<<"$PWD" | head -c 12)" --max_idle_secs=10 \
    build --config=fuzz --repo_env=CC="$compiler" //tests/fuzz:fuzzer
  for target in ${2:-$("$fuzzer")}; do
    echo "Fuzzing $target for $seconds s"
    mkdir -p "build/fuzz/corpus/$target"
    LOCKSTEP_FUZZ_TARGET=$target LOCKSTEP_FUZZ_CORPUS=build/fuzz/corpus/$target "$fuzzer" -max_total_time="$seconds" \
      -timeout=10 -rss_limit_mb=3000 -verbosity=0 -print_final_stats=1 -artifact_prefix="build/fuzz/$target-" "build/fuzz/corpus/$target"
  done
}
