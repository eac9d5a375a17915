"""Joins two new network interfaces by a link that delays every packet, since many kernels lack netem.

Usage: delay_line.py MILLISECONDS INTERFACE INTERFACE
"""

import contextlib
import fcntl
import os
import queue
import struct
import sys
import threading
import time

# From linux/if_tun.h.
TUNSETIFF = 0x400454CA
IFF_TUN = 0x0001
IFF_NO_PI = 0x1000
LARGEST_PACKET = 1 << 16


def create_interface(name: str) -> int:
    descriptor = os.open("/dev/net/tun", os.O_RDWR)
    fcntl.ioctl(descriptor, TUNSETIFF, struct.pack("16sH22x", name.encode(), IFF_TUN | IFF_NO_PI))
    return descriptor


def carry(source: int, target: int, seconds: float) -> None:
    """Starts the two threads of one direction. TCP's windows bound their queue."""
    packets: queue.SimpleQueue[tuple[float, bytes]] = queue.SimpleQueue()

    def take() -> None:
        while packet := os.read(source, LARGEST_PACKET):
            packets.put((time.monotonic() + seconds, packet))

    def deliver() -> None:
        while True:
            due, packet = packets.get()
            if (early := due - time.monotonic()) > 0:
                time.sleep(early)
            # An interface that is not up yet loses the packet.
            with contextlib.suppress(OSError):
                os.write(target, packet)

    for work in (take, deliver):
        threading.Thread(target=work).start()


def main() -> None:
    seconds = float(sys.argv[1]) / 1000
    one, other = map(create_interface, sys.argv[2:])
    carry(one, other, seconds)
    carry(other, one, seconds)


if __name__ == "__main__":
    main()
