"""Runs a model on only the rows that a batch's seeds need."""
