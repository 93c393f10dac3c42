import re

from probes import running_script
from support import run_script


def prefixed(text):
    """Each line of a worker's, as its name and what it printed."""
    return re.findall(r"^\((\S+) pid=\d+\) (.*)$", text, re.MULTILINE)


def test_prints_arrive_on_their_stream_with_name_and_pid(tmp_path):
    source = """
        import os, sys, skate

        @skate.remote
        def talk():
            print("to stdout")
            print("to stderr", file=sys.stderr)
            return os.getpid()

        print(skate.get(talk.remote()), file=open("pid", "w"), end="", flush=True)
    """
    result = run_script(tmp_path, source)
    prefix = f"(talk pid={(tmp_path / 'pid').read_text()})"
    assert (result.stdout, result.stderr) == (f"{prefix} to stdout\n", f"{prefix} to stderr\n")


def test_prefix_follows_what_the_worker_is_running(tmp_path):
    source = """
        import skate
        skate.init(num_cpus=1)

        @skate.remote
        def first(): print("first")

        @skate.remote
        def second(): print("second")

        @skate.remote
        class Speaker:
            def say(self): print("Speaker")

        refs = [task.remote() for _ in range(50) for task in (first, second, first.options(name="named"))]
        skate.get([*refs, Speaker.remote().say.remote()])
    """
    lines = prefixed(run_script(tmp_path, source).stdout)
    assert len(lines) == 151
    assert set(lines) == {("first", "first"), ("second", "second"), ("named", "first"), ("Speaker", "Speaker")}


def test_every_line_is_whole_in_order_and_out_before_the_driver_exits(tmp_path):
    source = """
        import sys, skate
        skate.init(num_cpus=4)

        @skate.remote
        def chatter(letter):
            for number in range(3000):
                print(letter, end=" ", flush=True)
                print(number, "é" * 30)

        skate.get([chatter.remote(letter) for letter in "abcd"])
    """
    lines = [line for _, line in prefixed(run_script(tmp_path, source).stdout)]
    assert len(lines) == 12_000
    for letter in "abcd":
        assert [line for line in lines if line[0] == letter] == [f"{letter} {n} {'é' * 30}" for n in range(3000)]


def test_native_output_bad_bytes_and_last_words_arrive(tmp_path):
    source = """
        import os, subprocess, skate

        @skate.remote(max_retries=0)
        def messy():
            os.write(1, b"native \\xff\\n")
            subprocess.run(["echo", "from a child"])
            print("last words")
            os._exit(1)

        @skate.remote
        def unfinished():
            print("no newline", end="")

        skate.wait([messy.remote(), unfinished.remote()], num_returns=2)
    """
    lines = [line for _, line in prefixed(run_script(tmp_path, source).stdout)]
    assert {"from a child", "last words", "no newline"} < set(lines)
    assert any(line.startswith("native ") for line in lines)


def test_output_arrives_while_the_task_runs(tmp_path):
    source = """
        import time, skate
        skate.get(skate.remote(lambda: (print("early"), time.sleep(1000))).remote())
    """
    with running_script(tmp_path, source) as process:
        assert process.stdout.readline().endswith(") early\n")


def test_log_to_driver_false_keeps_output_in_the_log_file(tmp_path):
    source = """
        import skate
        skate.init(log_to_driver=False, _temp_dir=".")
        skate.get(skate.remote(lambda: print("quiet words")).remote())
    """
    result = run_script(tmp_path, source)
    assert result.stdout == result.stderr == ""
    (log,) = tmp_path.glob("skate-*/session-*/logs/job-*.log")
    assert "quiet words" in log.read_text()
