import pytest

import skate
from skate._wire import limits
from skate.util import kv

pytestmark = pytest.mark.conformance


def test_put_get_keys_and_delete(either):
    assert kv.get("run/b") is None
    assert all([kv.put("run/b", b"old"), kv.put("run/b", b"new"), kv.put("run/a", b""), kv.put("other", b"x")])
    assert (kv.get("run/a"), kv.get("run/b")) == (b"", b"new")
    assert kv.keys("run/") == ["run/a", "run/b"]
    assert (kv.delete("run/a"), kv.delete("run/a")) == (True, False)
    assert kv.keys() == ["other", "run/b"]


def test_one_of_several_writers_wins(either):
    claim = skate.remote(lambda number: skate.util.kv.put("leader", bytes([number]), overwrite=False))
    won = skate.get([claim.remote(number) for number in range(8)])
    assert sum(won) == 1
    assert kv.get("leader") == bytes([won.index(True)])


def test_an_entry_outlives_its_writer(either):
    @skate.remote
    class Writer:
        def write(self):
            skate.util.kv.put("note", b"kept")

    writer = Writer.remote()
    skate.get(writer.write.remote())
    skate.kill(writer)
    skate.get(skate.util.actor_death(writer))
    assert kv.get("note") == b"kept"


def test_limits_are_checked_at_the_call(either):
    assert kv.put("k" * limits.KV_KEY_CHARS, bytes(limits.KV_VALUE_BYTES))
    with pytest.raises(ValueError, match="key has 1,025 characters"):
        kv.get("k" * (limits.KV_KEY_CHARS + 1))
    with pytest.raises(ValueError, match=r"skate\.put"):
        kv.put("key", bytes(limits.KV_VALUE_BYTES + 1))
    with pytest.raises(TypeError, match="must be bytes"):
        kv.put("key", "text")
