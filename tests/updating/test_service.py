"""A publisher that makes new versions of a resident model, and waiting for those."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import weightlift
from tests.support.families import LLAMA
from tests.support.saved import assert_same
from weightlift.torch import Publisher


def test_each_version_becomes_resident_and_wakes_those_that_wait(cluster):
    workers = cluster.add_workers(2, allow=["published://127.0.0.1"])
    client = weightlift.Client(cluster.address)
    options = {"name": "m", "hosts": 2, "layout": "fsdp", "dtype": "bf16"}
    with Publisher(client=client, **options) as publisher, ThreadPoolExecutor() as pool:
        for last in range(3):
            ready = pool.submit(client.wait, "m", after=last)
            attached = [
                pool.submit(weightlift.attach, "m", socket=one.socket, after=last)
                for one in workers
            ]
            state = {"a": torch.randn(3000, 2000), "b": torch.randn(6)}
            assert publisher.publish(state) == int(ready.result()["version"]) == last + 1
            for rank, waiting in enumerate(attached):
                with waiting.result() as shards:
                    assert shards.version == last + 1
                    assert_same(
                        dict(shards), {k: v.chunk(2)[rank].bfloat16() for k, v in state.items()}
                    )
        token = publisher.address.split(",")[3]
    said = [json.dumps(client.status()), cluster.coordinator.log(), *(one.log() for one in workers)]
    assert "published://127.0.0.1/" in said[0]
    assert not any(token in text for text in said)
    with pytest.raises(TimeoutError, match="no version after 3"):
        client.wait("m", after=3, timeout=0.05)
    with pytest.raises(TimeoutError):
        weightlift.attach("m", socket=workers[0].socket, after=3, timeout=0.05)
    with pytest.raises(ValueError, match="not both"):
        weightlift.attach("m", socket=workers[0].socket, after=3, version=3)


def test_a_worker_dials_only_publishers_that_it_is_allowed(cluster):
    cluster.add_workers(1)
    with (
        Publisher(client=weightlift.Client(cluster.address), name="m", hosts=1) as publisher,
        pytest.raises(PermissionError, match="--allow published://"),
    ):
        publisher.publish({"a": torch.ones(3)})


@pytest.mark.slow
def test_a_model_of_transformers_is_split_by_its_config(cluster, tmp_path):
    import transformers

    [worker] = cluster.add_workers(1, devices="2xcpu", allow=["published://", tmp_path])
    model = transformers.LlamaForCausalLM(transformers.AutoConfig.for_model(**LLAMA))
    model.save_pretrained(tmp_path)
    client = weightlift.Client(cluster.address)
    client.load(tmp_path, "saved", 1, layout="tp")
    with Publisher(client=client, name="live", hosts=1, layout="tp") as publisher:
        publisher.publish(model)
    live, saved = (
        weightlift.attach(name, socket=worker.socket, device="cpu:1") for name in ("live", "saved")
    )
    assert_same(dict(live), dict(saved))
