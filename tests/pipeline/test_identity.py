"""A stored result is reused only where today's code would give it again."""

from pathlib import Path

import pytest

from icon_core.methods.baselines.closed_form import Lda
from icon_pipeline import run_scenario

PLUGIN = """
from icon_core import Settings, register
from icon_core.methods.baselines.closed_form import ClassMeans

SIGN = 1


class Keys(Settings):
    unused: int = 0


@register("mine")
class Mine(ClassMeans):
    defaults = Keys()

    def score(self, features):
        return SIGN * super().score(features)
"""
FLAGS = "--method", "mine", "--plugin", "mine.py"


def test_a_reused_run_says_so(icon, cache):
    for reused in (False, True):
        icon("train", "--cache", cache, "--method", "ncm")
        assert ("Reusing runs/blobs-ncm-" in icon.err) == reused


def test_an_edited_plugin_never_prints_its_old_numbers(icon, cache):
    Path("mine.py").write_text(PLUGIN)
    first = icon.json("train", "--cache", cache, *FLAGS)
    assert icon.json("train", "--cache", cache, *FLAGS) == first
    Path("mine.py").write_text(PLUGIN.replace("SIGN = 1", "SIGN = -1"))
    assert (first["last_accuracy"] > 90, icon.json("train", "--cache", cache, *FLAGS)["last_accuracy"]) == (True, 0)
    assert "edited" in icon.fails("train", "--cache", cache, *FLAGS, "--out", first["run"])


def test_a_method_with_no_file_is_known_by_its_code(cache):
    def run(source):
        exec(source, {"__name__": "notebook"})
        return run_scenario(cache, method="mine")["run"]

    assert run(PLUGIN) == run(PLUGIN) != run(PLUGIN.replace("SIGN * ", "-1 * "))


def test_a_new_revision_trains_again_and_warns_of_a_named_run(icon, cache, monkeypatch):
    command = "train", "--cache", cache, "--method", "lda"
    old = icon.json(*command)
    monkeypatch.setattr(Lda, "revision", Lda.revision + 1)
    assert icon.json(*command)["run"] != old["run"]
    assert icon.json(*command, "--out", old["run"]) == old
    assert "may not be what today's code of lda gives" in icon.err


@pytest.mark.parametrize("command", ["train --method", "compare --methods"])
def test_a_setting_cannot_shadow_a_scenario_key(icon, cache, command):
    Path("mine.py").write_text(PLUGIN.replace("unused", "seed"))
    assert "setting seed" in icon.fails(*command.split(), "mine", "--cache", cache, "--plugin", "mine.py")


def test_all_latents_have_one_spelling(icon, cache):
    command = "train", "--cache", cache, "--tasks", 1, "--set", "nce_head=false"
    default = icon.json(*command)
    assert default["config"]["latent_dim"] == "all"
    assert icon.json(*command, "--set", "latent_dim=8192") == default
    assert "latent_dim" in icon.fails(*command, "--set", "latent_dim=0")
