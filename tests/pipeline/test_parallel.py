import threading

import numpy as np
import pytest
import torch

from icon_pipeline.backbones.loading import load_backbone
from icon_pipeline.encode.encoder import Encoder, data_parallel


def test_parts_run_at_once_on_one_thread_each(two_threads):
    both_have_begun = threading.Barrier(2, timeout=60)

    def work(part):
        both_have_begun.wait()
        return part + 10 * torch.get_num_threads()

    assert data_parallel(work, torch.arange(4).split(2)).tolist() == [10, 11, 12, 13]
    assert torch.get_num_threads() == 2


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_parts_keep_the_order_and_the_precision(clip, two_threads, precision):
    encoder = Encoder(backbone := load_backbone(clip), torch.device("cpu"), precision)
    size, types = backbone.preprocessing.size, {}
    images = list(np.random.default_rng(0).integers(256, size=(5, size, size, 3), dtype=np.uint8))
    hook = encoder.network.stem.register_forward_hook(
        lambda _, inputs, __: types.update({len(inputs[0]): torch.is_autocast_enabled("cpu")})
    )
    together = encoder(images)
    hook.remove()
    assert types == dict.fromkeys((2, 3), precision == "bf16") and not together.requires_grad
    alone = torch.cat([encoder([image]) for image in images])
    torch.testing.assert_close(together, alone, atol=0.05 if precision == "bf16" else 1e-4, rtol=0)
