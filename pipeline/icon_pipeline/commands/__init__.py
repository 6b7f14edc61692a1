"""The `icon` program. Each command imports what it needs when it runs, so that `--help` is quick."""

import atexit
import errno
import gc
import os
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from importlib import metadata
from typing import Annotated, Any

import typer

from icon_core.errors import HeldBack, IconError
from icon_pipeline import options
from icon_pipeline.commands import caches, flags, models, runs
from icon_pipeline.commands.rendering import messages_on_stderr, note

USER_ERROR = 2
INTERRUPTED = 130
OBJECTS_BETWEEN_COLLECTIONS = 200_000  # at Python's 700, a fifth of the time of importing PyTorch is collecting
GROUPS: dict[str, tuple[Callable[..., None], ...]] = {
    "Start here": (models.fit, models.demo),
    "Features": (caches.extract, caches.import_, caches.info, caches.review),
    "Runs": (runs.train, runs.evaluate, runs.report, runs.stabilize),
    "Experiments": (runs.compare, runs.sweep, runs.synthetic),
    "Models": (models.predict, models.explain, models.learn, models.edit, models.merge, models.export),
}
NO_PLUGINS = caches.extract, caches.import_, caches.info, runs.synthetic, models.demo
REMEDIES = {
    errno.ENOSPC: "The disk is full. Free some space and repeat the command.",
    errno.EDQUOT: "The disk quota is used up. Free some space and repeat the command.",
    errno.EFBIG: "It is over this account's limit on a file's size. Raise `ulimit -f`, and repeat the command.",
    errno.ELOOP: "That link leads back to itself. Remove it, or choose another path.",
    errno.EROFS: "The folder is read-only. Choose another --out.",
    errno.EACCES: "Check its permissions, or choose another --out.",
}
app = typer.Typer(add_completion=False, context_settings={"help_option_names": ["-h", "--help"]})
for panel, commands in GROUPS.items():
    for command in commands:
        flagged = flags.expanded(command, takes_plugins=command not in NO_PLUGINS)
        app.command(command.__name__.rstrip("_"), cls=flags.Command, rich_help_panel=panel)(flagged)


@app.callback(invoke_without_command=True)
def _icon(version: Annotated[bool, typer.Option("--version", help="Show the version.")] = False) -> None:
    """Continual learning on frozen vision models: extract once, then train and evaluate in minutes."""
    if version:
        print(f"icon {metadata.version('icon-cl')}")
        raise typer.Exit


PROGRAM: Any = typer.main.get_command(app)
for part in (PROGRAM, *PROGRAM.commands.values()):
    for parameter in part.get_params(typer.Context(part, **app.info.context_settings or {})):
        if getattr(parameter, "is_flag", False):
            parameter.metavar = ""  # or the help gives a switch the type <bool>


def run(arguments: Sequence[str] | None = None) -> int:
    """Only when Typer reads the program's own arguments does it expand `*` and `~` on Windows, whose shells do not."""
    given = None if arguments is None else list(arguments)
    if not (sys.argv[1:] if given is None else given):
        given = ["--help"]
    try:
        with messages_on_stderr():
            status = int(PROGRAM(given, prog_name="icon", standalone_mode=False) or 0)
    except (KeyboardInterrupt, typer.Abort):
        status = INTERRUPTED
    except Exception as error:
        if (message := _explain(error)) is None:
            raise
        for line in f"Error: {message}".split("\n"):
            note(line)
        return runs.GATE_FAILED if isinstance(error, HeldBack) else USER_ERROR
    if status == INTERRUPTED:
        note("Interrupted. Repeat the command to go on.")
    return status


def _explain(error: Exception) -> str | None:
    """A message for what a user or their machine can cause. Anything else is a bug and keeps its traceback."""
    if isinstance(error, IconError):
        return str(error)
    if isinstance(error, OSError):
        place = f": {error.filename}" if error.filename else ""
        return f"{error.strerror or error}{place}. {REMEDIES.get(error.errno or 0, '')}".strip()
    if isinstance(error, RuntimeError) and str(error).startswith("Symlink loop"):  # an OSError from Python 3.13 on
        return f"{error}. {REMEDIES[errno.ELOOP]}"
    if isinstance(error, MemoryError) or "out of memory" in str(error) or "can't allocate memory" in str(error):
        return "Out of memory. Use smaller settings, or --device cpu if a GPU ran out."
    if hasattr(error, "format_message"):  # a usage error, whose class Typer does not export
        return f"{error.format_message()} See --help."
    return None


def main() -> None:
    if hasattr(sys.stdout, "reconfigure"):
        # Windows would write a redirected result in its own code page, which lacks most letters.
        sys.stdout.reconfigure(encoding=None if sys.stdout.isatty() else "utf-8", errors="backslashreplace")
    gc.set_threshold(OBJECTS_BETWEEN_COLLECTIONS)
    atexit.register((last := ExitStack()).close)  # after what the libraries will register
    status = run()
    # Unloading PyTorch takes as long as labelling an image. Only a plugin may still have a file open.
    if status == 0 and sys.argv[1:2] == ["predict"] and not options.LOADED:
        last.callback(os._exit, 0)
    gc.freeze()  # or Python would walk through all the libraries once more as it ends
    sys.exit(status)
