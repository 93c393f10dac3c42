"""When a proxy stays awake, on a simulated loop."""

import pytest

from skate.serve._proxy import polling
from skate.serve._proxy.polling import CLOSE_S, POLL_S, Poller

TURN_S = 1e-6


class Loop:
    def __init__(self):
        self.now, self.awake_s, self.ready = 1.0, 0, []
        self.poller = Poller(self.ready.append, lambda: self.now)

    def run(self, seconds):
        end = self.now + seconds
        while self.ready and self.now < end:
            assert len(self.ready) == 1
            self.now, self.awake_s = self.now + TURN_S, self.awake_s + TURN_S
            self.ready.pop()()
        self.now = end

    def serve(self, answer_s, pause_s=0, clients=1):
        for number in range(10):
            self.poller.on_sent(b"%d" % number)
            self.run(answer_s)
            self.poller.on_answered(b"%d" % (number + 1 - clients))
            self.run(pause_s)


@pytest.fixture
def loop(monkeypatch):
    monkeypatch.setattr(polling, "has_a_second_core", lambda: True)
    return Loop()


def test_it_stays_awake_through_quick_requests_and_then_sleeps(loop):
    loop.serve(answer_s=POLL_S / 3)
    loop.run(1)
    assert loop.awake_s == pytest.approx(8 * POLL_S / 3 + POLL_S, rel=0.05)
    assert not loop.ready


@pytest.mark.parametrize(
    "traffic",
    [{"answer_s": 2 * CLOSE_S}, {"answer_s": TURN_S, "pause_s": 2 * CLOSE_S}, {"answer_s": TURN_S, "clients": 2}],
    ids=["slow handler", "slow client", "overlapping requests"],
)
def test_other_traffic_costs_no_polling(loop, traffic):
    loop.serve(**traffic)
    assert loop.awake_s == 0


def test_a_single_core_is_left_to_the_replica(monkeypatch):
    monkeypatch.setattr(polling, "has_a_second_core", lambda: False)
    (loop := Loop()).serve(answer_s=POLL_S / 3)
    assert loop.awake_s == 0
