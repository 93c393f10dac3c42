"""The dashboard in Chromium, against a real cluster with a running job, a failed task and a stuck actor."""

import html
import re
import signal
import subprocess
import sys

import httpx
import pytest

import skate
from jobs.heads import TOKEN, Head, own_machine, project
from optional import in_browser
from support import until

MARKUP = "<img src=x onerror=document.write(1)>"
PROGRAM = f"""
    import time
    import numpy as np
    import skate
    from skate import serve, tune

    @skate.remote
    def parse(text):
        return int(text)

    @skate.remote
    class Account:
        def transfer(self, other):
            return skate.get(other.transfer.remote(skate.get_runtime_context().current_actor))

    serve.run(serve.deployment(lambda: "ok").options(name="Hello").bind(), name="shop", port=0)
    goal = tune.TuneConfig(metric="loss", mode="min", num_samples=2)
    tune.Tuner(lambda config: {{"loss": 0.25}}, tune_config=goal, run_config=tune.RunConfig("sweep", verbose=0)).fit()
    weights = skate.put(np.ones(2**20))
    skate.wait([failed := parse.remote({MARKUP!r})])
    stuck = Account.options(name={MARKUP!r}).remote().transfer.remote(Account.remote())
    print("waiting for", {MARKUP!r})
    skate.get(stuck)
"""


@pytest.fixture(scope="module", autouse=True)
def machine(tmp_path_factory):
    with own_machine(folder := tmp_path_factory.mktemp("machine")):
        yield folder


class TestOnAHead:
    @pytest.fixture(scope="class")
    @classmethod
    def head(cls, machine):
        with Head() as head:
            head.add_node()
            job = head.submit("python main.py", submission_id="bank", runtime_env=project(machine / "p", main=PROGRAM))
            until(lambda: "waiting for" in head.client.get_job_logs(job), 90)
            until(lambda: "Deadlock" in head.http.get("/api/dashboard/waiting").text)
            until(lambda: re.search(r'"store_used": ?[1-9]', head.http.get("/api/dashboard/nodes").text))
            yield head

    @pytest.mark.parametrize(
        ("view", "pattern"),
        [
            (
                "Overview",
                r"\(head\) alive.*CPU \d+%.*Store 8\.0 MiB.*Deadlock: Account.transfer.*parse 1 failed.*"
                r"Serve applications.*shop / Hello healthy 1 running.*Tune.*sweep finished.*2 terminated.*loss: 0.25",
            ),
            (
                "Jobs",
                f"bank running python main.py.*Files.*outputs/bank-.*Output of bank.*waiting for {re.escape(MARKUP)}",
            ),
            ("Tasks", rf"Traceback.*return int\(text\).*ValueError.*{re.escape(MARKUP)}.*Latest failures"),
            ("Tasks&name=Account.transfer", "Deadlock.*queued at a worker"),
            ("Actors", f"Account {re.escape(MARKUP)} alive 2"),
            ("Memory", r"8\.0 MiB 1 the driver \(pid \d+\) the driver"),
            ("Timeline", r"\d+ tasks in .* CPUs.*Save a trace"),
        ],
    )
    def test_each_view_shows_the_cluster_and_keeps_text_as_text(self, head, tmp_path, view, pattern):
        page = in_browser(f"{head.url}/#token={TOKEN}&view={view}", tmp_path)
        text = " ".join(html.unescape(re.sub("<[^>]*>", " ", page)).split())
        assert re.search(pattern, text), text
        assert "<img" not in page and 'role="status"></span>' in page

    def test_nothing_is_shown_without_the_token(self, head, tmp_path):
        page = in_browser(f"{head.url}/#token=another", tmp_path)
        assert "<form>" in page and "<main></main>" in page and "not this cluster's token" in page
        for path in ("/metrics", "/api/dashboard/nodes", "/api/dashboard/log?submission=bank", "/views.js/"):
            assert httpx.get(head.url + path).status_code == 401
        assert httpx.get(head.url, headers={"Host": "elsewhere.example"}).status_code == 421
        assert 'skate_nodes{state="ALIVE"} 2.0' in head.http.get("/metrics").text

    def test_bad_requests_are_refused(self, head):
        paths = "nothing", "log", "log?submission=none", "log?job=../../x", "waiting?id=x"
        assert [head.http.get(f"/api/dashboard/{path}").status_code for path in paths] == [404, 400, 400, 400, 400]

    def test_submitted_jobs_are_listed_with_their_drivers(self, head, command):
        assert re.search(r"\n[0-9a-f]{20} +bank +SUBMISSION +RUNNING +python main.py\n", command("list", "jobs"))


def is_served(url):
    try:
        return "skate_workers" in httpx.get(f"{url}/metrics", headers={"Authorization": f"Bearer {TOKEN}"}).text
    except httpx.TransportError:
        return False


def test_a_private_cluster_has_one_on_request_which_ends_with_it(capfd):
    with skate.init(num_cpus=1, include_dashboard=True, dashboard_port=0) as session:
        url, said = f"http://{session.dashboard_url}", capfd.readouterr().err
        assert is_served(url) and url in said and TOKEN not in said
        line = [sys.executable, "-m", "skate", "dashboard", "--port=0"]
        servers = [subprocess.Popen(line, stdout=subprocess.PIPE, text=True) for _ in range(2)]
        assert all(is_served(re.search(r"http\S+\d", server.stdout.readline())[0]) for server in servers)
        servers[0].send_signal(signal.SIGINT)
        servers[0].communicate()
    until(lambda: not is_served(url))
    assert (servers[1].communicate(timeout=20), servers[1].returncode) == (("", None), 0)
