"""Ray's home of `PlacementGroupFactory`."""
