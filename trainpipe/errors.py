"""The exceptions of trainpipe that callers may want to catch. docs/guarantees.md says when each is raised."""


class BatchError(ValueError):
    """A batch cannot be run: its ids, lengths or features do not fit the tables."""


class RankError(RuntimeError):
    """Another rank failed, died, got stuck or is doing something else."""


class CheckpointError(RuntimeError):
    """A checkpoint cannot be written, or is damaged, or does not fit the pipeline."""


def describe(error: BaseException) -> str:
    """Return the error's type and message, as the last line of a traceback shows them."""
    return f"{type(error).__name__}: {error}".removesuffix(": ")
