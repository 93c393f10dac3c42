"""Importing this raises if what an algorithm needs is missing. It loads none of it."""

from skate._common.packages import check_installed

check_installed("rl", "gymnasium", "numpy", "torch")
