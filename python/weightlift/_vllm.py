"""The entry point that vLLM calls in each of its processes."""


def register() -> None:
    """Adds `--load-format weightlift`."""
    from vllm.model_executor.model_loader import register_model_loader

    from weightlift._vllm_loader import WeightliftLoader

    register_model_loader("weightlift")(WeightliftLoader)
