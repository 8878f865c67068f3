"""Makes the lists of best items that the next-item metrics score.

candidates.py      makes a model's lists, for the metrics and for `recommend`
rules.py           makes those of the baselines, such as the user's most frequent items
co_occurrence.py   has the one baseline that learns from the log
"""
