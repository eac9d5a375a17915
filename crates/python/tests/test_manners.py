"""What a library owes the interpreter: the GIL, Ctrl-C, and an exit."""

import os
import signal
import subprocess
from contextlib import contextmanager

import pytest
from pair import PATIENCE, free_address, python

# A request that nobody will finish, with deadlines far beyond a test's patience.
STUCK = """
import asyncio, os, signal, threading, time
signal.signal(signal.SIGINT, signal.default_int_handler)
slow = {key: 600_000 for key in ("lease_ms", "peer_timeout_ms", "group_timeout_ms", "status_wait_ms")}
context, generation = Rank(**slow), Rank(**slow)
tx = context.transceiver.send(context.new_params(), context.prefill(4))
rx = generation.transceiver.receive(tx.params, generation.cache.allocate(4))
tx.ready().wait()
unclaimed = context.transceiver.send(context.new_params(), context.prefill(4))
face, request = disagg.KvCacheTransceiver(generation.transceiver), disagg.Request.generation(unclaimed.params)
"""

# The other thread can speak only while the main one has let go of the GIL of its own accord.
INTERRUPT = """
def speak():
    main = threading.main_thread().ident
    while sys._current_frames()[main].f_code.co_name in ("<module>", "start", "wait"):
        time.sleep(0.001)
    print("waiting")

def block():
    {call}

sys.setswitchinterval(1000)
threading.Thread(target=speak).start()
try:
    block()
except KeyboardInterrupt:
    print("interrupted", rx.status().error)
"""

JOINED = """
import socket
address = free_address()
other = threading.Thread(target=lambda: globals().update(idle=disagg.TcpGroup(address, 1, 2)))
other.start()
group = disagg.TcpGroup(address, 0, 2)
other.join()
"""

# Unless a loop has a handler of its own, asyncio misses a signal that comes just as it goes to sleep.
LOOP = """
loop = asyncio.new_event_loop()
loop.add_signal_handler(signal.SIGUSR1, print)
"""

# The parent's requests must outlive the child's exit.
FORK = """
face.request_and_receive_async(request, generation.cache.allocate(4))
os.waitpid(os.fork() or sys.exit(), 0)
for session in tx, unclaimed:
    session.send()
    session.finish().wait()
"""

TORCH = """
import torch.distributed as dist
from disagg.torch import TorchGroup
dist.init_process_group("gloo", init_method=f"tcp://{sys.argv[1]}", rank=int(sys.argv[2]), world_size=2)
"""


@contextmanager
def running(code, *arguments):
    with python(code, *arguments, stderr=subprocess.PIPE) as child:
        try:
            yield child
        finally:
            child.kill()


@pytest.mark.parametrize(
    "call",
    [
        "rx.wait()",
        "tx.wait()",
        "rx.released().wait()",
        "unclaimed.ready().wait()",
        "context.transceiver.drain().wait()",
        "face.request_and_receive_sync(request, generation.cache.allocate(4))",
        "face.request_and_receive_async(request, generation.cache.allocate(4)); face.check_gen_transfer_status()",
        "disagg.TcpGroup(address, 1, 2, disagg.Settings(**slow))",
        "group.all_gather(b'', 600)",
        "Rank(group=group, **slow)",
        "loop.run_until_complete(rx)",
    ],
)
def test_a_wait_releases_the_gil_and_answers_ctrl_c(call):
    with running(STUCK + JOINED + LOOP + INTERRUPT.format(call=call)) as child:
        assert child.stdout.readline() == "waiting\n"
        child.send_signal(signal.SIGINT)
        assert child.communicate(timeout=PATIENCE)[0] == "interrupted None\n"
        assert child.returncode == 0


def test_so_does_a_torch_group_and_the_process_can_exit_while_the_other_rank_stays_away(need):
    need("torch")
    address, code = free_address(), STUCK + TORCH + INTERRUPT.format(call="Rank(group=TorchGroup(), **slow)")
    with running(code, address, 0) as child, running(TORCH + "input()", address, 1):
        assert child.stdout.readline() == "waiting\n"
        child.send_signal(signal.SIGINT)
        assert child.communicate(timeout=PATIENCE)[0] == "interrupted None\n"
        assert child.returncode == 0


