"""Published models, as the snapshot folders of the Hugging Face cache."""

from pathlib import Path

from huggingface_hub import snapshot_download

FLAN_T5 = "google/flan-t5-small"
GPT2 = "openai-community/gpt2"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"


def download(name):
    return Path(snapshot_download(name, allow_patterns=["config.json", "model.safetensors"]))
