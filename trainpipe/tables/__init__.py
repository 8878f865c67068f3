"""Embedding tables: their modules, where their rows are stored, and how they are looked up and updated.

Users describe tables with config.py and modules.py, and spread them over the ranks with shard.py, which plans
(plan.py) and allocates (allocate.py). table.py is one table, and model_tables.py is all of a model's, as the
engine sees them. weight.py and operators.py make a sharded table's `weight` act as an ordinary tensor.

adapters/ finds the tables in a model, exchange/ sends ids and vectors between ranks, and store/ keeps the
rows. kernels/ pools and updates rows by the rules in optim/. direct/ serves a forward that uses a table's
`weight` itself.

docs/design.md defines the terms that these files use, such as window, rule, and mapped or lazy table.
"""
