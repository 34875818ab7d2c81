"""Sequential minimal optimization (SMO) of the dual, for any kernel. Read decomposition.py first."""
