"""The public functions and the estimator."""
