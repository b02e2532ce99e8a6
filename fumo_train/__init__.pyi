from .data.synthesis import synthesize as synthesize
from .demo import run_demo as run_demo
from .evaluation.evaluate import evaluate as evaluate
from .inference.folder import remove as remove
from .inference.remover import Remover as Remover
from .training.train import train as train
