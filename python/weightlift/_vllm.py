"""The entry point that vLLM calls in each of its processes."""


def register() -> None:
    """Adds `--load-format weightlift`, and the weight-transfer backend of that name."""
    from vllm.distributed.weight_transfer.factory import WeightTransferEngineFactory
    from vllm.model_executor.model_loader import register_model_loader

    from weightlift._vllm_loader import WeightliftLoader

    register_model_loader("weightlift")(WeightliftLoader)
    WeightTransferEngineFactory.register_engine("weightlift", "weightlift._vllm_transfer", "Engine")
