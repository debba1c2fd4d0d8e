"""Graphs, comparisons and a plain reference, shared by the tests."""
