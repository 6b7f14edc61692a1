"""How far each cache is from the first, which should be exact: python extraction_fidelity.py CACHE CACHE…"""

import sys
import tempfile

import numpy as np
import torch

from icon_pipeline import open_cache, run_scenario


def features(cache):
    return torch.from_numpy(np.concatenate([cache.load(split).features for split in ("train", "test")])).float()


if __name__ == "__main__":
    caches = [open_cache(path) for path in sys.argv[1:]]
    for cache in caches:
        cosines = torch.cosine_similarity(features(cache), features(caches[0]))
        with tempfile.TemporaryDirectory() as folder:
            accuracy = run_scenario(cache, method="ncm", tasks=1, out=f"{folder}/run")["last_accuracy"]
        print(f"{cache.path}: cosine {cosines.mean():.6f} (least {cosines.min():.6f}), class means {accuracy:.2f}")
