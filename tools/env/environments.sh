# shellcheck shell=bash
# Creates the conda environments on demand, without root. Sourced by tools/dev.
#
#   LOCKSTEP_CACHE            where environments live (default: ~/.cache/lockstep)
#   LOCKSTEP_MICROMAMBA_URL   where micromamba is fetched from when no conda tool is installed

cache=${LOCKSTEP_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/lockstep}
micromamba_releases=https://github.com/mamba-org/micromamba-releases/releases/download/2.3.3-0

fail() {
  echo "error: $*" >&2
  exit 1
}

download() {
  if command -v curl >/dev/null; then
    curl --fail --silent --show-error --location --connect-timeout 20 --max-time 600 -o "$2" "$1"
  elif command -v wget >/dev/null; then
    wget --quiet --timeout=20 --tries=2 -O "$2" "$1"
  else
    fail "fetching micromamba needs curl or wget; install one of them, or micromamba, mamba or conda"
  fi
}

fetch_micromamba() {
  local url=${LOCKSTEP_MICROMAMBA_URL:-$micromamba_releases}/micromamba-linux-64
  local part=$cache/bin/micromamba.$$ expected found
  echo "No micromamba, mamba or conda is installed; fetching $url" >&2
  mkdir -p "$cache/bin"
  if ! download "$url" "$part" || ! download "$url.sha256" "$part.sha256"; then
    rm -f "$part" "$part.sha256"
    fail "could not fetch $url; install micromamba, mamba or conda and try again"
  fi
  expected=$(head -c 64 "$part.sha256")
  found=$(sha256sum <"$part" | head -c 64)
  rm "$part.sha256"
  if [[ $found != "$expected" ]]; then
    rm "$part"
    fail "$url arrived damaged: expected SHA-256 $expected, found $found"
  fi
  chmod +x "$part"
  mv "$part" "$cache/bin/micromamba"
}

# Prints the path of a program that can create conda environments.
conda_tool() {
  local name
  for name in micromamba mamba conda; do
    if type -P "$name"; then return; fi
  done
  [[ -x $cache/bin/micromamba ]] || fetch_micromamba
  echo "$cache/bin/micromamba"
}

# environment NAME FILE: prints the prefix of the environment that FILE describes. The prefix is
# named after the file's content, so checkouts share it and a changed pin makes a new one.
environment() {
  local name=$1 file=$2 prefix tool
  [[ $(uname -sm) == "Linux x86_64" ]] || fail "Lockstep needs Linux on x86-64; this is $(uname -sm)"
  [[ $cache != *[[:space:]]* ]] ||
    fail "conda's Bazel cannot live in '$cache'; set LOCKSTEP_CACHE to a path without spaces"
  prefix=$cache/envs/$name-$(sha256sum <"$file" | head -c 12)
  if [[ ! -e $prefix/.complete ]]; then
    mkdir -p "$cache/envs"
    (
      flock --timeout 3600 9 || fail "waited an hour for another process to create $prefix"
      [[ ! -e $prefix/.complete ]] || exit 0
      tool=$(conda_tool) || exit
      echo "Creating the $name environment in $prefix (once, a minute or two)" >&2
      rm -rf "$prefix"
      export MAMBA_ROOT_PREFIX=${MAMBA_ROOT_PREFIX:-$cache/mamba} CONDA_ALWAYS_YES=true MAMBA_ALWAYS_YES=true
      if ! "$tool" env create --quiet --prefix "$prefix" --file "$file" </dev/null >"$prefix.log" 2>&1; then
        tail -n 30 "$prefix.log" >&2
        fail "$tool could not create the $name environment from $file"
      fi
      touch "$prefix/.complete"
    ) 9>"$prefix.lock" || exit
  fi
  echo "$prefix"
}
