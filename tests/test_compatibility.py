"""Files that each format's own code wrote, as `fixtures/README.md` lists them."""

import hashlib
import json
import pickle
import shlex
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import samples
from icon_core.methods import BUILT_IN, METHODS
from icon_core.methods.baselines.closed_form import Lda, LdaSettings
from icon_pipeline import IconClassifier, open_cache, run_scenario
from icon_pipeline.backbones.loading import load_described_backbone
from icon_pipeline.description import EncoderDescription
from icon_pipeline.encode import quantising
from icon_pipeline.encode.encoder import Encoder
from icon_pipeline.migrations import CACHE, MODEL, RUN
from icon_pipeline.runs import training
from icon_pipeline.runs.store import Run
from icon_pipeline.tensor_files import stored_metadata
from samples import SMALL, picture, write_classes

VERSIONS = ["v1", "v2", "v3", "v4", "v5", "v6", "v7"]
FIXTURES = Path(__file__).parent / "fixtures"
EXTRACT = [*samples.EXTRACT.split(), "--out", "cache.zarr", "--views", 1, "--shifts", "rotation"]


def stored(path):
    return json.loads(Path(path).read_text())


def unpack(version):
    for archive in FIXTURES.glob(f"{version}[.-]*gz"):
        shutil.unpack_archive(archive, filter="data")
    return stored("expected.json")


@pytest.fixture(params=VERSIONS)
def expected(request):
    return unpack(request.param)


@pytest.fixture
def no_training(monkeypatch):
    monkeypatch.setattr(training, "run_tasks", None)


