"""Fetches the start of a signed URL by plain range requests, keeps nothing, and prints JSON."""

import argparse
import json
import time
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection
from urllib.parse import urlsplit


def fetch(url: str, start: int, end: int) -> None:
    parts = urlsplit(url)
    connection = HTTPConnection(parts.netloc)
    wanted = {"Range": f"bytes={start}-{end - 1}"}
    connection.request("GET", f"{parts.path}?{parts.query}", headers=wanted)
    response, buffer, got = connection.getresponse(), bytearray(1 << 20), 0
    while size := response.readinto(buffer):
        got += size
    if response.status != 206 or got != end - start:
        raise RuntimeError(f"HTTP {response.status} with {got} of {end - start} bytes")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url")
    parser.add_argument("bytes", type=int)
    parser.add_argument("connections", type=int)
    args = parser.parse_args()
    cuts = [args.bytes * i // args.connections for i in range(args.connections + 1)]
    start = time.perf_counter()
    with ThreadPoolExecutor(args.connections) as pool:
        list(pool.map(fetch, [args.url] * args.connections, cuts, cuts[1:]))
    print(json.dumps({"seconds": time.perf_counter() - start}))


if __name__ == "__main__":
    main()
