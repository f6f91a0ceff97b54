"""Runs a command beside a real S3 server on this machine: `with_s3.py WEED COMMAND...`.

WEED is SeaweedFS's program. The command finds the server in `TEST_S3_ENDPOINT`.
"""

import contextlib
import os
import socket
import subprocess
import sys
import tempfile
import time

_PORTS = ("master", "volume", "filer", "s3")


def _free_ports(count: int) -> list[int]:
    with contextlib.ExitStack() as stack:
        probes = [stack.enter_context(socket.socket()) for _ in range(count)]
        for probe in probes:
            probe.bind(("127.0.0.1", 0))
        return [probe.getsockname()[1] for probe in probes]


def _wait_until_it_stores(endpoint: str, server: subprocess.Popen) -> None:
    import s3fs

    deadline = time.monotonic() + 120
    while True:
        try:
            files = s3fs.S3FileSystem(endpoint_url=endpoint, skip_instance_cache=True)
            files.makedirs("kills", exist_ok=True)
            return files.pipe_file("kills/ready", b"x")
        except Exception:
            if server.poll() is not None or time.monotonic() > deadline:
                raise
            time.sleep(0.5)


def main(weed: str, *command: str) -> int:
    ports = _free_ports(2 * len(_PORTS))
    options = [f"-{name}.port={port}" for name, port in zip(_PORTS, ports)]
    options += [f"-{name}.port.grpc={port}" for name, port in zip(_PORTS, ports[len(_PORTS) :])]
    endpoint = f"http://127.0.0.1:{ports[_PORTS.index('s3')]}"
    os.environ.update(
        TEST_S3_ENDPOINT=endpoint,
        AWS_ENDPOINT_URL=endpoint,
        AWS_ACCESS_KEY_ID="test",
        AWS_SECRET_ACCESS_KEY="test",
        AWS_EC2_METADATA_DISABLED="true",
    )
    with tempfile.TemporaryDirectory() as folder:
        local = ["-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false"]
        local.append("-s3.port.iceberg=0")
        small = [f"-dir={folder}", "-master.volumeSizeLimitMB=64", "-volume.max=500"]
        server = subprocess.Popen(
            [os.path.abspath(weed), "server", "-s3", *local, *small, *options],
            cwd=folder,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )
        try:
            _wait_until_it_stores(endpoint, server)
            return subprocess.run(command).returncode
        finally:
            server.kill()
            server.wait()


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
