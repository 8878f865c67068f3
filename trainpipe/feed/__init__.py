"""The loader thread, the batches read ahead, and the position in the data. It knows no table."""
