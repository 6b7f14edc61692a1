"""What `--inner` adds: python inner_gain.py CACHE… [--method NAME] [--orders N]

Each cache is learned as it is, and again with its rows cut to the backbone's own feature.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np

from icon_core.scenarios import DEFAULT_SEED
from icon_pipeline import open_cache, run_scenario
from icon_pipeline.cache.importing import import_features

FIGURES = {"avg_accuracy": 1, "last_accuracy": 1, "train_seconds": 1, "state_bytes": 1e6}


def without_inner(cache, folder):
    arrays = {"text_embeddings": cache.text_embeddings, "text_aligned": True} if cache.text_aligned else {}
    for split in ("train", "test"):
        rows = cache.load(split)
        arrays |= {f"{split}/features": rows.features[:, : -cache.inner_dimensions], f"{split}/labels": rows.labels}
        arrays |= {f"{split}/task": np.array(rows.tasks)} if rows.tasks else {}
    np.savez(folder / "own.npz", **arrays)
    return import_features(folder / "own.npz", folder / "own.zarr")


def figures(cache, method, orders, folder):
    seeds = range(DEFAULT_SEED, DEFAULT_SEED + orders)
    runs = [run_scenario(cache, method=method, seed=seed, out=folder / str(seed)) for seed in seeds]
    return " | ".join(f"{np.mean([run[key] for run in runs]) / unit:.2f}" for key, unit in FIGURES.items())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("caches", nargs="+", type=open_cache)
    parser.add_argument("--method", default="icon")
    parser.add_argument("--orders", type=int, default=3)
    given = parser.parse_args()
    print("| Cache | Width | Avg | Last | Seconds | State, MB |")
    for cache in given.caches:
        with tempfile.TemporaryDirectory() as scratch:
            for one in (without_inner(cache, Path(scratch)), cache):
                found = figures(one, given.method, given.orders, Path(scratch, str(one.dimensions)))
                print(f"| {cache.path} | {one.dimensions} | {found} |", flush=True)
