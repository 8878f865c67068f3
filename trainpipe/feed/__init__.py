"""Reads batches ahead of the training loop, and keeps track of where a run stands in its data.

    feed.py        all the iterators and loaders that one pipeline is reading
    epoch.py       one pass over one of them: the batches that were read ahead and have not run yet
    prefetch.py    the loader thread
    preparation.py what is done to a batch once it has been read
    intercept.py   holds the loader thread back before a global random draw or a collective
    draws.py       records the loader's random draws, so that a resumed run repeats them
    generators.py  gets and sets the state of the global random generators
    position.py    the position that a checkpoint stores, and how a resumed run gets back to it

Nothing here knows about embedding tables.
"""