def content_of(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def assignments(run, keys=None):
    config = Run(Path(run)).recipe.config
    return [f"--set={key}={json.dumps(value)}" for key, value in config.items() if keys is None or key in keys]


def holds(found, earlier):
    """Whether `found` has all of `earlier`, whatever keys it has gained."""
    if isinstance(earlier, dict):
        return all(key in found and holds(found[key], value) for key, value in earlier.items())
    if isinstance(earlier, list):
        return len(found) == len(earlier) and all(map(holds, found, earlier))
    return found == pytest.approx(earlier)


def test_the_first_archive_is_never_made_again():
    assert hashlib.sha256((FIXTURES / "v1.tar.gz").read_bytes()).hexdigest().startswith("fb71e6da321dddd26a11c346")


def test_cache(icon, expected):
    assert icon.json("info", "cache.zarr", "--verify")["damaged"] == []
    cache = open_cache("cache.zarr")
    assert cache.class_names == expected["class_names"]
    assert cache.load("test").features.tolist() == expected["test_features"]
    assert cache.load("views/test-rotation").factors["rotation"][:2].tolist() == [-60, -40]


def test_extract_finds_the_cache_complete_and_then_resumes_and_extends_it(icon, expected):
    before = content_of("cache.zarr")
    assert icon.json(*EXTRACT)["rows_written"] == 0
    assert content_of("cache.zarr") == before
    Path("cache.zarr/test/features/done/0.json").unlink()
    summary = icon.json(*EXTRACT[:-1], "rotation,blur")
    assert summary["complete"] and "views/test-blur" in summary["tables"]
    np.testing.assert_allclose(open_cache("cache.zarr").load("test").features, expected["test_features"], atol=2e-3)


@pytest.mark.parametrize("run", ["run", "stabilized"])
def test_run(icon, expected, run):
    results = icon.json("evaluate", run)
    assert results["accuracy_matrix"] == expected[run]
    assert results["check"]["differing"] == 0
    assert holds(results, stored(f"{run}/results.json"))


def test_train_and_stabilize_report_a_finished_run_as_it_was(icon, expected, no_training):
    before = content_of("run") | content_of("stabilized")
    assert holds(
        icon.json("train", "--cache", "cache.zarr", *assignments("run"), "--out", "run"), stored("run/results.json")
    )
    assert "Reusing run" in icon.err and ("Warning" in icon.err) == (
        Run(Path("run")).recipe.code.revision < METHODS["icon"].revision
    )
    assert holds(icon.json("stabilize", "run", "--out", "stabilized"), stored("stabilized/results.json"))
    assert content_of("run") | content_of("stabilized") == before


@pytest.mark.parametrize("method", BUILT_IN)
def test_a_stopped_run_resumes(icon, expected, method):
    if method not in expected["probabilities"]:
        pytest.skip("the method is newer than the format")
    (run,) = Path("stopped").glob(f"cache-{method}-{'?' * 8}")
    is_revised = Run(run).recipe.code.revision < METHODS[method].revision
    shutil.move(run, "runs")
    named = ["--out", f"runs/{run.name}"] if is_revised else []
    results = icon.json("train", "--cache", "cache.zarr", *assignments(f"runs/{run.name}"), *named)
    assert f"Resuming runs/{run.name} after task 1 of 2" in icon.err
    assert results["counts"] == stored("stopped/finished.json")[method]
    assert icon.json("evaluate", "--cache", "cache.zarr")["check"]["differing"] == 0


@pytest.mark.parametrize("has_checkpoint", [True, False])
def test_a_run_that_began_with_other_defaults_is_finished_with_its_own(icon, has_checkpoint):
    unpack("v1")
    for run in Path("stopped").glob("cache-*"):
        if not has_checkpoint:
            Run(run).checkpoint_path.unlink()
        config, given = Run(run).recipe.config, assignments(run, {"method", "seed", "tasks", *SMALL})
        command = "train", "--cache", "cache.zarr", *given, "--out", run
        advice = icon.fails(*command).rpartition(" by ")[2] if config["method"].startswith("icon") else ""
        icon(*command, *shlex.split(advice.rstrip(".\n")))
        assert Run(run).model(torch.device("cpu")).learner.settings.model_dump().items() <= config.items()


def test_a_run_of_an_earlier_revision_is_not_passed_off_as_todays():
    unpack("v1")
    (old,) = Path("runs").glob("cache-lda-*")
    assert run_scenario("cache.zarr", method="lda", tasks=2)["run"] != str(old)


@pytest.fixture
def recorded_revisions(expected, monkeypatch):
    """As if no method had been revised since, so that a run is found again by its recipe."""
    for run in map(Run, [Path("run"), *Path("runs").glob("cache-*")]):
        monkeypatch.setattr(METHODS[run.scenario.method], "revision", run.recipe.code.revision)


def test_comparison(icon, recorded_revisions, no_training):
    icon("report", "comparison")
    assert "Last − ncm" in Path("report.html").read_text()
    before = stored("comparison/comparison.json")
    for difference in before.get("groups", [before])[0]["methods"][1]["difference"].values():
        shown = "{:+.2f} [{:+.2f}, {:+.2f}]" if difference["interval"] else "{:+.2f}"
        assert shown.format(difference["mean"], *difference["interval"] or ()) in Path("report.html").read_text()
        difference["interval"] = None  # a new comparison of one order has none
    flags = "--methods ncm,lda --orders 1 --tasks 2 --out comparison"
    assert holds(
        icon.json("compare", "--cache", "cache.zarr", *flags.split())["groups"][0]["methods"],
        before.get("groups", [before])[0]["methods"],
    )


def test_sweep(icon, recorded_revisions, no_training):
    before = stored("sweep/sweep.json")
    flags = "--tasks 2 --trials 3 --jobs 1 --set head_width=8 --set flow_width=4 --set clusters=2 --out sweep"
    defaults_then = assignments(next(Path("sweep/trials").glob("cache-*")), {"epochs", "inner_width"})
    assert holds(icon.json("sweep", "--cache", "cache.zarr", *flags.split(), *defaults_then), before)


@pytest.mark.parametrize("method", BUILT_IN)
def test_model(expected, method):
    if method not in expected["probabilities"]:
        pytest.skip("the method is newer than the format")
    model, features = IconClassifier.load(f"{method}.icon"), np.array(expected["test_features"])
    np.testing.assert_allclose(model.predict_proba(features), expected["probabilities"][method], atol=1e-3)
    between = stored("between.json")
    np.testing.assert_allclose(model.predict_proba(between["rows"]), between["probabilities"][method], atol=1e-3)
    if method == "icon" and "novelty" in between:
        np.testing.assert_allclose(model.novelty(between["rows"]), between["novelty"], atol=1e-6)
    if method not in ("icon-joint", "coop", "attriclip"):  # which need all tasks, or a text tower
        model.partial_fit(-features[:3], ["new"] * 3, texts=texts_for(model, -features[0, :16])).save("more.icon")
        assert "new" in IconClassifier.load("more.icon").classes_


def texts_for(model, text):
    return {"new": text} if model._model.learner.uses_texts else None


@pytest.mark.parametrize("is_edited", [False, True])
def test_a_cache_grows_and_its_run_still_opens(icon, expected, is_edited):
    before, command = open_cache("cache.zarr"), [*samples.EXTRACT.split(), "--out", "cache.zarr"]
    tested = set(before.table("test").column("source_id").tolist())
    rows, has_contents = len(tested) + before.table("train").rows, before.table("train").has("content")
    write_classes(Path("photos"), 2, {"pink": (250, 120, 200)})
    if is_edited:
        picture((0, 0, 0)).save(Path("photos", before.table("train").column("source_id")[0]))
    again = rows if is_edited and not has_contents else 1 + is_edited  # the unreadable image is tried again
    views = 2 + 7 + 2 * is_edited if before.version >= 7 else 0  # which follow their images from then on
    assert icon.json(*command)["rows_written"] == 2 + again + views
    assert set(open_cache("cache.zarr").table("test").column("source_id").tolist()) > tested
    results = icon.json("evaluate", "run")
    assert results["accuracy_matrix"] == expected["run"] and (is_edited or results["check"]["differing"] == 0)


def test_a_model_is_described_edited_and_merged(icon, expected):
    assert set(icon.json("info", "icon.icon")["class_counts"]) == set(expected["class_names"])
    icon("edit", "icon.icon", "--forget", "blue", "--out", "less.icon")
    icon("merge", "less.icon", "icon.icon", "--out", "both.icon")
    assert icon.json("evaluate", "both.icon", "--cache", "cache.zarr")["accuracy"] == 100


def test_a_model_of_format_1_merges_with_one_of_todays_defaults(icon):
    unpack("v1")
    icon("train", "--cache", "cache.zarr", *assignments("run", SMALL), "--out", "new")
    assert Run(Path("new")).recipe.config["epochs"] != icon.json("info", "icon.icon")["settings"]["epochs"]
    icon("merge", "icon.icon", "new", "--out", "both.icon")
    assert icon.json("evaluate", "both.icon", "--cache", "cache.zarr")["accuracy"] == 100


def test_images_that_were_learned_from_a_cache_of_format_1_are_known_once_it_has_grown(icon):
    unpack("v1")
    icon("train", "--cache", "cache.zarr", "--method", "lda", "--out", "new")
    write_classes(Path("photos"), 5, {"pink": (250, 120, 200)})
    icon(*samples.EXTRACT.split(), "--out", "cache.zarr")
    learned = icon.json("learn", "new", "--cache", "cache.zarr", "--out", "more.icon")
    assert (learned["added"], learned["updated"]) == ({"pink": 4}, {}) and "Warning" not in icon.err
    icon("learn", "lda.icon", "--cache", "cache.zarr", "--out", "twice.icon")
    assert "has no record of some images" in icon.err


def test_an_estimator_that_format_4_pickled():
    unpack("v4")
    model, between = pickle.loads(Path("icon.pickle").read_bytes()), stored("between.json")
    np.testing.assert_allclose(model.predict_proba(between["rows"]), between["probabilities"]["icon"], atol=1e-3)


def test_a_stored_hash_still_verifies_its_backbone(icon, expected):
    assert {entry["label"] for entry in icon.json("predict", "icon.icon", "photos/blue")} == {"blue"}
    icon(*samples.EXTRACT.split(), "--out", "new.zarr")
    learned = icon.json("learn", "icon.icon", "--cache", "new.zarr", "--out", "more.icon")
    assert learned["already_learned"] or learned["updated"]["blue"] == 6  # only from format 3 on are its images known


def test_a_stored_model_decodes_as_it_did_and_a_new_one_by_todays_rule(icon, monkeypatch):
    unpack("v1")
    icon(*samples.EXTRACT.split(), "--out", "new.zarr")
    icon("train", "--cache", "new.zarr", "--method", "ncm", "--out", "new")
    Image.fromarray(np.full((32, 32), 4095, np.uint16)).save("twelve-bits.tif")
    seen, encode = [], Encoder.__call__
    monkeypatch.setattr(Encoder, "__call__", lambda self, images: seen.append(images[0].max()) or encode(self, images))
    icon("predict", "ncm.icon", "twelve-bits.tif"), icon("predict", "new", "twelve-bits.tif")
    assert seen == [16, 255]


def test_int8_features_of_format_1_go_on_without_smoothing(monkeypatch):
    unpack("v1")
    monkeypatch.setattr(quantising, "smoothed", None)
    cache, model = stored("cache.zarr/zarr.json")["attributes"], json.loads(stored_metadata(Path("lda.icon"))["header"])
    cache["settings"]["precision"] = model["source"]["precision"] = "int8"
    migrated = CACHE.migrated(1, cache)[0]["settings"], MODEL.migrated(1, model)[0]["source"]
    for source in (EncoderDescription(**one) for one in migrated):
        encoder = Encoder.described(source, partial(load_described_backbone, source, {}), torch.device("cpu"))
        assert 0.99 < encoder.fidelity([np.zeros((32, 32, 3), np.uint8)]).mean_cosine < 1


@pytest.mark.parametrize("version", VERSIONS[1:])
def test_a_tuned_backbone(icon, version):
    expected = unpack(version)["fast"]
    assert icon.json(*samples.EXTRACT.split(), "--fast", "--out", "fast.zarr")["rows_written"] == 0
    found = icon.json("predict", "fast.icon", "photos/blue", "photos/green")
    assert [entry["probability"] for entry in found] == pytest.approx(expected, abs=1e-3)


def test_an_adapted_cache_that_has_grown_and_a_model_with_novelty(icon):
    expected = unpack("v3")
    assert open_cache("adapted.zarr").load("train").tuned_on.any()
    assert icon.json("evaluate", "before-growth")["check"]["differing"] == 0 and "has changed since" in icon.err
    found = icon.json("predict", "adapted.icon", "photos/blue", "photos/green")
    assert [[entry["probability"], entry["novelty"]] for entry in found] == [
        pytest.approx(pair, abs=1e-3) for pair in expected["adapted"]
    ]
    assert icon.json("learn", "adapted.icon", "--cache", "adapted.zarr", "--out", "more.icon")["already_learned"]


def test_a_run_of_composed_protocols(icon):
    expected, results = unpack("v4"), icon.json("evaluate", "protocols")
    assert results["accuracy_matrix"] == expected["protocols"] and results["check"]["differing"] == 0
    assert holds(results, stored("protocols/results.json"))


def test_a_run_from_before_its_caches_texts_were_replaced(icon):
    expected = unpack("v5")["before_rewording"]
    assert holds(icon.json("evaluate", "before-rewording")["accuracy_matrix"], expected["accuracy_matrix"])
    assert icon.json("evaluate", "before-rewording")["factors"].keys() == {"rotation"}


def test_a_joined_cache_with_unlabelled_rows_and_corrections_and_its_model_with_a_named_class(icon):
    expected = unpack("v6")["joined"]
    source = expected["info"]["source"]  # format 7 says the same in other keys
    assert (source.pop("int8_levelling"), source["backbone"]["preprocessing"].pop("decoding")) == (True, 2)
    source["backbone"]["preprocessing"] |= {"white": None, "colour_profiles": True}
    settings = expected["info"]["settings"]
    settings["own_covariance"] = settings.pop("class_weight")
    added = IconClassifier.load("joined.icon")._model.learner.coarse_weights.few_rows
    assert not added.weight and not added.bank.any()
    expected["info"]["state_bytes"] += added.weight.nbytes + added.bank.nbytes
    assert holds(icon.json("info", "joined.icon"), expected["info"])
    found = icon.json("predict", "joined.icon", "photos/blue", "pile", "--top-k", 9)
    for entry, stored_entry in zip(found, expected["predictions"], strict=True):
        now, then = ({one["label"]: one["probability"] for one in each["top"]} for each in (entry, stored_entry))
        assert now == pytest.approx(then, abs=1e-3)
    summary = icon.json(*samples.EXTRACT.split(), "--inner", "--out", "joined.zarr")
    assert summary["changes"] is None and "unlabelled" in summary["tables"]
    assert "lime" in open_cache("joined.zarr").class_names


@pytest.mark.parametrize("version", VERSIONS[:5])
def test_an_older_model_begins_with_no_history_and_can_be_synced(icon, version):
    unpack(version)
    assert icon.json("info", "icon.icon")["history"] == []
    next(Path("photos/blue").iterdir()).rename("photos/red/moved.png")
    icon(*samples.EXTRACT.split(), "--out", "cache.zarr")
    icon("learn", "icon.icon", "--cache", "cache.zarr", "--sync", "--out", "icon.icon")
    cache, info = open_cache("cache.zarr"), icon.json("info", "icon.icon")
    assert info["class_counts"] == dict(zip(cache.class_names, np.bincount(cache.load("train").labels), strict=True))


def test_a_migration_adds_a_setting_and_a_buffer(expected, recorded_revisions, monkeypatch):
    class NextSettings(LdaSettings):
        sharpness: float = 2.0

    class NextLda(Lda):
        defaults = NextSettings()

        def __init__(self, settings, space):
            super().__init__(settings, space)
            self.register_buffer("bonus", torch.tensor(0.5))

        def score(self, features):
            return (self.settings.sharpness + self.bonus) * super().score(features)

    def model_step(header, tensors):
        if header["method"] == "lda":
            header["settings"]["sharpness"], tensors["state/bonus"] = 1.0, torch.tensor(0.0)

    def run_step(header, tensors):
        if header["recipe"]["config"]["method"] == "lda":
            header["recipe"]["config"]["sharpness"] = 1.0

    monkeypatch.setitem(METHODS, "lda", NextLda)
    with pytest.raises(ValueError, match="does not fit"):
        IconClassifier.load("lda.icon")
    for kind, step in ((MODEL, model_step), (RUN, run_step)):

        def migrate(version, header, tensors, so_far=kind.migrate, step=step, next_version=kind.version + 1):
            so_far(version, header, tensors)
            if version < next_version:
                step(header, tensors)

        monkeypatch.setattr(kind, "migrate", migrate)
        monkeypatch.setattr(kind, "version", kind.version + 1)

    found = IconClassifier.load("lda.icon").predict_proba(np.array(expected["test_features"]))
    np.testing.assert_allclose(found, expected["probabilities"]["lda"], atol=1e-3)
    (old,) = Path("runs").glob("cache-lda-*")
    assert run_scenario("cache.zarr", method="lda", tasks=2, sharpness=1)["run"] == str(old)
    new = Run(Path(run_scenario("cache.zarr", method="lda", tasks=2)["run"]))
    assert (new.version, new.model(torch.device("cpu")).learner.bonus.item()) == (RUN.version, 0.5)


def test_a_cache_with_an_inner_array_and_an_image_set_aside_and_its_model_of_two_shares(icon):
    expected = unpack("v7")["joined"]
    assert holds(icon.json("info", "joined.icon"), expected["info"])
    found = icon.json("predict", "joined.icon", "photos/blue", "pile", "--top-k", 9)
    for entry, stored_entry in zip(found, expected["predictions"], strict=True):
        now, then = ({one["label"]: one["probability"] for one in each["top"]} for each in (entry, stored_entry))
        assert now == pytest.approx(then, abs=1e-3)
    summary = icon.json(*samples.EXTRACT.split(), "--out", "joined.zarr")
    assert (summary["changes"], summary["inner_dimensions"], len(summary["set_aside"])) == (None, 32, 1)
    synced = icon.json("learn", "joined.icon", "--cache", "joined.zarr", "--sync", "--out", "joined.icon")
    assert synced["already_learned"] and icon.json("info", "joined.icon")["class_counts"]["black"] == 3


@pytest.mark.parametrize("version", VERSIONS[VERSIONS.index("v7") :])
def test_tags(icon, version):
    unpack(version)
    expected = stored("tags.json")
    rows = np.load("tags.npz")
    assert (open_cache("tags.zarr").load("train").labels == rows["train/labels"]).all()
    assert all(holds(icon.json("evaluate", run), results) for run, results in expected["runs"].items())
    for name, probabilities in expected["probabilities"].items():
        found = IconClassifier.load(name).predict_proba(rows["test/features"])
        np.testing.assert_allclose(found, probabilities, atol=1e-4)
    assert icon.json("learn", "tags.icon", "--cache", "more-tags.zarr", "--out", "new.icon")["already_learned"]
    learned = icon.json("learn", "tags.icon", "--cache", "tags.zarr", "--out", "new.icon")
    assert learned["updated"].keys() == set("abcd") and learned["classes"] == 5
