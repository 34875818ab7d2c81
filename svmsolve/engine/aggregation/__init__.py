"""Row aggregation, which solves a large linear problem through small ones. reduction.py has the method."""
