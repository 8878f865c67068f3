"""An adapter turns one kind of module into tables. Only the one in torchrec/ imports torchrec."""
