"""Where the graph and its attributes live, and how they get there."""
