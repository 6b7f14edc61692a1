"""Small data and models that the tests make for themselves."""

import io
import json
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from safetensors.torch import save_file

from icon_core.classifier import Benchmark, Classifier
from icon_core.methods import BUILT_IN, METHODS
from icon_core.methods.baselines.prompts import PromptLearner
from icon_core.scenarios import by_class, task_sizes
from icon_core.space import FeatureSpace
from icon_pipeline import commands
from icon_pipeline.data.images import read_image
from icon_pipeline.data.name_files import names_for
from icon_pipeline.data.sources import load_dataset
from icon_pipeline.options import ReadingOptions

CPU = torch.device("cpu")
COLOURS = {"red": (220, 30, 30), "green": (30, 200, 40), "blue": (30, 40, 220), "yellow": (230, 220, 30)}
RIGHT = {(name, name) for name in COLOURS}
AWKWARD_NAMES = ["<b>x</b>", "[red]", "$a_1$", "=1+1", "50% & \\more", "\x1b[31mé"]
TINY = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 64}
EYE = TINY | {"image_size": 32, "patch_size": 8}
SMALL = {"columns": 300, "head_width": 64, "flow_width": 16, "width": 64, "batch_size": 32, "clusters": 4, "rank": 4}
BRIEF = {
    "icon": {"min_steps": 2, "head_width": 64, "batch_size": 64},
    "icon-paper": {"min_steps": 2, "head_width": 64, "batch_size": 64, "head_steps": 30},
    "icon-joint": {"min_steps": 2, "head_width": 64, "batch_size": 64, "head_steps": 30},
}
# The others differ from one of these only in their settings, or in the rows that they are given.
DISTINCT = [method for method in BUILT_IN if method not in ("finetune", "joint", "icon-joint")]
EXTRACT = "extract --dataset photos --backbone open_clip:local-dir:tiny-clip --precision fp32 --device cpu"


def run(*arguments):
    assert commands.run([str(argument) for argument in arguments]) == 0


def small_settings(method):
    small = SMALL | ({"head_steps": 30} if method in ("icon-paper", "icon-joint") else {})
    return {key: value for key, value in small.items() if key in type(METHODS[method].defaults).model_fields}


def blobs(classes=6, train=40, test=15, dimensions=16, noise=0.6, seed=0):
    """Arrays as `icon import` reads them. Each class's text is near its centre."""
    random = np.random.default_rng(seed)
    centres = random.normal(size=(classes, dimensions))
    arrays = {"text_embeddings": centres + 0.3 * random.normal(size=centres.shape), "text_aligned": True}
    for split, rows in (("train", train), ("test", test)):
        labels = np.repeat(np.arange(classes), rows)
        arrays[f"{split}/labels"] = labels
        arrays[f"{split}/features"] = centres[labels] + noise * random.normal(size=(len(labels), dimensions))
    return arrays


def tagged_rows(train=200, test=100, noise=0.8, rows_seed=0):
    """The same for four tags. A row is the sum of its tags' centres."""
    centres, offsets = np.random.default_rng(0).normal(size=(2, 4, 16))
    random = np.random.default_rng(rows_seed)
    arrays = {"text_embeddings": centres + 0.3 * offsets, "text_aligned": True, "class_names": list("abcd")}
    for split, rows in (("train", train), ("test", test)):
        marks = arrays[f"{split}/labels"] = (random.random((rows, 4)) < [0.5, 0.4, 0.3, 0.2]).astype(np.int8)
        arrays[f"{split}/features"] = 3 + marks @ centres + noise * random.normal(size=(rows, 16))
    return arrays


def write_cache():
    np.savez("blobs.npz", **blobs())
    run("import", "blobs.npz", "--out", "blobs.zarr")


def benchmark(tasks=3, **shape):
    arrays = blobs(**shape)
    classes = len(arrays["text_embeddings"])
    scenario = by_class(range(classes), task_sizes(classes, tasks), arrays["train/labels"], arrays["test/labels"])
    names = "train/features", "train/labels", "test/features", "test/labels", "text_embeddings"
    tensors = [torch.from_numpy(arrays[name]) for name in names]
    return Benchmark(scenario, *(t.float() if t.is_floating_point() else t for t in tensors))


class Prompted(Classifier):
    """With a text tower in which a prompt scales the class texts."""

    def learn(self, features, labels, classes, texts, *more, **options):
        def tower(prompts, wanted):
            named = torch.ones_like(texts[:1]) if wanted is None else texts[:classes][wanted.cpu()]
            return named.to(self.device) * (1 + prompts.mean(1, keepdim=True))

        tower.width, self.learner.tower = texts.shape[1], tower
        super().learn(features, labels, classes, texts, *more, **options)


