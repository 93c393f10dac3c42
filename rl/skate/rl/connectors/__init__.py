"""RLlib's connectors, as far as Skate has them."""
