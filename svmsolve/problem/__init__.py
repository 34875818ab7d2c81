"""Problem definitions: validated data, losses and kernels."""
