"""Joining a group, collectives, the header and the watchdog. It knows no table and no loader."""
