"""Plots and pages, made from frames. Nothing here knows an estimator."""
