"""Graphs from tables of edges and of nodes. DuckDB reads them, and numbers the nodes."""
