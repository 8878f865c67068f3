"""Serves a trained model on single requests, and exports it to run without trainpipe.

description.py   describes a model's columns and inputs as plain values
inputs.py        turns requests into arrays by that description, with NumPy alone
graphs.py        wraps a model so that it takes those arrays as plain tensors
scorer.py        scores a few requests quickly in this process
formats.py       writes a wrapped model as a torch.export or ONNX file
"""
