"""A publisher and its subscribers in one process: what travels, and what is refused."""

import gc
import os
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from tests.support import command
from tests.support.python_package import CUDA_CONSUMER, program
from tests.support.random_loaders import random_loader, random_state
from tests.support.relay import Relay
from tests.support.saved import assert_same, bits, read
from tests.support.torch_net import Net
from tests.support.waiting import eventually
from weightlift import _frameworks
from weightlift.torch import Publisher, Subscriber, load_with

MIB = 1 << 20


@pytest.fixture
def publisher():
    with Publisher() as opened:
        yield opened


@pytest.fixture
def subscriber(publisher):
    with Subscriber(publisher.address) as opened:
        yield opened


def weights(seed=0, dtype=torch.float32):
    generator = torch.Generator().manual_seed(seed)
    return {name: torch.randn(1024, 512, generator=generator).to(dtype) for name in "ab"}


def zeros(dtype=torch.float32):
    return {name: torch.zeros(1024, 512, dtype=dtype) for name in "ab"}


def test_a_module_takes_each_version_in_its_own_memory(publisher, subscriber):
    replica = Net()
    places = [one.data_ptr() for one in replica.parameters()]
    for version in 1, 2, 3:
        trainer = Net()
        expected = {key: one.clone() for key, one in trainer.state_dict().items()}
        assert publisher.publish(trainer) == version
        torch.nn.init.zeros_(trainer.up.weight)
        assert subscriber.update(replica) == subscriber.version == version
        assert_same(replica.state_dict(), expected)
    assert places == [one.data_ptr() for one in replica.parameters()]


def test_every_type_and_kind_of_view(publisher, subscriber):
    dtypes = [
        dtype
        for dtype in vars(torch).values()
        if isinstance(dtype, torch.dtype) and _frameworks.name_of(dtype)
    ]
    target = {str(dtype): torch.zeros(6, 16, dtype=torch.uint8).view(dtype) for dtype in dtypes}
    target |= {
        "scalar": torch.zeros(()),
        "none": torch.zeros(0, 3),
        "turned": torch.zeros(9, 7).t(),
    }
    target |= {"long": torch.zeros(2, 3, 300_000), "wider": torch.zeros(50, dtype=torch.float64)}
    for _ in range(2):
        state = {
            str(dtype): torch.randint(2, (6, 16), dtype=torch.uint8).view(dtype) for dtype in dtypes
        }
        state |= {"scalar": torch.randn(()), "none": torch.zeros(0, 3), "turned": torch.randn(7, 9)}
        state |= {"long": torch.randn(300_000, 3, 2).permute(2, 1, 0), "wider": torch.randn(50)}
        publisher.publish(state)
        subscriber.update(target)
        assert_same(target, state | {"wider": state["wider"].double()})


def test_only_what_changed_travels_and_a_narrowing_cast_comes_first(publisher, subscriber):
    state, target = weights(0, torch.bfloat16), zeros(torch.bfloat16)
    state = {name: one.float() for name, one in state.items()}

    def update():
        publisher.publish(state)
        subscriber.update(target)
        assert_same(target, {name: one.bfloat16() for name, one in state.items()})
        return subscriber.report

    assert 2 * MIB < update()["received_bytes"] < 2.01 * MIB
    assert update()["received_bytes"] < 500
    state["a"] *= torch.where(torch.rand(1024, 512) < 0.03, 2, 1.0001)
    report = update()
    assert (report["delta_bytes"], report["unchanged_bytes"]) == (MIB, MIB)
    assert report["received_bytes"] < 0.05 * MIB
    state["b"].neg_()
    assert update()["whole_bytes"] == MIB


def test_one_that_has_skipped_versions_still_pays_nothing_for_frozen_tensors(publisher, subscriber):
    state, target = weights(), zeros()
    publisher.publish(state)
    subscriber.update(target)
    for step in range(4):
        state["a"][:, step] = 0
        publisher.publish(state)
    assert subscriber.update(target) == 5
    assert_same(target, state)
    assert (subscriber.report["whole_bytes"], subscriber.report["unchanged_bytes"]) == (
        2 * MIB,
        2 * MIB,
    )


