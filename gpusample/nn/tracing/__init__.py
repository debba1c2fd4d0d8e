"""Records a forward pass as a graph of nodes, each of which can compute its leading rows."""
