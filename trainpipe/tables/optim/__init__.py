"""The row optimizers, or *rules*, which update only the table rows that were looked up for a step.

base.py has the formula that the kernels implement, and rules.py has each optimizer as a case of it. plain.py
has the same optimizers as `torch.optim` classes. kinds.py maps a user's class and settings to one of them.
declarations.py and in_backward.py support `apply_optimizer_in_backward`, and rates.py tracks each table's
learning rate.
"""
