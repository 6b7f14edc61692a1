"""All that a user's program can depend on, as a set of lines. It reads only what every release has.

Run in a folder with a fixture's files. The fixtures hold what each release gave, as `surface.json`.
"""

import contextlib
import inspect
import io
import json

import typer

import icon_core
import icon_pipeline
from icon_core.methods import BUILT_IN, METHODS
from icon_pipeline import commands

EXTRACT = "extract --dataset photos --backbone open_clip:local-dir:tiny-clip --precision fp32 --device cpu"
JSON_COMMANDS = [
    f"{EXTRACT} --out surface.zarr --merge-tokens 1 --min-fidelity 0",
    "info cache.zarr --verify",
    "train --cache cache.zarr --tasks 2 --set head_width=8 --out surface-run",
    "evaluate surface-run",
    "stabilize surface-run --out surface-stable",
    "report surface-run --out surface.html",
    "compare --cache cache.zarr --methods ncm,lda --orders 1 --out surface-table",
    "sweep --cache cache.zarr --method lda --grid shrinkage=0.1,0.5 --jobs 1 --out surface-sweep",
    "synthetic --seeds 1 --set points=100 --set min_steps=1 --set epochs=0.1 --set kl_epochs=0.1 --out surface-sim",
    "export surface-run --out surface.icon",
    "predict surface.icon photos/red",
    "learn surface.icon --dataset photos --out surface.icon",
    "evaluate surface.icon --cache cache.zarr --against surface-run",
    "info surface.icon",
    "review cache.zarr --out surface-review.html",
]


def key_paths(value, path):
    if isinstance(value, dict):
        for key, inner in value.items():
            yield f"{path}.{key}"
            yield from key_paths(inner, f"{path}.{key}")
    elif isinstance(value, list):
        for inner in value:
            yield from key_paths(inner, f"{path}[]")


def json_keys():
    for command in JSON_COMMANDS:
        with contextlib.redirect_stdout(io.StringIO()) as output:
            assert commands.run([*command.split(), "--json"]) == 0
        yield from key_paths(json.loads(output.getvalue()), f"json {command.split()[0]}")


def flags():
    for name, command in typer.main.get_command(commands.app).commands.items():
        for parameter in command.params:
            yield from (f"flag {name} {flag}" for flag in (*parameter.opts, *parameter.secondary_opts))


def config_keys():
    for method in BUILT_IN:
        yield f"method {method}"
        yield from (f"key {method} {key}" for key in type(METHODS[method].defaults).model_fields)


def parameters(name, function):
    for position, parameter in enumerate(inspect.signature(function).parameters.values()):
        place = position if parameter.kind == parameter.POSITIONAL_OR_KEYWORD else parameter.kind.name
        yield f"argument {name} {parameter.name} {place}"


def public_names():
    for package in (icon_core, icon_pipeline):
        for name in package.__all__:
            thing = getattr(package, name)
            yield f"name {package.__name__}.{name}"
            members = vars(thing).items() if inspect.isclass(thing) else [("", thing)]
            for member, value in members:
                if inspect.isfunction(value) and (member == "__init__" or not member.startswith(("_", "set_"))):
                    yield from parameters(f"{name}.{member}", value)


def surface():
    return sorted({*json_keys(), *flags(), *config_keys(), *public_names()})
