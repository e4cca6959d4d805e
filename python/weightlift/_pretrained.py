"""Builds a model of transformers or diffusers from lazy tensors, by the library's own loader."""

import contextlib
import inspect
import json
import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch

from weightlift import _engine
from weightlift._lazy.load import Weights
from weightlift._lazy.tensor import EagerSlice, Lazy, LazySlice

# What huggingface_hub takes of the arguments of from_pretrained.
_HUB_OPTIONS = ("revision", "cache_dir", "token", "force_download", "local_files_only")
_CONFIGS = ("config.json", "generation_config.json")


class Place(NamedTuple):
    """Where a model is."""

    name: str  # As the caller gave it.
    weights: str  # A folder or an address.


def locate(path: str, variant: str | None, options: Mapping[str, Any]) -> Place:
    """A Hub id is downloaded into the Hub's cache, as the libraries do it."""
    subfolder = options.get("subfolder") or ""
    folder = path
    is_id = (
        not os.path.exists(path) and path.count("/") <= 1 and path[:1].isalnum() and ":" not in path
    )
    if is_id:
        import huggingface_hub

        hub = {name: options[name] for name in _HUB_OPTIONS if name in options}
        patterns = [os.path.join(subfolder, name) for name in ("*.json", "*.py")]
        folder = huggingface_hub.snapshot_download(path, allow_patterns=patterns, **hub)
        names = _weight_files(Path(folder, subfolder), f".{variant}" if variant else "")
        patterns += [os.path.join(subfolder, name) for name in names]
        folder = huggingface_hub.snapshot_download(path, allow_patterns=patterns, **hub)
    elif options.get("revision") and path.startswith("hf://"):
        raise ValueError("give the revision in the address, as in hf://org/model@revision")
    return Place(path, f"{folder.rstrip('/')}/{subfolder}" if subfolder else folder)


def _weight_files(folder: Path, mark: str) -> list[str]:
    """The names that the weights may have, by the JSON files of a repository."""
    names = set()
    for stem in "model", "diffusion_pytorch_model":
        names.add(f"{stem}{mark}.safetensors")
        for index in folder.glob(f"{stem}.safetensors.index{mark}.json"):
            names.update(json.loads(index.read_bytes())["weight_map"].values())
    for config in folder.glob("config.json"):
        names.add(json.loads(config.read_bytes()).get("transformers_weights") or "config.json")
    return sorted(names)


def build(cls: Any, place: Place, weights: Weights, options: Mapping[str, Any]) -> Any:
    scan = weights.only()
    of_diffusers = any(one.__module__.startswith("diffusers.") for one in inspect.getmro(cls))
    rest = {key: value for key, value in options.items() if key not in (*_HUB_OPTIONS, "subfolder")}
    with tempfile.TemporaryDirectory() as scratch:
        folder = place.weights
        if not os.path.isdir(folder):
            folder = scratch
            for name in _CONFIGS:
                with contextlib.suppress(*(() if name == "config.json" else (FileNotFoundError,))):
                    Path(scratch, name).write_text(
                        _engine.read_config(place.weights, name), "utf-8"
                    )
        config = (
            json.loads(Path(folder, "config.json").read_bytes()) if "config" not in rest else {}
        )
        # Quantisers make parameters of their own classes, and call compiled extensions.
        given = rest.get("quantization_config") or getattr(
            rest.get("config"), "quantization_config", None
        )
        kind = (
            Lazy
            if of_diffusers
            else EagerSlice
            if given or config.get("quantization_config")
            else LazySlice
        )
        state = {name: weights.recorder.stored(scan, name, kind) for name in scan.tensors}
        make = _of_diffusers if of_diffusers else _of_transformers
        return make(cls, folder, _engine.shown(place.name), state, rest)


def _of_transformers(
    cls: Any, folder: str, name: str, state: dict[str, torch.Tensor], options: dict[str, Any]
) -> Any:
    import transformers

    config = options.pop("config", None)
    if not isinstance(config, transformers.PreTrainedConfig):
        trust = {key: options[key] for key in ("trust_remote_code",) if key in options}
        reader = getattr(cls, "config_class", None) or transformers.AutoConfig
        # The other options may be fields of the config, such as num_labels.
        own = {
            key: options.pop(key)
            for key in ("dtype", "torch_dtype", "quantization_config")
            if key in options
        }
        config, options = reader.from_pretrained(
            config or folder, return_unused_kwargs=True, **options
        )
        options.pop("name_or_path", None)
        options |= own | trust
    if not issubclass(cls, transformers.PreTrainedModel):
        trust = {key: options[key] for key in ("trust_remote_code",) if key in options}
        with torch.device("meta"):
            empty = cls.from_config(config, **trust)
        cls, config = (
            type(empty),
            empty.config if type(empty.config) is not type(config) else config,
        )
    loaded = cls.from_pretrained(None, config=config, state_dict=state, **options)
    model = loaded[0] if isinstance(loaded, tuple) else loaded
    model.name_or_path = model.config.name_or_path = name
    stored = "generation_config" not in options and Path(folder, "generation_config.json").exists()
    if stored and model.can_generate():
        model.generation_config = transformers.GenerationConfig.from_pretrained(folder)
    return loaded


def _of_diffusers(
    cls: Any, folder: str, name: str, state: dict[str, torch.Tensor], options: dict[str, Any]
) -> Any:
    """Its from_pretrained takes no state dict, so this does that function's steps."""
    import accelerate
    import diffusers

    dtype = options.pop("torch_dtype", None) or options.pop("dtype", None) or torch.float32
    device = options.pop("device_map", None) or "cpu"
    config = json.loads(Path(folder, "config.json").read_text("utf-8"))
    if (
        options
        or not isinstance(device, str | int | torch.device)
        or "quantization_config" in config
    ):
        raise ValueError(
            "for a model of diffusers, from_pretrained takes only dtype, subfolder and one device "
            "as device_map, and no quantised checkpoint"
            + (f"; got {sorted(options)}" if options else "")
        )
    if not issubclass(cls, diffusers.ModelMixin):
        if not issubclass(cls, diffusers.AutoModel):
            raise TypeError(
                f"{cls.__name__} is not a model; load each part of a pipeline by its subfolder"
            )
        cls = getattr(diffusers, config["_class_name"])
    usual = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        with accelerate.init_empty_weights():
            model = cls.from_config(config)
    finally:
        torch.set_default_dtype(usual)
    model._fix_state_dict_keys_on_load(state)
    wide = set(getattr(model, "_keep_in_fp32_modules", None) or ())
    for key, values in state.items():
        wanted = torch.float32 if wide & set(key.split(".")) else dtype
        state[key] = values.to(device, wanted if values.is_floating_point() else values.dtype)
    model.load_state_dict(state, strict=False, assign=True)
    if left := [key for key, one in model.named_parameters() if one.is_meta]:
        raise ValueError(f"{name} has no {left[0]!r}, nor {len(left) - 1} more of {cls.__name__}")
    model.register_to_config(_name_or_path=name)
    return model.to(device).eval()
