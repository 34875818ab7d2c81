"""SMO's inner loops on a GPU. docs/gpu.md has the method."""
