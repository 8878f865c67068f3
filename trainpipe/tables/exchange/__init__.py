"""The exchange: ids go to the ranks that own their rows, vectors come back, and gradients go to the owners.

serving.py and plain.py answer the model's calls of its table modules. routing.py, with features.py, ids.py
and routes.py, turns a call's input into *buckets*, which are the bags for one fused table each. outbox.py
collects a window's buckets, lookup.py makes the round trip, and replies.py hands the vectors to the calls.
layout.py knows where every shard is. guesses.py, recipes.py and views.py predict the ids of plain embeddings,
so that those can be looked up ahead too.

A *fused* table is several shards that share one lookup and one update. A *window* is the batches of one
optimizer step. A *bag* is the ids that one row of a batch has for one feature. docs/design.md defines the
other terms.
"""
