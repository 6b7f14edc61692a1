import csv
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect, sync_playwright

from icon_core.review import neighbours
from icon_pipeline import open_cache
from samples import AWKWARD_NAMES, COLOURS, blobs, picture, write_classes

BROWSER = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
OFFLINE = "--disable-quic --no-first-run --disable-background-networking --disable-component-update --disable-sync"
NEW_CLASS = '=1+1 <img src=x onerror="document.title=1">, rosé'


@pytest.fixture
def page():
    if not BROWSER:
        pytest.skip("no Chromium on the PATH")
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=BROWSER, args=OFFLINE.split()) as browser,
    ):
        page, faults = browser.new_page(), []
        page.on("pageerror", lambda error: faults.append(error))
        page.on(
            "request", lambda request: request.url.startswith(("file:", "data:", "blob:")) or faults.append(request.url)
        )
        yield page
    assert faults == []


def saved(page):
    with page.expect_download() as download:
        page.get_by_role("button", name="Save corrections").click()
    download.value.save_as(download.value.suggested_filename)
    with Path("corrections.csv").open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def name_it(page, name):
    page.get_by_role("combobox").fill(name)
    page.keyboard.press("Enter")
    expect(page.get_by_role("dialog")).to_be_hidden()


def test_the_loop_closes_in_a_browser(icon, extract, photos, page):
    write_classes(photos / "train", 30), write_classes(photos / "test", 10, seed=100)
    write_classes(Path("checks"), 5, {NEW_CLASS: (250, 120, 200)}, seed=500)
    shutil.copytree(photos / "test", "checks", dirs_exist_ok=True)
    write_classes(Path("pile"), 8, {"a": (250, 120, 200), "b": COLOURS["green"]}, seed=700)
    for row in range(6):
        (photos / f"train/red/{row:03}.png").rename(photos / f"train/blue/<b>{row}.png")
    icon(*extract, "--unlabelled", "pile")
    icon("train", "--cache", "photos.zarr", "--tasks", 1, "--out", "run")
    found = icon.json("review", "photos.zarr", "--pick", 3)
    assert {Path(one["path"]).name for one in found["suspects"]} == {f"<b>{row}.png" for row in range(6)}

    page.goto(Path("review.html").resolve().as_uri())
    suspects = page.locator("#suspects .item")
    expect(suspects.first.locator("img[src^='data:image/jpeg']")).to_have_count(7)  # itself, and three of either class
    suspects.first.get_by_role("button", name="Accept").click()
    for key in "jaaxkuc":
        page.keyboard.press(key)
    name_it(page, "RED")
    expect(page.get_by_role("status")).to_have_text("4 decided")
    page.keyboard.press("a"), page.keyboard.press("x")
    page.get_by_role("button", name="Label all…").first.click()
    name_it(page, NEW_CLASS)
    decided = f"{6 + len(found['groups'][0])} decided"
    expect(page.get_by_role("status")).to_have_text(decided)
    page.reload()
    expect(page.get_by_role("status")).to_have_text(decided)
    expect(page.locator("#groups .decision").first).to_have_text(f"Now {NEW_CLASS}")
    assert page.locator("main b, img[src=x]").count() == 0

    rows = saved(page)
    assert [(row["label"], row["leave_out"]) for row in rows[:7]] == [
        *[("red", "")] * 5,
        ("", "yes"),
        (f"'{NEW_CLASS}", ""),
    ]
    assert icon.json(*page.locator("main code").first.inner_text().split()[1:])["rows_written"] == 0
    icon("learn", "run", "--cache", "photos.zarr", "--sync", "--out", "model")
    counts = icon.json("info", "model")["class_counts"]
    assert (counts["red"], counts["blue"], counts[NEW_CLASS]) == (29, 30, len(found["groups"][0]))
    checked = icon.json("evaluate", "model", "--dataset", "checks", "--against", "run", "--max-drop", 0)
    assert checked["accuracy"] == 100 > checked["against"]["accuracy"]
    assert icon.json("review", "photos.zarr")["suspects"] == []
    page.reload()
    expect(page.get_by_role("status")).to_have_text("0 decided")


