"""Compares from_pretrained and load_into with transformers' own load, on published models."""

import argparse
import sys

import transformers

from tests.support.published import download
from tests.sweeps.transformers_models import sweep

MODELS = [
    "openai-community/gpt2",
    "distilbert/distilgpt2",
    "google/flan-t5-small",
    "google-t5/t5-small",
    "sentence-transformers/all-MiniLM-L6-v2",
    "cross-encoder/ms-marco-MiniLM-L6-v2",
    "intfloat/e5-small-v2",
    "distilbert/distilbert-base-uncased",
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    "FacebookAI/roberta-base",
    "google/vit-base-patch16-224",
    "facebook/dinov2-small",
    "microsoft/resnet-50",
    "openai/whisper-tiny",
    "openai/whisper-base",
]


def published(name, _scratch):
    folder = download(name)
    [architecture] = transformers.AutoConfig.from_pretrained(folder).architectures
    return getattr(transformers, architecture), folder


def main():
    parser = argparse.ArgumentParser(prog="./run sweep published", description=__doc__)
    parser.add_argument("models", nargs="*", help="ids on the Hub")
    return sweep(parser.parse_args().models or MODELS, published)


if __name__ == "__main__":
    sys.exit(main())
