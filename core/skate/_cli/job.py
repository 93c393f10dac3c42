"""`skate job`. What a job or a query gives goes to standard output, and remarks go to standard error."""

from __future__ import annotations

import contextlib
import functools
import json
import os
import re
import shlex
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, BinaryIO, NoReturn

import click

from skate._cli.errors import reported
from skate._jobs.details import JobOutput, JobStatus

if TYPE_CHECKING:
    from skate._jobs.submission import Submission
    from skate.job_submission import JobSubmissionClient

    Connect = Callable[[], JobSubmissionClient]


class _JsonObject(click.ParamType):  # type: ignore[type-arg, unused-ignore]  # generic only in newer releases
    name = "json"

    def convert(self, value: str, param: click.Parameter | None, ctx: click.Context | None) -> dict[str, Any]:
        try:
            parsed = json.loads(value)
        except (ValueError, RecursionError) as error:
            self.fail(f"it is not JSON: {error}. Put it in single quotes, with double quotes inside.", param, ctx)
        if not isinstance(parsed, dict):
            self.fail("""it must be a JSON object, such as '{"name": "value"}'.""", param, ctx)
        return parsed


_JSON = _JsonObject()


@click.group(short_help="Submit programs to a cluster, and follow them.")
def job() -> None:
    """Submit programs to a cluster, and follow them."""


def _job_command(name: str, **settings: Any) -> Callable[[Callable[..., None]], click.Command]:
    """Add the options that say how to reach the head. The function is given a way to connect in their place."""

    def register(function: Callable[..., None]) -> click.Command:
        @job.command(name, context_settings=settings)
        @click.option("--address", help="The head's URL or HOST:PORT. By default, the cluster on this machine.")
        @click.option("--headers", type=_JSON, help="More HTTP headers to send.")
        @click.option("--verify", default="true", metavar="BOOL|PATH", help="Whether, or by what, to check TLS.")
        @click.option("--log-style", hidden=True, expose_value=False)
        @click.option("--log-color", hidden=True, expose_value=False)
        @click.option("-v", "--verbose", is_flag=True, hidden=True, expose_value=False)
        @functools.wraps(function)
        def command(address: str | None, headers: dict[str, Any] | None, verify: str, **options: Any) -> None:
            from skate.job_submission import JobSubmissionClient

            checks = {"true": True, "1": True, "false": False, "0": False}.get(verify.lower(), verify)
            with reported(), _refusals_reported():
                function(lambda: JobSubmissionClient(address, headers=headers, verify=checks), **options)

        return command

    return register


@contextlib.contextmanager
def _refusals_reported() -> Iterator[None]:
    try:
        yield
    except (RuntimeError, TypeError) as error:
        raise click.ClickException(str(error)) from None


@_job_command("submit", allow_interspersed_args=False)
@click.option("--working-dir", metavar="PATH", help="A folder or zip file to upload. The job runs in a copy of it.")
@click.option("--runtime-env", "env_file", type=click.File("rb"), help="A YAML file with the job's runtime_env.")
@click.option("--runtime-env-json", type=_JSON, help="The job's runtime_env.")
@click.option("--submission-id", "--job-id", metavar="ID", help="The job's id. By default, a new one.")
@click.option("--metadata-json", "metadata", type=_JSON, help="Strings to keep in the job's record.")
@click.option("--entrypoint-num-cpus", type=float, help="CPUs to hold for the command itself.")
@click.option("--entrypoint-num-gpus", type=float, help="GPUs to hold for it.")
@click.option("--entrypoint-memory", type=int, metavar="BYTES", help="Memory to hold for it.")
@click.option("--entrypoint-resources", type=_JSON, help="Custom resources to hold for it.")
@click.option("--entrypoint-label-selector", type=_JSON, hidden=True)
@click.option("--no-wait", is_flag=True, help="Print the job's id and return at once.")
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED)
def submit(
    connect: Connect,
    command: tuple[str, ...],
    working_dir: str | None,
    env_file: BinaryIO | None,
    runtime_env_json: dict[str, Any] | None,
    no_wait: bool,
    **fields: Any,
) -> None:
    """Run COMMAND on the cluster, and show its output. The exit code is 0 only if it succeeds.

    COMMAND is a program and its arguments, or one quoted line for the shell.

    Example: skate job submit --working-dir . -- python main.py
    """
    from skate._jobs.discovery import NoClusterError
    from skate._jobs.submission import Submission

    if env_file is not None and runtime_env_json is not None:
        raise click.UsageError("Give either --runtime-env or --runtime-env-json, not both.")
    runtime_env = runtime_env_json or {} if env_file is None else _read_yaml(env_file)
    if working_dir is not None:
        runtime_env["working_dir"] = working_dir
    fields |= {"entrypoint": shell_line(command, runtime_env.get("working_dir")), "runtime_env": runtime_env}
    submission = Submission.of(**fields)
    try:
        client = connect()
    except NoClusterError:
        _run_alone(submission, no_wait)
    id = client.submit_job(**fields)
    _remark(f"Submitted the job {id} to {client.get_address()}.")
    if no_wait:
        click.echo(id)
    else:
        _follow(client, id)
        details = client.get_job_info(id)
        _conclude(id, details.status, details.message, _outputs(client, id))


def shell_line(command: tuple[str, ...], working_dir: object) -> str:
    """Each word stays one argument, but a first word that is no program's name is a line for the shell."""
    words, assignments = list(command), []
    while len(words) > 1 and (match := re.fullmatch(r"([A-Za-z_]\w*)=(.*)", words[0], re.ASCII | re.DOTALL)):
        assignments.append(f"{match[1]}={shlex.quote(match[2])}")
        del words[0]
    folder = os.path.expanduser(working_dir) if isinstance(working_dir, str) else ""
    is_program = "/" in words[0] and os.path.isfile(os.path.join(folder, words[0]))
    return " ".join([*assignments, shlex.quote(words[0]) if is_program else words[0], *map(shlex.quote, words[1:])])


