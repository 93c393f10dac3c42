"""The `skate` command."""

import sys

from skate._cli import run


def main() -> None:
    # `skate run` goes around click: importing that would delay every program, and the arguments are the program's.
    if sys.argv[1:2] == ["run"]:
        arguments = sys.argv[2:]
    else:
        from skate._cli.commands import skate

        try:
            sys.exit(skate(prog_name="skate"))
        except run.HandOver as request:
            arguments = request.arguments
    run.run(arguments)
