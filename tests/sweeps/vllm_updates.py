"""Drives vLLM's weight-transfer backend `weightlift`, with both ranks as trainer and as workers."""

import os

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

from bench import vllm_worker


class Client:
    """vLLM's executor would pass each call on to all workers."""

    def __init__(self, engine):
        self.engine, self.calls = engine, []

    def __getattr__(self, name):
        return lambda *args: self.calls.append((name, *args))

    def deliver(self):
        shared = [self.calls]
        dist.broadcast_object_list(shared)
        self.calls = []
        for name, *args in shared[0]:
            if name == "init_weight_transfer_engine":
                self.engine.init_transfer_engine(self.engine.parse_init_info(*args))
            else:
                getattr(self.engine, name)(*args)


def source_of(trainer, variation):
    from vllm.distributed.weight_transfer.base import ModuleSource

    class Pieces(ModuleSource):
        pass

    return (Pieces if variation == "pieces" else ModuleSource)(trainer)


def updated(folder, config, loader, variation):
    """The parameters, which under the default loader are just those of the checkpoint."""
    import transformers
    from vllm.config import WeightTransferConfig
    from vllm.distributed.weight_transfer import factory

    import weightlift.vllm

    model = loader.load_model(config, config.model_config)
    if not hasattr(loader, "loading"):
        return dict(model.named_parameters())
    os.environ["WEIGHTLIFT_IFNAME"] = "lo"
    places = [one.data_ptr() for one in vllm_worker.zeroed(model).parameters()]
    trainer = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    fully_shard(trainer, mesh=dist.init_device_mesh("cpu", (dist.get_world_size(),)))
    engine = factory.WeightTransferEngineFactory.create_engine(
        WeightTransferConfig(backend="weightlift"), config, torch.device("cpu"), model
    )
    client = Client(engine)
    sender = factory.WeightTransferTrainerFactory.trainer_init(
        weightlift.vllm.TrainerInitInfo(dist.group.WORLD, rank=dist.get_rank()),
        client=client,
        source=source_of(trainer, variation),
    )
    for _ in range(2):
        with torch.no_grad():
            for parameter in trainer.parameters():
                parameter.neg_()
        sender.send_weights()
        client.deliver()
        assert not engine.subscriber._slices.missed, "some weights were not staged"
    whole = sum(one.numel() for one in trainer.parameters())
    assert engine.subscriber.report["bytes"] < 2 * whole, "a rank has received whole tensors"
    assert places == [one.data_ptr() for one in model.parameters()], "the parameters have moved"
    dist.barrier()
    engine.shutdown()
    sender.shutdown()
    return dict(model.named_parameters())
