"""Extraction spread over Ray actors. This file alone touches Ray's private parts."""

import functools
import os
import pkgutil
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, redirect_stdout
from functools import partial
from pathlib import Path
from typing import Any

import torch

from icon_core.errors import IconError
from icon_pipeline.encode.encoder import Encoded, Encoder, Images, Stream
from icon_pipeline.environment import Advance, cpu_count, explained, log
from icon_pipeline.options import ExtractOptions

KEPT_LOCAL = {
    # Even with the dashboard and usage statistics off, this server asks cloud metadata addresses where it runs.
    ("ray._private.node:Node", "start_api_server"): lambda *arguments, **options: None,
    # Read from the environment when Ray is imported, which the calling program may already have done.
    ("ray._private.ray_constants", "ENABLE_RAY_CLUSTER"): False,
}
Builder = Callable[[str], Encoder]
RESTARTS = 3
SECONDS_TO_START = 180
JOBS_QUEUED_PER_WORKER = 2


@contextmanager
def connected(address: str) -> Iterator[Any]:
    """Yields the `ray` module, connected. A local Ray listens on loopback and contacts no other address."""
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    if address == "local":
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # on any system, this is what selects loopback
    import ray

    if ray.is_initialized():
        yield ray
        return
    quiet = {"log_to_driver": False, "logging_level": "error"}
    try:
        if address == "local":
            with _kept_local():
                ray.init("local", include_dashboard=False, object_store_memory=2**28, **quiet)
        else:
            ray.init(address, **quiet)
    except (ConnectionError, ValueError, RuntimeError) as error:
        raise IconError(f"Could not reach Ray at {address!r}: {error}") from error
    try:
        yield ray
    finally:
        ray.shutdown()


@contextmanager
def _kept_local() -> Iterator[None]:
    """A release of Ray that lacks these parts is refused, since it might reach beyond this machine."""
    with ExitStack() as restoring:
        for (owner, name), value in KEPT_LOCAL.items():
            with explained("keep this release of Ray on this machine", "Run `ray start`, and give its address."):
                target = pkgutil.resolve_name(owner)
                restoring.callback(setattr, target, name, getattr(target, name))
            setattr(target, name, value)
        yield


class Worker:
    def __init__(self, build: Callable[[], Encoder], threads: int, dimensions: int) -> None:
        # It is built at the first call, since Ray would bury an error here in a report of the actor's death.
        self.encoder = functools.cache(build)
        self.threads = threads
        self.dimensions = dimensions
        self.building = threading.Lock()

    def encode(self, images: Images) -> Encoded:
        torch.set_num_threads(self.threads)  # in each of the actor's threads
        with self.building:
            encoder = self.encoder()
        (encoded,) = encoder.stream([images], self.dimensions, lambda count: None)
        if len(encoded.left_out) == len(images) > 1 and not Path(str(images[0])).parent.exists():
            raise IconError(f"A worker cannot see {images[0]!s:.200}. Put the images on shared storage.")
        return encoded


def plan_workers(
    options: ExtractOptions, is_int8: bool, total: Mapping[str, float], free: Mapping[str, float]
) -> tuple[str, int, int]:
    """Their device, their number and each one's threads. A cluster's `total` also counts GPUs that others hold."""
    cpus = int(total.get("CPU", 1))
    gpus = int(total.get("GPU", 0))
    free_gpus = int(free.get("GPU", 0))
    if options.device.startswith(("cuda:", "mps")):
        device = options.device
        count = options.workers or 1
    elif options.device == "cpu" or is_int8 or (options.device == "auto" and not gpus):
        device = "cpu"
        nodes = sum(name.startswith("node:") and "__" not in name for name in total)  # the head has a second name
        count = options.workers or max(1, min(cpus, max(nodes, 2)), cpus // 8)
    else:
        device = options.device  # Ray counts Apple's and Intel's GPUs too, so `auto` is left to each worker
        count = options.workers or free_gpus
        if not 0 < count <= free_gpus:
            raise IconError(f"{free_gpus} of Ray's {gpus} GPUs are free. Wait, or use fewer --workers or --device cpu.")
    return device, count, max(1, min(cpus // count, cpu_count()))


def _those_that_start(ray: Any, workers: list[Any]) -> list[Any]:
    """Another job may have taken a GPU since it was counted, and Ray would wait for it without end."""
    greetings = {worker.__ray_ready__.remote(): worker for worker in workers}
    ready, late = ray.wait(list(greetings), num_returns=len(workers), timeout=SECONDS_TO_START)
    for greeting in late:
        ray.kill(greetings[greeting])
    if not ready:
        raise IconError(f"No Ray worker started in {SECONDS_TO_START} s. See with `ray status` what others hold.")
    return [greetings[greeting] for greeting in ready]


def stream_on_ray(
    chunks: Sequence[Images], build: Builder, dimensions: int, is_int8: bool, options: ExtractOptions, advance: Advance
) -> Stream:
    """`build` makes a worker's encoder on a device. Ray restarts one that dies, and gives it its chunks again."""
    # Ray reports restarts on stdout, which is for the result alone.
    with redirect_stdout(sys.stderr), connected(options.ray or "local") as ray:
        device, count, threads = plan_workers(options, is_int8, ray.cluster_resources(), ray.available_resources())
        actor = ray.remote(
            num_gpus=int(device in ("auto", "cuda")),
            num_cpus=0,
            scheduling_strategy="SPREAD",
            max_concurrency=JOBS_QUEUED_PER_WORKER,  # so that one chunk is decoded while another is encoded
            max_restarts=RESTARTS,
            max_task_retries=-1,  # or they would be used up before Ray has noticed that a node is gone
        )(Worker)
        workers = [actor.remote(partial(build, device), threads, dimensions) for _ in range(count)]
        workers = _those_that_start(ray, workers)
        log.info(f"Extracting with {len(workers)} Ray workers on {'GPUs' if device == 'auto' else device}.")
        pool = ray.util.ActorPool(workers * JOBS_QUEUED_PER_WORKER)
        try:
            for encoded in pool.map(lambda worker, images: worker.encode.remote(images), chunks):
                advance(len(encoded.features))
                yield encoded
        except ray.exceptions.RayTaskError as error:
            raise error.cause from error
        except ray.exceptions.RayError as error:
            raise IconError("A Ray worker keeps dying. Repeat the command to resume, with fewer --workers.") from error
