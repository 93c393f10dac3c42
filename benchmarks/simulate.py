"""A simulation: drives the real schedulers and tables of many nodes, with no sockets or processes, on a made-up clock.

It shows how much of the head's time a cluster of that size would take. It says nothing about a real network.
"""

import argparse
import heapq
import random
import time
from collections import Counter, deque
from functools import partial
from itertools import count

import msgspec

from skate._head.head import Head
from skate._node.clients import Client, Job, Worker
from skate._node.cluster.core import ClusterCore
from skate._node.cluster.transport import BEAT_S, SILENCE_S
from skate._node.resources import Pool
from skate._wire import ids
from skate._wire import messages as m
from skate._wire.framing import encode
from skate._wire.launch import JobConfig
from skate._wire.peers import Member, Packet

LATENCY_S = 0.0005
TICK_S = 0.1
WORKER_START_S = 0.02

decode = msgspec.msgpack.Decoder(Packet).decode


class Process(Worker):
    """A worker, with its own link and channel. Each task's argument is how long it takes."""

    def __init__(self, node, flavor):
        super().__init__(node.mint(), flavor, self, self)
        self.node, self.runs, self.is_busy = node, deque(), True
        node.later(WORKER_START_S, self.report, m.Hello())

    def issue_ticket(self):
        return 1

    def revoke_tickets(self):
        revoked, self.runs = len(self.runs), deque()
        return revoked

    def put(self, message):
        if type(message) is m.Run:
            self.runs.append(message)
            self.run_next()

    def run_next(self):
        if self.runs and not self.is_busy:
            run, self.is_busy = self.runs.popleft(), True
            seconds = float(run.args)
            self.node.world.counts["runs"] += 1
            self.node.later(seconds, self.report, m.Done(run.id, [run.args], seconds))

    def report(self, message):
        if not self.is_ending:
            self.is_busy = False
            self.run_next()
            self.node.core.handlers[type(message)](self, message)


class Driver(Client):
    def __init__(self, node, durations):
        id = ids.client_id(node.id, 2)
        super().__init__(id, Job(id.hex(), JobConfig("", [], "", False), lambda text: None), self)
        self.node, self.awaited = node, {}
        node.core.jobs.add(self.job)
        mint = ids.minter(id)
        function, definition = mint(), mint()
        messages = [m.Put(function, b"f")]
        messages.append(m.Define(definition, function, m.Work("f", 1, -1), m.Needs((("CPU", m.UNITS),))))
        for seconds in durations:
            self.awaited[task := mint()] = repr(seconds).encode()
            messages.append(m.Submit(task, definition, self.awaited[task], [], None))
        for message in messages:
            node.core.handlers[type(message)](self, message)

    def put(self, ready):
        assert ready.payload == self.awaited.pop(ready.id), "a result was wrong"
        self.node.world.counts["results"] += 1


class Node:
    """It stands in for a node's launcher and site too."""

    def __init__(self, world, number, cpus):
        self.world, self.id, self.is_alive = world, number.to_bytes(ids.NODE_BYTES, "big"), True
        self.mint = ids.minter(ids.client_id(self.id, 1))
        total = {"CPU": cpus * m.UNITS} if cpus else {}
        self.member = Member(self.id, "", 1, "", total, [], 0)
        self.core = ClusterCore(self.member, Pool(total, {}), self, self, None, lambda job, failure: None)
        self.head = None
        self.later(world.random.uniform(0, TICK_S), self.tick)

    def later(self, seconds, action, *args):
        heapq.heappush(self.world.events, (self.world.now + seconds, next(self.world.order), self, action, args))

    def handle(self, action, args):
        """One turn of the node's loop."""
        world, core = self.world, self.core
        core.now = world.now
        action(*args)
        core.settle()
        for peer in list(core.peers.unsent):
            packet, receiver = peer.take_packet(), world.nodes[peer.id]
            if self.head or receiver.head:
                world.counts["head packets"] += 1
                world.counts["head messages"] += len(packet.messages)
            receiver.later(LATENCY_S, receiver.receive, self.id, encode(packet))

    def receive(self, sender, data):
        if (peer := self.core.peers.get(sender)).is_alive:
            self.core.on_packet(peer, decode(data))

    def tick(self):
        self.core.tick()
        if self.head:
            self.head.tick()
        self.later(TICK_S, self.tick)

    def start(self, flavor):
        return Process(self, flavor)

    def kill(self, worker):
        if not worker.is_ending:
            worker.is_ending = True
            self.later(0, self.core.on_worker_exit, worker, "was stopped.", True)

    retire = kill

    def open_job(self, id, config, prints_to):
        return Job(id, config, lambda text: None)

    def close_job(self, job, then):
        then()

    def set_log_levels(self, job, levels):
        pass


