"""The primal and the dual, in cvxpy."""
