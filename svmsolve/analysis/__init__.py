"""Solver comparison and model auditing."""
