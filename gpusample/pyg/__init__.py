"""Reads PyG's objects and the user's arguments, and turns the engine's batches into PyG's."""
