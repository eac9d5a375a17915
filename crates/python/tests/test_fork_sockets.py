"""A forked child has none of the ranks' sockets."""

import pytest
from pair import PATIENCE, free_address, python

PROGRAM = """
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

def sockets():
    found = set()
    for entry in Path("/proc/self/fd").iterdir():
        with suppress(OSError), socket.socket(fileno=os.dup(int(entry.name))) as each:
            # A runtime's own pair of sockets has no name at either end, and leads nowhere else.
            if each.getsockname() or each.getpeername():
                found.add(int(entry.name))
    return found

def move():
    tx = context.transceiver.send(context.new_params(), context.prefill(9))
    tx.send()
    tx.finish()
    received = generation.transceiver.receive(tx.params, generation.cache.allocate(9)).wait(PATIENCE)
    assert not generation.wrong_tokens(received.pages)

engines = socket.create_server(("127.0.0.1", 0))
before = sockets()
context, generation = Rank(transports=[sys.argv[1]]), Rank()
with ThreadPoolExecutor() as pool:
    groups = list(pool.map(lambda rank: disagg.TcpGroup(sys.argv[2], rank, 2), range(2)))
move()
assert len(sockets() - before) >= 8

child = os.fork()
if not child:
    print(sockets() == before)
    os._exit(0)
os.waitpid(child, 0)

move()
with ThreadPoolExecutor() as pool:
    print(*pool.map(lambda group: group.all_gather(b"x", PATIENCE) == [b"x", b"x"], groups))
"""


@pytest.mark.parametrize("transport", ["tcp", "local"])
def test_a_child_keeps_only_the_engines_own_sockets_and_the_parent_carries_on(transport):
    with python(PROGRAM, transport, free_address()) as process:
        assert process.communicate(timeout=PATIENCE)[0].split() == ["True"] * 3
