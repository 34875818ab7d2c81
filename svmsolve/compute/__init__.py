"""Numerical infrastructure: JIT compilation, threads, linear algebra, data matrices and kernel evaluation."""
