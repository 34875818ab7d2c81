"""`formulate`, and solving with user-added cvxpy constraints."""
