"""What a cluster has once: its tables of nodes, names, keys and placement groups, and the global scheduler."""
