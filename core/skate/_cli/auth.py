"""`skate get-auth-token`: the only command that prints the token."""

import click

from skate._cli.errors import reported
from skate._cluster import tokens


@click.command("get-auth-token", short_help="Print this machine's cluster token.")
@click.option("--generate", is_flag=True, help="Make and save one if there is none.")
def get_auth_token(generate: bool) -> None:
    """Print the token that this machine uses for clusters. Whoever has it can run code on them."""
    with reported():
        token, is_new = tokens.ensure_token() if generate else (tokens.find_token(), False)
    if token is None:
        raise click.ClickException(
            f"There is no token in SKATE_AUTH_TOKEN or {tokens.token_file()}. "
            "Run this on the cluster's head, or pass --generate to make one."
        )
    if is_new:
        click.echo(f"A new token was saved in {tokens.token_file()}.", err=True)
    click.echo(token)
