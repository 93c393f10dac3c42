"""Runs stages as tasks and actors. It knows nothing of what they compute."""
