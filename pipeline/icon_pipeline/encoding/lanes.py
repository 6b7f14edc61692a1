"""A batch in parts, one on each core.

Threads that share one matrix product wait for each other at every layer, and spin while they wait. On a busy machine
that time is wasted. Parts that run side by side meet only at the end of the batch.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress

import torch
from torch import Tensor

from icon_core.learner import threads_for


def side_by_side(work: Callable[[Tensor], Tensor], parts: Sequence[Tensor]) -> Tensor:
    """`work` must itself turn gradients off and autocast on, since those hold for one thread."""
    lanes = torch.get_num_threads()
    if lanes == 1:
        return torch.cat([work(part) for part in parts])
    # A new thread takes on PyTorch's number of threads when it first asks for it.
    with threads_for(0), ThreadPoolExecutor(lanes, initializer=torch.get_num_threads) as pool:
        futures = [pool.submit(work, part) for part in parts]
        try:
            return torch.cat([future.result() for future in futures])
        finally:
            _let_finish([future for future in futures if not future.cancel()])


def _let_finish(begun: list[Future[Tensor]]) -> None:
    """Through a second Ctrl-C too. Python aborts if it exits while a thread is inside ONNX Runtime."""
    while not all(future.done() for future in begun):
        with suppress(KeyboardInterrupt):
            wait(begun)
