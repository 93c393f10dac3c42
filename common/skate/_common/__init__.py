"""What the libraries share. Like them, it uses only the core's public names."""
