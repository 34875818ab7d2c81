"""Optimality certificates: objectives, feasibility, KKT conditions, polishing and zones."""
