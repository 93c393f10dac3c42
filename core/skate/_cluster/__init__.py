"""Starting nodes and finding them again: what drivers, the command line and `cluster_utils` share."""
