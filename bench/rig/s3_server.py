"""A real S3 server on loopback, with authentication on. The tests use it too."""

import contextlib
import os
import secrets
import socket
import subprocess
import time
import urllib.request
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

REGION = "us-east-1"
PATIENCE = 120  # Seconds.


def program(path: str) -> str:
    """One of those in requirements/servers.yml, which ./run installs."""
    return str(Path(os.environ["WEIGHTLIFT_SERVERS"]) / path)


@contextlib.contextmanager
def reserved_port() -> Iterator[int]:
    """The system gives it to nobody else, but a server that asks for it by number may listen."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]


@contextlib.contextmanager
def serving(
    command: Sequence[str], env: Mapping[str, str], log: Path, try_it: Callable[[], object]
) -> Iterator[None]:
    """Runs a server of one process, and waits until `try_it` raises no OSError."""
    with log.open("w") as file:
        server = subprocess.Popen(
            command, env=env, stdin=subprocess.DEVNULL, stdout=file, stderr=file
        )
    try:
        deadline = time.monotonic() + PATIENCE
        while True:
            with contextlib.suppress(OSError):
                try_it()
                break
            if server.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"{command[0]} did not start:\n{log.read_text()}")
            time.sleep(0.02)
        yield
    finally:
        server.kill()
        server.wait()


@dataclass(frozen=True)
class Minio:
    port: int
    key_id: str
    secret: str

    @property
    def endpoint(self) -> str:
        return f"http://127.0.0.1:{self.port}"

    @property
    def env(self) -> dict[str, str]:
        return {
            "AWS_ACCESS_KEY_ID": self.key_id,
            "AWS_SECRET_ACCESS_KEY": self.secret,
            "AWS_REGION": REGION,
            "AWS_ENDPOINT_URL": self.endpoint,
            "AWS_EC2_METADATA_DISABLED": "true",
        }

    def new_client(self) -> Any:
        import boto3
        from botocore.config import Config

        return boto3.Session(self.key_id, self.secret, region_name=REGION).client(
            "s3",
            endpoint_url=self.endpoint,
            config=Config(signature_version="s3v4", s3={"addressing_style": "path"}, proxies={}),
        )


@contextlib.contextmanager
def minio(folder: Path) -> Iterator[Minio]:
    """With no buckets yet. All that it writes goes under `folder`."""
    with reserved_port() as port:
        server = Minio(port, "key" + secrets.token_hex(8), "secret" + secrets.token_hex(16))
        env = {
            "HOME": str(folder),
            "MINIO_ROOT_USER": server.key_id,
            "MINIO_ROOT_PASSWORD": server.secret,
            "MINIO_BROWSER": "off",
            "MINIO_CALLHOME_ENABLE": "off",
            "MINIO_UPDATE": "off",
            "MINIO_CI_CD": "on",  # Keeps it from taking a gigabyte for buffers at the start.
        }
        command = [program("bin/minio"), "server", "--quiet", f"--address=127.0.0.1:{port}"]
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

        def ask_health() -> None:
            opener.open(f"{server.endpoint}/minio/health/cluster", timeout=PATIENCE).close()

        with serving([*command, str(folder / "data")], env, folder / "log", ask_health):
            yield server
