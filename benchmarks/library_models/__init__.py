"""Trains every model of two public libraries, unmodified, on two ranks, and compares with the plain loop.

__main__.py     the command
comparison.py   trains one model in both loops
common.py       makes the batches that all models share
deepctr.py      builds the models of DeepCTR-Torch
rechub.py       builds the models of torch-rechub
"""
