"""The review's page and the reports, in Chromium and in Firefox."""

import csv
import shlex
import shutil
from pathlib import Path

import pytest
from selenium import webdriver
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.support.wait import WebDriverWait

from icon_pipeline import open_cache
from samples import AWKWARD_NAMES, COLOURS, blobs, run, write_classes

OFFLINE = "--disable-quic --no-first-run --disable-background-networking --disable-component-update --disable-sync"
NEW_CLASS = '=1+1 <img src=x onerror="document.title=1">, rosé'
PINK = 250, 120, 200


def on_the_path(*names):
    return next(filter(None, map(shutil.which, names)), None) or pytest.skip(f"no {names[0]} on the PATH")


@pytest.fixture(scope="module", params=["chromium", "firefox"])
def browser(request, tmp_path_factory):
    """Neither can look up any host."""
    downloads = tmp_path_factory.mktemp("downloads")
    if request.param == "chromium":
        options, service = webdriver.ChromeOptions(), webdriver.ChromeService(on_the_path("chromedriver"))
        options.binary_location = on_the_path("chromium", "chromium-browser", "google-chrome")
        for flag in (*OFFLINE.split(), "--headless", "--no-sandbox", "--host-resolver-rules=MAP * ~NOTFOUND"):
            options.add_argument(flag)
        preferences = {"profile.default_content_setting_values.automatic_downloads": 1}
        options.add_experimental_option("prefs", preferences | {"download.default_directory": str(downloads)})
    else:
        options, service = webdriver.FirefoxOptions(), webdriver.FirefoxService(on_the_path("geckodriver"))
        options.binary_location = on_the_path("firefox-esr", "firefox")
        options.add_argument("-headless")
        options.preferences.update({"browser.download.folderList": 2, "browser.download.dir": str(downloads)})
        options.preferences.update({"network.dns.disabled": True, "browser.download.alwaysOpenPanel": False})
    with (webdriver.Chrome if request.param == "chromium" else webdriver.Firefox)(options, service) as driver:
        driver.set_window_size(1100, 800)
        driver.downloads = downloads
        yield driver


class Page:
    def __init__(self, driver, icon):
        self.driver, self.icon = driver, icon

    def open(self, file="review.html", afresh=True):
        self.driver.get(Path(file).resolve().as_uri())
        if afresh:
            self.driver.execute_script("localStorage.clear(); sessionStorage.clear()")
            self.driver.refresh()

    def all(self, selector):
        return self.driver.find_elements("css selector", selector)

    def texts(self, selector):
        return [one.get_attribute("textContent") for one in self.all(selector)]

    def press(self, *keys):
        ActionChains(self.driver).send_keys(*keys).perform()

    def click(self, text, within="body", at=0):
        button = [one for one in self.all(f"{within} :is(button, a)") if text in one.get_attribute("textContent")][at]
        self.driver.execute_script("arguments[0].scrollIntoView({block: 'center'})", button)
        self.wait(lambda: button.click() or True)

    def wait(self, condition):
        return WebDriverWait(self.driver, 10, 0.05, [Exception]).until(lambda _: condition())

    @property
    def decided(self):
        return int(self.texts("#count")[0].split()[0])

    def save(self):
        """The command that the page then shows, with its file in the working folder."""
        self.click("Save corrections")
        command = shlex.split(self.all("#command")[0].text)[1:]
        self.wait(lambda: (self.driver.downloads / command[2]).read_bytes().endswith(b"\n"))
        shutil.copy(self.driver.downloads / command[2], ".")
        return command

    def apply(self):
        return self.icon.json(*self.save())


@pytest.fixture
def page(browser, icon):
    return Page(browser, icon)


def write_review(*extract):
    write_classes(Path("photos/train"), 30), write_classes(Path("photos/test"), 10, seed=100)
    write_classes(Path("pile"), 8, {"a": PINK, "b": COLOURS["green"]}, seed=700)
    for row in range(6):
        Path(f"photos/train/red/{row:03}.png").rename(f"photos/train/blue/<b>{row}.png")
    shutil.copy("photos/train/green/000.png", "photos/train/green/copy.png")
    shutil.copy("photos/train/yellow/000.png", "photos/train/green/twice.png")
    run(*extract, "--unlabelled", "pile")
    run("review", "photos.zarr", "--pick", 3)


@pytest.fixture
def review(page, prebuilt, extract):
    prebuilt(write_review, *extract)
    page.open()
    return page


def trained_on():
    rows = open_cache("photos.zarr").load("train")
    return {
        name.removeprefix("train/"): rows.class_names[label] for name, label in zip(rows.ids, rows.labels, strict=True)
    }


def test_the_loop_closes(icon, review):
    icon("train", "--cache", "photos.zarr", "--tasks", 1, "--out", "run")
    review.wait(lambda: len(review.all("#suspects .item:first-child img[src^='data:image/jpeg']")) == 7)
    review.press("jaaaaax")
    review.click("Label all…")
    review.press(NEW_CLASS[:-1], Keys.ENTER)
    review.driver.execute_script("const box = document.getElementById('name'); box.value += 'é'; box.oninput()")
    review.click("a new class")
    review.driver.refresh()
    labelled = review.texts("#groups .decision").count(f"Now {NEW_CLASS}")
    assert labelled > 3 and review.decided == 6 + labelled and not review.all("main b, img[src=x]")

    assert review.apply()["rows_written"] == 0
    icon("learn", "run", "--cache", "photos.zarr", "--sync", "--out", "model")
    counts = icon.json("info", "model")["class_counts"]
    assert (counts["red"], counts["blue"], counts[NEW_CLASS]) == (29, 30, labelled)
    assert icon.json("review", "photos.zarr")["suspects"] == []
    review.open(afresh=False)
    assert review.decided == 0


