import gc
import itertools
import pickle
import weakref

import numpy as np
import pytest
from pair import PATIENCE, python

import disagg

SIZES = {"B": 6, "H": 2, "N": 4, "D": 8}
ONE = disagg.Model(1, [disagg.Buffer(0, "key", "fp32", 8, heads=2)])


def move(source, target, source_pages, target_pages):
    with disagg.Transceiver(source) as context, disagg.Transceiver(target) as generation:
        tx = context.send(context.params().with_id(1), source_pages)
        tx.send()
        tx.finish()
        rx = generation.receive(tx.params, target_pages)
        rx.wait(PATIENCE)
        return rx.status().path


@pytest.fixture(params=["numpy", "torch", "torch-gpu", "cupy-gpu"])
def library(request, need):
    """Turns a NumPy array into the library's, and back."""
    name, _, gpu = request.param.partition("-")
    torch, module = need("gpu") if gpu else None, need(name)

    def to(array):
        made = module.asarray(array, device="cuda") if request.param == "torch-gpu" else module.asarray(array)
        if gpu:
            torch.cuda.synchronize()
        return made

    return to, lambda tensor: np.array(tensor.tolist(), np.float32)


def test_any_order_of_axes_reaches_any_other_and_no_other_block(library):
    to, back = library
    values = np.random.default_rng(0).random(list(SIZES.values()), np.float32)
    expected = np.zeros_like(values)
    expected[[1, 5]] = values[[4, 0]]

    def arranged(array, axes):
        return array.transpose(["BHND".index(axis) for axis in axes]).copy()

    for ours, theirs in itertools.product(["BHND", "BNHD", "HBND", "NHBD"], repeat=2):
        source, target = to(arranged(values, ours)), to(arranged(np.zeros_like(values), theirs))
        caches = [
            disagg.KvCache(ONE, [disagg.BufferTensor(0, "key", *view)]) for view in [(source, ours), (target, theirs)]
        ]
        move(*caches, disagg.Pages(8, [[4, 0]]), disagg.Pages(8, [[1, 5]]))
        assert np.array_equal(back(target), arranged(expected, theirs)), (ours, theirs)


def test_interleaved_views_of_one_allocation_are_one_pool_and_sub_blocks_add_up(library):
    to, back = library
    model = disagg.Model.attention(1, 2, 8, "fp32")
    values = np.random.default_rng(0).random((3, 2, 2, 4, 16), np.float32)
    source, target = to(values), to(np.zeros((2, 3, 8, 2, 8), np.float32))
    halves = [("key", source[..., :8]), ("value", source[..., 8:])]
    ours = disagg.KvCache(model, [disagg.BufferTensor(0, role, view, "BSHND") for role, view in halves])
    theirs = disagg.KvCache(
        model, [disagg.BufferTensor(0, role, view, "BNHD") for role, view in zip(["key", "value"], target, strict=True)]
    )
    assert (len(ours.pools()), len(theirs.pools())) == (1, 2)

    move(ours, theirs, disagg.Pages(8, [[2]]), disagg.Pages(8, [[1]]))
    by_token = values[2].transpose(0, 2, 1, 3).reshape(8, 2, 16)
    assert np.array_equal(back(target)[:, 1], [by_token[..., :8], by_token[..., 8:]])


def test_a_tensor_lives_for_as_long_as_a_transfer_can_reach_it():
    array = np.zeros(list(SIZES.values()), np.float32)
    alive = weakref.ref(array)
    transceiver = disagg.Transceiver(disagg.KvCache(ONE, [disagg.BufferTensor(0, "key", array)]))
    tx = transceiver.send(transceiver.params().with_id(1), disagg.Pages(4, [[0]]))
    del array, transceiver
    gc.collect()
    assert alive() is not None and tx.status().state == "init"

    del tx
    # The last holder may be a thread of the transceiver's, whose references go with the next call.
    assert any(disagg.Settings() and alive() is None for _ in range(10_000_000))


