"""A package, so that `train.training` is found ahead of the benchmark that is also called `train`."""
