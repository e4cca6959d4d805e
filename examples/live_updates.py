"""Trains a small model and pushes each step's weights into two running replicas, one of them late.

python examples/live_updates.py
"""

import multiprocessing
import time

import torch

import weightlift.torch

STEPS = 12


def new_model() -> torch.nn.Module:
    return torch.nn.Sequential(torch.nn.Linear(16, 64), torch.nn.Tanh(), torch.nn.Linear(64, 1))


def say(who: str, version: int | None, model: torch.nn.Module) -> None:
    answer = model(torch.ones(16)).item()
    print(f"{who}, version {version}: the answer is {answer:.5f}\n", end="", flush=True)


def serve(name: str, address: str) -> None:
    model = new_model()
    with weightlift.torch.Subscriber(address) as subscriber:
        while subscriber.version != STEPS:
            subscriber.stage(model)  # The model could go on serving, on another thread.
            subscriber.commit()
            say(f"{name} replica", subscriber.version, model)


def main() -> None:
    model = new_model()
    optimiser = torch.optim.Adam(model.parameters(), 0.01)
    spawn, replicas = multiprocessing.get_context("spawn"), []
    with weightlift.torch.Publisher() as publisher:  # Under FSDP2, pass the process group.
        for step in range(STEPS):
            if name := {0: "early", STEPS // 2: "late"}.get(step):
                replicas.append(spawn.Process(target=serve, args=(name, publisher.address)))
                replicas[-1].start()
            inputs = torch.randn(32, 16)
            (model(inputs) - inputs.sum(1, keepdim=True)).square().mean().backward()
            optimiser.step()
            optimiser.zero_grad()
            say("trainer", publisher.publish(model), model)
            time.sleep(0.5)  # As if a step took that long.
        for replica in replicas:  # The versions end with the publisher.
            replica.join()


if __name__ == "__main__":
    main()
