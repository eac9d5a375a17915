#!/usr/bin/env bash
# The first process of a host of run.sh, once this machine's root is mounted. The kernel passes HOST.
set -e
export EXCHANGE=$1 HOME=/root
# shellcheck disable=SC1091
. "$EXCHANGE/orders"
PATH=$PATH:/usr/sbin:/sbin

mount -t proc proc /proc
mount -t sysfs sys /sys
mount -t devtmpfs dev /dev
mkdir -p /dev/shm /lib/modules
mount -t tmpfs shm /dev/shm
mount -t tmpfs tmp /var/tmp
export TMPDIR=/var/tmp
ln -s /proc/self/fd /dev/fd
echo "host$HOST" >/proc/sys/kernel/hostname
ulimit -l unlimited -n 65536

# Soft-RoCE and nftables load further modules as they need them.
mount --bind "$kernel/lib/modules" /lib/modules
modprobe -a crc32_generic crc32c_generic virtio_net ib_uverbs rdma_ucm
ip link set lo up
card=0
for network in 192.0.2 198.51.100; do
    ip address add "$network.$HOST/24" dev eth$card
    ip link set eth$card mtu 9000 up
    rdma link add rdma$card type rxe netdev eth$card
    card=$((card + 1))
done
# Otherwise libfabric asks for a longer completion queue than Soft-RoCE has.
export FI_UNIVERSE_SIZE=4
# UCX tells cards apart by their PCI addresses, which these lack, and would look for both cards' routes on one interface.
export UCX_IB_ROCE_REACHABILITY_MODE=local_subnet

touch "$EXCHANGE/ready.$HOST"
until [ -e "$EXCHANGE/ready.$((3 - HOST))" ]; do sleep 0.2; done
cd "$folder"
status=0
bash -c "${commands[HOST]}" </dev/null >>"$EXCHANGE/output.$HOST" 2>&1 || status=$?
echo $status >"$EXCHANGE/status.$HOST"
# The first host stays, since the second may still need its kernel.
[ "$HOST" = 2 ] || sleep infinity
echo o >/proc/sysrq-trigger
sleep infinity
