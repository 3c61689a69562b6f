# shellcheck shell=bash
# Lays out the installed tree: bin/, lib/ with every library but glibc's, and share/lockstep/.
# Sourced by tools/dev.

# Prints the libraries from environment $1 that the programs $2... load.
libraries_of() {
  local prefix=$1
  shift
  LD_LIBRARY_PATH='' ldd "$@" | awk -v prefix="$prefix/" '$2 == "=>" && index($3, prefix) == 1 { print $3 }' |
    xargs -n 1 basename | sort -u
}

# write_tree ROOT PREFIX CUDA TREE: does nothing if TREE is current. Files are replaced by renaming, so
# a job that runs from TREE is not disturbed.
write_tree() {
  local root=$1 prefix=$2 cuda=$3 tree=$4 bin=$1/build/bazel-bin program library stamp part
  local programs=("$bin/tools/cli/lockstep" "$bin"/scheduler/lockstep-scheduler
    "$bin"/server/lockstep-server "$bin"/worker/lockstep-worker)
  local backend=()
  [[ -z $cuda ]] || backend=("$bin/kernels/cuda/liblockstep_cuda.so")
  local shared=("$root/examples/fashion-mnist" "$root/nn/models")
  stamp=$({ echo "$prefix" && find -L "${programs[@]}" "${backend[@]}" "${shared[@]}" "${BASH_SOURCE[0]}" -printf '%p %s %T@\n'; } | sha256sum)
  [[ $(cat "$tree.stamp" 2>/dev/null) != "$stamp" || ! -d $tree ]] || return 0

  part=$tree.part
  rm -rf "$part" "$tree.stamp"
  mkdir -p "$part"/{bin,lib,share/lockstep}
  for program in "${programs[@]}"; do
    install -m 755 "$program" "$part/bin/"
    # An RPATH, unlike a RUNPATH, wins over a user's LD_LIBRARY_PATH.
    "$prefix/bin/patchelf" --force-rpath --set-rpath "\$ORIGIN/../lib" "$part/bin/${program##*/}"
  done
  # cuDNN and cuBLAS are gigabytes, and stay the host's. LD_LIBRARY_PATH wins over where they were here.
  for library in "${backend[@]}"; do
    install -m 755 "$library" "$part/lib/"
    "$prefix/bin/patchelf" --set-rpath "\$ORIGIN:$cuda/lib64:$cuda/lib" "$part/lib/${library##*/}"
  done
  for library in $(libraries_of "$prefix" "${programs[@]}" "${backend[@]}"); do
    install -m 755 "$prefix/lib/$library" "$part/lib/"
    case $library in
      libstdc++* | libgcc_s* | libgomp*) "$prefix/bin/x86_64-conda-linux-gnu-strip" --strip-debug "$part/lib/$library" ;;
    esac
  done
  cp -r "${shared[@]}" "$part/share/lockstep/"
  # The manifest lists what the launcher copies to a host; its hash names the copy.
  (cd "$part" && find bin lib share -type f -print0 | LC_ALL=C sort -z | xargs -0 sha256sum) >"$tree.manifest"
  mv "$tree.manifest" "$part/share/lockstep/manifest"
  copy_tree "$part" "$tree"
  rm -rf "$part"
  echo "$stamp" >"$tree.stamp"
}

# copy_tree FROM TO: leaves alone whatever else TO holds.
copy_tree() {
  mkdir -p -- "$2" || fail "cannot make the folder $2"
  cp -r --remove-destination -- "$1"/{bin,lib,share} "$2"/
}
