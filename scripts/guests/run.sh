#!/usr/bin/env bash
# Boots two emulated hosts that have a real verbs stack and no card (Soft-RoCE), and runs a shell command in each.
# It needs Debian, and root to install QEMU.
#
# Usage: run.sh FIRST SECOND
#
# It ends when SECOND does, with its status. Host N (1 or 2) has the cards rdma0, on 192.0.2.N, and rdma1, on
# 198.51.100.N. Each is wired to the other host and to nothing else. Both see this machine's files, start in the current
# folder and lose what they write, except to the folder $EXCHANGE. They get PATH and LD_LIBRARY_PATH.
set -euo pipefail
[ $# = 2 ] || { echo "usage: $0 FIRST SECOND" >&2 && exit 2; }
commands=("" "$1" "$2")
here=$(dirname "$(realpath "$0")")
kernel=$(realpath -m "${CARGO_TARGET_DIR:-$here/../../target}/guest-kernel")
as_root=$([ "$(id -u)" = 0 ] || echo sudo)
PATH=$PATH:/usr/sbin:/sbin
time_limit=${GUEST_SECONDS:-3600}

install_packages() {
    local packages=(qemu-system-x86 busybox-static kmod iproute2 nftables ibverbs-providers)
    dpkg -s "${packages[@]}" >/dev/null 2>&1 && return
    $as_root apt-get update -qq
    $as_root env DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends "${packages[@]}" >/dev/null
}

# Debian's kernel is only unpacked, never installed.
unpack_kernel() {
    [ -d "$kernel" ] && return
    local unpacked=$kernel.partial package
    rm -rf "$unpacked" && mkdir -p "$unpacked"
    $as_root apt-get update -qq
    package=$(apt-cache depends linux-image-amd64 | sed -n 's/^ *Depends: //p' | head -n 1)
    (cd "$unpacked" && apt-get download -qq -o APT::Sandbox::User=root "$package" && dpkg -x ./*.deb . && rm ./*.deb)
    depmod -b "$unpacked" "$(ls "$unpacked/lib/modules")"
    mv "$unpacked" "$kernel"
}

# The initramfs has just the modules that mount this machine's root, numbered in the order in which they load.
pack_initramfs() {
    local root=$scratch/initramfs number=100 module
    mkdir "$root"
    cp /bin/busybox "$root"
    for module in $(modprobe -d "$kernel" -S "$release" --show-depends -a virtio_pci 9pnet_virtio 9p overlay |
        awk '$1 == "insmod" && !seen[$2]++ { print $2 }'); do
        cp "$module" "$root/$((number++)).ko"
    done
    cat >"$root/init" <<END
#!/busybox sh
for module in /*.ko; do /busybox insmod \$module; done
/busybox mkdir /lower /changes /merged
/busybox mount -t 9p -o ro,trans=virtio,msize=512000,cache=loose root /lower
/busybox mount -t tmpfs changes /changes
/busybox mkdir /changes/upper /changes/work
/busybox mount -t overlay -o lowerdir=/lower,upperdir=/changes/upper,workdir=/changes/work root /merged
/busybox mount -t 9p -o trans=virtio,msize=512000 exchange "/merged$EXCHANGE"
exec /busybox switch_root /merged /bin/bash "$here/init.sh" "$EXCHANGE"
END
    chmod +x "$root/init"
    (cd "$root" && find . | busybox cpio -o -H newc 2>/dev/null) >"$scratch/initrd"
}

boot() {
    local host=$1 wires=() card
    for card in 0 1; do
        wires+=(-netdev "dgram,id=wire$card,local.type=unix,local.path=$scratch/wire$card.$host,remote.type=unix,remote.path=$scratch/wire$card.$((3 - host))")
        wires+=(-device "virtio-net-pci,netdev=wire$card,romfile=,mac=02:00:00:00:0$card:0$host")
    done
    # On a busy machine one processor is several times faster than two.
    exec timeout "$time_limit" qemu-system-x86_64 -accel tcg -cpu max -smp 1 -m "${GUEST_MEMORY:-6G}" -nodefaults -display none -no-reboot \
        "${wires[@]}" -serial "file:$scratch/console.$host" \
        -virtfs local,path=/,mount_tag=root,security_model=none,readonly=on,multidevs=remap \
        -virtfs "local,path=$EXCHANGE,mount_tag=exchange,security_model=none" \
        -kernel "$kernel/boot/vmlinuz-$release" -initrd "$scratch/initrd" \
        -append "console=ttyS0 quiet panic=-1 mitigations=off cryptomgr.notests HOST=$host" </dev/null 2>>"$scratch/console.$host.qemu"
}

install_packages
unpack_kernel
release=$(ls "$kernel/lib/modules")
scratch=$(mktemp -d)
trap 'jobs -pr | xargs -r kill; wait; rm -rf "$scratch"' EXIT
EXCHANGE=$scratch/exchange
mkdir "$EXCHANGE"
folder=$PWD
export LD_LIBRARY_PATH=${LD_LIBRARY_PATH:-}
declare -p commands folder kernel PATH LD_LIBRARY_PATH >"$EXCHANGE/orders"
touch "$EXCHANGE"/output.{1,2}
pack_initramfs

boot 1 &
boot 2 &
second=$!
tail -qn +1 -s 0.2 -f --pid $second "$EXCHANGE"/output.{1,2}
if [ ! -s "$EXCHANGE/status.2" ]; then
    echo "the second host ended without a status, or took over $time_limit s:" >&2
    tail -n 30 "$scratch"/console.2* >&2
    exit 1
fi
exit "$(<"$EXCHANGE/status.2")"
