"""The `skate serve` commands and the REST routes, as a user runs them."""

import contextlib
import json
import re
import signal
import textwrap

import httpx
import pytest
import yaml

from cli.conftest import Shell
from serve.harness import fetch
from skate.serve._files import read_configuration
from support import until

APP = """
    import os, pathlib, time
    from ray import serve

    @serve.deployment
    class Greeter:
        def __init__(self, greeting):
            self.greeting, self.mark = greeting, ""

        def reconfigure(self, config):
            self.mark = config["mark"]

        def __call__(self, request):
            if request.url.query == "slow":
                pathlib.Path("began").touch()
                while not os.path.exists("go"):
                    time.sleep(0.01)
            return os.getpid() if request.url.query == "pid" else self.greeting + self.mark + os.environ.get("TAIL", "")

    app = Greeter.bind(GREETING)

    def build(args):
        return Greeter.bind(args["greeting"])
"""


def write_app(folder, greeting="'hello'"):
    (folder / "greet.py").write_text(textwrap.dedent(APP).replace("GREETING", greeting))


def read_until(process, pattern):
    output = ""
    while not (found := re.search(pattern, output)):
        line = process.stdout.readline()
        assert line, output
        output += line
    return found[0]


@pytest.fixture
def shell(tmp_path):
    with contextlib.closing(Shell(tmp_path)) as shell:
        write_app(shell.home)
        yield shell


def test_run_serves_until_sigterm_and_then_drains(shell, later):
    process = shell.spawn("serve", "run", "greet:build", "greeting=hi", "--port=0", "--route-prefix=/a")
    url = read_until(process, r"http://\S+")
    assert url.endswith("/a")
    slow = later(fetch, "/a?slow", url=url)
    until((shell.home / "began").exists)
    process.send_signal(signal.SIGTERM)
    until(lambda: isinstance(later(fetch, "/-/healthz", url=url).exception(), ConnectionRefusedError))
    (shell.home / "go").touch()
    assert slow.result() == (200, "hi")
    assert process.wait(30) == 0
    assert "GET /a 200" in process.stdout.read()
    until(lambda: not shell.processes())


@pytest.mark.parametrize("flags", [[], ["--working-dir=."]], ids=["app dir", "working dir"])
def test_reload_follows_edits_and_outlasts_a_broken_one(shell, flags):
    process = shell.spawn("serve", "run", "greet:app", "--port=0", "--reload", *flags)
    url = read_until(process, r"http://\S+")
    write_app(shell.home, "undefined")
    read_until(process, "(?s)NameError.*Waiting for a change")
    assert fetch(url=url) == (200, "hello")
    write_app(shell.home, "'edited again'")
    until(lambda: fetch(url=url) == (200, "edited again"))
    process.send_signal(signal.SIGINT)
    assert process.wait(30) == 0


def test_mistakes_get_a_message(shell):
    (shell.home / "bad.yaml").write_text("applications:\n- import_path: greet:app\n  deployment: []")
    for arguments, code, message in [
        (["run", "gret:app", "--port=0"], 1, "no module 'gret'"),
        (["run", "greet:ap", "--port=0"], 1, "Did you mean 'app'"),
        (["run", "greet.py"], 2, "such as greet:app"),
        (["run", "bad.yaml"], 1, "Did you mean 'deployments'"),
        (["run", "absent.yaml"], 1, "No such file"),
        (["status"], 1, "skate start"),
    ]:
        assert message in shell.skate("serve", *arguments, code=code)


