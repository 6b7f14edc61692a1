"""Trains a sweep's trials, here or in worker processes."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path

import torch

from icon_core.errors import Diverged, IconError
from icon_core.metrics import Counts
from icon_pipeline.cache.reader import Cache
from icon_pipeline.config.keys import make_config
from icon_pipeline.config.plugins import LOADED, load_plugins
from icon_pipeline.environment.cores import cpu_count
from icon_pipeline.runs.training import Trainer, steps_in_share
from icon_pipeline.schema.runs import ConfigValues

Scorer = Callable[[Sequence[ConfigValues], float], Iterator[Counts | str]]
"""From flat configs and the share of the tasks to train on, to each config's validation counts, or its failure."""


def _trainer(cache_path: Path, runs: Path, device: torch.device) -> Trainer:
    return Trainer(Cache(cache_path), device, runs, quiet=True, shared_work={})


_workers_trainer = cache(_trainer)


def _score_in_worker(values: ConfigValues, share: float, place: tuple[Path, Path, torch.device]) -> Counts | str:
    return _score(_workers_trainer(*place), values, share)


def _score(trainer: Trainer, values: ConfigValues, share: float) -> Counts | str:
    try:
        run = trainer.train(make_config(values), share_of_tasks=share)
    except Diverged as error:
        return str(error).splitlines()[0]
    # A resumed sweep may find the trial further on than asked, and must judge it as the first time.
    tally = run.history().tally
    counts = Counts(tally.correct[: steps_in_share(len(tally.totals), share)], tally.totals)
    if counts.average is None or counts.last is None:
        raise IconError("No class has a row to spare for validation.")
    return counts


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
def trial_pool(cache_path: Path, runs: Path, device: torch.device, jobs: int) -> Iterator[Scorer]:
    if jobs == 1:
        trainer = _trainer(cache_path, runs, device)
        yield lambda configs, share: (_score(trainer, config, share) for config in configs)
        return
    pool = ProcessPoolExecutor(
        jobs, multiprocessing.get_context("spawn"), _start_worker, (max(1, cpu_count() // jobs), LOADED)
    )
    others = set(multiprocessing.active_children())

    def score_all(configs: Sequence[ConfigValues], share: float) -> Iterator[Counts | str]:
        with _interrupts_ignored():  # workers start here and inherit that, so Ctrl-C reaches this process alone
            return pool.map(partial(_score_in_worker, share=share, place=(cache_path, runs, device)), configs)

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
