"""The API as other clients see it, and what it turns away."""

import asyncio
import os
import socket
import stat
import zipfile
from urllib.parse import urlsplit

import httpx
import psutil
import pytest
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from jobs.heads import ASLEEP, TOKEN, Head, zipped
from skate._http.guard import HostPolicy
from skate._http.launch import start_http
from skate._jobs import archives
from skate._jobs.uploads import Uploads
from skate.exceptions import RaySystemError

BEARER = {"Authorization": f"Bearer {TOKEN}"}


def tail(head, id, headers=BEARER):
    url = urlsplit(head.url)
    link = socket.create_connection((url.hostname, url.port))
    return connect(f"ws://{url.netloc}/api/jobs/{id}/logs/tail", sock=link, additional_headers=headers)


def test_the_requests_of_rays_client_get_exactly_the_keys_it_expects(head):
    assert head.http.get("/api/version").json().items() >= {"version": "4", "ray_version": "2.61.0"}.items()
    package = "/api/packages/gcs/_ray_pkg_0123abcd.zip"
    assert head.http.get(package).status_code == 404
    assert head.http.put(package, content=zipped({"top/note.txt": "hello"})).status_code == 200
    assert head.http.get(package).status_code == 200
    runtime_env = {"working_dir": "gcs://_ray_pkg_0123abcd.zip", "_ray_commit": "abc"}
    body = {"entrypoint": "cat top/note.txt", "job_id": "old", "submission_id": None, "runtime_env": runtime_env}
    assert head.http.post("/api/jobs/", json=body).json() == {"job_id": "old", "submission_id": "old"}
    with tail(head, "old") as messages:
        assert list(messages) == ["hello"]
        assert messages.protocol.close_code == 1000
    assert head.http.get("/api/jobs/old").json().items() >= {"type": "SUBMISSION", "status": "SUCCEEDED"}.items()
    assert head.http.get("/api/jobs/old/logs").json() == {"logs": "hello"}
    assert head.http.post("/api/jobs/old/stop").json() == {"stopped": False}
    assert head.http.delete("/api/jobs/old").json() == {"deleted": True}
    assert head.http.get("/api/jobs/old").status_code == 404
    with pytest.raises(InvalidStatus, match="404"):
        tail(head, "old")


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({}, 401),
        ({"Authorization": f"Basic {TOKEN}"}, 401),
        ({"Authorization": f"Bearer {TOKEN}x"}, 403),
        ({"Authorization": "Bearer"}, 403),
        ({"Cookie": "ray-authentication-token=wrong"}, 403),
        (BEARER | {"Origin": "http://example.test"}, 403),
        (BEARER | {"Origin": "http://127.0.0.1:1"}, 403),
        (BEARER | {"Origin": "null"}, 403),
        (BEARER | {"Sec-Fetch-Site": "cross-site"}, 403),
        (BEARER | {"Sec-Fetch-Site": "same-site"}, 403),
    ],
)
def test_strangers_and_other_sites_are_refused_everywhere(head, headers, status):
    before = head.client.list_jobs()
    with httpx.Client(base_url=head.url, headers=headers, trust_env=False) as stranger:
        assert stranger.post("/api/jobs/", json={"entrypoint": "true"}).status_code == status
        assert stranger.put("/api/packages/gcs/a.zip", content=zipped({})).status_code == status
        for path in ("/metrics", "/api/dashboard/nodes", "/api/version", "/api/jobs/", f"/api/jobs/?token={TOKEN}"):
            assert stranger.get(path).status_code == status
        # The page that asks for the token is open to all but other sites.
        assert stranger.get("/").status_code == (403 if headers.keys() & {"Origin", "Sec-Fetch-Site"} else 200)
    with pytest.raises(InvalidStatus, match=str(status)):
        tail(head, "any", headers)
    assert head.client.list_jobs() == before


def test_the_token_may_come_in_rays_other_places(head):
    for headers in (
        {"Authorization": "Basic for-a-proxy", "X-Ray-Authorization": f"Bearer {TOKEN}"},
        {"Cookie": f"ray-authentication-token={TOKEN}", "Origin": head.url, "Sec-Fetch-Site": "same-origin"},
    ):
        assert httpx.get(f"{head.url}/api/version", headers=headers, trust_env=False).status_code == 200


