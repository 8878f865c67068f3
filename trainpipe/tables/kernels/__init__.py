"""The kernels that pool a table's rows and update them.

base.py defines the interface. reference.py implements it in plain torch for any device, native.py and c/ in C
for a CPU, and gpu/ with fbgemm and Triton. A fused table (tables/fused/) chooses its kernel.
"""
