"""Runs the solvers: solver selection, fallbacks, the driver loop, batches, warm starts and aggregation."""
