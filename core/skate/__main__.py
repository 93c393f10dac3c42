"""`python -m skate` is the `skate` command."""

from skate._cli import main

if __name__ == "__main__":
    main()
