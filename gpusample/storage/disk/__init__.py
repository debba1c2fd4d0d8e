"""Prepared graphs: a folder of `.npy` files and a manifest, written once and mapped."""
