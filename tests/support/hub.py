"""A stand-in for the Hugging Face Hub on loopback, with a second origin as its CDN."""

import contextlib
import hashlib
import json
import re
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, quote, unquote, urlsplit

from huggingface_hub import snapshot_download

TOKEN, OTHER_TOKEN = "hf_theOwnersSecret", "hf_aStrangersSecret"
API = re.compile(r"/api/models/(?P<model>.+?)/(?P<kind>revision|tree)/(?P<revision>[^/]+)")
RESOLVE = re.compile(r"/(?P<model>.+?)/(?P<kind>resolve)/(?P<revision>[^/]+)/(?P<path>.+)")


@dataclass
class Repository:
    access: str = "public"  # Or private, gated, disabled or forbidden.
    refs: dict = field(default_factory=dict)
    commits: dict = field(default_factory=dict)


@dataclass(frozen=True)
class Seen:
    kind: str  # Of revision, tree, resolve, cdn, expired, other range and other.
    path: str
    authorization: str | None


def sha256(data):
    return hashlib.sha256(data).hexdigest()


def git_id(data):
    return hashlib.sha1(b"blob %d\0%b" % (len(data), data)).hexdigest()


def is_large(path):
    return path.endswith((".safetensors", "data"))


def entry_of(path, data):
    entry = {"type": "file", "path": path, "size": len(data), "oid": git_id(data)}
    lfs = {"oid": sha256(data), "size": len(data), "pointerSize": 133}
    return entry | {"lfs": lfs} if is_large(path) else entry


def ranged(data, wanted, headers):
    if not (match := re.fullmatch(r"bytes=(\d+)-(\d*)", wanted or "")):
        return 200, headers, data
    first, last = int(match[1]), min(int(match[2] or len(data)), len(data) - 1)
    if first > last:
        return 416, {"Content-Range": f"bytes */{len(data)}"}, b""
    return (
        206,
        headers | {"Content-Range": f"bytes {first}-{last}/{len(data)}"},
        data[first : last + 1],
    )


def refusal(status, code=None, message=None):
    headers = {"X-Error-Code": code, "X-Error-Message": message}
    return status, {name: value for name, value in headers.items() if value}, b"{}"


@contextlib.contextmanager
def listening(answer):
    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"
        disable_nagle_algorithm = True

        def do_GET(self):
            status, headers, body = answer(urlsplit(self.path), self.headers)
            self.send_response(status)
            for name, value in (headers | {"Content-Length": len(body)}).items():
                self.send_header(name, value)
            self.end_headers()
            if self.command != "HEAD":
                self.wfile.write(body)

        def do_POST(self):
            self.path += "?" + self.rfile.read(int(self.headers["Content-Length"])).decode()
            self.do_GET()

        def do_HEAD(self):
            self.do_GET()

        def handle(self):
            with contextlib.suppress(ConnectionError):
                super().handle()

        def log_message(self, *_):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 256

    with Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


