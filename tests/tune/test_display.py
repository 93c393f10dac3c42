"""What a person sees: in a log, a terminal, a notebook and the report's page."""

import json
import math
import os
import re
import sys

import pexpect
import pytest
from click.testing import CliRunner
from jupyter_client import KernelManager

from optional import in_browser
from skate import tune
from skate.tune._cli import tune as command

MARKUP = "</script><img src=x onerror=document.title=1><b>[red]\x1b[2J"
PROGRAM = """
import time, skate
from skate import tune

def slow(config):
    for step in range(3):
        time.sleep(0.2)
        tune.report({"loss": config["x"] / (step + 1)})

skate.init(local_mode=True, num_cpus=1)
grid = tune.Tuner(
    slow,
    param_space={"x": tune.grid_search([6, 3]), "text": tune.choice(["<i>[red]"])},
    tune_config=tune.TuneConfig(metric="loss", mode="min"),
    run_config=tune.RunConfig(storage_path="."),
).fit()
"""


def descend(config):
    for step in range(1, 4):
        tune.report({"loss": config["x"] / step if config["x"] else math.nan, MARKUP: step})
    if config["x"] == 9:
        raise ValueError(MARKUP)


@pytest.fixture
def sweep(in_process, fit):
    space = {"x": tune.grid_search([6, 0, 30, 3, 9]), MARKUP: tune.grid_search([MARKUP, None])}
    return lambda **options: fit(descend, space, **{"metric": "loss", "mode": "min"} | options)


def test_a_log_gets_plain_lines(sweep, capsys):
    sweep(verbose=None)
    printed = capsys.readouterr().err
    assert "\x1b" not in printed and printed.count(" finished: loss=") == 8
    assert re.search(r"\] 8 terminated, 2 error of 10\. Best loss: 1, from descend_\w+\ntrial +status +x ", printed)
    sweep(verbose=0)
    assert capsys.readouterr() == ("", "")


def test_a_reporter_chooses_the_columns_or_takes_over(sweep, capsys):
    reporter = tune.CLIReporter(parameter_columns={"x": "start"}, metric_columns=["loss"], max_progress_rows=2)
    reporter.add_metric_column("done")
    sweep(verbose=1, progress_reporter=reporter)
    headings, first, _ = capsys.readouterr().err.splitlines()[-3:]
    assert headings.split() == ["trial", "status", "start", "iter", "time", "(s)", "loss", "done"]
    assert first.split()[2:4] == ["3", "3"]

    class Own(tune.ProgressReporter):
        def report(self, trials, done, *sys_info):
            print(len(trials), done)

    sweep(verbose=2, progress_reporter=Own())
    assert capsys.readouterr() == ("10 True\n", "")


def test_a_terminal_gets_a_live_table(tmp_path):
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "120"}
    screen = pexpect.spawn(sys.executable, ["-c", PROGRAM], cwd=tmp_path, env=environment, encoding="utf-8").read()
    assert "\x1b[2K" in screen and "RUNNING" in screen and "<i>[red]" in screen
    assert "2 terminated of 2. Best loss: 1" in screen


def test_a_notebook_gets_one_table_that_is_updated(tmp_path):
    manager, client = start_kernel(tmp_path)
    messages = []
    try:
        client.execute_interactive(PROGRAM + "grid", output_hook=messages.append, timeout=60)
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
    shown = [(each["msg_type"], each["content"]["data"]) for each in messages if "data" in each["content"]]
    assert [kind for kind, _ in shown if kind != "update_display_data"] == ["display_data", "execute_result"]
    for _, data in shown[-2:]:
        assert "<td>TERMINATED</td><td>3</td><td>&lt;i&gt;[red]</td>" in data["text/html"]


def start_kernel(folder):
    manager = KernelManager(transport="ipc", ip=str(folder / "kernel"))
    manager.start_kernel(cwd=folder)
    client = manager.client()
    client.start_channels()
    client.wait_for_ready(60)
    return manager, client


def report(*arguments):
    return CliRunner().invoke(command, ["report", *map(str, arguments)])


def test_the_report_prints_the_best_trials(sweep, folder, tmp_path):
    sweep()
    lines = report(folder, "--top", 3).output.splitlines()
    assert lines[0] == "The 3 of 10 trials with the lowest loss:" and lines[-1] == f"Wrote {folder}/report.html"
    assert [line.split()[2] for line in lines[2:5]] == ["3", "3", "6"] and "\x1b" not in "".join(lines)
    assert report(folder, "--mode", "max", "-o", tmp_path / "other.html").output.splitlines()[2].split()[2] == "30"
    assert "<img src=x" not in (tmp_path / "other.html").read_text()


def test_the_report_explains_what_it_cannot_do(sweep, folder, tmp_path):
    sweep(metric=None, mode=None)
    for arguments, message in [
        ([folder], r"--metric and --mode. The metrics are: .*loss"),
        ([folder, "--metric", "los", "--mode", "min"], r"No trial reported 'los'.*'loss'"),
        ([folder, "--metric", "loss", "--mode", "min", "-o", tmp_path / "no/page"], "Cannot write the page"),
        ([tmp_path], "one of the experiments in it: experiment"),
        ([tmp_path / "missing"], "There is no experiment.db"),
    ]:
        result = report(*arguments)
        assert result.exit_code and re.search(message, result.output), result.output


def test_the_page_draws_sorts_and_keeps_text_as_text(sweep, folder, tmp_path):
    sweep()
    report(folder)
    probe = """<script>
        const all = selector => [...document.querySelectorAll(selector)];
        const column = () => all("tbody td:nth-child(4)").map(cell => cell.textContent).join(" ");
        const click = () => (all("th button")[3].click(), column());
        document.body.textContent = JSON.stringify({
            orders: [column(), click(), click()],
            charts: all(".js-plotly-plot").map(chart => chart.querySelectorAll(".point").length > 0),
            titles: all(".xtitle").map(title => title.textContent),
            markup: all("img, b").length,
            requests: performance.getEntriesByType("resource").length,
        }).replaceAll("<", "(").replaceAll(">", ")");
    </script></body>"""
    before, _, after = (folder / "report.html").read_text().rpartition("</body>")
    (page := tmp_path / "probe.html").write_text(before + probe + after)
    dom = in_browser(page.as_uri(), tmp_path)
    seen = json.loads(re.search(r"<body>(.*?)\s*</body>", dom, re.DOTALL)[1])
    rising = "1 1 2 2 3 3 10 10"
    by_rank = "1 1 2 2 10 10 nan 3 nan 3"  # those with 3 failed
    assert seen.pop("orders") == [by_rank, f"{rising} nan nan", " ".join([*rising.split()[::-1], "nan nan"])]
    assert seen.pop("titles")[-1].startswith("(/script)(img src=x")
    assert seen == {"charts": [True] * 4, "markup": 0, "requests": 0}
