"""Ctrl-C and cancel take effect at once, and break nothing."""

import os
import signal
import time

import pytest

import skate
from probes import call, running_script
from skate.exceptions import TaskCancelledError
from support import run_script


@pytest.mark.parametrize("blocking", ["skate.get(ref)", "skate.wait([ref])", "next(skate.as_completed([ref]))"])
def test_ctrl_c_returns_and_leaves_tasks_and_actors_running(tmp_path, blocking):
    source = f"""
        import os, signal, threading, time, skate
        signal.signal(signal.SIGINT, signal.default_int_handler)

        @skate.remote(max_retries=0)
        def patient():
            while not os.path.exists("release"):
                time.sleep(0.01)
            return "finished"

        @skate.remote
        class Witness:
            def pid(self):
                return os.getpid()

        witness, ref = Witness.remote(), patient.remote()
        pid = skate.get(witness.pid.remote())
        try:
            threading.Timer(0.2, print, ["waiting"]).start()
            {blocking}
        except KeyboardInterrupt:
            print("interrupted")
        open("release", "w").close()
        print(skate.get(ref), skate.get(witness.pid.remote()) == pid)
    """
    with running_script(tmp_path, source) as driver:
        assert driver.stdout.readline() == "waiting\n"
        os.killpg(driver.pid, signal.SIGINT)  # as a terminal does
        assert driver.communicate(timeout=10)[0] == "interrupted\nfinished True\n"
        assert driver.returncode == 0


def test_interrupts_at_any_moment_lose_no_reply_and_garble_no_message(tmp_path):
    source = """
        import random, signal, skate
        skate.init(num_cpus=2)
        echo = skate.remote(lambda value: value)
        skate.get([echo.remote(bytes(100_000)), echo.remote(0)])
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        rng = random.Random(0)
        for _ in range(300):
            sent = []
            try:
                signal.setitimer(signal.ITIMER_REAL, rng.uniform(0.0001, 0.005))
                # Python drops an interrupt that lands in a finalizer, so this loop must end by itself too.
                for _ in range(200):
                    value = rng.randbytes(rng.choice([10, 30_000, 100_000]))
                    sent.append((echo.remote(value), value))
                    assert skate.get(sent[-1][0]) == value
                signal.setitimer(signal.ITIMER_REAL, 0)
            except KeyboardInterrupt:
                pass
            assert all(skate.get(ref, timeout=20) == value for ref, value in sent)
        print(skate.get(echo.remote("still works"), timeout=20))
    """
    assert run_script(tmp_path, source).stdout == "still works\n"


@pytest.mark.conformance
def test_cancel_interrupts_a_sleeping_task(start, journal):
    def sleeper():
        journal.write(os.getpid())
        time.sleep(1000)

    start(num_cpus=1)
    ref = call.remote(sleeper)
    journal.wait_for(1)
    skate.cancel(ref)
    with pytest.raises(TaskCancelledError):
        skate.get(ref, timeout=10)
    assert skate.get(call.remote(abs, -1), timeout=10) == 1
    assert len(journal.read()) == 1
