"""How a request gets from a proxy or a handle to a replica, and its reply back."""
