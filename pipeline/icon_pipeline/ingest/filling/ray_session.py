"""Connecting to Ray. This file alone touches Ray's private parts."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

from icon_core.errors import IconError
from icon_pipeline.environment.terminal import note

KEPT_LOCAL = {
    # Even with the dashboard and usage statistics off, this server asks cloud metadata addresses where it runs.
    "ray._private.node.Node.start_api_server": lambda *arguments, **options: None,
    # Read from the environment when Ray is imported, which the calling program may already have done.
    "ray._private.ray_constants.ENABLE_RAY_CLUSTER": False,
}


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
    with ExitStack() as patches:
        for name, value in KEPT_LOCAL.items():
            try:
                patches.enter_context(mock.patch(name, value))
            except (ImportError, AttributeError):
                note("Warning: this release of Ray may listen beyond loopback, or ask cloud metadata addresses.")
        yield
