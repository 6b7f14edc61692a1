"""Extraction spread over Ray actors, each of which writes its own chunks into the shared cache."""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import redirect_stdout
from itertools import islice
from pathlib import Path
from typing import Any

import torch

from icon_core.errors import IconError
from icon_pipeline.backbones import load_recorded_backbone
from icon_pipeline.cache.reader import Cache
from icon_pipeline.config.extraction import ExtractOptions
from icon_pipeline.encoding.encoder import Compiling, Encoder
from icon_pipeline.encoding.precision import precision_to_continue
from icon_pipeline.encoding.streaming import Job, encode_jobs
from icon_pipeline.environment.devices import choose_device, cpu_count
from icon_pipeline.environment.terminal import note
from icon_pipeline.ingest.ray_session import connected

RESTARTS = 3
JOBS_QUEUED_PER_WORKER = 2


class Worker:
    def __init__(
        self, path: Path, weights: Path | None, device: str, threads: int, batch_size: int, compiling: Compiling
    ) -> None:
        torch.set_num_threads(threads)
        self.path, self.weights, self.device = path, weights, device
        self.batch_size, self.compiling = batch_size, compiling
        self.encoder: Encoder | None = None

    def write(self, job: Job) -> dict[int, str]:
        if not self.path.exists():
            raise IconError(f"A worker cannot see {self.path}. Put the cache on storage that all nodes share.")
        cache = Cache(self.path)
        # Loaded here and not in __init__, where Ray would bury the error in a report of the actor's death.
        if self.encoder is None:
            source = cache.feature_source
            assert source.backbone
            backbone = load_recorded_backbone(source.backbone, cache.backbone_update, self.weights)
            self.encoder = Encoder.continuing(source, backbone, choose_device(self.device), self.compiling)
            self.encoder.batch_size = self.batch_size
        (chunk,) = encode_jobs([job], self.encoder, cache.dimensions)
        if len(chunk.left_out) == len(job.images) > 1 and not Path(str(job.images[0])).parent.exists():
            raise IconError(f"A worker cannot see {job.images[0]!s:.200}. Put the images on shared storage.")
        cache.table(job.table).write_chunk(chunk)
        return chunk.left_out


def write_with_ray(
    jobs: Iterable[Job], cache: Cache, options: ExtractOptions, compiling: Compiling, advance: Callable[[int], None]
) -> Iterator[tuple[str, int, dict[int, str]]]:
    """Ray restarts an actor that dies and gives it its chunks again; writing a chunk twice is harmless."""
    # Ray reports restarts on stdout, which is for the result alone.
    with redirect_stdout(sys.stderr), connected(options.ray or "local") as ray:
        resources = ray.cluster_resources()
        on_cpu = options.device == "cpu" or cache.header.settings.precision == "int8"
        gpus, cpus = 0 if on_cpu else int(resources.get("GPU", 0)), int(resources.get("CPU", 1))
        count = options.workers or gpus or max(1, min(cpus, 2), cpus // 8)
        if gpus and count > gpus:
            raise IconError(f"--workers {count} is more than the cluster's {gpus} GPUs.")
        threads = max(1, min(cpus // count, cpu_count()))
        actor = ray.remote(
            num_gpus=min(gpus, 1),
            num_cpus=0,
            scheduling_strategy="SPREAD",
            max_restarts=RESTARTS,
            max_task_retries=RESTARTS,
        )(Worker)
        batch_size = options.batch_size or cache.header.batch_size
        if gpus and not options.batch_size:
            batch_size = cache.table("train").chunk_rows  # the driver may have tuned it on a CPU
        weights = options.weights and options.weights.absolute()
        device = "cuda" if gpus else "cpu"
        workers = [
            actor.remote(cache.path.absolute(), weights, device, threads, batch_size, compiling) for _ in range(count)
        ]
        precision = precision_to_continue(cache.header.settings.precision, torch.device(device))
        note(f"Extracting with {count} Ray workers, {precision} on {device}.")

        waiting, running = iter(jobs), {}

        def give(worker: Any) -> None:
            for job in islice(waiting, 1):
                running[worker.write.remote(job)] = worker, job

        for worker in workers * JOBS_QUEUED_PER_WORKER:
            give(worker)
        while running:
            (finished,), _ = ray.wait(list(running))
            worker, job = running.pop(finished)
            try:
                left_out = ray.get(finished)
            except ray.exceptions.RayTaskError as error:
                raise error.cause from error
            except ray.exceptions.RayError as error:
                raise IconError(
                    "A Ray worker keeps dying. Repeat the command to resume, with fewer --workers."
                ) from error
            give(worker)
            advance(len(job.images))
            yield job.table, job.index, left_out
