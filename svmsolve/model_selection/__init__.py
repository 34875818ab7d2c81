"""Model selection: cross-validation, leave-one-out, regularization paths and probability calibration."""
