"""A package, so that `serve.harness` is found ahead of the benchmark that is also called `serve`."""