def test_two_tabs_lose_nothing(review):
    driver, first = review.driver, review.driver.current_window_handle
    driver.switch_to.new_window("tab")
    review.open(afresh=False)
    second = driver.current_window_handle
    driver.switch_to.window(first), review.press("jaaaa")
    driver.switch_to.window(second), review.wait(lambda: review.decided == 4)
    review.click("Leave out", "#suspects", at=5), driver.close(), driver.switch_to.window(first)
    review.wait(lambda: review.decided == 5), driver.refresh()
    assert review.texts("#suspects .decision") == ["Now red"] * 4 + ["", "Left out"]


def test_undo_takes_back_the_last_step(review):
    review.press("jjxkkau")
    assert review.texts("#suspects .decision")[:2] == ["", "Left out"]
    review.click("Label all…"), review.press("gre", Keys.ENTER)
    assert (decided := review.decided) > 4
    review.click("Clear all")
    assert review.decided == 0
    review.press("u")
    assert review.decided == decided
    review.driver.refresh(), review.press("u")
    assert review.decided == 1


def test_a_held_key_decides_once(review):
    review.press("jx")
    review.driver.execute_script("document.dispatchEvent(new KeyboardEvent('keydown', {key: 'x', repeat: true}))")
    assert review.decided == 1


def test_no_key_changes_an_image_that_is_out_of_sight(review):
    review.press("j"), review.click("Unfamiliar groups", "nav"), review.press("x")
    assert review.decided == 0
    review.press("x")
    assert review.decided == 1 and not any(review.texts("#suspects .decision"))


def test_applying_gives_what_the_page_shows(icon, review):
    def copies():
        return sorted(trained_on().keys() & {"green/000.png", "green/copy.png", "green/twice.png", "yellow/000.png"})

    def tile(name):
        return next(at for at, path in enumerate(review.texts("#duplicates .path")) if path.endswith(name))

    assert "40 × 48 pixels" in review.texts("#duplicates")[0] and copies() == ["green/000.png", "green/copy.png"]
    review.click("Leave out", "#duplicates", tile("copy.png"))
    stale = review.save()
    icon(*stale)
    assert copies() == ["green/000.png"]
    review.press("u"), review.click("Leave out", "#duplicates", tile("green/000.png"))
    assert not review.all("#command")[0].is_displayed()
    review.click("Keep this one", "#duplicates", tile("yellow/000.png"))
    latest = review.save()
    assert latest[2] in icon.fails(*stale)
    icon(*latest), Path(latest[2]).unlink()
    assert copies() == ["green/copy.png", "yellow/000.png"] and "out of date" in icon.fails(*stale)
    review.click("Clear all"), review.apply()
    assert copies() == ["green/000.png", "green/copy.png"]


def test_a_prefix_is_completed_and_a_new_class_is_a_step_of_its_own(review):
    review.press("jc")
    assert review.all("#chooser img")[0].is_displayed()
    review.press("Ye", Keys.ENTER, "c", "pur", Keys.ENTER)
    assert review.decided == 1 and review.all("#chooser")[0].is_displayed()
    review.press(*[Keys.BACKSPACE] * 3)
    assert review.texts("#classes button") == sorted(COLOURS)
    review.click("green", "#classes")
    assert review.texts("#suspects .decision")[:3] == ["Now yellow", "Now green", ""]


def test_imported_features_get_a_table_and_a_kept_label_is_not_asked_again(icon, make_cache, page):
    data = blobs() | {"class_names": [*AWKWARD_NAMES[:5], "</script>"]}
    data["train/labels"][[0, 200]] = 3
    icon("review", make_cache(data).resolve())
    page.open()
    assert {"<b>x</b>", "</script>"} <= set(page.texts("td strong")) and not page.all("img")
    page.press("jsa")
    command = page.save()
    with Path(command[2]).open(encoding="utf-8-sig", newline="") as file:
        assert "'=1+1" in [row["label"] for row in csv.DictReader(file)]
    assert icon.json(*command)["changes"]["relabelled"] == 1 and Path(command[-1]).is_absolute()
    assert icon.json("review", "blobs.zarr")["suspects"] == []


def test_on_a_phone_no_heading_is_hidden_and_no_word_is_broken(icon, review):
    icon("train", "--cache", "photos.zarr", "--tasks", 2, "--method", "ncm"), icon("report")
    for file, check in (
        (
            "review.html",
            "document.querySelector('nav a:last-child').click(); return document.querySelector('#groups h2')"
            ".getBoundingClientRect().top >= document.querySelector('header').getBoundingClientRect().bottom",
        ),
        (
            "report.html",
            "document.querySelectorAll('details').forEach((one) => (one.open = true)); const range = new Range();"
            "return [...document.querySelectorAll('td, th')].filter((one) => /^\\w+$/.test(one.textContent))"
            ".every((one) => range.selectNodeContents(one) || range.getClientRects().length == 1)",
        ),
    ):
        Path("phone.html").write_text(f"<iframe src={file} width=375 height=600></iframe>")
        review.open("phone.html"), review.driver.switch_to.frame(0)
        assert review.wait(lambda check=check: review.driver.execute_script(check))
        assert review.driver.execute_script("return document.documentElement.scrollWidth") <= 375
