"""A ready-made training loop around a pipeline, with epochs, validation, checkpoints and early stopping.

`loop.py` has the Trainer. Everything optional is a callback, in `callbacks.py` and `stopping.py`.
"""

from trainpipe.trainer.callbacks import Checkpoints, TensorBoard
from trainpipe.trainer.loop import Callback, Trainer
from trainpipe.trainer.state import State
from trainpipe.trainer.stopping import EarlyStopping, ReduceOnPlateau

__all__ = ["Callback", "Checkpoints", "EarlyStopping", "ReduceOnPlateau", "State", "TensorBoard", "Trainer"]
