"""Small things that programs import from RLlib."""
