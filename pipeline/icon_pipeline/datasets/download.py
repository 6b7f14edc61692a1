"""Checksummed downloads that resume."""

import hashlib
import http.client
import urllib.error
import urllib.request
from pathlib import Path

from icon_core.errors import IconError
from icon_pipeline.environment.failures import cause_of
from icon_pipeline.environment.hub import HubFailure, require_reachable
from icon_pipeline.environment.terminal import note, progress
from icon_pipeline.storage.ownership import sole_writer

FRUITLESS_ATTEMPTS = 3
TIMEOUT_SECONDS = 8


class DownloadFailed(IconError):
    pass


def checksum(path: Path, algorithm: str) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, lambda: hashlib.new(algorithm, usedforsecurity=False)).hexdigest()


def download(url: str, target: Path, algorithm: str, expected: str) -> Path:
    """Fetches `url` unless `target` is already right. Only a verified file gets the name `target`."""
    with sole_writer(target):
        if target.exists() and checksum(target, algorithm) == expected:
            return target
        partial = target.with_name(target.name + ".part")
        while True:
            resumed = partial.exists()
            _fetch_whole(url, partial)
            if checksum(partial, algorithm) == expected:
                return partial.replace(target)
            partial.unlink()
            if not resumed:  # otherwise the fault may lie in what an earlier command left
                raise DownloadFailed(f"{url}: its {algorithm} checksum is wrong")


def download_from_hub(repo: str, revision: str, name: str, sha256: str) -> Path:
    """A file of a dataset, in the hub client's own cache."""
    from huggingface_hub import hf_hub_download

    try:
        require_reachable(repo, [name], "dataset", revision)
        path = Path(hf_hub_download(repo, name, repo_type="dataset", revision=revision))
    except HubFailure as error:
        raise DownloadFailed(str(error)) from error
    except Exception as error:  # the client's HTTP library, and so its errors, differ between releases
        raise DownloadFailed(cause_of(error)) from error
    if checksum(path, "sha256") != sha256:
        raise DownloadFailed(f"the SHA-256 checksum of {path} is wrong")
    return path


def _fetch_whole(url: str, partial: Path) -> None:
    """Gives up only when several attempts in a row get no further than an earlier one."""
    furthest, fruitless = _size(partial), 0
    while True:
        try:
            return _fetch_rest(url, partial)
        except (urllib.error.URLError, http.client.HTTPException, ConnectionError, TimeoutError) as error:
            problem = str(getattr(error, "reason", error))
        fruitless = 0 if _size(partial) > furthest else fruitless + 1
        furthest = max(furthest, _size(partial))
        if fruitless == FRUITLESS_ATTEMPTS:
            raise DownloadFailed(f"{url}: {problem}")
        note(f"{url}: {problem}. Trying again.")


def _size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0


def _fetch_rest(url: str, partial: Path) -> None:
    have = _size(partial)
    request = urllib.request.Request(url, headers={"Range": f"bytes={have}-"} if have else {})
    try:
        response = urllib.request.urlopen(request, timeout=TIMEOUT_SECONDS)
    except urllib.error.HTTPError as error:
        if have and error.code == http.client.REQUESTED_RANGE_NOT_SATISFIABLE:
            return  # nothing is left to fetch
        raise
    if response.status != http.client.PARTIAL_CONTENT:
        have = 0
    total = have + int(response.headers.get("Content-Length", 0))
    note(f"Downloading {url}")
    with (
        response,
        partial.open("ab" if have else "wb") as file,
        progress(partial.stem, total >> 10, "kB", have >> 10) as advance,
    ):
        while block := response.read1(2**16):
            before, have = have, have + file.write(block)
            advance((have >> 10) - (before >> 10))
    if have < total:
        raise ConnectionError(f"the download was cut off after {have:,} of {total:,} bytes")
