"""Make training pairs, train from stores, remove reflections and score the results."""

from typing import TYPE_CHECKING

from fumo_priors.lazy import lazy_attributes

if TYPE_CHECKING:
    from .demo import run_demo as run_demo
    from .evaluation import evaluate as evaluate
    from .removal import remove as remove
    from .remover import Remover as Remover
    from .synthesis import synthesize as synthesize
    from .training import train as train

_MODULES = {
    "Remover": "remover",
    "evaluate": "evaluation",
    "remove": "removal",
    "run_demo": "demo",
    "synthesize": "synthesis",
    "train": "training",
}
__all__ = list(_MODULES)
__getattr__ = lazy_attributes(__name__, _MODULES)
