"""Graphs that are sorted once into a folder, and mapped from it."""