class Hub(contextlib.ExitStack):
    """`env` leads to it, and to an empty home with no token."""

    def __init__(self, home):
        super().__init__()
        self.endpoint = self.enter_context(listening(self._answer))
        self.cdn = self.enter_context(listening(self._answer_at_cdn))
        self.cache = home / "hub"
        self.env = {
            "HF_ENDPOINT": self.endpoint,
            "HF_HUB_CACHE": str(self.cache),
            "HF_HUB_OFFLINE": "0",
            "HF_TOKEN_PATH": str(home / "token"),
            "XDG_CACHE_HOME": str(home),
        }
        self.repositories, self.renamed, self.seen = {}, {}, []
        self.page_size = 1000
        self.limited = ()  # The kinds of request that are over their rate limit.
        self.paging_origin = self.endpoint
        self.before = lambda kind: None  # Called for each request that is understood.
        self.before_range = lambda start: None  # Called for each range that the CDN is asked for.
        self.redirects = is_large  # Whether a path is served by the CDN.
        self.spoil = lambda path, data: data  # What is sent for a file, which is listed unspoilt.
        self.commit_digits = 40
        self.sent = []  # The sizes of the CDN's responses.
        self.renewals = []  # The forms that asked for a new token.
        self._links, self._expired_links = [], 0

    def push(self, model, folder, ref="main", access="public"):
        """Makes the folder's files a commit, and returns its hash."""
        repository = self.repositories.setdefault(model, Repository(access))
        paths = sorted(path for path in folder.rglob("*") if path.is_file())
        commit = sha256(f"{model} {len(repository.commits)}".encode())[: self.commit_digits]
        repository.commits[commit] = {str(p.relative_to(folder)): p.read_bytes() for p in paths}
        repository.refs[ref] = commit
        return commit

    def download(self, model, **how):
        """Fills the cache with huggingface_hub, and returns the snapshot's folder."""
        snapshot = snapshot_download(model, endpoint=self.endpoint, cache_dir=self.cache, **how)
        self.seen.clear()
        return Path(snapshot)

    def expire_redirects(self):
        self._expired_links = len(self._links)

    def paths(self, *kinds):
        return [seen.path for seen in self.seen if seen.kind in kinds]

    def _renew(self, form):
        self.renewals.append(form)
        if form["refresh_token"] != ["good"]:
            return 400, {}, b'{"error": "invalid_grant"}'
        answer = {"access_token": TOKEN, "refresh_token": "next", "expires_in": 30 * 86400}
        return 200, {}, json.dumps(answer).encode()

    def _answer(self, url, headers):
        if url.path == "/oauth/token":
            return self._renew(parse_qs(url.query))
        match = API.fullmatch(url.path) or RESOLVE.fullmatch(url.path)
        kind = match["kind"] if match else "other"
        self.seen.append(Seen(kind, unquote(url.path), headers["Authorization"]))
        if not match:
            return refusal(404)
        self.before(kind)
        if kind in self.limited:
            return 429, {"RateLimit": '"api";r=0;t=0'}, b""
        if name := self.renamed.get(match["model"]):
            return 307, {"Location": url.geturl().replace(match["model"], name, 1)}, b""
        repository = self.repositories.get(match["model"])
        if refused := self._check_access(repository, kind, headers["Authorization"]):
            return refused
        revision = unquote(match["revision"])
        commit = repository.refs.get(revision, revision)
        if (files := repository.commits.get(commit)) is None:
            return refusal(404, "RevisionNotFound")
        if kind == "revision":
            return 200, {}, json.dumps({"id": match["model"], "sha": commit}).encode()
        if kind == "tree":
            return self._page(url, files)
        return self._resolve(commit, files, unquote(match["path"]), headers["Range"])

    @staticmethod
    def _check_access(repository, kind, authorization):
        token = authorization and authorization.removeprefix("Bearer ")
        if token not in (None, TOKEN, OTHER_TOKEN):
            return refusal(401, message="Invalid credentials in Authorization header")
        access = "missing" if not repository else "public" if token == TOKEN else repository.access
        if access in ("missing", "private"):
            if token:
                return refusal(404, "RepoNotFound")
            return refusal(401, message="Invalid username or password.")
        if access == "gated" and kind == "resolve":
            return refusal(403 if token else 401, "GatedRepo")
        if access == "disabled":
            return refusal(403, message="Access to this resource is disabled.")
        return refusal(403) if access == "forbidden" else None

    def _page(self, url, files):
        start = int(parse_qs(url.query).get("cursor", [0])[0])
        end, headers = start + self.page_size, {}
        if end < len(files):
            headers["Link"] = (
                f'<{self.paging_origin}{url.path}?recursive=true&cursor={end}>; rel="next"'
            )
        entries = [entry_of(*file) for file in [*files.items()][start:end]]
        return 200, headers, json.dumps(entries).encode()

    def _resolve(self, commit, files, path, wanted):
        if (data := files.get(path)) is None:
            return refusal(404, "EntryNotFound")
        headers = {"X-Repo-Commit": commit}
        if not self.redirects(path):
            return ranged(self.spoil(path, data), wanted, headers | {"ETag": f'"{git_id(data)}"'})
        self._links.append(link := [self.spoil(path, data), wanted])
        number = next(i for i, other in enumerate(self._links) if other is link)
        headers |= {"X-Linked-ETag": f'"{sha256(data)}"', "X-Linked-Size": len(data)}
        return 302, headers | {"Location": f"{self.cdn}/{quote(path)}?Signature={number}"}, b""

    def _answer_at_cdn(self, url, headers):
        self.before("cdn")
        if wanted := headers["Range"]:
            self.before_range(int(re.search(r"\d+", wanted)[0]))
        number = int(parse_qs(url.query).get("Signature", [-1])[0])
        # As on the Hub, a link that was asked for with a range is good for no other.
        data, bound = self._links[number] if number >= 0 else (None, None)
        kind = "cdn" if bound in (None, headers["Range"]) else "other range"
        kind = "expired" if number < self._expired_links else kind
        self.seen.append(Seen(kind, unquote(url.path), headers["Authorization"]))
        if kind != "cdn":
            return refusal(403)
        answer = ranged(data, headers["Range"], {"ETag": '"the-cdns-own"'})
        self.sent.append(len(answer[2]))
        return answer
