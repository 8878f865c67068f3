"""The adapters, each of which describes one kind of module as tables that the pipeline can serve.

own.py is for trainpipe's modules, plain.py for nn.Embedding and nn.EmbeddingBag, and torchrec/ for torchrec's
collections. Each returns a `Collection` (collection.py). survey.py runs them over a model, and wrappers.py
sees through DDP and its like. Only torchrec/ imports torchrec.

To *serve* a module is to do its lookups in the pipeline, in place of the module's own forward.
"""
