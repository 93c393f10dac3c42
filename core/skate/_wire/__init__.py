"""What both ends of a link share: message types, framing, limits and serialization."""
