"""Decides which rows train, which validate and which test.

by_row.py     splits that a row's number decides, such as a random one
by_value.py   splits that a column decides, such as one by time or by user
"""
