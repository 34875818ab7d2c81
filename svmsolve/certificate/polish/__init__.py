"""Polishing: from a nearly optimal hinge solution to the exact one."""
