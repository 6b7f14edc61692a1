"""Trains a sweep's trials, here or in worker processes."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch

from icon_core.errors import Diverged, IconError
from icon_core.metrics import Counts
from icon_pipeline.cache.reader import Cache
from icon_pipeline.devices import cpu_count
from icon_pipeline.files import Json
from icon_pipeline.plugins import LOADED, load_plugins
from icon_pipeline.runs.config import make_config
from icon_pipeline.runs.training import steps_in_share, train

Scorer = Callable[[Sequence[Json], float], Iterator[Json]]
"""From flat configs and the share of the tasks to train on, to each config's validation scores."""

_shared: dict[Any, Any] = {}


def _score(values: Json, cache: Path, runs: Path, device: torch.device, share: float) -> Json:
    try:
        run = train(Cache(cache), make_config(values), device, runs=runs, share_of_tasks=share, shared=_shared)
    except Diverged as error:
        return {"error": str(error).splitlines()[0]}
    # A resumed sweep may find the trial further on than asked, and must judge it as the first time.
    tally = run.record().tally
    counts = Counts(tally.correct[: steps_in_share(len(tally.totals), share)], tally.totals)
    if counts.last is None:
        raise IconError("No class has a row to spare for validation.")
    return {"tasks_done": len(counts.correct), "avg_accuracy": counts.average, "last_accuracy": counts.last}


def _start_worker(threads: int, plugins: list[Path]) -> None:
    def leave_with_parent() -> None:
        parent = multiprocessing.parent_process()
        assert parent is not None
        parent.join()
        os._exit(1)

    threading.Thread(target=leave_with_parent, daemon=True).start()
    torch.set_num_threads(threads)
    load_plugins(plugins)


@contextmanager
def trial_pool(cache: Path, runs: Path, device: torch.device, jobs: int) -> Iterator[Scorer]:
    score = partial(_score, cache=cache, runs=runs, device=device)
    if jobs == 1:
        try:
            yield lambda configs, share: (score(config, share=share) for config in configs)
        finally:
            _shared.clear()
        return
    pool = ProcessPoolExecutor(
        jobs, multiprocessing.get_context("spawn"), _start_worker, (max(1, cpu_count() // jobs), LOADED)
    )
    others = set(multiprocessing.active_children())

    def score_all(configs: Sequence[Json], share: float) -> Iterator[Json]:
        with _interrupts_ignored():  # workers start here and inherit that, so Ctrl-C reaches this process alone
            return pool.map(partial(score, share=share), configs)

    try:
        yield score_all
    except BrokenProcessPool as error:
        raise IconError(
            "A sweep worker was killed. Repeat the command to resume, with fewer --jobs if memory ran out."
        ) from error
    finally:
        for worker in set(multiprocessing.active_children()) - others:
            worker.kill()
        pool.shutdown(cancel_futures=True)


@contextmanager
def _interrupts_ignored() -> Iterator[None]:
    handler = signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
