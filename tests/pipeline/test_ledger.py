"""After any steps, a model holds each image once, under its latest label, and scores like a fresh one."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule, run_state_machine_as_test

from icon_pipeline import IconClassifier, load_model, open_cache
from samples import COLOURS, blobs, write_classes
from upkeep import STEPS, Life

DATA = blobs(classes=7, train=60, test=40, noise=0.9)
EIGHT = dict.fromkeys(COLOURS, 8)
PINK = {"pink": (250, 120, 200)}
ICONS_MARGIN = 4  # points, on 280 test rows


@pytest.mark.parametrize(("method", "chosen"), [("ncm", {}), ("lda", {"shrinkage": 0.2}), ("icon", {})])
def test_any_steps_end_like_a_fresh_model(method, chosen):
    class Steps(RuleBasedStateMachine):
        @initialize(seed=st.integers(0, 99))
        def train(self, seed):
            rows = DATA["train/features"].astype(np.float16), DATA["train/labels"]
            self.life = Life(*rows, None, np.random.default_rng(seed), 100, 20, method, **chosen)

        @rule(step=st.sampled_from(STEPS))
        def take(self, step):
            getattr(self.life, step)()

        @invariant()
        def holds_each_image_once_and_scores_alike(self):
            model, rows = IconClassifier.load(self.life.model), DATA["test/features"]
            ledger = model._model.ledger
            assert model._model.class_counts == self.life.counts() and len(set(ledger.digests)) == len(self.life.held)
            # A forgotten class stays in a pooled covariance until the next sync of its cache.
            if method == "ncm" or (method == "lda" and all(share.is_exact for share in ledger.shares)):
                found = model.predict_proba(rows)[:, np.argsort(model.classes_.astype(str))]
                np.testing.assert_allclose(found, self.life.fresh().predict_proba(rows), atol=2e-3)

        def teardown(self):
            if method == "icon" and hasattr(self, "life"):
                self.life.mend()
                kept, fresh = self.life.accuracies(DATA["test/features"], DATA["test/labels"])
                assert kept > fresh - ICONS_MARGIN

    run_state_machine_as_test(Steps, settings=settings(max_examples=3, stateful_step_count=12, phases=["generate"]))


def counts_of(path):
    return IconClassifier.load(path)._model.class_counts


def batch(folder, count, seed=70, **classes):
    """Each keyword is a folder's name, and the colour of its images."""
    return write_classes(Path(folder), count, {name: (COLOURS | PINK)[one] for name, one in classes.items()}, seed)


def test_the_latest_label_wins(icon, model):
    learn = "learn", model, "--out", model, "--dataset", batch("new", 6, green="red")
    icon(*learn, "--force")
    Path("new/green").rename("new/red")
    assert "Moved: green to red (6 images)" in icon(*learn)
    assert counts_of(model) == EIGHT | {"red": 14}
    assert icon.json("evaluate", model, "--dataset", "photos")["accuracy"] == 100


def test_a_method_that_cannot_move_a_row_writes_nothing(icon, make_cache):
    data = blobs()
    icon("train", "--cache", make_cache(data), "--method", "ranpac", "--set", "columns=50", "--out", "run")
    one = {"train/features": data["train/features"][:2], "train/labels": [0, 1]}
    assert "ranpac cannot" in icon.fails("learn", "run", "--cache", make_cache(one, "one"), "--out", "model")
    assert not Path("model").exists()


def test_a_sync_touches_only_what_came_from_its_cache(icon, model, extract, photos):
    order = load_model(model).class_names
    learn = "learn", model, "--out", model
    icon(*learn, "--dataset", batch("week", 3, green="green", pink="pink"))
    icon(*extract, "--dataset", batch("few", 2, 90, blue="blue", red="red"), "--out", "few.zarr", "--test-share", 0)
    assert not icon.json(*learn, "--cache", "few.zarr", "--sync")["withdrawn"]

    (photos / "train/red/000.png").rename(photos / "train/blue/moved.png")
    (photos / "train/green/001.png").unlink()
    icon(*extract)
    found = icon.json(*learn, "--cache", "photos.zarr")
    assert found["relabelled"] == [{"path": "train/blue/moved.png", "label": "blue", "learned_as": "red"}]
    assert found["outdated"] == {"green": 1} and "--sync" in icon.err
    assert icon.json(*learn, "--cache", "photos.zarr", "--sync")["withdrawn"] == {"green": 1}
    assert counts_of(model) == {"red": 9, "green": 10, "blue": 11, "yellow": 8, "pink": 3}
    assert load_model(model).class_names == [*order, "pink"]
    assert icon.json(*learn, "--cache", "photos.zarr", "--sync")["already_learned"]
    assert "--cache" in icon.fails(*learn, "--dataset", "week", "--sync")