def test_imported_features_get_a_table_and_a_kept_label_is_not_asked_again(icon, make_cache, page):
    data = blobs() | {"class_names": [*AWKWARD_NAMES[:5], "</script>"]}
    data["train/labels"][[0, 200]] = 3
    found = icon.json("review", make_cache(data))["suspects"]
    assert {(one["row"], one["path"], one["label"], one["suggested"]) for one in found} == {
        (0, None, "=1+1", "<b>x</b>"),
        (200, None, "=1+1", "</script>"),
    }
    page.goto(Path("review.html").resolve().as_uri())
    for name in ("<b>x</b>", "</script>"):
        expect(page.get_by_role("cell", name=name)).to_be_visible()
    for key in "jsa":
        page.keyboard.press(key)
    assert page.locator("img").count() == 0 and saved(page)[0]["label"] == "'=1+1"
    assert icon.json("extract", "--corrections", "corrections.csv", "--out", "blobs.zarr")["changes"]["relabelled"] == 1
    assert icon.json("review", "blobs.zarr")["suspects"] == []


def test_duplicates_across_labels_come_first_and_then_those_across_splits(icon, make_cache):
    data = blobs(dimensions=64)
    train, test = data["train/features"], data["test/features"]
    train[1], test[20], train[239] = train[0], train[50] + 0.05, train[100] * 2
    found = icon.json("review", make_cache(data))["duplicates"]
    assert found == [["train/100", "train/239"], ["train/50", "test/20"], ["train/0", "train/1"]]
    assert "3 sets of near-duplicates: 1 across labels, and 1 across training and test" in icon("review", "blobs.zarr")


def test_a_photo_that_was_shrunk_and_saved_again_is_a_duplicate(icon, extract, monkeypatch):
    monkeypatch.setattr(neighbours, "NEAR", 0)  # as if that had moved its feature, which it does with CLIP
    for number, coarse in enumerate(np.random.default_rng(0).integers(256, size=(12, 6, 8, 3), dtype=np.uint8)):
        (folder := Path(f"scenes/class{number % 2}")).mkdir(parents=True, exist_ok=True)
        Image.fromarray(coarse).resize((320, 240)).save(folder / f"{number}.jpg")
    Image.open("scenes/class0/0.jpg").resize((200, 150)).save("scenes/class1/copy.jpg", quality=60)
    icon(*extract, "--dataset", "scenes")
    (found,) = icon.json("review", "photos.zarr")["duplicates"]
    assert {Path(path).name for path in found} == {"0.jpg", "copy.jpg"}


def test_a_models_classes_count_as_known(icon, make_cache):
    data = blobs(8, dimensions=64, test=30)
    icon("train", "--cache", make_cache(data), "--classes", "0-5", "--tasks", 1, "--out", "run")
    rows, truth = data["test/features"], data["test/labels"]
    batch = {"train/features": rows[truth < 2], "train/labels": np.ones(60, int), "unlabelled/features": rows[60:210]}
    found = icon.json("review", make_cache(batch, "batch"), "--model", "run", "--pick", 2)
    assert sorted((one["row"], one["suggested"]) for one in found["suspects"]) == [(row, "0") for row in range(30)]
    assert truth[60 + found["picks"][0]["row"]] == 6 and [set(truth[60:][group]) for group in found["groups"]] == [{6}]
    only_new = make_cache({"unlabelled/features": rows[truth == 7]}, "new")
    assert [len(group) > 25 for group in icon.json("review", only_new, "--model", "run")["groups"]] == [True]
    assert icon.json("review", only_new, "--pick", 1)["picks"][0]["suggested"] is None


def test_rows_and_paths_agree_with_the_cache(icon, extract, photos):
    write_classes(Path("pile"), 3, seed=700)
    picture(COLOURS["blue"], 77).save(photos / "train/red/stray.png")
    icon(*extract, "--unlabelled", "pile")
    found, cache = icon.json("review", "photos.zarr", "--pick", 99), open_cache("photos.zarr")
    (suspect,) = found["suspects"]
    assert suspect["path"] == cache.load("train").paths[suspect["row"]] == str(photos.resolve() / "train/red/stray.png")
    assert found["picks"] and all(
        one["path"] == cache.load("unlabelled").paths[one["row"]] and one["suggested"] == Path(one["path"]).parent.name
        for one in found["picks"]
    )


def test_what_is_refused(icon, cache):
    Path("mine.html").write_text("years of work")
    assert "--unlabelled" in icon.fails("review", cache, "--pick", 5)
    assert "0 or more" in icon.fails("review", cache, "--pick", -1)
    assert "Choose another --out" in icon.fails("review", cache, "--out", "mine.html")
