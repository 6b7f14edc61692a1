import subprocess
import sys
import zipfile
from pathlib import Path

import hatchling.build
import pytest

from icon_pipeline.environment import extras

ROOT = Path(__file__).parents[1]


def test_help_does_not_import_torch():
    program = """
import sys
from icon_pipeline import commands
for name in ["", *commands.PROGRAM.commands]:
    assert commands.run([*name.split(), "--help"]) == 0
assert not {"torch", "numpy", "zarr"} & sys.modules.keys()
"""
    assert (
        "extract" in subprocess.run([sys.executable, "-c", program], check=True, capture_output=True, text=True).stdout
    )


def test_the_launcher_exits_with_2_and_no_traceback():
    done = subprocess.run([sys.executable, ROOT / "cli.py", "info", "nothing"], capture_output=True, text=True)
    assert (done.returncode, done.stdout, len(done.stderr.splitlines())) == (2, "", 1)


def test_the_wheel_holds_the_two_packages_and_their_data(tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    names = zipfile.ZipFile(tmp_path / hatchling.build.build_wheel(str(tmp_path))).namelist()
    assert {name.split("/")[0] for name in names if "dist-info" not in name} == {"icon_core", "icon_pipeline"}
    assert {"icon_pipeline/datasets/protocols.json", "icon_pipeline/report/templates/report.html"} <= set(names)


@pytest.mark.parametrize(
    ("extra", "command"), [("onnx", "export run --out m --onnx"), ("ray", "extract --dataset x --ray local")]
)
def test_a_missing_extra_is_answered_with_its_command(icon, monkeypatch, extra, command):
    monkeypatch.setitem(extras.MODULES, extra, ["not_installed"])
    assert "pip install not_installed" in icon.fails(*command.split())


def test_demo(icon, clip):
    results = icon.json("demo", "--backbone", clip)
    assert sorted(results["class_order"])[:2] == ["eight", "five"]
    assert results["last_accuracy"] > 50
    assert "icon, kl_weight=0" in Path(results["report"]).read_text()
