"""Runs a model on a batch or on a whole graph, computing only the rows that are needed."""
