# Sourced by the scripts that build for either processor.

# The Debian packages that a build for this processor lacks. It is x86_64 or aarch64.
lacking_to_build_for() {
    local debian=${1/x86_64/amd64}
    command -v "$1-linux-gnu-gcc" >/dev/null || echo "gcc-${1/_/-}-linux-gnu libc6-dev-${debian/aarch64/arm64}-cross"
}

# Installs Rust's library for it, and tells cargo of its C compiler.
prepare_to_build_for() {
    local target=$1-unknown-linux-gnu lacking
    lacking=$(lacking_to_build_for "$1")
    [[ -z $lacking ]] || { echo "error: a build for $1 needs these Debian packages: $lacking" >&2 && return 1; }
    [[ -d $(rustc --print target-libdir --target "$target") ]] || rustup target add "$target"
    target=${target//-/_}
    export "CC_$target=$1-linux-gnu-gcc" "CARGO_TARGET_${target^^}_LINKER=$1-linux-gnu-gcc"
}
