"""The engine, which is the training loop behind a pipeline and runs each of its `progress()` calls.

A *window* is the batches of one optimizer step. Start with loop.py, which is one call from top to bottom.
batch.py runs a batch's forward and backward, window_cycle.py opens and closes windows, and update.py steps
the weights. lookahead.py sends later batches' ids ahead, and lockstep.py keeps the ranks in step. call.py
decides what an error does to the pipeline, and binding.py has what the engine derives from the model. The
engine runs the model through dense/, the tables through tables/, and gets batches from feed/.
"""
