"""The `skate tune` commands."""

import click


@click.group()
def tune() -> None:
    """Look at experiments."""
