"""A stand-in for the reading half of Cloud Storage's JSON API. It takes nothing that it does not
know, and like the real one it may send a page that is short or empty."""

import base64
import itertools
import re
from urllib.parse import unquote

from tests.support.loopback_service import Service

LISTING_PARAMETERS = {"delimiter", "fields", "maxResults", "pageToken", "prefix"}


def failure(status, reason, request):
    echo = f"for {request.headers['Authorization']}"
    return status, {"error": {"code": status, "message": echo, "errors": [{"reason": reason}]}}


class Gcs(Service):
    """Has the buckets "public" and "private". The second needs one of `tokens`."""

    def __init__(self):
        super().__init__(self.serve)
        self.env = {"STORAGE_EMULATOR_HOST": self.host}
        self.buckets = {"public": {}, "private": {}}
        self.tokens, self.powerless_tokens = set(), set()
        self.page_size, self.may_list = 1000, True
        self.before_read = lambda request: None
        self._numbers = itertools.count(1 << 60)

    def put(self, address, data, **metadata):
        bucket, name = address.removeprefix("gs://").split("/", 1)
        facts = {"name": name, "size": str(len(data)), "generation": str(next(self._numbers))}
        self.buckets[bucket][name] = (facts | metadata, data)

    def upload(self, path, public=True):
        above = f"gs://{'public' if public else 'private'}/u{next(self._numbers)}"
        for file in path.rglob("*") if path.is_dir() else [path]:
            if file.is_file():
                self.put(f"{above}/{file.relative_to(path.parent)}", file.read_bytes())
        return f"{above}/{path.name}"

    def serve(self, request):
        assert request.method == "GET"
        bucket, name = re.fullmatch(r"/storage/v1/b/([^/]+)/o(?:/([^/]+))?", request.path).groups()
        if "alt" in request.query:
            self.before_read(request)
        if header := request.headers["Authorization"]:
            token = re.fullmatch(r"Bearer (\S+)", header)[1]
            if token in self.powerless_tokens:
                return failure(403, "forbidden", request)
            if token not in self.tokens:
                return failure(401, "authError", request)
        elif bucket == "private":
            return failure(401, "required", request)
        if bucket not in self.buckets:
            return failure(404, "notFound", request)
        if name is None:
            return self._list(request, self.buckets[bucket])
        if unquote(name) not in self.buckets[bucket]:
            return failure(404, "notFound", request)
        facts, data = self.buckets[bucket][unquote(name)]
        if not request.query:
            return 200, facts
        assert request.query.keys() == {"alt", "ifGenerationMatch"}
        assert request.query["alt"] == "media"
        if request.query["ifGenerationMatch"] != facts["generation"]:
            return failure(412, "conditionNotMet", request)
        first, last = map(
            int, re.fullmatch(r"bytes=(\d+)-(\d+)", request.headers["Range"]).groups()
        )
        if first >= len(data):
            return failure(416, "requestedRangeNotSatisfiable", request)
        last = min(last, len(data) - 1)
        return 206, data[first : last + 1], {"Content-Range": f"bytes {first}-{last}/{len(data)}"}

    def _list(self, request, objects):
        query = request.query
        assert query.keys() <= LISTING_PARAMETERS
        assert query["delimiter"] == "/"
        if not self.may_list:
            return failure(403, "forbidden", request)
        prefix = query.get("prefix", "")
        below = (name[len(prefix) :] for name in objects if name.startswith(prefix))
        entries = sorted({"".join(rest.partition("/")[:2]) for rest in below})
        start = int(base64.b64decode(query.get("pageToken", ""))[3:] or 0)
        size = min(self.page_size, int(query["maxResults"]))
        end = 0 if "pageToken" not in query and size < 1000 else start + size
        page = {
            "items": [{"name": prefix + e} for e in entries[start:end] if not e.endswith("/")],
            "prefixes": [prefix + e for e in entries[start:end] if e.endswith("/")],
            "nextPageToken": end < len(entries)
            and base64.b64encode(b"\xfb\xff\xfe%d" % end).decode(),
        }
        return 200, {k: v for k, v in page.items() if v and k in query.get("fields", k)}
