"""Runs the docs' examples, on a small dataset and with a tiny model in place of the default one."""

import doctest
import re
import shlex
import subprocess
import tomllib
from pathlib import Path

import numpy as np
import pytest
import typer

import api_reference
import icon_core
import icon_pipeline
from icon_core.methods import METHODS
from icon_pipeline import commands
from icon_pipeline.cache import extraction as extract
from icon_pipeline.options import parse_value
from icon_pipeline.runs.config import keys_of, make_config
from samples import COLOURS, blobs, picture, run, write_classes, write_photos

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]


def examples(page, *languages):
    blocks = re.findall(r"^```(\w+)\n(.*?)^```", page.read_text("utf-8"), re.S | re.M)
    return [(language, code) for language, code in blocks if language in languages]


def write_readers_files(clip):
    write_photos()
    np.savez("features.npz", **blobs())
    write_classes(Path("new-photos"), 3, {"pink": (250, 120, 200)})
    picture(COLOURS["yellow"], 200).save("new-photos/pink/stray.png")
    write_classes(Path("week-3"), 40, {"green": COLOURS["red"]}, seed=300)
    Path("corrections.csv").write_text("path,label\n../new-photos/pink/000.png,pink")
    write_classes(Path("other-site"), 6, {"black": (9, 9, 9), "white": (250, 250, 250)}, seed=400)
    run("extract", "--dataset", "photos", "--backbone", clip)
    run("train", "--cache", "data/photos.zarr", "--tasks", 2, "--out", "runs/photos")


@pytest.fixture
def readers_folder(prebuilt, clip, monkeypatch):
    """The files that the examples take for granted."""
    extract_features = extract.extract_features
    monkeypatch.setattr(
        extract,
        "extract_features",
        lambda name, out, o, *more, **keys: extract_features(name, out, o.changed(backbone=clip), *more, **keys),
    )
    monkeypatch.setattr("icon_pipeline.cache.choosing.CANDIDATES", {clip: 1})
    prebuilt(write_readers_files, clip)


def run_line(icon, line):
    program, *arguments = shlex.split(line, comments=True)
    if program in ("cp", "mv", "rm"):
        return subprocess.check_output([program, *arguments], text=True)
    printed = icon.run(3 * line.endswith("# exits with 3"), arguments)
    assert program == "icon" and (printed or "Error: " in icon.err)
    return printed + icon.err


def test_the_reference_is_current_and_its_examples_run(readers_folder):
    assert api_reference.PAGE.read_text("utf-8") == api_reference.reference()
    for thing in (*api_reference.PUBLIC["icon_pipeline"], *api_reference.PUBLIC["icon_core"]):
        names = {name: getattr(package, name) for package in (icon_core, icon_pipeline) for name in package.__all__}
        test = doctest.DocTestParser().get_doctest(thing.__doc__, names, thing.__name__, None, 0)
        failed, attempted = doctest.DocTestRunner().run(test, out=pytest.fail)
        assert attempted and not failed


@pytest.mark.parametrize(
    "page", [page for page in PAGES if examples(page, "bash", "python")], ids=lambda page: page.name
)
def test_examples_run(page, icon, readers_folder):
    printed = ""
    for language, code in examples(page, "bash", "text", "python", "toml"):
        if language == "toml":
            make_config(tomllib.loads(code))
        elif language == "bash":
            printed = "".join(run_line(icon, line) for line in code.splitlines())
        elif language == "text":
            assert all(line in printed for line in code.splitlines())
        elif name := re.match(r"# (\w+\.py)", code):
            Path(name[1]).write_text(code)
        else:
            exec(code, {})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_other_commands_parse_and_links_lead_somewhere(page, monkeypatch):
    monkeypatch.setattr(commands.flags, "require_present", lambda *_: None)
    program = typer.main.get_command(commands.app)
    for _, code in examples(page, "console"):
        for line in re.findall(r"^\$ icon (.*)", code, re.M):
            name, *arguments = shlex.split(line, comments=True)
            assert program.commands[name].make_context(name, arguments).params
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        path = page.parent / target if target else page
        assert path.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text("utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("method", METHODS)
def test_every_config_key_is_documented(method):
    text = "".join(page.read_text("utf-8") for page in PAGES)
    assert [key for key in keys_of(method) if f"`{key}`" not in text] == []


@pytest.mark.parametrize(("method", "column"), [("icon", 1), ("icon-paper", 2)])
def test_the_documented_defaults_are_the_codes(method, column):
    table = (ROOT / "docs/training.md").read_text("utf-8").partition("| Key | `icon` |")[2].partition("\n\n")[0]
    documented = {}
    for cells in (list(map(str.strip, line.split("|")[1:])) for line in table.splitlines()[2:]):
        values = cells[1 if cells[column] == "the same" else column].replace("2,000", "2000")
        documented |= zip(
            re.findall(r"`(\w+)`", cells[0]), filter(None, values.replace("`", "").split(", ")), strict=False
        )
    defaults = METHODS[method].defaults.model_dump()
    assert len(documented) > 15
    assert {key: parse_value(value) for key, value in documented.items()} == {key: defaults[key] for key in documented}


def test_the_help_names_every_method_and_gives_no_switch_a_type(icon):
    assert set(re.findall(r"[\w-]+", icon("train", "--help"))) >= set(METHODS)
    for arguments in ([], *([name] for name in commands.PROGRAM.commands)):
        assert "<bool>" not in icon(*arguments, "--help")
