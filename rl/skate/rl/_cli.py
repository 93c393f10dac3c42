"""The `skate rl` commands."""

import click


@click.group()
def rl() -> None:
    """Train and evaluate agents."""
