"""A Ray head and two nodes, of which one is killed in mid-job: python cluster.py FOLDER [FLAG…]

The cache must equal a single process's. The flags go to `icon extract`. It needs Linux, `ip` and root. Each node is a
network namespace with its own address and kept graphs, and none has a route to anywhere else.
"""

import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import numpy as np
from huggingface_hub.constants import HF_HUB_CACHE

from common import run_icon
from icon_pipeline import open_cache

NODES = {f"icon{os.getpid()}-{number}": f"10.77.0.{number}" for number in (1, 2, 3)}
HEAD, _, DOOMED = NODES
ADDRESS = f"{NODES[HEAD]}:6379"
# Left alone, `ray` would ask cloud metadata addresses where it runs, and find its own address by a public one.
RAY = """
import os, ray._private.node, ray.scripts.scripts
ray._private.services.get_node_ip_address = lambda address=None: os.environ["NODE"]
ray._private.node.Node.start_api_server = lambda *arguments, **options: None
ray.scripts.scripts.main()
"""


def ip(words):
    return subprocess.run(["ip", *words.split()], check=True, capture_output=True, text=True).stdout


def kill(node):
    for process in ip(f"netns pids {node}").split():
        with suppress(ProcessLookupError):
            os.kill(int(process), signal.SIGKILL)


def connect(cleanup):
    for node, address in NODES.items():
        ip(f"netns add {node}")
        cleanup.callback(ip, f"netns delete {node}")
        cleanup.callback(kill, node)
        if node == HEAD:
            ip(f"-n {HEAD} link add wire type bridge")
        else:
            ip(f"-n {HEAD} link add to{address[-1]} type veth peer name wire netns {node}")
            ip(f"-n {HEAD} link set to{address[-1]} master wire up")
        ip(f"-n {node} address add {address}/24 dev wire")
        for link in ("lo", "wire"):
            ip(f"-n {node} link set {link} up")


def on(node, scratch, *arguments):
    environment = {"XDG_CACHE_HOME": str(scratch / node), "HF_HUB_CACHE": HF_HUB_CACHE, "HF_HUB_OFFLINE": "1"}
    environment |= {"HOME": str(scratch), "RAY_TMPDIR": str(scratch), "RAY_USAGE_STATS_ENABLED": "0", "no_proxy": "*"}
    environment["NODE"] = NODES[node]
    command = ["ip", "netns", "exec", node, sys.executable, *map(str, arguments)]
    return subprocess.Popen(command, cwd=scratch, env=os.environ | environment, stdout=subprocess.DEVNULL)


def main(photos, *flags):
    extract = ["extract", "--dataset", Path(photos).resolve(), "--chunk-size", 8, *flags]
    with ExitStack() as cleanup:
        scratch = Path(cleanup.enter_context(tempfile.TemporaryDirectory()))
        run_icon(*extract, "--out", "single.zarr", folder=scratch)
        connect(cleanup)
        assert not on(HEAD, scratch, "-c", RAY, "get-auth-token", "--generate").wait()
        for node, address in NODES.items():
            role = ["--head", "--include-dashboard=false"] if node == HEAD else [f"--address={ADDRESS}"]
            sizes = "--num-cpus=1", f"--object-store-memory={2**27}"
            assert not on(node, scratch, "-c", RAY, "start", *role, f"--node-ip-address={address}", *sizes).wait()
        job = on(HEAD, scratch, "-m", "icon_pipeline", *extract, "--out", "spread.zarr", "--ray", ADDRESS)

        def chunks_of(cache):
            return len(list(scratch.glob(f"{cache}/*/features/done/*.json")))

        def has_worked():
            return any((scratch / DOOMED).glob("icon/[!.]*/graph.onnx"))

        while job.poll() is None and not (has_worked() and chunks_of("spread.zarr") >= chunks_of("single.zarr") / 4):
            time.sleep(0.05)
        kill(DOOMED)
        done = chunks_of("spread.zarr")
        assert has_worked() and done < chunks_of("single.zarr"), "the node must die at work"
        assert not job.wait()
        print(f"A node died after {done} of {chunks_of('single.zarr')} chunks.")
        single, spread = (open_cache(scratch / name) for name in ("single.zarr", "spread.zarr"))
        for split in single.splits:
            assert list(single.load(split).ids) == list(spread.load(split).ids)
            np.testing.assert_array_equal(single.load(split).features, spread.load(split).features)
        print("The caches are equal, bit for bit.")


if __name__ == "__main__":
    main(*sys.argv[1:])
