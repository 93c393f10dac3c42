import logging
from pathlib import Path

import skate
from probes import Counter, call
from support import run_script, until


def log_at_every_level(name="app"):
    for level in ("DEBUG", "INFO", "WARNING", "ERROR"):
        logging.getLogger(name).log(getattr(logging, level), "at %s", level)


def levels_received(caplog, name="app"):
    until(lambda: (name, logging.ERROR, "at ERROR") in [(r.name, r.levelno, r.message[-8:]) for r in caplog.records])
    return [record.levelname for record in caplog.records if record.name == name]


def test_records_arrive_at_the_drivers_level(start, caplog):
    caplog.set_level(logging.INFO)
    start()
    skate.get(call.remote(log_at_every_level))
    assert levels_received(caplog) == ["INFO", "WARNING", "ERROR"]


def test_each_logger_has_its_own_level_even_if_set_after_init(cluster, caplog):
    counter = Counter.remote()
    skate.get(counter.pid.remote())
    caplog.set_level(logging.ERROR, "quiet")
    caplog.set_level(logging.DEBUG, "loud")

    def arrives_in_full():
        caplog.clear()
        skate.get([counter.call.remote(log_at_every_level, name) for name in ("quiet.part", "loud.part")])
        return len(levels_received(caplog, "loud.part")) == 4

    until(arrives_in_full)
    assert levels_received(caplog, "quiet.part") == ["ERROR"]


def test_logged_exception_keeps_its_traceback(cluster, caplog):
    def careless():
        try:
            return {}["missing"]
        except KeyError:
            logging.getLogger("app").exception("lookup failed for %s", object())

    skate.get(call.remote(careless))
    until(lambda: "KeyError: 'missing'" in caplog.text)
    assert "lookup failed for <object" in caplog.text
    assert "in careless" in caplog.text


def test_drivers_format_is_used_and_each_record_is_shown_once(tmp_path):
    source = """
        import logging, skate
        logging.basicConfig(level=logging.INFO, format="[%(levelname)s] %(message)s")
        skate.get(skate.remote(lambda: (logging.info("shown"), logging.debug("hidden"))).remote())
    """
    (line,) = run_script(tmp_path, source).stderr.splitlines()
    assert "[INFO]" in line
    assert "pid=" in line
    assert line.endswith("shown")


def test_warnings_are_shown_when_logging_is_not_configured(tmp_path):
    source = """
        import logging, skate
        skate.get(skate.remote(lambda: logging.getLogger("app").warning("careful")).remote())
    """
    assert run_script(tmp_path, source).stderr.count("careful") == 1


def test_log_file_rotates_and_keeps_three_backups(start, monkeypatch, tmp_path):
    def chatter():
        for number in range(20_000):
            print(f"line {number} {'x' * 100}")

    monkeypatch.setenv("SKATE_LOG_ROTATION_BYTES", "200000")
    logs = Path(start(log_to_driver=False, _temp_dir=tmp_path)["session_dir"], "logs")
    skate.get(call.remote(chatter))
    skate.shutdown()
    files = list(logs.glob("job-*.log*"))
    assert len(files) == 4
    assert all(file.stat().st_size <= 400_000 for file in files)
    kept = "".join(file.read_text() for file in files)
    assert "line 19999 " in kept
    assert "line 0 " not in kept


def test_init_clears_all_but_the_ten_newest_finished_runs(start, tmp_path):
    running = Path(start(_temp_dir=tmp_path)["session_dir"])
    source = """
        import skate
        for _ in range(14):
            with skate.init(num_cpus=1, _temp_dir=".") as session:
                print(session["session_dir"])
    """
    runs = [tmp_path / line for line in run_script(tmp_path, source).stdout.splitlines()]
    assert [run.exists() for run in runs] == [False] * 3 + [True] * 11
    assert running.exists()
    assert skate.get(call.remote(abs, -1)) == 1
