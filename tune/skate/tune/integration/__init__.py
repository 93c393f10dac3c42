"""Callbacks that report to Tune from inside other libraries."""