class World:
    def __init__(self, nodes, cpus, seed):
        self.random, self.now, self.events, self.order = random.Random(seed), 0.0, [], count()
        self.counts, self.head_seconds = Counter(), 0.0
        first = Node(self, 1, cpus=0)
        self.head = first.head = Head(first.core, derive_job=None)
        self.first, self.nodes = first, {first.id: first}
        for number in range(2, nodes + 1):
            node = Node(self, number, cpus)
            self.nodes[node.id], peers = node, node.core.peers
            peers.members[first.id] = first.member
            peers.head = peers.get(first.id)
            self.head.members.join(node.member)
        self.run_until(lambda: self.now > 3 * TICK_S)
        self.counts, self.head_seconds = Counter(), 0.0

    def run_until(self, is_done):
        while not is_done():
            self.now, _, node, action, args = heapq.heappop(self.events)
            if node is self.first:
                started = time.process_time()
                node.handle(action, args)
                self.head_seconds += time.process_time() - started
            elif node.is_alive:
                node.handle(action, args)

    def kill(self, node):
        node.is_alive = False
        self.counts["deaths"] += 1
        self.first.later(SILENCE_S, self.head.members.remove, node.id, "was killed")

    def run_tasks(self, tasks, drivers, task_s, deaths):
        """Return how long they took, on the simulated clock."""
        homes, others = list(self.nodes.values())[1 : drivers + 1], list(self.nodes.values())[drivers + 1 :]
        self.drivers, started = [], self.now
        for index, node in enumerate(homes):
            durations = [self.random.uniform(0.5, 1.5) * task_s for _ in range(index, tasks, drivers)]
            node.later(0, lambda node=node, durations=durations: self.drivers.append(Driver(node, durations)))
        ideal_s = tasks * task_s / (sum(node.member.total.get("CPU", 0) for node in self.nodes.values()) / m.UNITS)
        for node in self.random.sample(others, deaths):
            node.later(self.random.uniform(0, ideal_s), partial(self.kill, node))
        self.run_until(lambda: self.counts["results"] == tasks or self.now - started > 10 * (ideal_s + SILENCE_S))
        assert self.counts["results"] == tasks, "some tasks never finished"
        return self.now - started, ideal_s


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=1000)
    parser.add_argument("--cpus", type=int, default=8, help="on each node but the head")
    parser.add_argument("--tasks", type=int, default=1_000_000)
    parser.add_argument("--task-s", type=float, default=1.0, help="their mean duration")
    parser.add_argument("--drivers", type=int, default=20)
    parser.add_argument("--deaths", type=int, default=50)
    parser.add_argument("--frame-us", type=float, default=50, help="assumed cost to the head of one frame in or out")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()

    world = World(options.nodes, options.cpus, options.seed)
    seconds, ideal_s = world.run_tasks(options.tasks, options.drivers, options.task_s, options.deaths)
    counts, decisions = world.counts, world.head.scheduler.decisions
    frames = counts["head packets"] + 2 * options.nodes * seconds / BEAT_S
    deciding, with_frames = (
        world.head_seconds / seconds,
        (world.head_seconds + frames * options.frame_us / 1e6) / seconds,
    )
    print(f"Simulation of {options.nodes:,} nodes, {options.tasks:,} tasks and {counts['deaths']} deaths")
    print(f"Simulated time: {seconds:.1f} s, against {ideal_s:.1f} s with every CPU always busy and no deaths")
    print(f"Tasks run again: {counts['runs'] - options.tasks:,}")
    print(f"Placement decisions: {decisions:,}, or {decisions / world.head_seconds:,.0f} a second of the head's CPU")
    print(f"Head messages: {counts['head messages'] / options.tasks:.3f} a task, ", end="")
    print(f"or {counts['head messages'] / world.head_seconds:,.0f} a second of the head's CPU")
    print(f"The head is {deciding:.1%} busy deciding, and {with_frames:.1%} with frames and heartbeats")
    print(f"By proportion, it saturates at {options.nodes / with_frames:,.0f} nodes")


if __name__ == "__main__":
    main()
