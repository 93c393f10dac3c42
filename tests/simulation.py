"""A node's deciding core with stand-ins for its processes, so that a test chooses the order of events."""

from collections import deque
from itertools import count

from skate._node.clients import Client, Job, Worker
from skate._node.core import Core
from skate._node.resources import Pool
from skate._wire import ids
from skate._wire import messages as m
from skate._wire.launch import JobConfig


class Outbox(deque):
    put = deque.append


class Channel(Outbox):
    def __init__(self):
        self.tickets, self.issued = deque(), count(1)

    def issue_ticket(self):
        self.tickets.append(next(self.issued))
        return self.tickets[-1]

    def revoke_tickets(self):
        revoked = len(self.tickets)
        self.tickets.clear()
        return revoked


class Process(Worker):
    """`current` is what it runs. `unread` is what it has sent and the node has yet to read."""

    def __init__(self, id, flavor):
        super().__init__(id, flavor, Outbox(), Channel())
        self.current = None
        self.unread = deque([m.Hello()])
        self.was_retired = False

    def claim(self):
        while self.channel and self.current is None:
            message = self.channel.popleft()
            if isinstance(message, m.Run) and message.ticket in self.channel.tickets:
                assert self.channel.tickets.popleft() == message.ticket
                self.current = message
        return self.current

    def finish(self, seconds=0.0, failure=None, retry=False):
        self.unread.append(m.Done(self.current.id, [] if failure else [b"result"], seconds, failure, retry))
        self.current = None


class Simulation:
    def __init__(self, cpus=2, gpus=0):
        self.warnings, self.processes = [], []
        self.mint = ids.minter(b"simulation")
        total = {name: amount * m.UNITS for name, amount in {"CPU": cpus, "GPU": gpus}.items() if amount}
        self.pool = Pool(total, {str(gpu): m.UNITS for gpu in range(gpus)})
        self.core = Core.private("node", self.pool, self, lambda job, failure: None)
        self.driver = Client(b"driver", Job("job", JobConfig("space", [], "/", True), self.warnings.append), Outbox())

    def start(self, flavor):
        self.processes.append(Process(self.mint(), flavor))
        return self.processes[-1]

    def retire(self, worker):
        worker.is_ending = worker.was_retired = True

    def kill(self, worker):
        worker.is_ending = True

    def send(self, message, client=None):
        self.core.handlers[type(message)](client or self.driver, message)

    def put(self, value=b"value"):
        self.send(m.Put(id := self.mint(), value))
        return id

    def define(self, resources, placement=None, **work):
        return self.define_with(m.Needs(amounts(resources), placement=placement), **work)

    def define_with(self, needs, **work):
        self.send(m.Define(id := self.mint(), self.put(), m.Work("f", **work), needs))
        return id

    def submit(self, definition, inputs=(), client=None, parent=None):
        self.send(m.Submit(id := self.mint(), definition, b"args", list(inputs), parent), client)
        return id

    def create_actor(self, resources, max_restarts=0, inputs=()):
        spec = m.ActorSpec(
            "A", self.put(), m.Needs(amounts(resources)), "serial", {"": 1}, max_restarts, False, None, "", b""
        )
        self.send(m.CreateActor(id := self.mint(), spec, b"args", list(inputs), None))
        return id

    def call(self, actor, inputs=(), **work):
        self.send(m.Call(id := self.mint(), actor, m.Work("A.f", method="f", **work), b"args", list(inputs), None))
        return id

    def read(self, process):
        while process.unread:
            self.send(process.unread.popleft(), process)

    def exit(self, process):
        process.is_ending = True
        self.read(process)
        self.processes.remove(process)
        self.core.on_worker_exit(process, "was killed.", process.was_retired)

    def tick(self, seconds=0.11):
        self.core.now += seconds
        self.core.tick()
        self.core.settle()

    def payload(self, id):
        return self.core.objects.entries[id].payload


def amounts(resources):
    return tuple(sorted((name, round(amount * m.UNITS)) for name, amount in resources.items()))
