"""A script that connects a new network namespace to Canter, and then becomes another program.

Its arguments are the descriptor of a Unix socket, and the program's command line. A socket stays
in the namespace that it was made in, so the UDP socket that this script sends back is the only way
to reach the program. The script runs for each race, so it imports nothing of Canter's.
"""

import fcntl
import os
import socket
import struct
import sys

_SET_INTERFACE_FLAGS, _IS_UP = 0x8914, 1
"""Linux's `SIOCSIFFLAGS` and `IFF_UP`."""

if __name__ == "__main__":
    _, descriptor, *command = sys.argv
    with (
        socket.socket(fileno=int(descriptor)) as link,
        socket.socket(type=socket.SOCK_DGRAM) as udp,
    ):
        fcntl.ioctl(udp, _SET_INTERFACE_FLAGS, struct.pack("16sh22x", b"lo", _IS_UP))
        socket.send_fds(link, [b"\0"], [udp.fileno()])
    os.execvp(command[0], command)
