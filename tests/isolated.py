"""Runs Python in a network namespace that has nothing but loopback: `-m tests.isolated ARGS`.

Google's and Azure's libraries look for credentials at cloud metadata addresses.
"""

import fcntl
import os
import shutil
import socket
import struct
import subprocess
import sys

# With a namespace of processes too, no emulator outlives the tests.
UNSHARE = ["unshare", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
UNSHARE += [] if os.geteuid() == 0 else ["--map-root-user"]
_SET_FLAGS, _UP_AND_LOOPBACK = 0x8914, 0x49


def has_only_loopback():
    return [name for _, name in socket.if_nameindex()] == ["lo"]


def main(arguments):
    if arguments[0] == "--inside":
        with socket.socket() as any_socket:
            fcntl.ioctl(any_socket, _SET_FLAGS, struct.pack("16sH22x", b"lo", _UP_AND_LOOPBACK))
        return subprocess.run([sys.executable, *arguments[1:]]).returncode
    if not shutil.which("unshare") or subprocess.run([*UNSHARE, "true"]).returncode:
        print("Skipped: these tests need a network namespace, and one cannot be made here.")
        return 1 if os.environ.get("CI") else 0
    command = [*UNSHARE, sys.executable, "-m", "tests.isolated", "--inside", *arguments]
    return os.execvp("unshare", command)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
