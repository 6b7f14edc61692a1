"""What surrounds the program: its user, the cores, optional packages, other libraries' failures and the model hub."""

import importlib.util
import logging
import os
import re
import textwrap
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any, TypeVar

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from icon_core.errors import IconError

Item = TypeVar("Item")
Result = TypeVar("Result")
Advance = Callable[[int], None]

SECONDS_BETWEEN_LOG_LINES = 30
LONGEST_CAUSE = 300
# The hub's client waits up to seven minutes for each file, so a quicker look comes before it is called.
HUB_ATTEMPTS = 3
HUB_TIMEOUT_SECONDS = 10.0
HUB_PAUSE_SECONDS = 2.0
EXTRAS = {
    "dicom": ["pydicom"],
    "heic": ["pillow_heif"],
    "ray": ["ray"],
    "sweep": ["optuna"],
    "tensorboard": ["tensorboard"],
}

log = logging.getLogger("icon")
stderr = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


class IconWarning(UserWarning):
    """The command goes on, and its result may not be what the user expects."""


def warn(message: str) -> None:
    warnings.warn(printable(message), IconWarning, stacklevel=2)


def printable(text: str) -> str:
    """Spells out control characters, so that a class or file name cannot steer the terminal."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]", lambda match: ascii(match[0])[1:-1], text)


@contextmanager
def progress(label: str, total: int, unit: str, done: int = 0, quiet: bool = False) -> Iterator[Advance]:
    """Yields `advance(count)`. A terminal gets a bar; a log gets a line now and then."""
    start = last_line = time.monotonic()
    position = done
    columns = TextColumn("{task.description}", markup=False), BarColumn(), TextColumn("{task.fields[status]}")
    with Progress(*columns, console=stderr, transient=True, disable=quiet or not stderr.is_terminal) as display:
        bar = display.add_task(printable(label), total=total, completed=done, status="")

        def advance(count: int) -> None:
            nonlocal position, last_line
            position += count
            now = time.monotonic()
            rate = max(position - done, 1) / max(now - start, 1e-6)
            left = timedelta(seconds=round(max(total - position, 0) / rate))
            status = f"{position:,}/{total:,} {unit}, {rate:,.2f}/s, {left} left"
            display.update(bar, completed=position, status=status)
            if not (quiet or stderr.is_terminal) and now - last_line > SECONDS_BETWEEN_LOG_LINES:
                last_line = now
                log.info(f"{label}: {status}")

        yield advance


def cpu_count() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def in_threads(function: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    """For work that lets go of the interpreter's lock, as decoding and hashing do."""
    with ThreadPoolExecutor(cpu_count()) as pool:
        return list(pool.map(function, items))


def require(extra: str, purpose: str) -> None:
    if missing := [module for module in EXTRAS[extra] if importlib.util.find_spec(module) is None]:
        raise IconError(f"{purpose} needs the '{extra}' extra. Install it with: pip install {' '.join(missing)}")


def cause_of(error: BaseException) -> str:
    short = textwrap.shorten(str(error), LONGEST_CAUSE, placeholder=" …", break_on_hyphens=False)
    return short.rstrip(".") or type(error).__name__


@contextmanager
def explained(action: str, remedy: str) -> Iterator[None]:
    """Turns whatever a library raises into one short error, and holds back what it logs to the root logger."""
    # With no handler at all, logging would print the libraries' warnings, or they would install one themselves.
    logging.root.addHandler(silent := logging.NullHandler())
    try:
        yield
    except IconError:
        raise
    except Exception as error:
        raise IconError(f"Could not {action}: {cause_of(error)}.\n{remedy}") from error
    finally:
        logging.root.removeHandler(silent)


def is_downloaded(repo: str, files: Sequence[str], **where: Any) -> bool:
    """Whether any one of `files` is in the cache of the hub's client."""
    from huggingface_hub import try_to_load_from_cache

    return any(isinstance(try_to_load_from_cache(repo, file, **where), str) for file in files)


def why_unreachable(repo: str, files: Sequence[str], **where: Any) -> str | None:
    """None if one of `files` is already here, or if the hub answers for `repo`."""
    from huggingface_hub import errors, get_hf_file_metadata, hf_hub_url

    if is_downloaded(repo, files, **where):
        return None
    url = hf_hub_url(repo, files[0], **where)
    host = url.split("/")[2]
    for attempt in range(1, HUB_ATTEMPTS + 1):
        try:
            with suppress(errors.EntryNotFoundError):  # the library knows the other names that the file may have
                get_hf_file_metadata(url, timeout=HUB_TIMEOUT_SECONDS)
            return None
        except errors.OfflineModeIsEnabled:
            return f"{repo} has not been downloaded, and HF_HUB_OFFLINE is set"
        except errors.GatedRepoError:
            raise IconError(
                f"{repo} is gated. Accept its terms at https://huggingface.co/{repo}, and then run `hf auth login`."
            ) from None
        except errors.RevisionNotFoundError:
            raise IconError(f"{repo} has no revision {where.get('revision')!r}.") from None
        except errors.HfHubHTTPError as error:
            cause = f"{host} answers {error.response.status_code} {error.response.reason_phrase} for {repo}"
            if error.response.status_code in (401, 403, 404):
                return f"{cause}: it is misspelt, needs `hf auth login`, or is blocked here"
        except Exception as error:  # the client's HTTP library, and so its errors, differ between releases
            cause = f"{host} cannot be reached ({cause_of(error)})"
        if attempt < HUB_ATTEMPTS:
            log.info(f"{cause}. Trying again ({attempt + 1} of {HUB_ATTEMPTS}).")
            time.sleep(HUB_PAUSE_SECONDS)
    return cause
