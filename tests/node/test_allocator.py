from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import Bundle, RuleBasedStateMachine, consumes, invariant, multiple, precondition, rule

from skate._node.allocator import Allocator

CAPACITY, EXTENT = 100, 300


class Spans(RuleBasedStateMachine):
    spans = Bundle("spans")

    def __init__(self):
        super().__init__()
        self.allocator = Allocator(CAPACITY, EXTENT)
        self.live, self.cooling = set(), []
        self.written = set()

    @rule(target=spans, size=st.integers(1, 60))
    def allocate(self, size):
        free = self.allocator.warm.spans() + self.allocator.cold.spans()
        has_room = self.allocator.used + size <= CAPACITY and any(length >= size for _, length in free)
        has_warm_room = any(length >= size for _, length in self.allocator.warm.spans())
        found = self.allocator.allocate(size)
        assert (found is not None) == has_room
        if found is None:
            return multiple()
        offset, is_warm = found
        assert is_warm == has_warm_room
        assert not is_warm or self.written.issuperset(range(offset, offset + size))
        self.written.update(range(offset, offset + size))
        self.live.add((offset, size))
        return offset, size

    @rule(span=consumes(spans))
    def free(self, span):
        self.live.remove(span)
        self.allocator.free(*span)

    @precondition(lambda self: not self.cooling)
    @rule()
    def start_cooling(self):
        self.cooling = self.allocator.start_cooling()
        self.written -= {place for offset, size in self.cooling for place in range(offset, offset + size)}

    @rule()
    def finish_cooling(self):
        self.allocator.cooled(self.cooling)
        self.cooling = []

    @invariant()
    def every_byte_is_in_exactly_one_span(self):
        end = 0
        for offset, size in sorted(
            [*self.live, *self.cooling, *self.allocator.warm.spans(), *self.allocator.cold.spans()]
        ):
            assert offset == end
            end += size
        assert end == EXTENT
        assert self.allocator.used == sum(size for _, size in self.live) <= CAPACITY

    def teardown(self):
        for span in list(self.live):
            self.free(span)
        self.finish_cooling()
        self.allocator.cooled(self.allocator.start_cooling())
        assert self.allocator.cold.spans() == [(0, EXTENT)]


TestSpans = Spans.TestCase
TestSpans.settings = settings(max_examples=60, stateful_step_count=50)
