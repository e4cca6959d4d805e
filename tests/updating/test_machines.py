"""Updates of a transformers model between network namespaces, and the example."""

import contextlib
import sys
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from bench import rig, update_rank
from bench.rig.ranks import Ranks
from tests.support.command import ROOT, run
from tests.support.families import LLAMA
from tests.support.saved import assert_same
from tests.support.waiting import eventually
from weightlift.torch import Publisher, Subscriber, load_into, save

pytestmark = pytest.mark.slow
own = SimpleNamespace()


@pytest.fixture
def machines():
    """Gives a function that starts groups of those sizes."""
    if lacking := rig.missing():
        pytest.skip(f"it needs {lacking}")
    hosts = [f"host{index}" for index in range(8)]
    with rig.Rig(hosts, [rig.STORE]) as network, contextlib.ExitStack() as stack:

        def start(*sizes):
            free = iter(hosts)
            return network, *(
                stack.enter_context(Ranks(network, [next(free) for _ in range(size)]))
                for size in sizes
            )

        yield start


def llama(dtype):
    import transformers

    torch.manual_seed(0)
    return transformers.LlamaForCausalLM(transformers.AutoConfig.for_model(**LLAMA)).to(dtype)


def be_trainer():
    own.model = llama(torch.float32)
    for module in [*own.model.model.layers, own.model]:
        fully_shard(module, mesh=dist.init_device_mesh("cpu", (4,)))
    own.optimiser = torch.optim.AdamW(own.model.parameters(), 2e-6)
    own.publisher = Publisher(dist.group.WORLD)
    return own.publisher.address


def be_replica(address):
    plan = dict.fromkeys(["*.self_attn.q_proj", "*.mlp.up_proj"], ColwiseParallel())
    plan |= dict.fromkeys(["*.self_attn.o_proj", "*.mlp.down_proj"], RowwiseParallel())
    own.updated, own.loaded = llama(torch.bfloat16), llama(torch.bfloat16)
    for model in own.updated, own.loaded:
        parallelize_module(model.model.layers, dist.init_device_mesh("cpu", (2,)), plan)
    own.subscriber = Subscriber(address, dist.group.WORLD)


def step(folder):
    tokens = torch.randint(100, (2, 16))
    own.model(tokens, labels=tokens).loss.backward()
    own.optimiser.step()
    own.optimiser.zero_grad()
    save(own.model, folder, dist.group.WORLD)
    return own.publisher.publish(own.model)


def update_and_load(folder):
    def pieces(model):
        return {key: getattr(one, "_local_tensor", one) for key, one in model.state_dict().items()}

    version = own.subscriber.update(own.updated)
    load_into(own.loaded, folder, dist.group.WORLD)
    assert_same(pieces(own.updated), pieces(own.loaded))
    assert own.subscriber.report["bytes"] == sum(one.nbytes for one in pieces(own.loaded).values())
    return version, own.subscriber.report


def test_twenty_steps_give_what_saving_and_loading_give(machines, tmp_path):
    _, trainer, *replicas = machines(4, 2, 2)
    address = trainer.run(be_trainer)[0]
    for started in [replica.start(be_replica, address) for replica in replicas]:
        started.results()
    for version in range(1, 21):
        folder = tmp_path / str(version)
        assert trainer.run(step, folder) == [version] * 4
        first, second = (replica.run(update_and_load, folder) for replica in replicas)
        assert [taken for taken, _ in first + second] == [version] * 4
        assert all(report["relayed_bytes"] == report["bytes"] for _, report in second)
        assert all(bool(report["delta_bytes"]) == (version > 1) for _, report in first + second)


def relayed_share():
    report = update_rank.own.subscriber.report
    return report["relayed_bytes"] / report["bytes"]


def test_a_slow_relay_is_left_and_does_not_hold_up_the_trainer(machines):
    network, trainer, slow, fast = machines(1, 1, 1)
    network.cap_link(slow.machines[0], 1e6)
    network.cap_link(fast.machines[0], 10e6)
    address = trainer.run(update_rank.open_publisher)[0]
    for group in trainer, slow, fast:
        group.run(update_rank.build, 8, 1024, False)
    for group in slow, fast:
        group.run(update_rank.subscribe, address)
    trainer.run(update_rank.train, 1, 1)
    trainer.run(update_rank.publish)
    slow.start(update_rank.update, 1)
    eventually(lambda: network.received_bytes()[slow.machines[0]] > 100_000)
    fast.run(update_rank.update, 1)
    assert fast.run(relayed_share)[0] < 0.5
    for later in range(2, 6):  # More than are kept, but the slow one still gets its own.
        trainer.run(update_rank.train, later, 1)
        trainer.run(update_rank.publish)
    slow.results()
    assert slow.run(update_rank.holds, 1, 1) == fast.run(update_rank.holds, 1, 1) == [True]


def test_the_example():
    lines = run([sys.executable, ROOT / "examples/live_updates.py"]).succeeded().stdout.splitlines()
    [final] = [line.split(": ")[1] for line in lines if line.startswith("trainer, version 12")]
    for replica in "early", "late":
        assert f"{replica} replica, version 12: {final}" in lines
    assert not any(line.startswith("late replica, version 1:") for line in lines)
