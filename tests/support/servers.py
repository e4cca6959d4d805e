"""Real servers on loopback: MinIO for S3, and nginx for the web."""

import contextlib
import itertools
import json
import os
import socket

from bench.rig.s3_server import minio, program, reserved_port, serving
from tests.support.certificates import Authority


def seal_environment():
    """Keeps all that the tests start from the user's credentials and from metadata services."""
    for name in [*os.environ]:
        if name.startswith(("AWS_", "GOOGLE_", "GCE_", "CLOUDSDK_")) and "_CA_" not in name:
            del os.environ[name]
    for name in ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "STORAGE_EMULATOR_HOST"):
        os.environ.pop(name, None)
    nowhere = "/nonexistent"
    os.environ |= {
        "AWS_CONFIG_FILE": f"{nowhere}/config",
        "AWS_SHARED_CREDENTIALS_FILE": f"{nowhere}/credentials",
        "AWS_EC2_METADATA_DISABLED": "true",
        "CLOUDSDK_CONFIG": nowhere,
        "HF_TOKEN_PATH": f"{nowhere}/token",
        "NO_GCE_CHECK": "true",
        "WEIGHTLIFT_DOWNLOADS": f"{nowhere}/downloads",
    }
    if any(name.lower() in ("http_proxy", "https_proxy", "all_proxy") for name in os.environ):
        others = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
        os.environ["no_proxy"] = ",".join(filter(None, [others, "127.0.0.1,localhost"]))


class S3:
    """Has one bucket that needs the keys in `env`, and one that anyone may read and list."""

    BUCKET, PUBLIC_BUCKET = "private", "public"

    def __init__(self, server):
        self.port, self.endpoint, self.env = server.port, server.endpoint, server.env
        self.client = server.new_client()
        self._numbers = itertools.count()
        for bucket in (self.BUCKET, self.PUBLIC_BUCKET):
            self.client.create_bucket(Bucket=bucket)
        anyone_reads = {
            "Effect": "Allow",
            "Principal": {"AWS": ["*"]},
            "Action": ["s3:GetObject", "s3:ListBucket"],
            "Resource": [f"arn:aws:s3:::{self.PUBLIC_BUCKET}{rest}" for rest in ("", "/*")],
        }
        policy = json.dumps({"Version": "2012-10-17", "Statement": [anyone_reads]})
        self.client.put_bucket_policy(Bucket=self.PUBLIC_BUCKET, Policy=policy)

    def upload(self, path, public=False):
        """Copies a file or a folder to a new address, which ends in its name."""
        bucket = self.PUBLIC_BUCKET if public else self.BUCKET
        above = f"s3://{bucket}/u{next(self._numbers)}"
        for file in path.rglob("*") if path.is_dir() else [path]:
            if file.is_file():
                self.put(f"{above}/{file.relative_to(path.parent)}", file.read_bytes())
        return f"{above}/{path.name}"

    def put(self, address, data):
        bucket, key = address.removeprefix("s3://").split("/", 1)
        self.client.put_object(Bucket=bucket, Key=key, Body=data)


@contextlib.contextmanager
def s3_server(folder):
    with minio(folder) as server:
        yield S3(server)


NGINX_CONFIG = """
daemon off;
master_process off;
user root root;  # Only looked up. The default group is not on every system.
pid nginx.pid;
events {{ worker_connections 1000; }}
http {{
  {temporary_folders}
  log_format entry escape=json
    '{{"method": "$request_method", "uri": "$request_uri", "range": "$http_range", '
    '"authorization": "$http_authorization", "status": $status, "bytes": $body_bytes_sent, '
    '"connection": $connection}}';
  access_log requests.log entry;
  default_type application/octet-stream;
  sendfile on;
  server {{
    listen 127.0.0.1:{port};
    listen 127.0.0.1:{tls_port} ssl;
    ssl_certificate server.pem;
    ssl_certificate_key server.key;
    root served;
    location /listed {{ autoindex on; }}
  }}
}}
"""


class Nginx:
    def __init__(self, folder, port, tls_port):
        self._folder, self.port, self.tls_port = folder, port, tls_port
        self._numbers = itertools.count()
        self.ca_file = Authority(folder).ca

    def serve(self, path, https=False, autoindex=True):
        """Links a file or a folder to a new address, which ends in its name."""
        above = f"{'listed' if autoindex else 'unlisted'}{next(self._numbers)}"
        (self._folder / "served" / above).mkdir(parents=True)
        (self._folder / "served" / above / path.name).symlink_to(path)
        origin = f"https://127.0.0.1:{self.tls_port}" if https else f"http://127.0.0.1:{self.port}"
        return f"{origin}/{above}/{path.name}"

    def requests(self, address=None):
        """A dict for each request so far, or for those beside or under an address of `serve`."""
        # nginx has one thread, so once it has answered this it has logged what it sent before.
        with socket.create_connection(("127.0.0.1", self.port)) as connection:
            connection.sendall(b"HEAD /flush HTTP/1.0\r\n\r\n")
            while connection.recv(4096):
                pass
        prefix = f"/{address.split('/')[3]}/" if address else "/"
        entries = map(json.loads, (self._folder / "requests.log").read_text().splitlines())
        return [e for e in entries if e["uri"].startswith(prefix) and e["uri"] != "/flush"]


@contextlib.contextmanager
def web_server(folder):
    with reserved_port() as port, reserved_port() as tls_port:
        nginx = Nginx(folder, port, tls_port)
        kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
        temporary = " ".join(f"{kind}_temp_path temporary;" for kind in kinds)
        config = folder / "nginx.conf"
        config.write_text(
            NGINX_CONFIG.format(temporary_folders=temporary, port=port, tls_port=tls_port)
        )
        command = [program("sbin/nginx"), "-p", str(folder), "-c", str(config), "-e", "stderr"]
        with serving(command, {}, folder / "log", nginx.requests):
            yield nginx
