"""The process that speaks HTTP to clients."""
