"""Dense and CSR data matrices, and the compiled loops over their rows."""
