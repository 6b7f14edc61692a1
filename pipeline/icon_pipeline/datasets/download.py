"""Checksummed downloads that resume."""

import hashlib
import http.client
import urllib.error
import urllib.request
from pathlib import Path

from icon_core.errors import IconError
from icon_pipeline.files import sole_writer
from icon_pipeline.progress import note, progress

ATTEMPTS = 3
TIMEOUT_SECONDS = 30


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
        problem = ""
        for _ in range(ATTEMPTS):
            try:
                _fetch_rest(url, partial)
            except (urllib.error.URLError, http.client.HTTPException, ConnectionError, TimeoutError) as error:
                problem = str(getattr(error, "reason", error))
                continue
            if checksum(partial, algorithm) == expected:
                return partial.replace(target)
            problem = f"its {algorithm} checksum is wrong"
            partial.unlink()
    raise DownloadFailed(f"{url}: {problem}")


def published_sha256(url: str) -> str:
    """The checksum in the Git LFS pointer that the Hugging Face hub keeps for the file at `url`."""
    try:
        with urllib.request.urlopen(url.replace("/resolve/", "/raw/"), timeout=TIMEOUT_SECONDS) as response:
            pointer: str = response.read(1024).decode("ascii", "replace")
    except (OSError, http.client.HTTPException) as error:
        raise DownloadFailed(f"{url}: {getattr(error, 'reason', error)}") from error
    if "oid sha256:" not in pointer:
        raise DownloadFailed(f"{url}: no checksum is published for it")
    return pointer.split("oid sha256:")[1][:64]


def _fetch_rest(url: str, partial: Path) -> None:
    have = partial.stat().st_size if partial.exists() else 0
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
        while block := response.read(2**16):
            have += file.write(block)
            advance(len(block) >> 10)
    if have < total:
        raise ConnectionError(f"the download was cut off after {have:,} of {total:,} bytes")
