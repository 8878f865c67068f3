"""Pooling rows and stepping them: in plain torch anywhere, and in C on a CPU."""
