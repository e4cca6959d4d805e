"""The log shows no secret, and goes nowhere but to stderr."""

import json

import pytest

from tests.support.command import load, weightlift


@pytest.mark.parametrize("form", ["{}", "--frobnicate={}", "--hosts={}"])
def test_a_wrong_command_line_shows_no_secret(form):
    word = form.format("https://me:hunter2@store.invalid/model?sig=hunter3")
    assert "hunter" not in weightlift("plan", "a", word).refused("store.invalid/model")


@pytest.mark.parametrize("flags", [[], ["--log-format", "json"]])
def test_the_log_does_not_land_in_a_file_when_stderr_is_closed(model, tmp_path, flags):
    closed = ["sh", "-c", 'exec "$@" <&- 2>&-', "sh"]
    load(model, *flags, "--trace", tmp_path / "trace", under=closed).report()
    assert json.loads((tmp_path / "trace").read_text())["traceEvents"]
