"""Kernel evaluation: Gram matrices, tiles, caches and the loops for prediction."""
