"""Users' own methods."""

import inspect
import runpy
from pathlib import Path
from types import CodeType

from icon_pipeline.storage.presence import absent

LOADED: list[Path] = []  # so that worker processes can load the same ones
_DIGESTS: dict[type, str] = {}  # taken once, because a file can change after its code was loaded


def load_plugins(paths: list[Path] | None) -> None:
    """Runs Python files that the user names. A stored run or model never names code to run."""
    for path in paths or ():
        if not path.is_file():
            raise absent("plugin file", path)
        from icon_core.methods import METHODS  # only now, since it imports PyTorch

        known = set(METHODS.values())
        runpy.run_path(str(path), run_name=path.stem)
        for method in set(METHODS.values()) - known:
            _DIGESTS[method] = _digest_of_source(method, {path.resolve()})
        if path.absolute() not in LOADED:
            LOADED.append(path.absolute())


def plugin_digest(name: str) -> str | None:
    """Changes when the source of the method does. None for a built-in one, which has a revision for that."""
    from icon_core.methods import BUILT_IN, method_named

    if name in BUILT_IN:
        return None
    method = method_named(name)
    if method not in _DIGESTS:
        _DIGESTS[method] = _digest_of_source(method, set())
    return _DIGESTS[method]


def _digest_of_source(method: type, files: set[Path]) -> str:
    """Of `files` and those that define the method's functions. A function typed at a prompt has only its code."""
    from icon_pipeline.storage.digests import digest

    own_classes = [kind for kind in method.__mro__ if kind.__module__.split(".")[0] not in ("icon_core", "torch")]
    members = (inspect.unwrap(member) for kind in own_classes for member in vars(kind).values())
    typed_in = []
    for code in (member.__code__ for member in members if inspect.isfunction(member)):
        if Path(code.co_filename).is_file():
            files.add(Path(code.co_filename).resolve())
        else:
            typed_in.append(_instructions(code))
    return digest(*sorted(file.read_bytes() for file in files), typed_in)


def _instructions(code: CodeType) -> list[object]:
    constants = [_instructions(value) if isinstance(value, CodeType) else repr(value) for value in code.co_consts]
    return [code.co_code.hex(), code.co_names, constants]
