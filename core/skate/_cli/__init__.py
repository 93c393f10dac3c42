"""The `skate` command."""

import sys


def main() -> None:
    # `skate run` goes around click: importing that would delay every program, and the arguments are the program's.
    if sys.argv[1:2] == ["run"]:
        from skate._cli.run import run

        run(sys.argv[2:])
    else:
        from skate._cli.commands import skate

        skate(prog_name="skate")
