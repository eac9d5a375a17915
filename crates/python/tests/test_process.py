"""What a transceiver owes its process: at the start, at a fork and at the exit."""

import subprocess

import pytest
from pair import PATIENCE, Rank, python

import disagg

PRELUDE = """
import asyncio, ctypes, gc, os, signal, threading

def transfer(context, generation):
    tx = context.transceiver.send(context.new_params(), context.prefill(8))
    tx.send()
    tx.finish()
    pages = generation.transceiver.receive(tx.params, generation.cache.allocate(8)).wait().pages
    assert not generation.wrong_tokens(pages)

def in_child(work):
    if not (child := os.fork()):
        signal.alarm(PATIENCE)
        work()
        sys.exit()
    assert os.waitpid(child, 0)[1] == 0

def refused(call):
    try:
        call()
    except disagg.InvalidError as error:
        assert "fork before the first transceiver starts" in str(error), error
    else:
        raise AssertionError("it was not refused")
"""


def run(code):
    with python(PRELUDE + code, stderr=subprocess.PIPE) as child:
        try:
            errors = child.communicate(timeout=PATIENCE)[1]
        finally:
            child.kill()
    assert child.returncode == 0 and "panic" not in errors, errors


def test_a_child_of_a_running_transceiver_is_refused_everything_and_leaves_its_parent_alone():
    run("""
context, generation = Rank(), Rank()
tx = context.transceiver.send(context.new_params(), context.prefill(8))
rx = generation.transceiver.receive(tx.params, generation.cache.allocate(8))
tx.ready().wait()
face, outcome, drained = disagg.KvCacheTransceiver(context.transceiver), rx.outcome(), Rank().transceiver.drain()
connecting = generation.transceiver.connect(context.transceiver.params())

def child():
    for call in Rank, rx.wait, tx.send, outcome.wait, drained.wait, connecting.wait, face.check_gen_transfer_status:
        refused(call)
    refused(lambda: asyncio.run(asyncio.wait_for(connecting, None)))
    for name in "context generation tx rx face outcome drained connecting".split():
        del globals()[name]
    gc.collect()

in_child(child)
tx.send()
tx.finish()
assert not generation.wrong_tokens(rx.wait().pages)
""")


def test_a_child_from_before_the_first_start_or_after_the_last_shutdown_moves_a_request():
    run("""
in_child(lambda: transfer(Rank(), Rank()))
ranks = Rank(), Rank()
transfer(*ranks)
for rank in ranks:
    rank.transceiver.shutdown()
in_child(lambda: transfer(Rank(), Rank()))
""")


@pytest.mark.parametrize("ending", ["pass", "ctypes.CDLL(None).exit(0)"])
def test_the_process_exits_while_a_daemon_thread_keeps_starting_transceivers(ending):
    run(f"""
moved = threading.Event()

def work():
    while True:
        transfer(Rank(), Rank())
        moved.set()

threading.Thread(target=work, daemon=True).start()
moved.wait()
{ending}
""")


def test_a_misspelt_variable_is_refused_without_its_value_but_those_of_a_service_are_not(monkeypatch):
    monkeypatch.setenv("DISAGG_PORT", "tcp://10.0.0.7:7400")
    monkeypatch.setenv("DISAGG_SERVICE_HOST", "10.0.0.7")
    Rank().transceiver.shutdown()
    monkeypatch.setenv("DISAGG_SECRET", "hunter2-hunter2-hunter2")
    with pytest.raises(disagg.InvalidError, match="DISAGG_SECRET is .* to DISAGG_SECRETS") as refusal:
        Rank()
    assert "hunter2" not in str(refusal.value)
