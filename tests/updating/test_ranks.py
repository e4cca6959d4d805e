"""Updates between shardings, on 4 gloo ranks that both publish and subscribe."""

import os
import random
import signal

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

from tests.support.saved import assert_same
from tests.support.torch_net import mesh_of, sharded
from tests.support.torch_ranks import Ranks
from weightlift.torch import Publisher, Subscriber


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    with Ranks(4, tmp_path_factory, [__name__]) as started:
        yield started


def opened():
    os.environ["WEIGHTLIFT_IFNAME"] = "lo"
    publisher = Publisher(dist.group.WORLD)
    return publisher, Subscriber(publisher.address, dist.group.WORLD)


def whole(state):
    return {
        key: one.full_tensor() if isinstance(one, DTensor) else one for key, one in state.items()
    }


def reshard_randomly(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)

    def spread(tensor):
        sizes = rng.choice([(4,), (2, 2), (1, 4)])
        placements = [rng.choice([Replicate(), *map(Shard, range(tensor.ndim))]) for _ in sizes]
        return distribute_tensor(tensor.clone(), mesh_of(*sizes), placements, src_data_rank=None)

    shapes = [
        [rng.choice([1, 2, 3, 5, 8, 33, 130]) for _ in range(rng.randrange(4))] for _ in range(10)
    ]
    floats = [torch.float32, torch.bfloat16, torch.float16]
    values = {str(i): torch.rand(shape).to(rng.choice(floats)) for i, shape in enumerate(shapes)}
    state = {name: spread(one) for name, one in values.items()}
    target = {
        name: spread(torch.zeros_like(one, dtype=rng.choice(floats)))
        for name, one in values.items()
    }
    publisher, subscriber = opened()
    with publisher, subscriber:
        for threshold in 0, 0.03, 1:
            for tensor in [*values.values(), *(one.to_local() for one in state.values())]:
                tensor.mul_(torch.where(tensor < threshold, 0.5, 1))
            publisher.publish(state)
            subscriber.update(target)
            assert_same(whole(target), {k: v.to(target[k].dtype) for k, v in values.items()})
            assert subscriber.report["bytes"] <= sum(
                one.to_local().nbytes for one in target.values()
            )
        dist.barrier()


@pytest.mark.parametrize("seed", range(10))
def test_random_shapes_and_meshes(ranks, seed):
    ranks.run(reshard_randomly, seed)


def update_between_forward_passes(layout):
    torch.manual_seed(0)
    trainer, replica, tokens = sharded("fsdp", "cpu"), sharded(layout, "cpu"), torch.arange(8)
    publisher, subscriber = opened()
    with publisher, subscriber, torch.no_grad():
        for _ in range(3):
            replica(tokens)  # FSDP2 keeps its root gathered afterwards.
            for parameter in trainer.parameters():
                parameter.add_(0.25)
            publisher.publish(trainer)
            subscriber.stage(replica)
            replica(tokens)
            subscriber.commit()
            torch.testing.assert_close(replica(tokens), trainer(tokens))
            trainer.reshard()
        dist.barrier()


@pytest.mark.parametrize("layout", ["fsdp", "tp", "fsdp+tp"])
def test_a_sharded_model_computes_with_the_new_weights(ranks, layout):
    ranks.run(update_between_forward_passes, layout)


def fail_on_one_rank():
    publisher, subscriber = opened()
    is_odd = dist.get_rank() == 2
    with publisher, subscriber:
        with pytest.raises(ValueError, match="meta tensor"):
            publisher.publish({"a": torch.ones(3, device="meta" if is_odd else "cpu")})
        with pytest.raises(ValueError, match="cannot publish 'a': ranks 0 and 2 hold other"):
            publisher.publish({"a": torch.full((3,), is_odd)})
        assert publisher.publish({"a": torch.ones(3)}) == 1
        with pytest.raises(RuntimeError, match="size mismatch"):
            subscriber.update(target := {"a": torch.zeros(3 + is_odd)})
        assert not target["a"].any()
        with pytest.raises(ValueError, match="give all the same"):
            subscriber.update(target, version=1 if is_odd else None)
        dist.barrier()


def test_an_error_on_one_rank_is_raised_on_all_and_changes_nothing(ranks):
    ranks.run(fail_on_one_rank)


def interrupt_one_rank():
    publisher, subscriber = opened()
    state = {"a": torch.ones(3)}
    with publisher, subscriber:
        if dist.get_rank() == 1:
            signal.signal(signal.SIGALRM, signal.default_int_handler)
            signal.setitimer(signal.ITIMER_REAL, 0.5)  # It waits for the others until then.
            with pytest.raises(KeyboardInterrupt):
                publisher.publish(state)
        dist.barrier()
        with pytest.raises((RuntimeError, ConnectionError), match=r"interrupted|rank 1 has left"):
            publisher.publish(state)
        with pytest.raises(TimeoutError):
            subscriber.update(state, timeout=0)
        dist.barrier()


def test_an_interrupted_publish_mixes_no_versions(ranks):
    ranks.run(interrupt_one_rank)