def test_versions_and_waiting(publisher, subscriber):
    target = zeros()
    with pytest.raises(TimeoutError, match="version 1 has not been published"):
        subscriber.update(target, timeout=0)
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(subscriber.update, target, 2)
        for seed in 1, 2:
            publisher.publish(weights(seed))
        assert waiting.result() == 2
    assert subscriber.update(target, version=1) == 1
    assert_same(target, weights(1))
    publisher.publish(weights(3))
    with pytest.raises(FileNotFoundError, match="no longer keeps version 1"):
        subscriber.update(target, version=1)
    assert subscriber.update(target) == 3
    with pytest.raises(TimeoutError):
        subscriber.update(target, timeout=0.01)


def test_staging_writes_nothing_and_a_commit_needs_no_publisher(publisher, subscriber):
    publisher.publish(weights())
    with pytest.raises(RuntimeError, match="no version is staged"):
        subscriber.commit()
    subscriber.stage(target := zeros())
    assert_same(target, zeros())
    publisher.close()
    assert subscriber.commit() == 1
    with pytest.raises(ConnectionError, match=r"cannot reach the publisher at 127.0.0.1"):
        subscriber.update(target)
    assert_same(target, weights())
    assert subscriber.version == 1


def test_a_late_subscriber_takes_the_newest_from_another(publisher, subscriber):
    for seed in 0, 1:
        publisher.publish(weights(seed))
    subscriber.update(zeros())
    with Subscriber(publisher.address) as late:
        late.update(target := zeros())
        assert late.report["relayed_bytes"] == late.report["bytes"] == 4 * MIB
    assert_same(target, weights(1))


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({"c": torch.zeros(1)}, RuntimeError, 'Missing key.*"c"'),
        ({"b": torch.zeros(3)}, RuntimeError, "size mismatch"),
        ({"b": torch.zeros(1024, 512, device="meta")}, RuntimeError, "meta tensors"),
        (
            {"b": torch.zeros(1024, 512, dtype=torch.float16)},
            ValueError,
            "'b' makes finite values infinite",
        ),
    ],
)
def test_what_does_not_fit_is_refused_before_any_write(publisher, subscriber, change, error, words):
    publisher.publish(weights() | {"b": torch.full((1024, 512), 1e6)})
    with pytest.raises(error, match=words):
        subscriber.update(target := zeros() | change)
    assert not target["a"].any()
    assert subscriber.version is None


def test_options_for_keys_and_overflow(publisher):
    publisher.publish({"a": torch.full((3,), 1e6), "b": torch.ones(1)})
    with Subscriber(publisher.address, allow_overflow=True) as subscriber:
        subscriber.update(target := {"x": torch.zeros(3).half()}, strict=False, names={"x": "a"})
    assert target["x"].isinf().all()


def test_tied_tensors_that_are_published_with_other_values(publisher, subscriber):
    publisher.publish(weights())
    tied = torch.zeros(1024, 512)
    with pytest.raises(RuntimeError, match=r"tied|share"):
        subscriber.update({"a": tied, "b": tied})
    assert not tied.any()


def test_tensors_that_are_replaced_are_found_anew(publisher, subscriber):
    replica = Net()
    for replace in (
        lambda: setattr(replica.up.weight, "data", torch.zeros(12, 5)),
        lambda: setattr(replica.up, "weight", torch.nn.Parameter(torch.zeros(12, 5))),
        lambda: setattr(replica, "up", torch.nn.Linear(5, 12)),
    ):
        publisher.publish(trainer := Net())
        subscriber.stage(replica)
        replace()
        with pytest.raises(RuntimeError, match="replaced since `stage`"):
            subscriber.commit()
        subscriber.update(replica)
        assert_same(replica.state_dict(), trainer.state_dict())


