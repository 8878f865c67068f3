"""Turns the chunks of a data set into batches. The files, in the order that data passes them:

    shares.py     divides the rows among the ranks and their worker threads
    readers.py    makes one pass over a rank's share
    encode.py     turns raw values into table rows and normalised numbers, as the schema says
    rows.py       stores the encoded rows until they are cut into batches
    spool.py      shuffles more rows than memory holds
    loader.py     `ClickLoader`, the entry, which can also save and restore its position

synthetic.py makes synthetic batches with no file.
"""
