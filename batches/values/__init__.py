"""Parses whole Arrow columns, typed or text, into the values that a model needs.

text.py      turns any column into text, and has the helpers that the parsers share
numbers.py   parses numbers, labels and weights
times.py     parses dates and times
ids.py       normalises and hashes ids
lists.py     splits cells into lists of ids, or into vectors
"""
