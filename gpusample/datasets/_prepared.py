"""The path by which stored pickles of prepared graphs name their classes."""

from gpusample.prepared.graph import PreparedGraph, _InFile

__all__ = ["PreparedGraph", "_InFile"]
