"""Metrics that compare a model's predictions with the true labels and with a baseline."""
