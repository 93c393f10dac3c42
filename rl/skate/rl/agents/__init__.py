"""Where RLlib kept its algorithms before version 2."""
