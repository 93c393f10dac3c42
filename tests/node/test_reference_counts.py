"""Checks the object directory against plain reachability."""

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule

from simulation import Outbox, Simulation
from skate._node.clients import Client
from skate._wire import messages as m

clients = st.integers(0, 2)
picks = st.lists(st.integers(0, 1000), max_size=3)


def choose(ids, numbers):
    ids = sorted(ids)
    return [ids[number % len(ids)] for number in numbers if ids]


class References(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.sim = Simulation(cpus=2)
        self.definition = self.sim.define({"CPU": 1})
        self.permanent = set(self.sim.core.objects.entries)
        self.clients = [Client(bytes([number]), self.sim.driver.job, Outbox()) for number in range(3)]
        self.held = [set() for _ in self.clients]
        self.contents = {}
        self.needed = {}
        """What each unfinished task was given."""

    def reachable(self, roots):
        found = list(roots)
        for id in found:
            found += [inner for inner in self.contents.get(id, ()) if inner not in found]
        return set(found)

    @rule(client=clients, inside=picks)
    def put(self, client, inside):
        id, refs = self.sim.mint(), choose(self.held[client], inside)
        self.sim.send(m.Put(id, m.Parcel(b"value", refs)), self.clients[client])
        self.held[client].add(id)
        self.contents[id] = refs

    @rule(client=clients, inputs=picks, inside=picks)
    def submit(self, client, inputs, inside):
        id, inputs, refs = self.sim.mint(), choose(self.held[client], inputs), choose(self.held[client], inside)
        self.sim.send(m.Submit(id, self.definition, m.Parcel(b"args", refs), inputs, None), self.clients[client])
        self.held[client].add(id)
        self.needed[id] = inputs + refs

    @rule(returned=picks)
    def finish_a_task(self, returned):
        self.sim.tick()
        if process := next((process for process in self.sim.processes if process.claim()), None):
            id, process.current = process.current.id, None
            self.contents[id] = choose(self.reachable(self.needed.pop(id)), returned)
            process.unread.append(m.Done(id, [m.Parcel(b"result", self.contents[id])], 1.0))
            self.sim.read(process)

    @rule(client=clients, adopted=picks, dropped=picks)
    def change_holds(self, client, adopted, dropped):
        """A client may drop the very object that it found another in, in the same message."""
        held = self.held[client]
        changes = dict.fromkeys(choose(held, dropped), False)
        changes |= dict.fromkeys(choose(self.reachable(held), adopted), True)
        self.sim.send(m.Holds(changes), self.clients[client])
        self.held[client] = {id for id in held | changes.keys() if changes.get(id, True)}

    @rule(giver=clients, taker=clients, given=picks)
    def hand_over(self, giver, taker, given):
        changes = dict.fromkeys(choose(self.held[giver], given), True)
        self.sim.send(m.Holds(changes), self.clients[taker])
        self.held[taker] |= changes.keys()

    @rule(client=clients)
    def die(self, client):
        self.sim.core.objects.release_all(self.clients[client])
        self.held[client] = set()

    @invariant()
    def exactly_what_is_reachable_exists(self):
        roots = set().union(*self.held, *self.needed.values())
        assert self.sim.core.objects.entries.keys() - self.permanent == self.reachable(roots)

    def teardown(self):
        while self.needed:
            self.finish_a_task([])
        for client in range(len(self.clients)):
            self.die(client)
        assert self.sim.core.objects.entries.keys() == self.permanent


TestReferences = References.TestCase
TestReferences.settings = settings(max_examples=80, stateful_step_count=50)


def test_a_long_chain_of_values_is_freed_without_recursion():
    sim = Simulation()
    id = sim.put()
    for _ in range(20_000):
        inner, id = id, sim.put(m.Parcel(b"value", [id]))
        sim.send(m.Holds({inner: False}))
    sim.send(m.Holds({id: False}))
    assert not sim.core.objects.entries
