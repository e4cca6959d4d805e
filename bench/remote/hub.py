"""nginx on loopback as a Hugging Face Hub that has one model of one file."""

import contextlib
import json
import socket
from collections.abc import Iterator
from pathlib import Path

from bench.checkpoints import Checkpoint
from bench.rig.s3_server import program, reserved_port, serving

MODEL, COMMIT, FILE = "bench/model", "c" * 40, "model.safetensors"
CONFIG = """
daemon off;
master_process off;
user root root;
pid nginx.pid;
events {{ worker_connections 1000; }}
http {{
  {temporary_folders}
  access_log off;
  sendfile on;
  etag off;
  server {{
    listen 127.0.0.1:{port};
    location ~ /tree/ {{ return 200 '{tree}'; }}
    location ~ ^/api/ {{ return 200 '{about}'; }}
    location ~ /resolve/ {{
      alias {path};
      add_header X-Repo-Commit {commit};
      add_header ETag '"{digest}"';
    }}
  }}
}}
"""


@contextlib.contextmanager
def hub(folder: Path, checkpoint: Checkpoint) -> Iterator[int]:
    """Gives its port."""
    size, digest = checkpoint.path.stat().st_size, checkpoint.file_digest
    large = {"oid": digest, "size": size, "pointerSize": 134}
    entry = {"type": "file", "path": FILE, "size": size, "oid": "0" * 40, "lfs": large}
    kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    with reserved_port() as port:
        config = CONFIG.format(
            temporary_folders=" ".join(f"{kind}_temp_path temporary;" for kind in kinds),
            port=port,
            tree=json.dumps([entry]),
            about=json.dumps({"id": MODEL, "sha": COMMIT, "siblings": [{"rfilename": FILE}]}),
            path=checkpoint.path,
            commit=COMMIT,
            digest=digest,
        )
        (folder / "nginx.conf").write_text(config)
        command = [program("sbin/nginx"), "-p", str(folder), "-c", "nginx.conf", "-e", "stderr"]
        with serving(
            command,
            {},
            folder / "log",
            lambda: socket.create_connection(("127.0.0.1", port)).close(),
        ):
            yield port
