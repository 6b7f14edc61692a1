from pathlib import Path

import pytest

import kills


@pytest.mark.parametrize("command", kills.COMMANDS)
def test_a_killed_command_finishes_with_the_undisturbed_result(command, clip, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(kills.__file__).parent))
    kills.prepare()
    assert kills.survive_kills(command, clip, trials=1) == 1
