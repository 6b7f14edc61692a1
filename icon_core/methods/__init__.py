"""Every method, by name."""

import re
from collections.abc import Callable
from typing import TypeVar

from icon_core.errors import IconError, unknown
from icon_core.learner import Learner
from icon_core.methods.baselines.closed_form import ClassMeans, Fecam, Lda, Ranpac, ZeroShot
from icon_core.methods.baselines.networks import Adapter, Clap, Finetune, Joint, Logistic, Replay
from icon_core.methods.baselines.prompts import AttriClip, Coop
from icon_core.methods.icon.default import Icon
from icon_core.methods.icon.paper import JointIcon, PaperIcon

METHODS: dict[str, type[Learner]] = {
    "icon": Icon,
    "icon-paper": PaperIcon,
    "zero-shot": ZeroShot,
    "ncm": ClassMeans,
    "lda": Lda,
    "fecam": Fecam,
    "ranpac": Ranpac,
    "adapter": Adapter,
    "clap": Clap,
    "coop": Coop,
    "attriclip": AttriClip,
    "logistic": Logistic,
    "finetune": Finetune,
    "replay": Replay,
    "joint": Joint,
    "icon-joint": JointIcon,
}
BUILT_IN = tuple(METHODS)

Method = TypeVar("Method", bound=type[Learner])


def register(name: str) -> Callable[[Method], Method]:
    """A class decorator that offers a `Learner` to every command and function that takes a method.

    Args:
        name: Letters, digits and hyphens, and not the name of a built-in method.

    Example:
        >>> from icon_core import Learner
        >>> @register("mine")
        ... class Mine(Learner): ...
    """
    if name in BUILT_IN or not re.fullmatch(r"[A-Za-z0-9][\w-]*", name):
        raise IconError(f"A method cannot be called {name!r}. Choose a new name, of letters, digits and hyphens.")

    def decorate(method: Method) -> Method:
        METHODS[name] = method
        return method

    return decorate


def method_named(name: str) -> type[Learner]:
    if name not in METHODS:
        raise IconError(f"{unknown('method', name, METHODS)}\nA method of your own needs --plugin FILE.")
    return METHODS[name]
