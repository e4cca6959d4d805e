"""Rolls a series of checkpoints out to a service's workers, as versions of one model.

    python examples/orchestrator.py node0:7717 llama /models/step1000 /models/step2000

Each version replaces the one before it only once it is on every host.
"""

import argparse
import sys
from typing import Any

import weightlift


def show(model: dict[str, Any]) -> None:
    done, total = int(model["done_bytes"]), int(model["total_bytes"])
    print(f"  {model['state'].lower()}: {done / max(total, 1):.0%}", file=sys.stderr)


def roll_out(client: weightlift.Client, name: str, checkpoint: str, layout: str) -> None:
    workers = [worker["id"] for worker in client.status()["workers"] if worker["connected"]]
    plan = client.plan(checkpoint, workers=workers, layout=layout)
    largest = max(int(device["bytes"]) for host in plan["hosts"] for device in host["devices"])
    print(f"{checkpoint}: {len(workers)} hosts, up to {largest / 2**20:.1f} MiB a device")
    try:
        report = client.load(checkpoint, name, workers=workers, layout=layout, progress=show)
    except KeyboardInterrupt:
        client.cancel(name)  # Else the load would go on without us.
        raise
    print(f"version {report['version']} of {name} is ready")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("coordinator")
    parser.add_argument("name")
    parser.add_argument("checkpoints", nargs="+")
    parser.add_argument("--layout", default="fsdp")
    parser.add_argument("--unload", action="store_true", help="free the model at the end")
    args = parser.parse_args()

    client = weightlift.Client(args.coordinator)
    for checkpoint in args.checkpoints:
        try:
            roll_out(client, args.name, checkpoint, args.layout)
        except (OSError, ValueError, MemoryError, RuntimeError) as error:
            sys.exit(f"{checkpoint} was not rolled out: {error}")
    if args.unload:
        client.unload(args.name)
        print(f"{args.name} is unloaded")


if __name__ == "__main__":
    main()
