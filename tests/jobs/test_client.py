"""How the client finds a head, and what it sends there."""

import asyncio
import contextlib
import http.server
import shutil
import ssl
import subprocess
import threading
from pathlib import Path

import pytest

from jobs.heads import TOKEN, free_port, own_machine, project
from skate.exceptions import AuthenticationError
from skate.job_submission import JobStatus, JobSubmissionClient


@contextlib.contextmanager
def other_server(status=200, body=b'{"version": "4"}', tls=None, **headers):
    """Yield its port, and the path and headers of each request that it has had."""
    seen = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            seen.append((self.path, self.headers))
            self.send_response(status)
            for name, value in headers.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body)

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server.server_port, seen
        finally:
            server.shutdown()


def test_statuses_are_plain_words():
    assert [f"{status}" for status in JobStatus if status.is_terminal()] == ["STOPPED", "SUCCEEDED", "FAILED"]


def test_every_form_of_the_address_leads_to_the_server(head, monkeypatch):
    for address in (f"{head.url}/", head.url.removeprefix("http://"), head.node.address, f"ray://{head.node.address}"):
        assert JobSubmissionClient(address).get_address() == head.url
    monkeypatch.setenv("RAY_ADDRESS", head.node.address)
    assert JobSubmissionClient().get_address() == head.url


def test_the_clusters_address_serves_from_a_machine_with_no_node(head, tmp_path):
    with own_machine(tmp_path):
        assert JobSubmissionClient(head.node.address).get_address() == head.url


def test_an_address_that_is_given_wins_over_the_environment(head, monkeypatch):
    monkeypatch.setenv("RAY_API_SERVER_ADDRESS", f"http://127.0.0.1:{free_port()}")
    assert JobSubmissionClient(head.url).get_version() == "4"
    with pytest.raises(ConnectionError, match="Cannot reach a Skate head"):
        JobSubmissionClient()


@pytest.mark.parametrize("token", ["", "a-token-of-another-cluster"])
def test_a_missing_or_wrong_token_says_where_to_get_it(head, monkeypatch, token):
    monkeypatch.setenv("SKATE_AUTH_TOKEN", token)
    with pytest.raises(AuthenticationError, match=r"skate get-auth-token.*SKATE_AUTH_TOKEN"):
        JobSubmissionClient(head.url)


def test_the_token_goes_to_no_proxy_and_after_no_redirect(head, monkeypatch):
    with other_server() as (elsewhere, seen), other_server(307, Location=f"http://127.0.0.1:{elsewhere}") as (port, _):
        for name in ("http_proxy", "HTTP_PROXY", "all_proxy"):
            monkeypatch.setenv(name, f"http://127.0.0.1:{elsewhere}")
        assert JobSubmissionClient(head.url).get_version() == "4"
        with pytest.raises(RuntimeError, match="307"):
            JobSubmissionClient(f"http://127.0.0.1:{port}")
    assert not seen


def test_a_gateway_gets_its_prefix_headers_and_cookies():
    with other_server() as (port, seen):
        url = f"http://127.0.0.1:{port}/skate/"
        JobSubmissionClient(url, headers={"Authorization": "Basic abc"}, cookies={"session": "a;b", "zone": 1})
    ((path, headers),) = seen
    assert (path, headers["cookie"]) == ("/skate/api/version", r'session="a\073b"; zone=1')
    assert (headers["authorization"], headers["x-ray-authorization"]) == ("Basic abc", f"Bearer {TOKEN}")


def test_another_kind_of_server_is_noticed():
    with other_server(body=b"<html>") as (port, _), pytest.raises(ConnectionError, match="as a Skate head does"):
        JobSubmissionClient(f"http://127.0.0.1:{port}")


@pytest.mark.skipif(not shutil.which("openssl"), reason="it takes the openssl command to make a certificate")
def test_a_certificate_is_checked_unless_told_otherwise(tmp_path):
    certificate, key = str(tmp_path / "certificate.pem"), str(tmp_path / "key.pem")
    subject = ["-subj", "/CN=test", "-addext", "subjectAltName=IP:127.0.0.1"]
    command = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-out", certificate, "-keyout", key]
    subprocess.run([*command, *subject], check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    with other_server(tls=tls) as (port, seen):
        with pytest.raises(ConnectionError, match="CERTIFICATE_VERIFY_FAILED"):
            JobSubmissionClient(f"https://127.0.0.1:{port}")
        assert not seen
        for verify in (certificate, False):
            assert JobSubmissionClient(f"https://127.0.0.1:{port}", verify=verify).get_version() == "4"


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"address": "http://"}, "plain URL"),
        ({"address": "http://127.0.0.1:port"}, "plain URL"),
        ({"address": "http://user:secret@127.0.0.1:1"}, "plain URL"),
        ({"address": "8265"}, "not a cluster's address"),
        ({"address": "http://127.0.0.1:1", "headers": {"X-Key": "secret\r\nX-More: 1"}}, "one line"),
        ({"address": "https://127.0.0.1:1", "verify": "missing.pem"}, "path to certificates"),
        ({"create_cluster_if_needed": True}, "create_cluster_if_needed"),
    ],
)
def test_bad_settings_are_refused_without_quoting_secrets(options, reason):
    with pytest.raises(ValueError, match=reason) as caught:
        JobSubmissionClient(**options)
    assert "secret" not in str(caught.value)


def test_the_callers_runtime_env_is_left_as_it_was(head, tmp_path):
    runtime_env = {"working_dir": tmp_path}
    head.output("true", runtime_env=runtime_env)
    assert runtime_env == {"working_dir": tmp_path}


def test_the_example_in_the_docs_runs_a_job(head, tmp_path, capsys):
    page = (Path(__file__).parents[2] / "docs/jobs.md").read_text("utf-8")
    exec(page.partition("```python")[2].partition("```")[0], names := {})
    project(tmp_path, main="print('hello')")
    assert asyncio.run(names["run_job"](head.url, str(tmp_path))) is True
    assert capsys.readouterr().out == "hello\n"
