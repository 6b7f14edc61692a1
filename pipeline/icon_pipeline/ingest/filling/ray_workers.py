"""Extraction spread over Ray actors, each of which writes its own chunks into the shared cache."""

import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from icon_core.errors import IconError
from icon_pipeline.backbones import load_recorded_backbone
from icon_pipeline.cache.reader import Cache
from icon_pipeline.config.extraction import ExtractOptions
from icon_pipeline.encoding.compiling import Compiling, when_to_compile
from icon_pipeline.encoding.encoder import Encoder
from icon_pipeline.encoding.precision import precision_to_continue
from icon_pipeline.encoding.streaming import Job, encode_jobs
from icon_pipeline.environment.cores import cpu_count
from icon_pipeline.environment.devices import choose_device
from icon_pipeline.environment.terminal import note
from icon_pipeline.ingest.filling.ray_session import connected
from icon_pipeline.schema.chunks import Chunk

RESTARTS, SECONDS_TO_START = 3, 180
JOBS_QUEUED_PER_WORKER = 2


class Worker:
    def __init__(
        self, path: Path, weights: Path | None, device: str, threads: int, batch_size: int, compiling: Compiling
    ) -> None:
        self.path, self.weights, self.device, self.threads = path, weights, device, threads
        self.batch_size, self.compiling = batch_size, compiling
        self.encoder: Encoder | None = None
        self.loading = threading.Lock()

    def greet(self) -> None:
        pass

    def write(self, job: Job) -> Chunk:
        torch.set_num_threads(self.threads)  # in each of the actor's threads
        if not self.path.exists():
            raise IconError(f"A worker cannot see {self.path}. Put the cache on storage that all nodes share.")
        cache = Cache(self.path)
        # Loaded here and not in __init__, where Ray would bury the error in a report of the actor's death.
        with self.loading:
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
        return chunk


@dataclass(frozen=True)
class Crew:
    device: str
    count: int
    threads: int


def plan_crew(options: ExtractOptions, precision: str, total: Mapping[str, float], free: Mapping[str, float]) -> Crew:
    """From a cluster's resources. Its `total` also counts the GPUs that others hold."""
    cpus, gpus, free_gpus = int(total.get("CPU", 1)), int(total.get("GPU", 0)), int(free.get("GPU", 0))
    if options.device.startswith("cuda:"):
        device, count = options.device, options.workers or 1
    elif options.device == "cpu" or precision == "int8" or (options.device == "auto" and not gpus):
        device, count = "cpu", options.workers or max(1, min(cpus, 2), cpus // 8)
    else:
        device, count = "cuda", options.workers or free_gpus
        if not 0 < count <= free_gpus:
            raise IconError(
                f"Ray has {gpus} GPUs, of which {free_gpus} are free, and this needs {count or 1}. "
                "Repeat the command later, with fewer --workers, or with --device cpu."
            )
    return Crew(device, count, max(1, min(cpus // count, cpu_count())))


def _those_that_start(ray: Any, workers: list[Any]) -> list[Any]:
    """Another job may have taken a GPU since it was counted, and Ray would wait for it without end."""
    greetings = {worker.greet.remote(): worker for worker in workers}
    ready, late = ray.wait(list(greetings), num_returns=len(workers), timeout=SECONDS_TO_START)
    for greeting in late:
        ray.kill(greetings[greeting])
    if not ready:
        raise IconError(f"No Ray worker started in {SECONDS_TO_START} s. See with `ray status` what others hold.")
    return [greetings[greeting] for greeting in ready]


def write_with_ray(
    jobs: Iterable[Job], cache: Cache, options: ExtractOptions, rows: int, advance: Callable[[int], None]
) -> Iterator[Chunk]:
    """Ray restarts an actor that dies and gives it its chunks again; writing a chunk twice is harmless."""
    # Ray reports restarts on stdout, which is for the result alone.
    with redirect_stdout(sys.stderr), connected(options.ray or "local") as ray:
        crew = plan_crew(options, cache.header.settings.precision, ray.cluster_resources(), ray.available_resources())
        actor = ray.remote(
            num_gpus=int(crew.device == "cuda"),
            num_cpus=0,
            scheduling_strategy="SPREAD",
            max_concurrency=JOBS_QUEUED_PER_WORKER,  # so that one chunk is decoded while another is encoded
            max_restarts=RESTARTS,
            max_task_retries=RESTARTS,
        )(Worker)
        device, batch_size = crew.device, options.batch_size or cache.header.batch_size
        if device != "cpu" and not options.batch_size:
            batch_size = cache.table("train").chunk_rows  # the driver may have chosen it for a CPU
        weights = options.weights and options.weights.absolute()
        compiling = when_to_compile(options.compile, torch.device(device), rows)
        arguments = cache.path.absolute(), weights, device, crew.threads, batch_size, compiling
        workers = _those_that_start(ray, [actor.remote(*arguments) for _ in range(crew.count)])
        precision = precision_to_continue(cache.header.settings.precision, torch.device(device))
        note(f"Extracting with {len(workers)} Ray workers, {precision} on {device}.")

        pool = ray.util.ActorPool(workers * JOBS_QUEUED_PER_WORKER)
        try:
            for chunk in pool.map_unordered(lambda worker, job: worker.write.remote(job), jobs):
                advance(len(chunk.features))
                yield chunk
        except ray.exceptions.RayTaskError as error:
            raise error.cause from error
        except ray.exceptions.RayError as error:
            raise IconError("A Ray worker keeps dying. Repeat the command to resume, with fewer --workers.") from error
