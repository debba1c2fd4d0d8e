"""Attributes, the stores that their rows are read from, and the cache in front of those."""
