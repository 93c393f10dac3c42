"""What ZeroMQ with CURVE can move between two processes over loopback TCP, when the bytes are then thrown away.

For each line of input it prints the seconds that one transfer takes at each chunk size, as a JSON list.
"""

import json
import multiprocessing
import sys
import time

import zmq

TOTAL = 256 * 2**20
CHUNKS = (2**18, 2**20, 2**22)


def send(endpoint: str, server_key: bytes) -> None:
    payload = memoryview(b"\7" * TOTAL)
    with zmq.Context() as context, context.socket(zmq.DEALER) as link:
        link.curve_publickey, link.curve_secretkey = zmq.curve_keypair()
        link.curve_serverkey = server_key
        link.connect(endpoint)
        while chunk := int(link.recv()):
            for start in range(0, TOTAL, chunk):
                link.send(payload[start : start + chunk], copy=False)


def receive_s(link: zmq.Socket, chunk: int) -> float:
    started = time.perf_counter()
    link.send(b"%d" % chunk)
    assert sum(len(link.recv(copy=False)) for _ in range(TOTAL // chunk)) == TOTAL
    return time.perf_counter() - started


def main() -> None:
    with zmq.Context() as context, context.socket(zmq.DEALER) as link:
        public, link.curve_secretkey = zmq.curve_keypair()
        link.curve_server = True
        endpoint = f"tcp://127.0.0.1:{link.bind_to_random_port('tcp://127.0.0.1')}"
        sender = multiprocessing.get_context("spawn").Process(target=send, args=(endpoint, public))
        sender.start()
        receive_s(link, CHUNKS[0])  # waits for the sender to start
        for _ in sys.stdin:
            print(json.dumps([receive_s(link, chunk) for chunk in CHUNKS]), flush=True)
        link.send(b"0")
        sender.join()


if __name__ == "__main__":
    main()
