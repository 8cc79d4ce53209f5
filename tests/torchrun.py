"""Runs a script on two ranks, over loopback."""

import os
import socket
import subprocess
import sys


def torchrun(script, *arguments):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    launcher = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
    ]
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    command = [*launcher, f"--master-port={port}", script, *arguments]
    subprocess.run(
        command, check=True, timeout=300, env=os.environ | {"GLOO_SOCKET_IFNAME": loopback}
    )