@pytest.mark.parametrize(
    ("host", "status"),
    [
        *[(host, 200) for host in ("localhost:9999", "LOCALHOST", "[::1]:8265")],
        *[(host, 421) for host in ("example.test", "localhost.example.test", "192.0.2.1", "[", "")],
    ],
)
def test_the_host_header_must_name_this_server(head, host, status):
    assert head.http.get("/api/version", headers={"Host": host}).status_code == status


def test_a_server_on_the_network_answers_to_addresses_and_listed_names():
    policy = HostPolicy("0.0.0.0", "0.0.0.0", "Jobs.example.test, other.test")
    assert all(map(policy.allows, ["192.0.2.1:8265", "jobs.example.test", "other.test:443", socket.gethostname()]))
    assert not any(map(policy.allows, ["example.test", "192.0.2.1.example.test", ""]))


def test_the_token_is_in_no_command_line_and_no_file(head, machine):
    head.wait_for(id := head.submit(ASLEEP), "asleep")
    head.http.get(f"/nowhere?token={TOKEN}")
    commands = [" ".join(process.cmdline()) for process in psutil.Process().children(recursive=True)]
    assert any("skate._jobs.runner" in command for command in commands)
    assert not any(TOKEN in command for command in commands)
    assert not [path for path in machine.rglob("*") if path.is_file() and TOKEN.encode() in path.read_bytes()]
    head.client.stop_job(id)
    head.finish(id)


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        (b"", "JSON object"),
        (b"[]", "JSON object"),
        (b'{"entrypoint": "\xff"}', "JSON object"),
        (b'{"metadata": ' + b"[" * 100_000, "JSON object"),
        (b"{}", "needs an entrypoint"),
        (b'{"entrypoint": ["ls"]}', "entrypoint must be a string"),
        (b'{"entrypoint": "a\\u0000"}', "must be a shell command"),
        (b'{"entrypoint": "true", "metdata": {}}', "Did you mean 'metadata'"),
        (b'{"entrypoint": "true", "cls": 1}', "'cls'"),
        (b'{"entrypoint": "true", "metadata": {"a": 1}}', "strings"),
        (b'{"entrypoint": "true", "submission_id": "../a"}', "no slash"),
        (b'{"entrypoint": "true", "entrypoint_num_cpus": -1}', "entrypoint_num_cpus must be between"),
        (b'{"entrypoint": "true", "entrypoint_label_selector": {"a": "b"}}', "not support"),
        (b'{"entrypoint": "true", "runtime_env": {"conda": "a"}}', "not support the runtime_env key 'conda'"),
        (b'{"entrypoint": "true", "runtime_env": {"pip": "requirements.txt"}}', "list of its packages"),
        (b'{"entrypoint": "true", "runtime_env": {"working_dir": "."}}', "only uploads"),
        (b'{"entrypoint": "true", "runtime_env": {"working_dir": "s3://a/b.zip"}}', "does not download"),
        (b'{"entrypoint": "true", "runtime_env": {"py_modules": ["gcs://../jobs.sqlite3"]}}', "does not have"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_submission_gets_its_reason_and_no_record(head, body, reason):
    before = head.client.list_jobs()
    response = head.http.post("/api/jobs/", content=body)
    assert (response.status_code, response.headers["content-type"]) == (400, "text/plain; charset=utf-8")
    assert reason in response.text
    assert head.client.list_jobs() == before


def test_a_body_over_the_limit_is_refused_whether_or_not_it_gives_its_length(head):
    for content in (b" " * (2**20 + 1), iter([b" " * 2**20, b" "])):
        assert head.http.post("/api/jobs/", content=content).status_code == 413


def link(name):
    member = zipfile.ZipInfo(name)
    member.external_attr = (stat.S_IFLNK | 0o777) << 16
    return member


@pytest.mark.parametrize(
    ("name", "content", "reason"),
    [
        ("a.zip", zipped({"../escaped": ""}), "outside its folder"),
        ("a.zip", zipped({"a/../../escaped": ""}), "outside its folder"),
        ("a.zip", zipped({"/escaped": ""}), "outside its folder"),
        ("a.zip", zipped({link("up"): "..", "up/escaped": ""}), "symbolic link"),
        ("a.zip", b"no zip file", "not a readable zip file"),
        ("a.zip", zipped({zipfile.ZipInfo("a"): "whole"}).replace(b"whole", b"spoil"), "damaged"),
        ("a.tar.gz", b"", ".zip or .whl"),
        (".hidden.zip", zipped({}), "plain name"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_upload_is_refused_and_not_kept(head, machine, name, content, reason):
    response = head.http.put(f"/api/packages/gcs/{name}", content=content)
    assert response.status_code == 400
    assert reason in response.text
    assert not [*machine.rglob("escaped"), *machine.rglob(name), *machine.rglob("draft")]


def test_an_archive_that_unpacks_past_the_limit_is_refused(head, tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("large", "")
        archive.getinfo("large").file_size = archives.ARCHIVE_BYTES + 1
    response = head.http.put("/api/packages/gcs/large.zip", content=(tmp_path / "a.zip").read_bytes())
    assert response.status_code == 413
    assert f"{archives.ARCHIVE_BYTES:,}" in response.text


def test_an_archive_whose_entries_collide_fails_only_its_job(head):
    head.http.put("/api/packages/gcs/collide.zip", content=zipped({"a": "", "a/b": ""})).raise_for_status()
    details, _ = head.finish(head.submit("true", runtime_env={"working_dir": "gcs://collide.zip"}))
    assert details.error_type == "RUNTIME_ENV_SETUP_FAILURE"


def test_a_wheel_is_uploaded_every_time_and_each_job_keeps_its_own():
    name = "helper-1-py3-none-any.whl"
    with Head(max_jobs=1) as head:
        blocker, ids = head.submit(ASLEEP), []
        for value in (1, 2):
            assert head.http.get(f"/api/packages/gcs/{name}").status_code == 404
            head.http.put(f"/api/packages/gcs/{name}", content=zipped({"helper.py": f"print({value})"}))
            ids.append(head.submit("python -m helper", runtime_env={"py_modules": [f"gcs://{name}"]}))
        head.client.stop_job(blocker)
        assert [head.finish(id)[1] for id in ids] == ["1\n", "2\n"]


def test_the_upload_unused_for_longest_makes_room(tmp_path):
    content = zipped({"a": ""})
    uploads = Uploads(str(tmp_path / "uploads"), kept_bytes=2 * len(content))

    async def chunks():
        yield content

    for name in "abc":
        asyncio.run(uploads.store(f"_ray_pkg_{name}.zip", chunks()))
        assert uploads.can_reuse("_ray_pkg_a.zip")
    assert sorted(os.listdir(tmp_path / "uploads")) == ["_ray_pkg_a.zip", "_ray_pkg_c.zip"]


def test_a_port_in_use_is_named_with_the_remedy(head):
    port = urlsplit(head.url).port
    with pytest.raises(RaySystemError, match=f"127.0.0.1:{port}.*in use.*--dashboard-port"):
        start_http(head.node, TOKEN, "127.0.0.1", port, None, os.getpid(), None)


def test_a_library_adds_guarded_routes_and_a_broken_one_is_left_out(tmp_path, monkeypatch):
    (tmp_path / "extra-1.dist-info").mkdir()
    (tmp_path / "extra-1.dist-info/METADATA").write_text("Metadata-Version: 2.1\nName: extra\nVersion: 1\n")
    (tmp_path / "extra-1.dist-info/entry_points.txt").write_text(
        "[skate.http_routes]\nbroken = extra:missing\nworking = extra:routes\n"
    )
    (tmp_path / "extra.py").write_text(
        "import skate\nfrom starlette.responses import JSONResponse\nfrom starlette.routing import Route\n"
        "def routes(): return [Route('/api/extra', lambda _: JSONResponse(skate.cluster_resources()['CPU']))]"
    )
    monkeypatch.syspath_prepend(tmp_path)
    with Head() as head:
        assert head.http.get("/api/extra").json() == 2
        assert httpx.get(f"{head.url}/api/extra", trust_env=False).status_code == 401
        with open(f"{head.node.session_dir}/logs/http.log") as log:
            assert "broken (extra:missing) are left out" in log.read()