def test_a_signal_handler_can_shut_down_the_call_that_it_interrupts():
    code = "signal.signal(signal.SIGTERM, lambda *_: face.shutdown())\n" + INTERRUPT.format(
        call="face.request_and_receive_async(request, generation.cache.allocate(4)); "
        "print(face.check_gen_transfer_status().failed == [request.id])"
    )
    with running(STUCK + code) as child:
        assert child.stdout.readline() == "waiting\n"
        child.terminate()
        assert child.communicate(timeout=PATIENCE)[0] == "True\n"


TWO_FACES = """
import threading
from concurrent.futures import ThreadPoolExecutor

class Group:
    size, entered = 2, threading.Event()

    def __init__(self, index):
        self.rank, self.group = index, disagg.TcpGroup(address, index, 2)

    def all_gather(self, value, timeout):
        self.entered.set()
        return self.group.all_gather(value, timeout)

address, threads = free_address(), ThreadPoolExecutor(2)
start = lambda index: Rank(holding=disagg.Holding.of(MODEL, "tp2", index), group=Group(index), group_timeout_ms=2000)
rank, absent = threads.map(start, range(2))
one, other = (disagg.KvCacheTransceiver(rank.transceiver) for _ in range(2))
request, pages = disagg.Request.context(rank.new_params(), 4), rank.prefill(4)
Group.entered.clear()
threads.submit(one.check_gen_transfer_status, 0)
Group.entered.wait()
"""


@pytest.mark.parametrize("call", ["other.respond_and_send_async(request, pages)", "other.cancel_request(request)"])
def test_a_call_that_waits_for_the_group_leaves_the_gil_to_the_thread_that_is_in_it(call):
    with running(TWO_FACES + call) as child:
        errors = child.communicate(timeout=PATIENCE)[1]
        assert child.returncode == 0, errors


@pytest.mark.parametrize(
    "ending",
    [
        "pass",
        "threading.Thread(target=rx.wait, daemon=True).start()",
        "threading.Thread(target=lambda: asyncio.run(asyncio.wait_for(rx, None)), daemon=True).start()",
        "threading.Thread(target=disagg.TcpGroup, args=(free_address(), 0, 2), daemon=True).start(); time.sleep(0.1)",
        FORK,
        "loop = asyncio.new_event_loop(); task = asyncio.ensure_future(rx, loop=loop); loop.run_until_complete(asyncio.sleep(0))",
    ],
)
def test_exit_does_not_hang_or_crash(ending):
    with running(STUCK + ending) as child:
        errors = child.communicate(timeout=PATIENCE)[1]
        assert child.returncode == 0 and "panic" not in errors and "Fatal" not in errors, errors


SENDER = """
context = Rank()
tx = context.transceiver.send(context.new_params(), context.prefill(4))
print(tx.params.to_json())
input()
"""

RECEIVER = """
import signal
signal.signal(signal.SIGINT, signal.default_int_handler)
generation = Rank(shutdown_timeout_ms=sys.argv[2], peer_timeout_ms=600_000)
params = disagg.RequestParams.from_json(sys.argv[1])
generation.transceiver.connect(params).wait()
rx = generation.transceiver.receive(params, generation.cache.allocate(4))
print("granted")
input()
"""


@pytest.mark.parametrize("patient", [False, True])
def test_a_frozen_peer_holds_up_an_exit_only_until_the_deadline_or_ctrl_c(patient):
    with (
        running(SENDER) as sender,
        running(RECEIVER, sender.stdout.readline(), 600_000 if patient else 100) as receiver,
    ):
        assert receiver.stdout.readline() == "granted\n"
        sender.send_signal(signal.SIGSTOP)
        os.waitpid(sender.pid, os.WUNTRACED)
        if patient:
            with pytest.raises(subprocess.TimeoutExpired):
                receiver.communicate("\n", 1)
            receiver.send_signal(signal.SIGINT)
        assert "1 pages stay allocated" in receiver.communicate(None if patient else "\n", PATIENCE)[1]
