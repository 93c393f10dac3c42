"""Ray SGD's interface, over the same group of workers as a trainer's. Its public home is `skate.util.sgd`."""
