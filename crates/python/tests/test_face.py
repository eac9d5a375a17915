import json

import pytest
from pair import PATIENCE, Rank, free_address, python

import disagg


@pytest.mark.parametrize("workflow", ["context-first", "generation-first", "sync"])
def test_each_workflow_delivers_and_releases(workflow):
    context, generation = Rank(), Rank(block_tokens=6)
    sender, receiver = (disagg.KvCacheTransceiver(rank.transceiver) for rank in (context, generation))
    params, pages = sender.get_disaggregated_params().with_id(5), generation.cache.allocate(21)
    if workflow == "generation-first":
        params = params.generation_first()
    sent, wanted = disagg.Request.context(params, 21), disagg.Request.generation(params)

    if workflow == "generation-first":
        sender.prepare_context_requests([sent])
        assert sent.state == "context_wait_scheduler"
        receiver.request_and_receive_async(wanted, pages)
        while sent.state != "context_init":
            sender.prepare_context_requests([sent])
    sent.aux = disagg.Aux([42])
    sender.respond_and_send_async(sent, context.prefill(21))
    if workflow == "context-first":
        receiver.request_and_receive_async(wanted, disagg.Grant(pages))
    if workflow == "sync":
        receiver.request_and_receive_sync(wanted, pages)
    else:
        assert receiver.check_gen_transfer_status().completed == [5]

    assert (wanted.state, wanted.aux.first_tokens, wanted.path) == ("generation_trans_complete", [42], "mapped")
    assert generation.wrong_tokens(pages) == [] and receiver.check_gen_transfer_complete()
    status = sender.check_context_transfer_status()
    assert (status.completed, status.released, status.failed, status.cancelled) == ([5], [5], [], [])
    assert not sender.has_inflight_transfer(sent) and not any(sender.shutdown().values())


def test_a_cancel_is_listed_on_the_other_side():
    context, generation = Rank(), Rank()
    sender, receiver = (disagg.KvCacheTransceiver(rank.transceiver) for rank in (context, generation))
    sent = disagg.Request.context(context.new_params(), 8)
    sender.respond_and_send_async(sent, context.prefill(8))
    receiver.cancel_request(disagg.Request.generation(sent.params))
    assert sender.check_context_transfer_status().cancelled == [sent.id]
    assert isinstance(sent.error, disagg.CancelledError)


JOIN = """
kind, address, index = sys.argv[1], sys.argv[2], int(sys.argv[3])
if kind == "torch":
    import torch.distributed as dist
    from disagg.torch import TorchGroup
    dist.init_process_group("gloo", init_method=f"tcp://{address}", rank=index, world_size=2)
    group = TorchGroup()
else:
    group = disagg.TcpGroup(address, index, 2)
"""

RECEIVER = """
for sizes in [(0, 3), (5000, 1), (1016, 1017)]:
    assert group.all_gather(bytes([index]) * sizes[index], PATIENCE) == [b"\\0" * sizes[0], b"\\1" * sizes[1]]
rank = Rank(holding=disagg.Holding.of(MODEL, "tp2", index), group=group)
face, pages = disagg.KvCacheTransceiver(rank.transceiver), rank.cache.allocate(13)
good, bad = (disagg.Request.generation(disagg.RequestParams.from_json(text)) for text in sys.argv[4:])
face.request_and_receive_sync(good, pages)
try:
    face.request_and_receive_sync(bad, disagg.Pages(13, [[0, 1, 2, 9999]]) if index else rank.cache.allocate(13))
except disagg.InvalidError as error:
    print(rank.wrong_tokens(pages), "no block 9999" in str(error))
"""


@pytest.fixture(params=["tcp", "torch"])
def two_ranks(request, need):
    if request.param == "torch":
        need("torch")

    def run(code, *arguments):
        address = free_address()
        ranks = [python(JOIN + code, request.param, address, index, *arguments) for index in range(2)]
        try:
            return [rank.communicate(timeout=PATIENCE)[0].strip() for rank in ranks]
        finally:
            for rank in ranks:
                rank.kill()

    return run


def test_the_ranks_of_a_group_share_a_success_and_one_ranks_failure(two_ranks):
    context = Rank(lease_ms=PATIENCE * 1000)
    sessions = [context.transceiver.send(context.new_params(), context.prefill(13)) for _ in range(2)]
    for tx in sessions:
        tx.send()
        tx.finish()
    assert two_ranks(RECEIVER, *(json.dumps(tx.params.to_dict()) for tx in sessions)) == ["[] True"] * 2


def test_a_rank_that_stays_away_is_a_timeout_and_the_group_stays_broken(two_ranks):
    code = """
if index:
    input()
for _ in range(2):
    try:
        group.all_gather(b"", 0.2)
    except disagg.Error as error:
        print(error.kind)
"""
    assert two_ranks(code)[0].split() in (["timeout", "timeout"], ["timeout", "invalid"])


def test_an_exception_in_the_engines_group_fails_the_start():
    class Group:
        rank, size = 0, 2

        def all_gather(self, value, timeout):
            raise self.exception

    Group.exception = OSError("no route")
    with pytest.raises(disagg.PeerLostError, match="the rank group: no route"):
        Rank(group=Group())
    Group.exception = SystemExit(3)
    with pytest.raises(SystemExit):
        Rank(group=Group())
