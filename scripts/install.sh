#!/bin/sh
# sh install.sh [RELEASE]: installs the coppice executable for this processor, once its checksum is found right.
#
# RELEASE is the folder or the https URL that has a release's files, and by default this script's own folder. The executable goes
# into $COPPICE_INSTALL_DIR, or else ~/.local/bin.
set -eu

fail() {
    printf 'error: %s\n' "$1" >&2
    exit 1
}

fetch() {
    case $release in
    https://*) curl --proto =https --fail --silent --show-error --location --output "$scratch/$1" "$release/$1" ;;
    *://*) fail "a release is a folder or an https URL, and not $release" ;;
    *) cp -- "$release/$1" "$scratch/$1" ;;
    esac || fail "cannot get $1 from $release"
}

main() {
    release=${1:-$(dirname -- "$0")} folder=${COPPICE_INSTALL_DIR:-$HOME/.local/bin}
    case $(uname -sm) in
    'Linux x86_64' | 'Linux aarch64') archive=coppice-$(uname -m)-linux.tar.gz ;;
    *) fail "coppice needs Linux on x86-64 or arm64, and this is $(uname -sm). On a Mac, install it in a virtual machine." ;;
    esac
    mkdir -p -- "$folder"
    # Beside its place, so that one rename replaces an executable that is running.
    scratch=$(mktemp -d -- "$folder/.coppice-XXXXXX")
    trap 'rm -rf -- "$scratch"' EXIT
    fetch SHA256SUMS
    fetch "$archive"
    sum=$(sha256sum <"$scratch/$archive")
    tr -d '\r' <"$scratch/SHA256SUMS" | grep -qFx "${sum%% *}  $archive" ||
        fail "$archive doesn't have the checksum that SHA256SUMS gives, so nothing was installed"
    tar -xzf "$scratch/$archive" -C "$scratch" coppice
    version=$("$scratch/coppice" --version)
    mv -f -- "$scratch/coppice" "$folder/coppice"
    printf 'Installed %s as %s\n' "$version" "$folder/coppice"
    case :$PATH: in
    *:"$folder":*) ;;
    *) printf 'Add %s to your PATH.\n' "$folder" ;;
    esac
}

# Last, so that a download which breaks off runs nothing.
main "$@"
