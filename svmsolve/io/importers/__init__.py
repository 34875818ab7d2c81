"""Readers for the models of other tools."""
