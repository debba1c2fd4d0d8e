"""Runs a model on only the rows that a batch's seeds need."""

from gpusample.nn.trimmed import trim

__all__ = ["trim"]
