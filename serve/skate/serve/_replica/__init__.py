"""The process that runs a deployment's code."""
