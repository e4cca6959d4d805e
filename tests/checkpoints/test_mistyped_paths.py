"""A path that was meant as an address gets the right form."""

from pathlib import Path

import pytest

from tests.support.command import weightlift


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        (Path("hf://acme/tiny"), "hf://acme/tiny"),
        (Path("s3://bucket/a/b").absolute(), "s3://bucket/a/b"),
        ("acme/tiny", "hf://acme/tiny"),
        ("huggingface.co/acme/tiny", "hf://acme/tiny"),
        ("hf.co/acme/tiny/tree/v2/unet", "hf://acme/tiny@v2/unet"),
    ],
)
def test_the_right_form_is_shown(given, meant):
    result = weightlift("inspect", given)
    assert f" {meant}" in result.stderr
    assert result.status != 0
