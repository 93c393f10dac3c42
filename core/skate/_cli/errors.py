"""Turns the errors that a user can mend into one message and exit code 1."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import click

from skate.exceptions import RayError


@contextlib.contextmanager
def reported() -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        raise  # click ends quietly when its reader has gone
    except (RayError, OSError, ValueError) as error:
        raise click.ClickException(str(error)) from None
