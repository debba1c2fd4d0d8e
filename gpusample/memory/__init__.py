"""What lives where: placement on a GPU, pinning on the host, and sharing between loaders."""
