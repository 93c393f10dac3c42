"""The commands, the page, the examples and the benchmark, as a user runs them."""

import html
import json
import re
import signal
import subprocess
import sys

import httpx
import openpyxl
import pandas as pd
import pytest
from click.testing import CliRunner

from fleet.shops import Troubled, sales
from optional import in_browser
from skate.fleet._cli import fleet as commands
from support import output_of


def run(*arguments, code=0):
    result = CliRunner().invoke(commands, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result.output


def test_the_commands(cluster, folder, tmp_path):
    sales().to_csv(table := tmp_path / "sales.csv", index=False)
    options = "--id shop --time day --target units --model naive,seasonal_naive --model ridge --season 7 --horizon 14"
    assert re.search(
        r"3 series in .*: 3 fitted. Published version 1", run("fit", table, *options.split(), "--out", folder)
    )
    assert "3 unchanged. Version 1 is up to date" in run("fit", table, "--out", folder)
    assert re.search(r"Series +3: 3 fitted.*times that of seasonal_naive.*Worst", run("status", folder), re.DOTALL)
    run("predict", folder, "--out", tmp_path / "f.parquet")
    assert pd.read_parquet(tmp_path / "f.parquet").shape == (42, 6)
    assert run("predict", folder, "--horizon", 1).startswith("shop,day,forecast,lower,upper,model\n000,2024-02-05,")
    assert "True" in run("versions", folder) and "Deleted 0" in run("prune", folder)
    assert "no version before 1" in run("rollback", folder, code=1)
    assert "no column 'unique_id'" in run("fit", table, "--out", folder, "--no-remember", code=1)
    assert "no file or folder" in run("fit", tmp_path / "nothing.csv", "--out", folder, code=1)

    line = [sys.executable, "-m", "skate", "fleet", "serve", folder, "--port=0"]
    with subprocess.Popen(line, stdout=subprocess.PIPE, text=True) as server:
        try:
            url = re.fullmatch(r"Serving at (http://127.0.0.1:\S+)ID\n", server.stdout.readline())[1]
            assert len(httpx.get(f"{url}002").json()["forecast"]) == 14
        finally:
            server.send_signal(signal.SIGTERM)
    assert server.returncode == 0


def test_ids_stay_text_in_files_for_people(cluster, fit, folder, tmp_path):
    table = sales().replace({"shop": {"001": "=1+1", "002": "-5"}})
    fit(table.assign(day=table["day"].dt.tz_localize("Asia/Tokyo")), horizon=1)
    for name in ("f.csv", "f.xlsx"):
        run("predict", folder, "--out", tmp_path / name)
    assert pd.read_csv(tmp_path / "f.csv", dtype=str)["shop"].tolist() == ["-5", "000", "'=1+1"]
    assert run("predict", folder) == (tmp_path / "f.csv").read_text()
    _, *rows = openpyxl.load_workbook(tmp_path / "f.xlsx").active.iter_rows()
    assert [(row[0].value, row[0].data_type) for row in rows] == [("-5", "s"), ("000", "s"), ("=1+1", "s")]
    assert str(rows[0][1].value).startswith("2024-02-05") and rows[0][2].data_type == "n"


def test_the_page_plots_the_worst_and_keeps_ids_as_text(cluster, fit, folder, tmp_path):
    hostile = "</script><img src=x onerror=document.write(1)>\x1b[2J"
    fit(sales(4).replace({"shop": {"001": hostile}}), models=Troubled(raises=1), season=7)
    page = tmp_path / "status.html"
    assert "\x1b" not in run("status", folder, "--html", page)
    data = json.loads(re.search(r'id="data"[^>]*>(.*?)</script>', page.read_text())[1])
    assert (len(data["worst"]), len(data["failures"][0]["times"])) == (3, 38)
    shown = in_browser(page.as_uri(), tmp_path)
    assert f">{html.escape(hostile)}</h3>" in shown and shown.count('<div class="js-plotly-plot"') == 4


@pytest.mark.timeout(300)
def test_the_demo_beats_the_baseline_and_ends_with_an_http_forecast():
    output = output_of("examples/fleet_m3.py")
    assert re.search(r"All 3,003 +1[23]\.\d+ +15\.\d+.*GET http://127.0.0.1.*\"forecast\":\[\d", output, re.DOTALL), (
        output
    )


@pytest.mark.torch
def test_the_torch_example():
    assert re.search(r"12 fitted.*12 series better", output_of("examples/fleet_torch.py"), re.DOTALL)


@pytest.mark.parametrize(("group", "last"), [("speed", "n_jobs"), ("scale", "200"), ("http", "p99")])
def test_the_benchmark_runs_when_scaled_down(group, last):
    assert last in output_of("benchmarks/fleet.py", group, "--series=20", "--rounds=1")
