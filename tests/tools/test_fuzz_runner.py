"""How `./run fuzz` judges the end of a fuzzer."""

import pytest

from fuzz.__main__ import fuzz


@pytest.mark.parametrize(("ending", "finding"), [("exit 0", ""), ("kill -KILL $$", "status -9")])
def test_a_fuzzer_that_is_killed_is_no_clean_run(tmp_path, ending, finding):
    program = tmp_path / "fuzzer"
    program.write_text(f"#!/bin/sh\nprintf '#1\\tINITED cov: 7\\n' >&2\n{ending}\n")
    program.chmod(0o755)
    outcome = fuzz(program, "header", 60, tmp_path)
    assert outcome.edges == 7
    assert outcome.finding.removeprefix("the fuzzer ended with ").strip() == finding
