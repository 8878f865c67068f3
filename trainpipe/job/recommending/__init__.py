"""The steps of `trainpipe recommend` before and after the model scores the items.

audience.py   finds the users to recommend for, with their events
stock.py      adds the items that a side table has and the log has not
filters.py    decides which items may be recommended
by_label.py   ranks them for each user with a model of ratings or clicks
listing.py    turns the best items into the rows that are written
"""
