"""Bad flags are explained before anything starts, and the docs list every flag."""

import re
from pathlib import Path

import click
import pytest
from click.testing import CliRunner

from skate._cli.commands import skate

MANUAL = (Path(__file__).parents[2] / "docs/cli.md").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ("", "Give either --head"),
        ("--head --address=127.0.0.1:1", "Give either --head"),
        ("--head --num-cpus=-1", "--num-cpus must be between 0"),
        ("--head --num-gpus=0.5", "--num-gpus must be a whole number"),
        ("--head --object-store-memory=2GB", "--object-store-memory takes a plain number, not '2GB'"),
        ("--head --object-store-memory=512", "--object-store-memory is in bytes"),
        ("--head --resources={disk:2}", "--resources takes JSON"),
        ("--head --resources=[1]", "--resources must be"),
        ('--head --resources={"CPU":2}', "CPU"),
        ("--head --port=70000", "--port"),
        ("--head --max-running-jobs=0", "--max-running-jobs"),
        ("--head --labels=a=b", "does not support --labels"),
        ("--head --enable-resource-isolation", "does not support --enable-resource-isolation"),
        ("--address=127.0.0.1:1 --port=7000", "Use --node-manager-port"),
        ("--address=127.0.0.1:1 --dashboard-port=7000", "--dashboard-port is only for --head"),
    ],
)
def test_a_misused_flag_is_named(shell, arguments, complaint):
    assert complaint in shell.skate("start", *arguments.split(), code=2)
    assert not shell.token_file.exists()


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ("start --address=127.0.0.1", "Give the HOST:PORT"),
        ("start --address=http://127.0.0.1:8265", "is not a cluster's address"),
        ("start --address=auto", "found no cluster on this machine"),
        ("start --address=127.0.0.1:1", "skate get-auth-token"),
        ("start --head --node-ip-address=0.0.0.0", "Give one of its own"),
        ("start --head --node-ip-address=127.0.0.1 --temp-dir=/dev/null/x", "--temp-dir"),
        ("start --head --node-ip-address=127.0.0.1 --object-spilling-directory=/dev/null/x", "Cannot spill"),
        ("status", "skate start --head"),
    ],
)
def test_what_cannot_work_says_what_to_do(shell, arguments, complaint):
    assert complaint in shell.skate(*arguments.split(), code=1)


@pytest.mark.parametrize("name", ["start", "status", "stop", "get-auth-token"])
def test_the_manual_lists_every_flag(name):
    flags = {flag for parameter in skate.commands[name].params for flag in parameter.opts if flag.startswith("-")}
    assert flags <= set(re.findall(r"(?<![\w-])--?[a-z][a-z-]*", MANUAL))
    assert CliRunner().invoke(skate, [name, "--help"]).exit_code == 0


def test_every_command_and_option_has_help():
    def is_explained(parameter):
        return isinstance(parameter, click.Argument) or parameter.hidden or parameter.help

    def unexplained(command, line):
        yield from [line] * (not command.get_short_help_str())
        yield from (f"{line} {one.name}" for one in command.params if not is_explained(one))
        for name in command.list_commands(None) if isinstance(command, click.Group) else ():
            yield from unexplained(command.get_command(None, name), f"{line} {name}")

    assert not list(unexplained(skate, "skate"))


def test_rays_cluster_launcher_is_refused_by_name():
    result = CliRunner().invoke(skate, ["up", "cluster.yaml"])
    assert result.exit_code == 1 and "does not support `up`" in result.output
