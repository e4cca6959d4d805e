"""A stock grpcio client of the coordinator, on stubs generated from the proto files."""

import contextlib
import importlib
import sys
from types import SimpleNamespace

import grpc
import pytest

from tests.support.command import ROOT, run
from tests.support.waiting import PATIENCE, eventually

# These leave the limits on message sizes as they are.
CHANNEL_OPTIONS = [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)]


def generate_stubs(folder):
    """Returns every message class of weightlift.v1, and CoordinatorStub, as attributes."""
    protos = sorted((ROOT / "proto/weightlift/v1").glob("*.proto"))
    flags = [f"-I{ROOT / 'proto'}", f"--python_out={folder}", f"--grpc_python_out={folder}"]
    run([sys.executable, "-m", "grpc_tools.protoc", *flags, *protos]).succeeded()
    sys.path.insert(0, str(folder))
    names = {}
    for module in [*(f"{proto.stem}_pb2" for proto in protos), "coordinator_pb2_grpc"]:
        names |= vars(importlib.import_module(f"weightlift.v1.{module}"))
    sys.path.remove(str(folder))
    return SimpleNamespace(**{name: value for name, value in names.items() if name[0].isupper()})


@contextlib.contextmanager
def fails(code, *mentions):
    """Expects a call inside to fail with the status code of this name."""
    with pytest.raises(grpc.RpcError) as caught:
        yield
    assert caught.value.code().name == code, caught.value.details()
    for word in mentions:
        assert str(word) in caught.value.details()


def state_of(model):
    return model.State.Name(model.state)


def until(stream, state):
    """Reads a stream up to its first event in this state, and returns that event's model."""
    return next(event.model for event in stream if state_of(event.model) == state)


def ready(stream):
    """Reads a stream to its end, and returns the model of its last event."""
    *_, last = stream
    assert state_of(last.model) == "READY"
    return last.model


class Api:
    def __init__(self, v1, address, credentials=None, token=None):
        self.v1 = v1
        self.channel = (
            grpc.secure_channel(address, credentials, CHANNEL_OPTIONS)
            if credentials
            else grpc.insecure_channel(address, CHANNEL_OPTIONS)
        )
        self._stub = v1.CoordinatorStub(self.channel)
        self._metadata = [("authorization", f"Bearer {token}")] if token else []

    def call(self, method, request):
        return getattr(self._stub, method)(request, timeout=PATIENCE, metadata=self._metadata)

    def plan(self, checkpoint, spec=None, **fields):
        spec = {"checkpoint": str(checkpoint), **(spec or {})}
        return self.call("Plan", self.v1.PlanRequest(spec=spec, **fields))

    def start(self, name, checkpoint, spec=None, **fields):
        """The stream of a load."""
        spec = {"checkpoint": str(checkpoint), **(spec or {})}
        return self.call("Load", self.v1.LoadRequest(name=name, spec=spec, **fields))

    def load(self, name, checkpoint, spec=None, **fields):
        return ready(self.start(name, checkpoint, spec, **fields))

    def watch(self, name, version=0):
        return self.call("Watch", self.v1.ModelRequest(name=name, version=version))

    def get(self, name, version=0):
        return self.call("Get", self.v1.ModelRequest(name=name, version=version))

    def list(self):
        return self.call("List", self.v1.ListRequest())

    def cancel(self, name):
        return self.call("Cancel", self.v1.NameRequest(name=name))

    def unload(self, name):
        return self.call("Unload", self.v1.NameRequest(name=name))

    def states(self):
        """{(name, version): state} of what is listed."""
        return {(model.name, model.version): state_of(model) for model in self.list().models}

    def worker(self, worker_id):
        return next(worker for worker in self.list().workers if worker.id == worker_id)

    def connected(self):
        return [worker.id for worker in self.list().workers if worker.connected]

    def held_bytes(self):
        """What is resident or reserved on all workers together."""
        return sum(
            worker.reserved_bytes + sum(device.resident_bytes for device in worker.devices)
            for worker in self.list().workers
        )

    def wait_for_state(self, name, version, state):
        eventually(self.states, lambda states: states.get((name, version)) == state)
        return self.get(name, version)

    def wait_for_clients(self, name, count):
        eventually(lambda: self.get(name), lambda m: sum(h.clients for h in m.hosts) == count)

    def wait_for_held_bytes(self, count):
        eventually(self.held_bytes, lambda held: held == count)
