"""Run a command in a network namespace that has only loopback, where the machine allows one."""

import fcntl
import os
import shutil
import socket
import struct
import subprocess
import sys

_SET_FLAGS, _UP = 0x8914, 0x1

if __name__ == "__main__":
    command = sys.argv[1:]
    if command[0] == "--inside":
        with socket.socket() as handle:
            fcntl.ioctl(handle, _SET_FLAGS, struct.pack("16sH22x", b"lo", _UP))
        command = command[1:]
    elif shutil.which("unshare") and not subprocess.run(["unshare", "-rn", "true"], check=False).returncode:
        command = ["unshare", "-rn", sys.executable, __file__, "--inside", *command]
    else:
        sys.stderr.write("No network namespace here, so the servers are only bound to loopback.\n")
    os.execvp(command[0], command)
