"""The keys of what `forward_inference` takes and returns."""

__all__ = ["Columns"]


class Columns:
    OBS = "obs"
    ACTIONS = "actions"
    ACTION_DIST_INPUTS = "action_dist_inputs"
