import signal
import threading
import time

import numpy as np
import pytest
import torch

from icon_pipeline.backbones import load_backbone
from icon_pipeline.encoding.encoder import Encoder
from icon_pipeline.encoding.lanes import side_by_side


def test_parts_run_at_once_on_one_thread_each(two_threads):
    both_have_begun = threading.Barrier(2, timeout=60)

    def work(part):
        both_have_begun.wait()
        return part + 10 * torch.get_num_threads()

    assert side_by_side(work, torch.arange(4).split(2)).tolist() == [10, 11, 12, 13]
    assert torch.get_num_threads() == 2


@pytest.mark.parametrize(("precision", "processor"), [("fp32", "AVX512"), ("fp32", "AVX2"), ("bf16", "AVX2")])
def test_lanes_keep_the_order_and_the_precision(clip, two_threads, monkeypatch, precision, processor):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: processor)
    encoder = Encoder(backbone := load_backbone(clip), torch.device("cpu"), precision)
    assert isinstance(encoder.network.blocks[0].qkv, torch.nn.Linear) == (processor == "AVX2")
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


@pytest.fixture
def press_ctrl_c():
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job begins by ignoring it
    yield lambda: signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
    signal.signal(signal.SIGINT, before)


def test_two_interrupts_leave_no_part_running_and_begin_no_other(two_threads, press_ctrl_c):
    finished, interrupted = [], threading.Event()

    def work(part):
        if part == 0:
            for step in (press_ctrl_c, press_ctrl_c, interrupted.set):
                time.sleep(0.3)
                step()
        interrupted.wait()
        finished.append(int(part))
        return part

    with pytest.raises(KeyboardInterrupt):
        side_by_side(work, torch.arange(4).split(1))
    assert sorted(finished) == [0, 1] and torch.get_num_threads() == 2
