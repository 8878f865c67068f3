"""The types that a batch is made of. They need only torch, and the pipeline needs nothing else of `batches`.

dataclass.py   `DataclassBatch`, the base class that makes a dataclass a batch
jagged.py      `Jagged`, which stores lists of ids of unequal length
clicks.py      `ClickBatch`, which the readers make and the click models take
tree.py        operations on all tensors of any batch, such as moving them to a device
"""
