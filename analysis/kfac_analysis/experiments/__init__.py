"""Experiments: problems against methods over seeds, with equal tuning, and their reports."""
