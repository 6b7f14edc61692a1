"""Writes docs/api.md from the public names' docstrings: python tests/api_reference.py"""

import inspect
import re
import textwrap
from pathlib import Path

import icon_core
import icon_pipeline
from icon_pipeline.api.functions import Predictor
from icon_pipeline.cache.reader import Cache, Rows

PAGE = Path(__file__).parents[1] / "docs/api.md"
INTRODUCTION = """# Python reference

The public names are those below. The page is written from their docstrings by `python tests/api_reference.py`, and
the tests run its examples. [Using a model](models.md#python) shows them together.
"""
PUBLIC = {
    "icon_pipeline": [getattr(icon_pipeline, name) for name in icon_pipeline.__all__],
    "What `load_model` returns": [Predictor],
    "What `open_cache` returns": [Cache, Rows],
    "icon_core": [getattr(icon_core, name) for name in icon_core.__all__],
}
METHODS_SHOWN = {
    "IconClassifier": ["fit", "partial_fit", "predict", "predict_proba", "novelty", "set_params", "save", "load"],
    "Predictor": ["predict", "predict_frame", "predict_proba", "embed"],
    "Cache": ["load", "describe"],
    "Learner": ["learn", "score", "prepare", "novelty", "regroup", "append"],
}


def call(name, function):
    parameters = inspect.signature(function).parameters.values()
    plain = [parameter.replace(annotation=parameter.empty) for parameter in parameters if parameter.name != "self"]
    return name + re.sub(r"<function.*?0x\w+>", "…", str(inspect.Signature(plain)))


def markdown(docstring, with_examples=True):
    blocks = []
    for block in re.split(r"\n\n(?=\S)", docstring):
        title, _, body = block.partition(":\n")
        body = textwrap.dedent(body)
        if title == "Example":
            blocks += [f"```pycon\n{body}\n```"] * with_examples
        elif title in ("Args", "Attributes"):
            entries = (" ".join(entry.split()).split(": ", 1) for entry in re.split(r"\n(?=\S)", body))
            header = "Arguments:" if title == "Args" else "Attributes:"
            blocks.append("\n".join([header, "", *(f"- `{name}`: {meaning}" for name, meaning in entries)]))
        else:
            blocks.append(f"Returns: {body}" if title == "Returns" else block)
    return "\n\n".join(blocks)


def reference():
    parts = [INTRODUCTION.strip()]
    for title, things in PUBLIC.items():
        parts.append(f"## {title}")
        for thing in things:
            name = thing.__name__
            is_called = inspect.isfunction(thing) or name in ("IconClassifier", "Learner", "Task", "FeatureSpace")
            text = markdown(inspect.getdoc(thing), with_examples=title != "icon_core")  # models.md has a whole plugin
            parts += [f"### `{call(name, thing) if is_called else name}`", text]
            for method in (getattr(thing, member) for member in METHODS_SHOWN.get(name, ())):
                parts += [f"#### `{call(f'{name}.{method.__name__}', method)}`", markdown(inspect.getdoc(method))]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(reference(), "utf-8")