def test_on_a_started_cluster_applications_outlive_the_command(shell):
    def deploy(code=0):
        (shell.home / "serve.yaml").write_text(yaml.safe_dump(config))
        return shell.skate("serve", "deploy", "serve.yaml", code=code)

    shell.start_head()
    config = yaml.safe_load(shell.skate("serve", "build", "greet:app"))
    config["http_options"]["port"] = 0
    (first,) = config["applications"]
    second = {"name": "b", "route_prefix": "/b", "import_path": "greet.build", "args": {"greeting": "hi"}}
    config["applications"].append(second | {"runtime_env": {"env_vars": {"TAIL": "?"}}})
    first["deployments"][0]["version"] = "1"
    url = re.search(r"http://\S+", said := deploy())[0]
    assert "Created the application 'b': started Greeter." in said
    assert [fetch(path, url=url)[1] for path in ("/", "/b")] == ["hello", "hi?"]
    pid = fetch("/?pid", url=url)

    first["deployments"][0]["user_config"] = {"mark": "!"}
    config["applications"].pop()
    said = deploy()
    assert "Updated the application 'app1': kept the replicas of Greeter, whose version is unchanged." in said
    assert "Removed the application 'b'" in said
    assert (fetch("/b", url=url)[1], fetch("/?pid", url=url)) == ("hello!", pid)
    assert yaml.safe_load(shell.skate("serve", "config"))["applications"] == [first]

    del first["deployments"][0]["version"]
    write_app(shell.home, f"open({str(shell.home / 'weights')!r}).read()")
    for weights in ("old", "new"):
        (shell.home / "weights").write_text(weights)
        assert "replaced the replicas of Greeter" in deploy()
        assert fetch(url=url)[1] == f"{weights}!"
    first["name"] = "renamed"
    first["deployments"][0]["name"] = "Greter"
    assert "Did you mean 'Greeter'" in deploy(code=1)
    status = yaml.safe_load(shell.skate("serve", "status"))
    assert status["applications"]["app1"]["status"] == "RUNNING"
    assert list(status["proxies"].values()) == ["HEALTHY"]
    first["deployments"][0]["name"] = "Greeter"
    assert "Removed the application 'app1'" in deploy()
    assert fetch(url=url)[1] == "new!"

    shell.python("from skate import serve\nserve.run(serve.deployment(lambda: 7).bind(), name='c', route_prefix='/c')")
    assert fetch("/c", url=url) == (200, "7")
    shell.skate("serve", "shutdown", "-y")
    with pytest.raises(ConnectionRefusedError):
        fetch(url=url)


def test_a_failed_update_restores_the_modules_that_the_old_release_had(shell):
    (shell.home / "main.py").write_text(
        "from skate import serve\nimport helper\n"
        "@serve.deployment(ray_actor_options={'resources': {'slot': 1}}, max_constructor_retry_count=1)\n"
        "class Model:\n"
        "    def __init__(self): self.weights = helper.load()\n"
        "    def __call__(self): return self.weights\n"
        "app = Model.bind()"
    )
    shell.start_head('--resources={"slot": 1}')
    (shell.home / "helper.py").write_text("def load(): return 'old'")
    url = re.search(r"http://\S+", shell.skate("serve", "deploy", "main:app", "--port=0"))[0]
    (shell.home / "helper.py").write_text("def load(): raise OSError('no weights')")
    update = shell.spawn("serve", "deploy", "main:app")
    assert "OSError: no weights" in update.communicate()[0]
    assert update.returncode == 1
    assert fetch(url=url) == (200, "old")


def test_the_head_deploys_over_rest_for_whoever_has_the_token(shell):
    (shell.home / "plain.py").write_text("from skate import serve\napp = serve.deployment(lambda: 'rest').bind()")
    shell.start_head(http=True)
    routes = f"{shell.records()['http'].address}/api/serve/applications/"
    url = re.search(r"http://\S+", shell.skate("serve", "start", "--http-port=0"))[0]
    entry = {"name": "default", "import_path": "plain:app", "runtime_env": {"working_dir": str(shell.home)}}
    assert httpx.put(routes, json={"applications": [entry]}).status_code == 401
    with httpx.Client(
        headers={"authorization": f"Bearer {shell.token_file.read_text().strip()}"}, timeout=60
    ) as client:
        assert client.put(routes, json={"applications": [{}]}).status_code == 400
        assert client.put(routes, json={"applications": [entry]}).text.startswith("Created the application 'default'")
        assert fetch(url=url) == (200, "rest")
        application = client.get(routes).json()["applications"]["default"]
        assert (application["status"], application["deployed_app_config"]) == ("RUNNING", entry)
        client.delete(routes)
        assert client.get(routes).json()["applications"] == {}


FILE = "http_options:\n  port: 1\napplications:\n- name: é\n  import_path: a:b\n  route_prefix: null\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("text", [FILE, FILE.replace("\n", "\r\n"), json.dumps(yaml.safe_load(FILE))], ids=range(3))
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, text, encoding):
    (tmp_path / "f").write_bytes(text.encode(encoding))
    configuration = read_configuration(tmp_path / "f")
    assert configuration.http_options == {"port": 1}
    assert [(one.name, one.place, one.route_prefix) for one in configuration.applications] == [("é", ("a", "b"), None)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "must be a dict"),
        ("applications: [", "line 1"),
        ("applications: [{import_path: a}]", "MODULE:NAME"),
        ("applications: [{import_path: 'a:b'}, {import_path: 'a:c'}]", "'default' is given 2 times"),
        ("applications: [{import_path: 'a:b', deployments: [{}]}]", "needs a name"),
        ("applications: []\ngrpc_options: {grpc_servicer_functions: [a]}", "gRPC"),
    ],
)
def test_a_bad_file_is_explained(tmp_path, text, message):
    (tmp_path / "f").write_text(text)
    with pytest.raises(ValueError, match=message):
        read_configuration(tmp_path / "f")
