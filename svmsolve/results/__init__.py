"""Solutions, fitted models and prediction."""