def test_shapes_may_change_between_versions(publisher, subscriber):
    for size in 3, 5:
        publisher.publish(state := {"a": torch.randn(size)})
        subscriber.update(target := {"a": torch.zeros(size)})
        assert_same(target, state)


def test_a_function_gets_only_its_slices_and_nothing_changes_until_the_commit(
    publisher, subscriber
):
    model, flags = torch.nn.Linear(1024, 128, bias=False), torch.zeros(2)
    model.register_buffer("peak", torch.zeros(()))

    def load_weights(pairs):
        named = dict(pairs)
        model.weight.data.zero_()
        thread = threading.Thread(target=lambda: model.weight.data.copy_(named["a"][:, :128].t()))
        thread.start()
        thread.join()
        model.peak = named["b"][0].max()
        flags.data = flags + 1
        flags.numpy()[0] += 1

    for seed in 0, 1:
        before = [bits(one) for one in (model.weight, model.peak, flags)]
        publisher.publish(state := weights(seed))
        subscriber.stage(load_weights)
        assert [bits(one) for one in (model.weight, model.peak, flags)] == before
        assert subscriber.report["bytes"] == 4 * (128 * 1024 + 512)
        if seed:
            publisher.close()
        subscriber.commit()
        assert torch.equal(model.weight, state["a"][:, :128].t())
        assert model.peak == state["b"][0].max()
    assert flags.tolist() == [4, 2]


def test_a_thread_that_serves_during_the_rehearsal_keeps_its_writes(publisher, subscriber):
    cache, asked = torch.zeros(()), threading.Event()

    def serve():
        asked.wait()
        (request := threading.Thread(target=cache.add_, args=[1])).start()
        request.join()

    def load_weights(_):
        asked.set()
        server.join()

    (server := threading.Thread(target=serve)).start()
    publisher.publish(weights())
    subscriber.stage(load_weights)
    assert cache == 1


def test_a_function_whose_shapes_differ_is_refused_before_any_write(publisher, subscriber):
    target = zeros() | {"b": torch.zeros(2, 512)}
    publisher.publish(weights())
    with pytest.raises(RuntimeError):
        subscriber.update(lambda pairs: [target[name].copy_(one) for name, one in pairs])
    assert not target["a"].any()


@pytest.mark.parametrize("seed", range(25))
def test_random_loaders_give_what_they_give_from_a_file(publisher, tmp_path, seed):
    save_file(random_state(), tmp_path / "model.safetensors")
    expected = load_with(random_loader(seed), tmp_path, allow_overflow=True)
    publisher.publish(dict(load_with(dict, tmp_path)))
    results = []
    with Subscriber(publisher.address, allow_overflow=True) as subscriber:
        subscriber.update(lambda pairs: results.append(random_loader(seed)(pairs)))
    torch.testing.assert_close(results[-1], expected, rtol=0, atol=0, equal_nan=True)


def test_a_commit_that_fails_says_so_and_the_same_version_mends_it(publisher, subscriber):
    replica, failures = Net(), [OSError("of a hook")]

    def fail_once(*_):
        if failures:
            raise failures.pop()

    replica.register_load_state_dict_post_hook(fail_once)
    publisher.publish(trainer := Net())
    with pytest.raises(OSError, match=r"of a hook .*now undefined"):
        subscriber.update(replica)
    assert subscriber.version is None
    assert subscriber.update(replica, timeout=0) == 1
    assert_same(replica.state_dict(), trainer.state_dict())


def test_bad_input_to_a_publisher_makes_no_version(publisher):
    with pytest.raises(ValueError, match='"a": it is a meta tensor'):
        publisher.publish({"a": torch.zeros(1, device="meta")})
    with pytest.raises(ValueError, match="no tensors to publish"):
        publisher.publish({})
    assert publisher.publish(weights()) == 1
    with pytest.raises(ValueError, match="at least 2"):
        Publisher(keep=1)
    with pytest.raises(TypeError, match="only with a `client`"):
        Publisher(hosts=2)


