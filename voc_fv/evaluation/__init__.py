"""Evaluation metrics, their confidence intervals, and their presentation as tables and as an HTML report."""
