"""Turns a job's flags into settings, and checks them before anything is trained.

settings.py   declares the settings and their defaults
resolve.py    combines the flags, the config file and the settings of an earlier run
columns.py    makes the schema from the settings that name columns
tables.py     chooses each table's kind, optimizer and placement
plan.py       checks all of it, and gives the ranks what they need to start
"""
