"""The errors that reading data raises, the limits on its size, and helpers that quote values in messages."""

MAX_LINE_BYTES = 8 * 2**20
MAX_COLUMNS = 10_000
MAX_LIST_LENGTH = 100_000


class DataError(ValueError):
    """A file, a table or a schema cannot be used. The message says where, why and what to do."""


class BadValue(Exception):
    """The value at `index` of a column does not parse.

    A parser does not know the file or the column's name. `Chunk.parse` does, and turns this into a DataError.
    """

    def __init__(self, index: int, problem: str) -> None:
        super().__init__(problem)
        self.index = int(index)
        self.problem = problem


def shown(value: object) -> str:
    """Return a value for a message. It is quoted and shortened, and its control characters are escaped."""
    text = str(value)
    if len(text) > 60:
        text = text[:57] + "..."
    return repr(text)


def listed(names: list[str], most: int = 12) -> str:
    """Return names for a message, quoted and joined by commas. Those beyond `most` are only counted."""
    text = ", ".join(map(shown, names[:most]))
    if len(names) > most:
        text += f" and {len(names) - most} more"
    return text
