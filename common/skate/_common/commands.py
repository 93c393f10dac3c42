"""How the libraries' commands fail."""

from __future__ import annotations

from typing import Any

import click

from skate._common.text import printable


class Reporting(click.Group):
    """Turns the errors that a user can mend into one message and exit code 1. `mendable` adds a library's own."""

    def __init__(self, *, mendable: tuple[type[Exception], ...], **options: Any) -> None:
        super().__init__(**options)
        self._mendable: tuple[type[Exception], ...] = (ImportError, OSError, ValueError, *mendable)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise  # click ends quietly when its reader has gone
        except self._mendable as error:
            raise click.ClickException("\n".join(map(printable, str(error).split("\n")))) from None
