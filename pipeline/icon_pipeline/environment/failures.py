"""Other libraries' failures, as short messages."""

import logging
import textwrap
from collections.abc import Iterator
from contextlib import contextmanager

from icon_core.errors import IconError

LONGEST_CAUSE = 300


def first_words(text: str) -> str:
    """One line of whole words."""
    short = textwrap.shorten(text, LONGEST_CAUSE, placeholder=" …", break_long_words=False, break_on_hyphens=False)
    return short.rstrip(".")


def cause_of(error: BaseException) -> str:
    return first_words(str(error)) or type(error).__name__


@contextmanager
def explained(action: str, remedy: str) -> Iterator[None]:
    """Turns whatever a library raises into one short error, and holds back what it logs to the root logger."""
    # With no handler at all, logging would print the libraries' warnings, or they would install one themselves.
    silent = logging.NullHandler()
    logging.root.addHandler(silent)
    try:
        yield
    except IconError:
        raise
    except Exception as error:
        raise IconError(f"Could not {action}: {cause_of(error)}.\n{remedy}") from error
    finally:
        logging.root.removeHandler(silent)
