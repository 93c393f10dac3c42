"""Where the token comes from, and where it never appears."""

import stat
import time


def test_a_token_is_made_only_on_request_and_only_once(shell):
    assert "--generate" in shell.skate("get-auth-token", code=1)
    token = shell.skate("get-auth-token", "--generate").split()[-1]
    assert len(token) == 64
    assert shell.skate("get-auth-token") == shell.skate("get-auth-token", "--generate") == f"{token}\n"
    assert stat.S_IMODE(shell.token_file.stat().st_mode) == 0o600
    assert stat.S_IMODE(shell.token_file.parent.stat().st_mode) == 0o700


def test_a_variable_comes_before_a_named_file_and_that_before_the_default(shell):
    shell.skate("get-auth-token", "--generate")
    (shell.home / "secret").write_bytes(b"\xef\xbb\xbfsaved-by-a-windows-editor\r\n")
    shell.env["SKATE_AUTH_TOKEN_PATH"] = "~/secret"
    assert shell.skate("get-auth-token") == "saved-by-a-windows-editor\n"
    for variable in ("RAY_AUTH_TOKEN", "SKATE_AUTH_TOKEN"):
        shell.env[variable] = f"the-value-of-{variable}"
        assert shell.skate("get-auth-token") == f"the-value-of-{variable}\n"


def test_a_short_token_is_refused_without_being_shown(shell):
    shell.env["SKATE_AUTH_TOKEN"] = "hunter2"
    output = shell.skate("start", *shell.head_flags(), code=1)
    assert "SKATE_AUTH_TOKEN must be one line of at least 16" in output
    assert "hunter2" not in output


def test_the_token_is_in_no_output_file_or_command_line(shell):
    output = shell.skate("start", *shell.head_flags(http=True))
    assert f"A new token was saved in {shell.token_file}" in output
    output += shell.skate("start", "--address=auto") + shell.skate("status", "-v")
    shell.python("import skate; skate.get(skate.remote(lambda: None).remote())")
    token = shell.token_file.read_text().strip()
    command_lines = [" ".join(process.cmdline()) for process in shell.processes()]
    files = [path.read_text(errors="replace") for path in shell.temp.rglob("*") if path.is_file()]
    assert command_lines and files
    assert not [text for text in (output, *command_lines, *files) if token in text]


def test_only_the_heads_token_lets_another_machine_in(shell, other):
    address = shell.start_head()
    other.skate("get-auth-token", "--generate")
    for command in ("start", "status"):
        began = time.monotonic()
        assert "refused this machine's token" in other.skate(command, f"--address={address}", code=1)
        assert time.monotonic() - began < 30, "it waited as it would for a head that is not up"
    other.env["SKATE_AUTH_TOKEN"] = shell.skate("get-auth-token")
    other.skate("start", f"--address={address}")
    assert "2 alive, 0 dead" in other.skate("status")