def test_the_address_is_the_credential(publisher):
    publisher.publish(weights())
    with pytest.raises(ValueError, match="whole `address`"):
        Subscriber("127.0.0.1:1234")
    for digits, error in (32, PermissionError), (64, ConnectionError):
        wrong = re.sub(rf"\b[0-9a-f]{{{digits}}}\b", "0" * digits, publisher.address)
        with Subscriber(wrong) as subscriber, pytest.raises(error, match=r"token|certificate"):
            subscriber.update(zeros())


@pytest.mark.parametrize("insecure", [False, True])
def test_the_wire_is_encrypted_unless_told_otherwise(monkeypatch, insecure):
    monkeypatch.setenv("WEIGHTLIFT_INSECURE", str(int(insecure)))
    heard = []
    with Publisher() as publisher:
        publisher.publish(weights())
        _, _, _, token, _, place, _ = publisher.address.split(",")
        with (
            Relay(int(place.split(":")[1]), lambda _, data: heard.append(data) or data) as relay,
            Subscriber(publisher.address.replace(place, relay.address)) as subscriber,
        ):
            subscriber.update(zeros())
    assert heard
    assert (token.encode() in b"".join(heard)) == insecure


def test_a_forked_child_cannot_use_them(publisher):
    if (child := os.fork()) == 0:
        try:
            publisher.publish({})
        except RuntimeError as error:
            os._exit(7 if "forked child" in str(error) else 1)
        os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7


@pytest.mark.slow
def test_memory_and_descriptors_are_flat_over_500_updates(publisher, subscriber):
    state, target = weights(), zeros()

    def after(updates):
        for step in range(updates):
            state["a"] += 1
            state["b"][:, step] += 1
            publisher.publish(state)
            subscriber.update(target)
            with Subscriber(publisher.address) as passing:
                passing.update(zeros())
        gc.collect()
        return int(Path("/proc/self/statm").read_text().split()[1]) * 4096

    def handles():
        return [len(list(Path("/proc/self", kind).iterdir())) for kind in ("fd", "task")]

    early, held = after(50), handles()
    assert after(500) < early + 64 * MIB  # A leak of one chunk an update would be four times that.
    eventually(handles, lambda now: now[0] <= held[0] and now[1] <= held[1])
    assert_same(target, state)


def test_between_gpus(tmp_path, stand_in):
    """torch cannot run on the stand-in driver, so the boxes are given by hand."""
    save_file(state := {"a": torch.randn(700, 900)}, tmp_path / "in.safetensors")
    code = """
        from weightlift import _fill, _group, _save
        checkpoint = _engine.Checkpoint(sys.argv[1], "", False, "")
        (source,), *_ = checkpoint.load("cuda:1", None, 1, None, False)
        (target,) = _engine.allocate("cuda:2", [700 * 900 * 4], 256)

        def whole(buffer, device):
            box = _save.Box((0, 0), (700, 900), (900, 1), buffer.address, device)
            return [_save.Tensor("a", "F32", (700, 900), [box])]

        from weightlift._update.slices import Slices, Version
        publisher = _engine.Publisher(_engine.FillJob(0, 1, "", False, ""), "127.0.0.1", True, 2)
        publisher.publish(whole(source, "cuda:1"), "", "")
        subscriber = _engine.Subscriber(publisher.address(), "127.0.0.1")
        slices = Slices(Version(*subscriber.wait(1, True, 0, None)), False)
        shards = {"a": [_fill.Shard((0, 0), (700, 900), "F32", target.address)]}
        slices.want(slices.of(shards))
        slices.fetch(subscriber)
        publisher.close()
        slices.fill(["cuda:2"], shards)
        options = _save.Options(sys.argv[2], "5GB", None, False, False, None)
        contents = _save.Contents("pt", whole(target, "cuda:2"), None)
        _save.save(_group.Alone(), lambda: contents, options)
    """
    words = program(CUDA_CONSUMER + code, tmp_path / "in.safetensors", tmp_path / "out")
    command.run(words, stand_in.env()).succeeded()
    assert_same(read(tmp_path / "out"), state)
    assert stand_in.entries("violation") == []