def read_only(array):
    array.flags.writeable = False
    return array


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        (lambda array: array.astype(np.float16), disagg.InvalidError, "layer 0 key: the tensor holds fp16"),
        (lambda array: array[:, :1], disagg.InvalidError, "has 1 heads, but this rank holds 2"),
        (lambda array: array[..., :4], disagg.InvalidError, "take 16 bytes, but the model says 32"),
        (lambda array: array[::-1], disagg.InvalidError, "backwards"),
        (lambda array: array[:0], disagg.InvalidError, "empty"),
        (lambda array: array[0], disagg.InvalidError, "3 dimensions"),
        (read_only, disagg.InvalidError, "read-only"),
        (lambda array: array.tolist(), TypeError, "a list is no DLPack tensor"),
    ],
)
def test_a_tensor_that_does_not_fit_is_refused_with_the_reason(change, error, words):
    with pytest.raises(error, match=words):
        disagg.KvCache(ONE, [disagg.BufferTensor(0, "key", change(np.zeros(list(SIZES.values()), np.float32)))])


def test_a_producer_from_before_versions_is_taken():
    class Old:
        array = np.ones(list(SIZES.values()), np.float32)

        def __dlpack__(self, stream=None):
            return self.array.__dlpack__()

        def __dlpack_device__(self):
            return 1, 0

    cache = disagg.KvCache(ONE, [disagg.BufferTensor(0, "key", Old())])
    assert np.shares_memory(np.from_dlpack(cache.tensor(0, "key")), Old.array)


@pytest.mark.parametrize("layout", ["v2", "v2-nhd", "layers", "layers-nhd"])
@pytest.mark.parametrize(("dtype", "name"), [("bf16", "bfloat16"), ("fp8", "float8_e4m3fn"), ("nvfp4", "uint8")])
def test_the_managers_buffers_are_tensors_that_outlive_it_and_tile_its_pools(need, device, layout, dtype, name):
    torch = need("torch")
    model = disagg.Model.attention(2, 2, 16, dtype)
    cache = disagg.KvCacheManager(model, capacity_tokens=12, block_tokens=4, layout=layout, device=torch.device(device))
    key = torch.from_dlpack(cache.tensor(1, "key"))
    assert (key.dtype, str(key.device), cache.device) == (getattr(torch, name), device, device)
    assert key.shape == (3, 2, 4, 8 if dtype == "nvfp4" else 16)

    pools = [torch.from_dlpack(pool).zero_() for pool in cache.pools()]
    buffers = [torch.from_dlpack(cache.tensor(buffer.layer, buffer.role, as_bytes=True)) for buffer in model.buffers]
    del cache
    for buffer in buffers:
        buffer += 1
    assert all((pool == 1).all() for pool in pools)


RECEIVER = """
import pickle, torch
tensor = torch.zeros(6, 2, 4, 8, device=sys.argv[1])
if sys.argv[2] == "shared":
    tensor.share_memory_()
assert not tensor.any()
model = disagg.Model(1, [disagg.Buffer(0, "key", "fp32", 8, heads=2)])
generation = disagg.Transceiver(disagg.KvCache(model, [disagg.BufferTensor(0, "key", tensor)]))
rx = generation.receive(pickle.loads(bytes.fromhex(input())), disagg.Pages(4, [[3]]))
rx.wait(PATIENCE)
print(rx.status().path, int(tensor[3].sum()), int(tensor.sum()))
"""


@pytest.mark.parametrize(
    ("where", "sharing", "allocator", "paths"),
    [
        ("cpu", "ordinary", "", ["staged"]),
        ("cpu", "shared", "", ["mapped"]),
        pytest.param("cuda", "ordinary", "", ["mapped"], id="gpu"),
        pytest.param("cuda", "ordinary", "expandable_segments:True", ["mapped", "staged"], id="gpu-expandable"),
    ],
)
def test_another_process_gets_the_bytes_whether_or_not_it_can_be_mapped(
    need, monkeypatch, where, sharing, allocator, paths
):
    tensor = need("torch" if where == "cpu" else "gpu").ones(6, 2, 4, 8, device=where)
    assert tensor.all()
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", allocator)
    cache = disagg.KvCache(ONE, [disagg.BufferTensor(0, "key", tensor)])
    patient = disagg.Settings(lease_ms=PATIENCE * 1000)
    with disagg.Transceiver(cache, settings=patient) as context, python(RECEIVER, where, sharing) as receiver:
        tx = context.send(context.params().with_id(1).generation_first(), disagg.Pages(4, [[0]]))
        tx.send()
        tx.finish()
        path, granted, everywhere = receiver.communicate(pickle.dumps(tx.params).hex(), PATIENCE)[0].split()
    assert path in paths and granted == everywhere == "64"
