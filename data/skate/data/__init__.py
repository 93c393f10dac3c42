"""Streaming datasets."""
