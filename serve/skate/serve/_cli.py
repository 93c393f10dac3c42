"""The `skate serve` commands."""

import click


@click.group()
def serve() -> None:
    """Run and manage model endpoints."""
