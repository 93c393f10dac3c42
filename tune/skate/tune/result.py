"""The names of the keys that Tune adds to reports."""

from skate.tune._progress import ANONYMOUS_METRIC as DEFAULT_METRIC

__all__ = ["DEFAULT_METRIC", "DONE", "TIMESTEPS_TOTAL", "TIME_THIS_ITER_S", "TIME_TOTAL_S", "TRAINING_ITERATION"]

DONE = "done"
TIME_THIS_ITER_S = "time_this_iter_s"
TIME_TOTAL_S = "time_total_s"
TIMESTEPS_TOTAL = "timesteps_total"
TRAINING_ITERATION = "training_iteration"
