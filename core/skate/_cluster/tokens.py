"""The cluster's token: the one secret that lets a machine join and a client submit."""

from __future__ import annotations

import contextlib
import os
import secrets
import tempfile
from pathlib import Path

from skate._processes import memory_file
from skate.exceptions import AuthenticationError

_SHORTEST = 16
VARIABLES = ("SKATE_AUTH_TOKEN", "RAY_AUTH_TOKEN")
_HOW_TO_GET_IT = (
    "On the head, `skate get-auth-token` prints it. Put it in SKATE_AUTH_TOKEN here, or copy the head's "
    "~/.skate/auth_token to the same place on this machine."
)


def token_file() -> Path:
    named = os.environ.get("SKATE_AUTH_TOKEN_PATH") or os.environ.get("RAY_AUTH_TOKEN_PATH")
    return Path(os.path.expanduser(named or "~/.skate/auth_token"))


def token_source() -> str:
    """The variable or file that `find_token` reads."""
    return next(filter(os.environ.get, VARIABLES), str(token_file()))


def find_token() -> str | None:
    for source in VARIABLES:
        if token := os.environ.get(source):
            return _checked(token, source)
    path = token_file()
    try:
        return _checked(path.read_text("utf-8-sig"), str(path))
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (OSError, UnicodeError) as error:
        raise AuthenticationError(f"Cannot read the token from {path}, as UTF-8 text: {error}") from None


def required_token() -> str:
    if (token := find_token()) is None:
        raise AuthenticationError(f"Joining a cluster takes its token, and none was found. {_HOW_TO_GET_IT}")
    return token


def ensure_token() -> tuple[str, bool]:
    """Return the token, and whether it had to be made."""
    if (token := find_token()) is not None:
        return token, False
    path = token_file()
    try:
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=path.parent) as draft, contextlib.suppress(FileExistsError):
            draft.write(new_token() + "\n")
            draft.flush()
            os.link(draft.name, path)  # whole or not at all, and never over another's
    except OSError as error:
        raise AuthenticationError(f"Cannot save a new token in {path}: {error}. Set SKATE_AUTH_TOKEN.") from None
    return required_token(), True


def use_only(token: str) -> None:
    """Make it the token of this process and its children, for as long as this one lives.

    It is in a memory file, so it is neither left behind nor shown by a program that logs its environment.
    """
    descriptor = memory_file("skate-token")
    os.write(descriptor, token.encode())
    for variable in VARIABLES:
        os.environ.pop(variable, None)
    os.environ["SKATE_AUTH_TOKEN_PATH"] = f"/proc/{os.getpid()}/fd/{descriptor}"


def new_token() -> str:
    return secrets.token_hex(32)


def wrong_token(address: str) -> str:
    return f"{address} refused this machine's token, or is not a Skate head. {_HOW_TO_GET_IT}"


def _checked(token: str, source: str) -> str:
    token = token.strip()
    if len(token) < _SHORTEST or not (token.isascii() and token.isprintable()):
        raise AuthenticationError(
            f"The token in {source} must be one line of at least {_SHORTEST} ASCII characters. {_HOW_TO_GET_IT}"
        )
    return token
