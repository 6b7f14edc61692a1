"""Connecting to Ray. This file alone touches Ray's private parts."""

import os
import pkgutil
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any
from unittest import mock

from icon_core.errors import IconError
from icon_pipeline.environment.terminal import note

API_SERVER = "ray._private.node.Node.start_api_server"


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
            with _without_api_server():
                ray.init(
                    "local",
                    include_dashboard=False,
                    _node_ip_address="127.0.0.1",
                    object_store_memory=2**28,
                    **quiet,
                )
        else:
            ray.init(address, **quiet)
    except (ConnectionError, ValueError, RuntimeError) as error:
        raise IconError(f"Could not reach Ray at {address!r}: {error}") from error
    try:
        yield ray
    finally:
        ray.shutdown()


def _without_api_server() -> AbstractContextManager[object]:
    """Even with the dashboard and usage statistics off, Ray starts an API server that asks cloud metadata
    addresses which provider it runs on. Nothing here needs that server.
    """
    try:
        pkgutil.resolve_name(API_SERVER)
    except (ImportError, AttributeError):
        note("Warning: this release of Ray may ask cloud metadata addresses which provider it runs on.")
        return nullcontext()
    return mock.patch(API_SERVER)
