"""Converts a task, such as classification, to problems, solves them, and assembles the results."""
