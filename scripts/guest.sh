# Sourced by the scripts that try coppice on a root folder of its own. They need root, mmdebstrap, kmod, cpio and QEMU.

target=$(realpath -m "${CARGO_TARGET_DIR:-target}")
scratch=$(mktemp -d /var/tmp/coppice-guest-XXXXXX)
trap 'rm -rf "$scratch"' EXIT
root=$scratch/root

processor_of() { [[ $1 == amd64 ]] && echo x86_64 || echo aarch64; }

# make_root ARCHITECTURE PACKAGE...: makes $root anew, of Debian's commonest programs and these. The packages are only unpacked,
# since their scripts would have to be emulated.
make_root() {
    local architecture=$1 packages=(base-files base-passwd bash busybox-static coreutils dash diffutils findutils grep gzip hostname
        iproute2 kmod libc-bin mawk mount ncurses-base procps python3 sed tar util-linux "${@:2}")
    local kept=$target/guests/$architecture-$(cksum <<<"${packages[*]}" | cut -d' ' -f1) folder
    rm -rf "$root"
    if [[ ! -d $kept ]]; then
        unshare --mount mmdebstrap --quiet --variant=extract --architectures="$architecture" --include="${packages[*]}" trixie "$root"
        for folder in bin sbin lib; do [[ -e $root/$folder ]] || ln -s "usr/$folder" "$root/$folder"; done
        cp "$root/usr/share/base-passwd/passwd.master" "$root/etc/passwd"
        cp "$root/usr/share/base-passwd/group.master" "$root/etc/group"
        echo '127.0.0.1 localhost' >"$root/etc/hosts"
        ln -s mawk "$root/usr/bin/awk"
        [[ ! -e $root/usr/bin/gcc ]] || ln -s gcc "$root/usr/bin/cc"
        [[ ! -e $root/usr/lib/jvm ]] || (cd "$root/usr/bin" && ln -s ../lib/jvm/default-java/bin/java{,c} .)
        "qemu-$(processor_of "$architecture")-static" -L "$root" "$root/usr/bin/python3" \
            -m compileall -q -s "$root" -p / "$root"/usr/lib/python3.*
        mkdir -p "$target/guests"
        mv "$root" "$kept"
    fi
    cp -a "$kept" "$root"
    mkdir -p "$root"/{etc/ssl/certs,home,mnt,opt}
    find "$root/usr/share" -path '*/ca-certificates/mozilla/*.crt' -exec cat {} + >"$root/etc/ssl/certs/ca-certificates.crt"
}

# debian_kernel PACKAGE: gives the file of the kernel that a package such as linux-image-cloud-arm64 or linux-image-amd64 stands for.
debian_kernel() {
    local mirror=http://deb.debian.org/debian file=$target/guests/$1.deb architecture=arm64 name
    [[ $1 != *amd64* ]] || architecture=amd64
    if [[ ! -e $file ]]; then
        curl -fsS $mirror/dists/trixie/main/binary-$architecture/Packages.xz | xz -d >"$scratch/packages"
        field() { awk -v RS= -v first="Package: $1" 'index($0, first "\n") == 1' "$scratch/packages" | grep -oP -m1 "^$2: \K\S+"; }
        name=$(field "$1" Depends)
        curl -fsS -o "$scratch/kernel" "$mirror/$(field "$name" Filename)"
        sha256sum --check --quiet <<<"$(field "$name" SHA256)  $scratch/kernel" >&2
        install -D -m644 "$scratch/kernel" "$file"
    fi
    echo "$file"
}

# boot KERNEL.deb: runs the bash script $root/check as root, in an emulator with no network. Its status is that script's.
boot() {
    local architecture version machine console module
    architecture=$(dpkg-deb --field "$1" Architecture)
    case $architecture in
    amd64) machine=(-cpu max) console=ttyS0 ;;
    # The architected way to sign pointers is many times slower to emulate.
    arm64) machine=(-machine virt -cpu max,pauth-impdef=on) console=ttyAMA0 ;;
    esac
    dpkg-deb --fsys-tarfile "$1" | tar -x --keep-directory-symlink -C "$root"
    version=$(basename "$root"/usr/lib/modules/*)
    depmod --basedir "$root" "$version"

    # Not every kernel has the disk's driver built in.
    install -D "$root/usr/bin/busybox" "$scratch/initrd/busybox"
    {
        echo '#!/busybox sh'
        modprobe --dirname "$root" --set-version "$version" --show-depends --all virtio_pci virtio_blk crc32c ext4 |
            awk '$1 == "insmod" && !seen[$2]++ { print $2 }' | while read -r module; do
            xz -dcf "$module" >"$scratch/initrd/${module##*/}.ko"
            echo "/busybox insmod /${module##*/}.ko"
        done
        echo '/busybox mkdir -p /root; /busybox mount -t devtmpfs none /dev; /busybox mount -t ext4 /dev/vda /root'
        echo 'exec /busybox switch_root /root /init'
    } >"$scratch/initrd/init"

    cat >"$root/init" <<'END'
#!/bin/bash
export PATH=/usr/bin:/usr/sbin HOME=/root LANG=C.UTF-8 TERM=dumb NO_COLOR=1
mount -t proc none /proc; mount -t sysfs none /sys; mount -t cgroup2 none /sys/fs/cgroup; mount -t devtmpfs none /dev
mkdir -p /dev/{pts,shm}; mount -t devpts none /dev/pts; mount -t tmpfs none /dev/shm; ln -s /proc/self/fd /dev/fd
ln -s fd/0 /dev/stdin; ln -s fd/1 /dev/stdout; ln -s fd/2 /dev/stderr
chmod 1777 /tmp /var/tmp; ldconfig; modprobe overlay; ip link set lo up
echo "Linux $(uname -rm), with pages of $(getconf PAGESIZE) bytes"
bash /check </dev/null
echo "the guest's status: $?"
echo o >/proc/sysrq-trigger
sleep 60
END
    chmod +x "$scratch/initrd/init" "$root/init"
    (cd "$scratch/initrd" && find . | cpio --quiet -o -H newc) >"$scratch/initrd.cpio"
    mkfs.ext4 -qF -d "$root" "$scratch/disk" 16G >/dev/null

    "qemu-system-$(processor_of "$architecture")" -accel tcg "${machine[@]}" -smp 2 -m 6G -nographic -no-reboot -nic none \
        -kernel "$root/boot/vmlinuz-$version" -initrd "$scratch/initrd.cpio" -drive "file=$scratch/disk,format=raw,if=virtio,cache=unsafe" \
        -append "console=$console quiet panic=-1 mitigations=off" </dev/null | tee "$scratch/log"
    grep -q "the guest's status: 0" "$scratch/log"
}
