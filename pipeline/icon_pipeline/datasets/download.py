"""Checksummed downloads that resume."""

from pathlib import Path
from unittest import mock

from icon_core.errors import IconError
from icon_pipeline.environment.failures import cause_of
from icon_pipeline.environment.hub import HubFailure, require_reachable
from icon_pipeline.environment.terminal import note
from icon_pipeline.storage.digests import checksum
from icon_pipeline.storage.ownership import sole_writer

BLOCK_BYTES = 2**16  # a cut loses the block under way, and the client's own are 10 MB


class DownloadFailed(IconError):
    pass


def download(url: str, target: Path, algorithm: str, expected: str) -> Path:
    """Fetches `url` unless `target` is already right. Only a verified file gets the name `target`."""
    with sole_writer(target):
        partial = target.with_name(target.name + ".part")
        for path in (target, partial):
            if path.exists() and checksum(path, algorithm) == expected:
                return path.replace(target)
        while True:
            resumed = partial.exists()
            _fetch_rest(url, partial)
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


def _fetch_rest(url: str, partial: Path) -> None:
    """The hub's client resumes any server's file, for as long as it makes progress."""
    from huggingface_hub.file_download import http_get

    note(f"Downloading {url}")
    with partial.open("ab") as file, mock.patch("huggingface_hub.constants.DOWNLOAD_CHUNK_SIZE", BLOCK_BYTES):
        try:
            http_get(url, file, resume_size=file.tell())
        except Exception as error:  # its HTTP library, and so its errors, differ between releases
            raise DownloadFailed(f"{url}: {cause_of(error)}") from error
