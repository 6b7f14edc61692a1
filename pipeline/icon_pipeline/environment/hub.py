"""The Hugging Face hub, with failures that end soon and name their cause."""

import time
from collections.abc import Sequence

from icon_core.errors import IconError
from icon_pipeline.environment.failures import cause_of
from icon_pipeline.environment.terminal import note

# The hub's client waits up to seven minutes for each file, so a quicker look comes before it is called.
ATTEMPTS = 3
TIMEOUT_SECONDS = 10.0
PAUSE_SECONDS = 2.0


class HubFailure(IconError):
    """The hub cannot be reached, or does not give out a repository. Its message is the cause alone."""


def is_downloaded(repo: str, files: Sequence[str], repo_type: str = "model", revision: str | None = None) -> bool:
    """Whether any one of `files` is in the client's cache."""
    from huggingface_hub import try_to_load_from_cache

    found = (try_to_load_from_cache(repo, file, repo_type=repo_type, revision=revision) for file in files)
    return any(isinstance(path, str) for path in found)


def require_reachable(repo: str, files: Sequence[str], repo_type: str = "model", revision: str | None = None) -> None:
    """Returns if one of `files` is already here, or if the hub answers for `repo`."""
    from huggingface_hub import errors, get_hf_file_metadata, hf_hub_url

    if is_downloaded(repo, files, repo_type, revision):
        return
    url = hf_hub_url(repo, files[0], repo_type=repo_type, revision=revision)
    host = url.split("/")[2]
    for attempt in range(1, ATTEMPTS + 1):
        try:
            get_hf_file_metadata(url, timeout=TIMEOUT_SECONDS)
            return
        except errors.EntryNotFoundError:
            return  # the repository is there, and its library knows the other names that the file may have
        except errors.OfflineModeIsEnabled:
            raise HubFailure(f"{repo} has not been downloaded, and HF_HUB_OFFLINE is set") from None
        except errors.HfHubHTTPError as error:
            status = error.response.status_code
            cause = f"{host} answers {status} {error.response.reason_phrase} for {repo}"
            if status in (401, 403, 404):
                raise HubFailure(f"{cause}: it is misspelt, needs `hf auth login`, or is blocked here") from error
        except Exception as error:  # the client's HTTP library, and so its errors, differ between releases
            cause = f"{host} cannot be reached ({cause_of(error)})"
        if attempt < ATTEMPTS:
            note(f"{cause}. Trying again ({attempt + 1} of {ATTEMPTS}).")
            time.sleep(PAUSE_SECONDS)
    raise HubFailure(cause)
