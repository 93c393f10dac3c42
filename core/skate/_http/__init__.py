"""The head's HTTP server: a process of its own, and an ordinary driver of the cluster."""
