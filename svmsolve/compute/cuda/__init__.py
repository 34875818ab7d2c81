"""Kernel values on an NVIDIA GPU, through CuPy. Only runtime.py imports CuPy, and only on first use."""
