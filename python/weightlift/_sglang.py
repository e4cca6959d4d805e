"""The entry point that SGLang calls in each of its processes."""

from typing import Any


def register() -> None:
    """Adds `--load-format weightlift`."""
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType
    from sglang.srt.server_args import add_load_format_choices

    add_load_format_choices(["weightlift"])
    target = "sglang.srt.configs.load_config.LoadConfig.__post_init__"
    HookRegistry.register(target, _name_the_loader, HookType.BEFORE)


def _name_the_loader(load_config: Any) -> None:
    """SGLang's formats are a closed set, but it takes a loader's class in place of one."""
    if load_config.load_format == "weightlift":
        from weightlift._sglang_loader import WeightliftLoader

        load_config.load_format = WeightliftLoader
