"""Reads files and in-memory tables of any supported format as a stream of Arrow chunks.

Values are not interpreted here; `batches.values` does that. The files, in the order that data passes them:

    source.py       `Source`, the entry: all files of a data set, as one stream
    location.py     finds the files behind a path, a folder, a glob or a URL
    formats.py      tells each file's format, and opens it as a `Part`, the interface in part.py
    columnar.py     the parts for Parquet, ORC and Feather
    stream.py       for text: decompresses and decodes
    lines.py        for text: cuts it into whole rows, which text.py, jsonl.py or libsvm.py parse
    chunk.py        what comes out: some rows, which can say where each came from
    joins.py        adds the columns of side tables, such as one of items, to each row

dialect.py, separators.py and conventions.py work out how a text file is written. stored.py reads and writes
the project's own Parquet files.
"""
