"""What says nothing of its time comes after the kernels that are queued on the GPU, on any stream."""

import gc
import time

import pytest
from pair import PATIENCE

import disagg

MODEL = disagg.Model(1, [disagg.Buffer(0, "key", "fp32", 8, heads=2)])
# About half a second.
CYCLES = 1_000_000_000


class Pair:
    """Two ranks of one block each, which have met, and a stream that the default one does not wait for."""

    def __init__(self, torch):
        self.torch, self.stream = torch, torch.cuda.Stream()
        caches = [disagg.KvCacheManager(MODEL, capacity_tokens=4, block_tokens=4, device="cuda:0") for _ in range(2)]
        self.source, self.target = (torch.from_dlpack(cache.tensor(0, "key")).fill_(0) for cache in caches)
        self.sent, self.granted = (cache.allocate(4) for cache in caches)
        self.context, self.generation = map(disagg.Transceiver, caches)
        self.generation.connect(self.context.params()).wait(PATIENCE)
        self.params = self.context.params().with_id(1)
        torch.cuda._sleep(1)
        torch.cuda.synchronize()

    def fill_late(self, tensor, value):
        with self.torch.cuda.stream(self.stream):
            self.torch.cuda._sleep(CYCLES)
            tensor.fill_(value)

    def by_sessions(self, piece=None, grant=None):
        tx = self.context.send(self.params, self.sent)
        tx.send(piece)
        tx.finish()
        self.generation.receive(tx.params, grant or self.granted).wait(PATIENCE)

    def by_the_face(self):
        sender, receiver = map(disagg.KvCacheTransceiver, (self.context, self.generation))
        request = disagg.Request.context(self.params, prompt_tokens=4)
        sender.respond_and_send_async(request, self.sent)
        receiver.request_and_receive_sync(disagg.Request.generation(request.params), self.granted)


@pytest.fixture
def pair(need):
    pair = Pair(need("gpu"))
    with pair.context, pair.generation:
        yield pair
    pair.torch.cuda.synchronize()


@pytest.mark.parametrize("move", [Pair.by_sessions, Pair.by_the_face])
def test_a_slice_without_after_carries_what_the_gpu_has_yet_to_write(pair, move):
    pair.fill_late(pair.source, 7)
    move(pair)
    assert (pair.target == 7).all()


def test_a_grant_without_after_is_not_overwritten_by_what_the_gpu_has_queued(pair):
    pair.fill_late(pair.target, 7)
    pair.by_sessions(disagg.KvSlice(ready=True))
    pair.torch.cuda.synchronize()
    assert not pair.target.any()


def test_what_is_ready_does_not_wait_for_the_gpu(pair):
    pair.fill_late(pair.source, 7)
    pair.by_sessions(disagg.KvSlice(ready=True), disagg.Grant(pair.granted, ready=True))
    assert not pair.stream.query()


def test_a_transfer_without_after_spoils_no_capture_on_the_gpu(pair):
    graph = pair.torch.cuda.CUDAGraph()
    with pair.torch.cuda.graph(graph):
        pair.source.fill_(7)
        pair.by_sessions()
    graph.replay()
    assert (pair.source == 7).all()


def test_a_managers_memory_outlives_the_kernels_on_the_gpu(need):
    torch = need("gpu")
    cache = disagg.KvCacheManager(MODEL, capacity_tokens=1 << 16, device="cuda:0")
    pool = torch.from_dlpack(cache.pools()[0]).fill_(7)
    copy = pool.clone().fill_(0)
    torch.cuda._sleep(CYCLES)
    copy.copy_(pool)
    del cache, pool
    assert not torch.cuda.current_stream().query()
    assert (copy == 7).all()


def test_an_engines_tensor_is_kept_for_the_kernels_on_the_gpu_and_then_let_go(need):
    torch = need("gpu")
    gc.collect()
    tensor = torch.zeros(6, 2, 4, 8, device="cuda")
    cache = disagg.KvCache(MODEL, [disagg.BufferTensor(0, "key", tensor)])
    held = torch.cuda.memory_allocated()
    torch.cuda._sleep(CYCLES)
    del cache, tensor
    assert torch.cuda.memory_allocated() == held
    deadline = time.monotonic() + PATIENCE
    while torch.cuda.memory_allocated() == held:
        assert time.monotonic() < deadline
        time.sleep(0.01)
