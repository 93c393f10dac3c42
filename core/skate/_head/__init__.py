"""What a cluster has once: its tables of jobs, names and keys."""
