"""Programs work on machines that share no disk, no loopback and no process table."""

import os
import socket
import time

import pytest

import skate
from network.work import Log, call, digest, living, noise, on

NAMES = ["head", "left", "right"]


def use_every_machine(address):
    skate.init(address)
    assert living() == NAMES
    assert skate.get([call.options(**on(name)).remote(socket.gethostname) for name in NAMES]) == NAMES

    log = Log.options(**on("right")).remote()
    assert skate.get([log.add.remote(number) for number in range(500)]) == list(range(1, 501))
    assert skate.get(call.options(**on("left")).remote(lambda: skate.get(log.add.remote("left")))) == 501

    made, put = call.options(**on("left")).remote(noise, 1), skate.put(noise(2))
    assert skate.get(call.options(**on("right")).remote(digest, made)) == digest(noise(1))
    assert skate.get(call.options(**on("right")).remote(digest, put)) == digest(noise(2))
    assert digest(skate.get(made)) == digest(noise(1))

    nested = call.options(**on("left")).remote(lambda: [call.options(**on("right")).remote(noise, 3)])
    assert digest(skate.get(skate.get(nested)[0])) == digest(noise(3))
    yield "done"


def test_the_machines_hide_their_files_from_each_other_and_from_the_test(machines):
    machines.left.write("note", "only here")
    assert machines.left.run("cat", "note") == "only here"
    assert machines.right.run("ls") == ""
    assert not machines.left.home.exists()


@pytest.mark.parametrize("name", ["head", "left"])
def test_a_program_on_any_node_uses_them_all_through_one_port_each(three, name):
    program = getattr(three, name).drive(use_every_machine, "auto")
    assert next(program) == "done"
    assert three.head.listening() == ["0.0.0.0:6379"]
    for machine in (three.left, three.right):
        assert [address.split(":")[0] for address in machine.listening()] == [machine.ip]
    assert three.right.ip in three.left.peers(), "nodes that can reach each other must not go through the head"


@pytest.mark.parametrize("scheme", ["", "ray://"])
def test_a_program_on_a_machine_with_no_node_only_dials_out(network, three, scheme):
    laptop = network.add("laptop")
    program = laptop.drive(use_every_machine, scheme + three.address)
    assert next(program) == "done"
    assert laptop.listening() == []
    assert list(program) == []
    assert laptop.pythons() == []


def test_code_and_files_are_shipped_to_where_they_run(network, three):
    laptop = network.add("laptop")
    laptop.write("project/recipe.py", "import pantry\ndef cook(): return open('menu.txt').read(), pantry.STOCK")
    laptop.write("project/menu.txt", "soup")
    laptop.write("project/.gitignore", "*.key")
    laptop.write("project/private.key", "stays at home")
    laptop.write("libraries/pantry/__init__.py", "STOCK = 'leeks'")

    def cook():
        import recipe

        return *recipe.cook(), os.path.exists("private.key")

    def program(address):
        skate.init(address, runtime_env={"working_dir": "project", "py_modules": ["libraries/pantry"]})
        yield skate.get([call.options(**on(name)).remote(cook) for name in NAMES])
        yield skate.get(call.options(**on("left")).remote(lambda: skate.get(call.options(**on("right")).remote(cook))))

    meal = ("soup", "leeks", False)
    assert list(laptop.drive(program, three.address)) == [[meal] * 3, meal]


def test_a_wrong_token_is_explained_within_seconds(network, three):
    stranger = network.add("stranger")
    stranger.env["SKATE_AUTH_TOKEN"] = "the-token-of-some-other-cluster"

    def program(address):
        began = time.monotonic()
        try:
            skate.init(address)
        except skate.exceptions.AuthenticationError as error:
            yield str(error), time.monotonic() - began

    message, waited_s = next(stranger.drive(program, three.address))
    assert "skate get-auth-token" in message
    assert waited_s < 10
    assert "refused this machine's token" in stranger.skate("start", f"--address={three.address}", code=1)
    assert "3 alive, 0 dead" in three.head.skate("status")


def test_nodes_that_cannot_reach_each_other_work_through_the_head(network, machines):
    network.keep_apart(machines.left, machines.right)
    machines.head.start_node("--head", "--include-dashboard=0")
    for machine in (machines.left, machines.right):
        machine.start_node(f"--address={machines.address}")
    program = machines.left.drive(use_every_machine, "auto")
    assert next(program) == "done"
    assert machines.left.peers() == machines.right.peers() == {machines.head.ip}


def test_by_default_http_is_for_the_heads_own_machine(machines):
    machines.head.start_node("--head")
    assert sorted(machines.head.listening()) == ["0.0.0.0:6379", "127.0.0.1:8265"]


def test_a_head_can_be_joined_at_an_address_other_than_the_one_it_printed(machines):
    machines.head.run("ip", "address", "add", "10.77.0.200/24", "dev", "eth0")
    machines.head.start_node("--head", "--include-dashboard=0")
    machines.left.start_node("--address=10.77.0.200:6379")
    machines.right.start_node(f"--address={machines.address}")
    assert next(machines.left.drive(use_every_machine, "10.77.0.200:6379")) == "done"