def _read_yaml(file: BinaryIO) -> dict[str, Any]:
    try:
        import yaml
    except ModuleNotFoundError:
        raise ValueError("--runtime-env needs PyYAML. Run `pip install pyyaml`, or use --runtime-env-json.") from None
    try:
        runtime_env = yaml.safe_load(file)
    except (yaml.YAMLError, RecursionError) as error:
        raise ValueError(f"{file.name} is not valid YAML: {error}") from None
    if not isinstance(runtime_env, dict | None):
        raise ValueError(f"{file.name} must hold a mapping, with keys such as working_dir and env_vars.")
    variables = (runtime_env or {}).get("env_vars")
    for name, value in variables.items() if isinstance(variables, dict) else ():
        if not isinstance(value, str):  # YAML reads 1.10 as 1.1 and `no` as False, so the text cannot be had back
            raise ValueError(f"In {file.name}, YAML reads the value of {name} as {value!r}. Put it in quotes.")
    return runtime_env or {}


def _run_alone(submission: Submission, no_wait: bool) -> NoReturn:
    from skate._jobs.submission import new_id
    from skate._jobs.temporary import run_alone

    if no_wait:
        raise ValueError("--no-wait needs a cluster that outlasts this command. Start one with `skate start --head`.")
    _remark("No cluster is running, so this job gets a temporary one on this machine, and leaves no record.")
    id = submission.submission_id = submission.submission_id or new_id()
    ended, outputs = run_alone(submission)
    _conclude(id, ended.status, ended.message, outputs)


def _follow(client: JobSubmissionClient, id: str) -> None:
    has_explained = False
    try:
        for text in client._follow(id):
            _write(text)
            if not text and not has_explained:
                has_explained = True
                if (details := client.get_job_info(id)).status is JobStatus.PENDING:
                    _remark(_headline(id, details.status, details.message))
    except KeyboardInterrupt:
        _remark(f"\nThe job goes on. To end it: skate job stop --address={client.get_address()} {shlex.quote(id)}")
        sys.exit(130)


def _conclude(id: str, status: JobStatus, message: str | None, outputs: list[JobOutput]) -> NoReturn:
    _remark(_headline(id, status, message, outputs))
    sys.exit(0 if status is JobStatus.SUCCEEDED else 1)


@_job_command("status")
@click.argument("job_id")
def status(connect: Connect, job_id: str) -> None:
    """Show a job's status, the reason for it, and where the files that it wrote are."""
    _show_status(connect(), job_id)


def _show_status(client: JobSubmissionClient, id: str) -> None:
    details = client.get_job_info(id)
    _write(_headline(id, details.status, details.message, _outputs(client, id)) + "\n")


def _outputs(client: JobSubmissionClient, id: str) -> list[JobOutput]:
    try:
        return client.get_job_outputs(id)
    except (RuntimeError, ConnectionError) as error:  # a head that is stopping must not hide how the job ended
        _remark(f"Cannot tell where the job's files are: {error}")
        return []


@_job_command("logs")
@click.option("-f", "--follow", is_flag=True, help="Go on until the job ends.")
@click.argument("job_id")
def logs(connect: Connect, job_id: str, follow: bool) -> None:
    """Show a job's output."""
    if follow:
        _follow(connect(), job_id)
    else:
        _write(connect().get_job_logs(job_id))


@_job_command("stop")
@click.option("--no-wait", is_flag=True, help="Return before its processes have gone.")
@click.argument("job_id")
def stop(connect: Connect, job_id: str, no_wait: bool) -> None:
    """End a job, with SIGTERM and after 3 s with SIGKILL."""
    client = connect()
    if client.stop_job(job_id) and no_wait:
        _write(f"{job_id} has been told to stop.\n")
        return
    while not client.get_job_status(job_id).is_terminal():
        time.sleep(0.1)
    _show_status(client, job_id)


@_job_command("list")
@click.option("--json", "as_json", is_flag=True, help="Print the whole records.")
def list_jobs(connect: Connect, as_json: bool) -> None:
    """List the submitted jobs, oldest first."""
    jobs = connect().list_jobs()
    if as_json:
        click.echo(json.dumps([details.dict() for details in jobs], indent=2))
        return
    width = max([len("ID"), *(len(details.submission_id) for details in jobs)])
    _write(f"{'ID':{width}}  {'STATUS':9}  {'SUBMITTED':19}  COMMAND\n")
    for details in jobs:
        submitted = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime((details.start_time or 0) / 1000))
        command = details.entrypoint if details.entrypoint.isprintable() else repr(details.entrypoint)
        _write(f"{details.submission_id:{width}}  {details.status.value:9}  {submitted}  {command}\n")


@_job_command("delete")
@click.argument("job_id")
def delete(connect: Connect, job_id: str) -> None:
    """Remove a job that has ended, with its log and the files that it wrote."""
    connect().delete_job(job_id)
    _write(f"Deleted {job_id}.\n")


def _headline(id: str, status: JobStatus, message: str | None, outputs: Sequence[JobOutput] = ()) -> str:
    return "\n".join([f"{id} {status}: {message}", *(f"It has files in {one.path}, on {one.host}." for one in outputs)])


def _write(text: str) -> None:
    click.echo(text.encode(sys.stdout.encoding, "backslashreplace"), nl=False)


def _remark(text: str) -> None:
    click.echo(text, err=True)
