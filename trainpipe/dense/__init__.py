"""The dense side of training: it runs a batch through the model, and steps the ordinary parameters.

step.py defines the object through which the engine runs the model, and fully_sharded.py is the one for FSDP2.
parameters.py finds the parameters that take dense gradients and steps them. replicas.py and early.py sum
their gradients over the ranks in place of DDP, which ddp.py bypasses. Row-by-row updates of tables are in
tables/.

The *engine* is the training loop of the pipeline, in engine/. A *window* is the batches of one optimizer
step.
"""
