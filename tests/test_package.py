import ntpath
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path
from types import SimpleNamespace

import hatchling.build
import pytest

from icon_pipeline import commands, environment, io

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


@pytest.mark.parametrize("version", ["v1", "v4"])
def test_info_and_mistyped_paths_do_not_import_torch(version):
    shutil.unpack_archive(ROOT / "tests" / "fixtures" / f"{version}.tar.gz", filter="data")
    program = """
import sys
from icon_pipeline import commands
for path in ("cache.zarr", "cache.zarr --verify", "run", "run --json", "icon.icon", "lda.icon"):
    assert commands.run(["info", *path.split()]) == 0
for mistyped in sys.argv[1:]:
    assert commands.run(mistyped.split()) == 2
    assert "torch" not in sys.modules, mistyped
"""
    mistyped = [
        *(f"{command} typo" for command in ("info", "import", "evaluate", "report", "review", "stabilize", "export")),
        *(f"{command} --device cpu --cache typo" for command in ("train", "compare", "sweep", "evaluate run")),
        *(f"extract --dataset digits --{flag} typo" for flag in ("root", "weights", "class-names", "prompts")),
        *(f"{command} --weights typo" for command in ("predict icon.icon run", "demo", "import lda.icon")),
        *(f"{command} icon.icon --dataset digits --weights typo" for command in ("learn --out new.icon", "evaluate")),
        "learn icon.icon --name cat --out new.icon --weights typo",
        "export run --onnx-images all.onnx --weights typo",
        "import lda.icon --class-names typo",
        "extract --unlabelled typo",
        "extract --dataset typo",
        "train --cache cache.zarr --config typo",
        "predict icon.icon typo",
        "learn icon.icon --dataset typo --out new.icon",
        "merge icon.icon typo --out new.icon",
    ]
    done = subprocess.run([sys.executable, "-c", program, *mistyped], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert ["typo" in line for line in done.stderr.splitlines()] == [True] * len(mistyped)


def test_the_launcher_exits_with_2_and_no_traceback():
    done = subprocess.run([sys.executable, ROOT / "cli.py", "info", "nothing"], capture_output=True, text=True)
    assert (done.returncode, done.stdout, len(done.stderr.splitlines())) == (2, "", 1)


def test_the_wheel_holds_the_two_packages_and_their_data(tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    names = zipfile.ZipFile(tmp_path / hatchling.build.build_wheel(str(tmp_path))).namelist()
    assert {name.split("/")[0] for name in names if "dist-info" not in name} == {"icon_core", "icon_pipeline"}
    assert {"icon_pipeline/data/protocols.json", "icon_pipeline/report/templates/report.html"} <= set(names)


def test_a_missing_extra_is_answered_with_its_command(icon, monkeypatch):
    monkeypatch.setitem(environment.EXTRAS, "ray", ["not_installed"])
    assert "pip install not_installed" in icon.fails("extract", "--dataset", "digits", "--ray", "local")


def test_the_programs_own_arguments_are_left_for_typer_to_expand(monkeypatch):
    given = []
    monkeypatch.setattr(commands, "PROGRAM", lambda arguments, **options: given.append(arguments))
    monkeypatch.setattr(sys, "argv", ["icon", "predict", "model.icon", "*.jpg"])
    assert (commands.run(), given) == (0, [None])


def test_stored_paths_have_forward_slashes_on_windows(monkeypatch):
    monkeypatch.setattr(io, "os", SimpleNamespace(path=ntpath, sep="\\", fsencode=str.encode))
    assert io.posix_path(r"C:\work\photos\cat", r"C:\work\data") == "../photos/cat"


def test_demo(icon, clip, monkeypatch):
    monkeypatch.setattr("icon_pipeline.cache.choosing.CANDIDATES", {clip: 1})
    results = icon.json("demo")
    assert results["accuracy"] > 50 and "Warning" not in icon.err and "Chose" in icon.err
    assert "eight" in Path(results["report"]).read_text()
