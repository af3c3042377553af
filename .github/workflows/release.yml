# Builds and tries the release of a tag such as v1.2.3, and leaves it as a draft for a maintainer to publish.
name: release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  build:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - name: Check that the tag is the version
        run: grep -qFx "version = \"${GITHUB_REF_NAME#v}\"" Cargo.toml
      - name: Install the tools
        run: |
          sudo apt-get update -qq
          sudo apt-get install -qq --no-install-recommends cpio debian-archive-keyring gcc-aarch64-linux-gnu kmod \
            libc6-dev-arm64-cross mmdebstrap python3-pip python3-venv qemu-system-arm qemu-user-static
          rustup default "$(grep -oP '^rust-version = "\K[^"]+' Cargo.toml)"
      - run: scripts/build-release
      - name: Install each file on a bare root
        run: |
          sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
          sudo scripts/test-release
      - uses: actions/upload-artifact@v4
        with:
          name: dist
          path: target/dist
          if-no-files-found: error

  draft:
    needs: build
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          name: dist
      - env:
          GH_TOKEN: ${{ github.token }}
          GH_REPO: ${{ github.repository }}
        run: |
          sha256sum --check SHA256SUMS
          gh release create "$GITHUB_REF_NAME" --draft --verify-tag --notes 'See CHANGELOG.md.' ./*