def test_a_model_without_a_record_is_synced_only_where_little_is_lost(icon, cache, make_cache):
    rows = open_cache(cache).load("train")
    IconClassifier("ncm").fit(rows.features, rows.labels).save("model")
    few = make_cache({"train/features": rows.features[::10], "train/labels": rows.labels[::10]}, "few")
    assert "drop --sync" in icon.fails("learn", "model", "--cache", few, "--sync", "--out", "model")
    icon("learn", "model", "--cache", cache, "--sync", "--out", "model")
    assert counts_of("model") == dict.fromkeys("012345", 40)


def test_edits_last_and_a_renamed_folder_is_one_class(icon, model, extract, photos):
    icon("edit", model, "--forget", "yellow", "--rename", "blue=navy", "--out", model)
    batch("photos/train", 9, 2000, blue="blue")  # the same eight, and one more
    for split in ("train", "test"):
        (photos / split / "red").rename(photos / split / "ruby")
    icon(*extract)
    icon("learn", model, "--cache", "photos.zarr", "--out", model)
    assert counts_of(model) == {"green": 8, "navy": 9, "ruby": 8}


def test_a_text_follows_its_name(icon, model):
    def texts():
        own = load_model(model)._model
        return dict(zip(own.class_names, own.learner.texts.tolist(), strict=True))

    before = texts()
    icon("edit", model, "--rename", "red=blue", "--rename", "blue=red", "--rename", "green=pink", "--out", model)
    icon("learn", "run", "--name", "pink", "--out", "named")
    pink = load_model("named")._model.named["pink"].float()
    for name, text in {"red": before["red"], "blue": before["blue"], "pink": (pink / pink.norm()).tolist()}.items():
        assert texts()[name] == pytest.approx(text, abs=2e-3)


def test_a_merge_counts_an_image_once_or_is_refused(icon, model):
    for site in range(3):
        icon("learn", model, "--dataset", batch(f"site{site}", 2, 50 + 9 * site, red="red"), "--out", f"{site}.icon")
    merged = icon.json("merge", "0.icon", "1.icon", "2.icon", "--out", "all")
    assert merged["class_counts"] == EIGHT | {"red": 14}
    icon("learn", model, "--dataset", batch("both", 2, 51, red="red"), "--out", "3.icon")  # one of site 0's
    assert "icon learn" in icon.fails("merge", "0.icon", "3.icon", "--out", "twice") and not Path("twice").exists()


def test_spellings_join_unless_one_source_shows_them_to_differ(icon, model):
    learn = "learn", model, "--out", model, "--dataset"
    icon(*learn, batch("same", 4, **{"Red": "red", "RED ": "red"}))
    icon(*learn, batch("other", 4, 90, **{"blue": "blue", "Blue": "pink"}))
    assert counts_of(model) == EIGHT | {"red": 16, "blue": 12, "Blue": 4}


def test_drawn_test_images_are_neither_learned_nor_replaced_by_learned_ones(icon, extract):
    icon(*extract, "--dataset", folder := write_classes(Path("all"), 10))
    icon("train", "--cache", "photos.zarr", "--method", "ncm", "--tasks", 1, "--out", "run")
    write_classes(folder, 11, {"red": COLOURS["red"]})
    found = icon.json("learn", "run", "--dataset", folder, "--out", "model")
    assert (found["updated"], found["test_images"]) == ({"red": 1}, 8)
    found = icon.json("evaluate", "model", "--dataset", folder)
    assert (found["images"], found["already_learned"]) == (8, 33)
    icon("learn", "model", "--dataset", folder, "--force", "--out", "model")
    assert "learned all" in icon.fails("evaluate", "model", "--dataset", folder)


def test_classes_that_have_only_a_name_are_not_rejected():
    data = blobs(12, train=60, test=100, dimensions=32)
    texts, is_learned = dict(enumerate(data["text_embeddings"])), data["train/labels"] < 8
    model = IconClassifier().fit(data["train/features"][is_learned], data["train/labels"][is_learned], texts=texts)
    rows = data["test/features"][data["test/labels"] >= 8]
    assert (model.novelty(rows) > 0.95).mean() > 0.8
    assert (model.partial_fit([], [], texts=texts).novelty(rows) > 0.95).mean() < 0.12


def test_no_kept_model_holds_a_withdrawn_image(icon, model, extract, photos):
    shutil.copy(model, "mine.icon")
    learn = "learn", model, "--out", model
    icon(*learn, "--name", "pink")
    (photos / "train/red/000.png").unlink()
    icon(*extract)
    assert icon.json(*learn, "--cache", "photos.zarr", "--sync")["replaced"] is None
    assert {path.name: counts_of(path)["red"] for path in Path().glob("*.icon")} == {"model.icon": 7, "mine.icon": 8}
    assert counts_of(icon.json(*learn, "--name", "grey")["replaced"])["red"] == 7
