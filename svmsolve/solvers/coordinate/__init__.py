"""Dual coordinate ascent, for wide sparse data."""
