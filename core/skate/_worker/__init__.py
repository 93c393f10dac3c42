"""The processes that run tasks and actor methods, and the server that forks them."""
