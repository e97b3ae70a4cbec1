"""Scoring models on every record of a test set, class by class."""
