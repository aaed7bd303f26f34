"""Running a command in a network namespace that has only ``lo``, for programs that listen on every interface.

Usage: python tests/loopback.py COMMAND...
"""

import fcntl
import os
import socket
import struct
import sys

_SET_INTERFACE_FLAGS, _UP = 0x8914, 0x1  # SIOCSIFFLAGS and IFF_UP


def on_loopback(*command):
    """The command line that does so."""
    as_root = [] if os.geteuid() == 0 else ["--map-root-user"]
    return ["unshare", "--net", *as_root, sys.executable, os.path.abspath(__file__), "--inside", *map(str, command)]


if __name__ == "__main__":
    if sys.argv[1] == "--inside":
        with socket.socket() as handle:
            fcntl.ioctl(handle, _SET_INTERFACE_FLAGS, struct.pack("16sH22x", b"lo", _UP))
        command = sys.argv[2:]
    else:
        command = on_loopback(*sys.argv[1:])
    os.execvp(command[0], command)
