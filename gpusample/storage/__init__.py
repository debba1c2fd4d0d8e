"""Where the graph and its attributes lie, and how loaders share and update those copies."""