def classifier(method, dimensions=16, seed=0, device=CPU, aligned=True, **changes):
    defaults = METHODS[method].defaults
    settings = type(defaults)(**(defaults.model_dump() | small_settings(method) | changes))
    kind = Prompted if issubclass(METHODS[method], PromptLearner) else Classifier
    return kind(method, settings, FeatureSpace(dimensions, dimensions, aligned), seed, device)


def picture(colour, seed=0, size=(40, 48)):
    noise = np.random.default_rng(seed).normal(0, 20, (size[1], size[0], 3))
    return Image.fromarray((np.array(colour) + noise).clip(0, 255).astype(np.uint8))


def write_classes(folder, count, colours=COLOURS, seed=0):
    """Images whose colour is their class."""
    for label, (name, colour) in enumerate(colours.items()):
        (folder / name).mkdir(parents=True, exist_ok=True)
        for index in range(count):
            picture(colour, seed + 1000 * label + index).save(folder / name / f"{index:03}.png")
    return folder


def write_photos():
    write_classes(Path("photos/train"), 8)
    write_classes(Path("photos/test"), 3, seed=100)


def write_flat(folder, count=5):
    """Numbered images in one folder, as (file, class, place in its class)."""
    folder.mkdir(parents=True, exist_ok=True)
    rows = [
        (f"{len(COLOURS) * place + label}.png", name, place)
        for place in range(count)
        for label, name in enumerate(COLOURS)
    ]
    for seed, (file, name, _) in enumerate(rows):
        picture(COLOURS[name], seed).save(folder / file)
    return rows


def read_dataset(name, root=None, columns=None, **given):
    options = ReadingOptions(root=root, column=[f"{role}={name}" for role, name in (columns or {}).items()], **given)
    table = load_dataset(name, options)
    return table.renamed(names_for(table, options.class_names) if options.class_names else {})


def contents_of(dataset):
    """Which labels go with which colours, and the rows of each split."""

    def colour_of(image):
        mean = np.asarray(read_image(image)).mean((0, 1))
        return min(COLOURS, key=lambda name: np.abs(mean - COLOURS[name]).sum())

    pairs = {(label, colour_of(image)) for label, image in zip(dataset.labels, dataset.images, strict=True) if label}
    return pairs, len(dataset.split("train")), len(dataset.split("test"))


def write_tiny_clip(folder, seed=0):
    """An open_clip model with seeded weights, and its SPEC."""
    import open_clip

    config = {
        "embed_dim": 16,
        "quick_gelu": True,
        "vision_cfg": {"image_size": 32, "layers": 3, "width": 32, "head_width": 16, "patch_size": 8},
        "text_cfg": {"context_length": 77, "vocab_size": 49408, "width": 16, "heads": 2, "layers": 1},
    }
    torch.manual_seed(seed)
    folder.mkdir(parents=True, exist_ok=True)
    save_file(open_clip.CLIP(**config).state_dict(), folder / "open_clip_model.safetensors")
    (folder / "open_clip_config.json").write_text(json.dumps({"model_cfg": config}))
    return f"open_clip:local-dir:{folder}"


def write_tiny_siglip(folder):
    """A transformers SigLIP with seeded weights and a tokenizer, and its SPEC."""
    import sentencepiece
    import transformers

    folder.mkdir(parents=True)
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(["a photo of a red green blue yellow pink"]),
        model_writer=(vocabulary := io.BytesIO()),
        model_type="char",
        vocab_size=24,
        hard_vocab_limit=False,
        minloglevel=2,
    )
    (folder / "spiece.model").write_bytes(vocabulary.getvalue())
    transformers.SiglipTokenizer(str(folder / "spiece.model")).save_pretrained(folder)
    transformers.SiglipImageProcessor(size={"height": 32, "width": 32}).save_pretrained(folder)
    torch.manual_seed(0)
    text = TINY | {"vocab_size": 32, "max_position_embeddings": 40}
    transformers.SiglipModel(transformers.SiglipConfig(vision_config=EYE, text_config=text)).save_pretrained(folder)
    return f"hf:{folder}"


def flip_a_bit(path, position=None):
    content = bytearray(path.read_bytes())
    content[len(content) // 2 if position is None else position] ^= 1
    path.write_bytes(content)


def scores_of(results):
    """What two runs of one recipe have in common."""
    return {key: value for key, value in results.items() if key not in ("run", "train_seconds")}
