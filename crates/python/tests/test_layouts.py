"""Rows in parts, packed scales, shared and padded pages, raw addresses, and block ids in arrays."""

import gc
import weakref

import numpy as np
import pytest
from test_tensors import ONE, move

import disagg


def random_bytes(*shape):
    return np.random.default_rng(1).integers(1, 256, shape, np.uint8)


def test_paged_attentions_keys_and_values_reach_another_layout_and_block_size_and_come_back():
    model = disagg.Model.attention(1, 2, 8, "fp32")
    keys, values = np.random.default_rng(0).random((2, 2, 2, 2, 4, 4), np.float32)
    values = values.reshape(2, 2, 8, 4)

    def paged(keys, values):
        views = [disagg.BufferTensor(0, "key", keys, "BHDND"), disagg.BufferTensor(0, "value", values, "BHDN")]
        return disagg.KvCache(model, views)

    plain = np.zeros((2, 1, 8, 2, 8), np.float32)
    views = [disagg.BufferTensor(0, role, plain[index], "BNHD") for index, role in enumerate(["key", "value"])]
    between = disagg.KvCache(model, views)
    move(paged(keys, values), between, disagg.Pages(8, [[0, 1]]), disagg.Pages(8, [[0]]))
    assert np.array_equal(plain[0, 0], keys.transpose(0, 3, 1, 2, 4).reshape(8, 2, 8))
    assert np.array_equal(plain[1, 0], values.transpose(0, 3, 1, 2).reshape(8, 2, 8))

    back = np.zeros_like(keys), np.zeros_like(values)
    move(between, paged(*back), disagg.Pages(8, [[0]]), disagg.Pages(8, [[1, 0]]))
    assert np.array_equal(back[0][::-1], keys) and np.array_equal(back[1][::-1], values)


def test_a_cache_in_fortran_order_moves_both_ways():
    source = np.random.default_rng(0).random((1, 2, 4, 8), np.float32)
    arrays = [source, np.zeros_like(source, order="F"), np.zeros_like(source)]
    caches = [disagg.KvCache(ONE, [disagg.BufferTensor(0, "key", array)]) for array in arrays]
    for step in range(2):
        move(caches[step], caches[step + 1], disagg.Pages(4, [[0]]), disagg.Pages(4, [[0]]))
        assert np.array_equal(arrays[step + 1], source)


def test_nvfp4_rows_that_end_with_their_scales_reach_a_cache_that_keeps_them_apart():
    model = disagg.Model(1, [disagg.Buffer(0, "key", "nvfp4", 32, heads=2)])
    packed = random_bytes(1, 2, 4, 18)
    source = disagg.KvCache(model, disagg.BufferTensor(0, "key", packed).with_packed_scales())
    target = disagg.KvCacheManager(model, capacity_tokens=4, block_tokens=4)
    move(source, target, disagg.Pages(4, [[0]]), disagg.Pages(4, [[0]]))
    found = [np.from_dlpack(target.tensor(0, role, as_bytes=True)) for role in ["key", "key_block_scale"]]
    assert np.array_equal(np.concatenate(found, axis=-1), packed)
    with pytest.raises(disagg.InvalidError, match="9 contiguous bytes"):
        disagg.BufferTensor(0, "key", packed[..., :16]).with_packed_scales()


def test_a_latent_with_its_scales_and_an_index_with_scales_behind_it_share_a_padded_page():
    buffers = [disagg.Buffer(0, "latent", "fp8_ds_mla", 576), disagg.Buffer(0, "index_key", "fp8_ds_mla", 128)]
    model = disagg.Model(1, buffers)
    assert model.bytes_per_token == 656 + 132

    def cache(pages):
        views, start = [], 0
        for role, row in [("latent", 656), ("index_key", 128), ("index_key_block_scale", 4)]:
            views.append(disagg.BufferTensor(0, role, pages[:, start : start + 4 * row].reshape(2, 4, row), "BND"))
            start += 4 * row
        return disagg.KvCache(model, views)

    used = 4 * model.bytes_per_token
    source, target = random_bytes(2, used + 40), np.zeros((2, used + 8), np.uint8)
    move(cache(source), cache(target), disagg.Pages(4, [[0]]), disagg.Pages(4, [[1]]))
    assert np.array_equal(target[1, :used], source[0, :used])
    assert not target[0].any() and not target[:, used:].any()


def test_a_compressed_buffer_moves_one_entry_for_each_complete_group():
    model = disagg.Model(1, [disagg.Buffer(0, "compressed", "byte", 5, compress=4)])
    source, target = random_bytes(2, 2, 5), np.zeros((1, 4, 5), np.uint8)
    caches = [disagg.KvCache(model, [disagg.BufferTensor(0, "compressed", pool, "BND")]) for pool in (source, target)]
    move(*caches, disagg.Pages(15, [[0, 1]]), disagg.Pages(15, [[0]]))
    assert np.array_equal(target[0, :3], source.reshape(4, 5)[:3]) and not target[0, 3].any()


def test_a_cache_at_a_raw_address_keeps_its_owner_alive():
    source = np.random.default_rng(0).random((1, 2, 4, 8), np.float32)
    owner = np.zeros((1, 4, 2, 8), np.float32)
    alive = weakref.ref(owner)
    view = disagg.Tensor.from_address(owner.ctypes.data, [1, 2, 4, 8], "fp32", owner=owner, strides=[64, 8, 16, 1])
    caches = [disagg.KvCache(ONE, [disagg.BufferTensor(0, "key", tensor)]) for tensor in (source, view)]
    del owner, view
    gc.collect()
    move(*caches, disagg.Pages(4, [[0]]), disagg.Pages(4, [[0]]))
    assert np.array_equal(alive().transpose(0, 2, 1, 3), source)
    del caches
    for _ in range(3):
        gc.collect()
        disagg.Pages(1)
    assert alive() is None


@pytest.mark.parametrize(
    ("address", "shape", "options"),
    [
        (0, [1], {}),
        (4096, [0], {}),
        (4096, [2, 2], {"strides": [1]}),
        (4096, [1 << 62, 4], {}),
        (4096, [1], {"owner": None}),
    ],
)
def test_an_impossible_raw_tensor_is_refused(address, shape, options):
    with pytest.raises(disagg.InvalidError):
        disagg.Tensor.from_address(address, shape, "fp32", **{"owner": object()} | options)


@pytest.mark.parametrize("library", ["numpy", "torch", "torch-gpu"])
def test_block_ids_come_from_any_array_of_integers(need, library):
    name, _, gpu = library.partition("-")
    module = need("gpu") if gpu else need(name)
    for dtype in [module.int16, module.int32, module.int64]:
        table = module.asarray([[7, 0, -1, 0, 300], [1, 2, 3, 4, 5]], dtype=dtype, device="cuda" if gpu else "cpu")
        assert disagg.Pages(3, table[:, ::2]).blocks == [[7, None, 300], [1, 3, 5]]
    with pytest.raises(disagg.InvalidError, match="-2 is no block id"):
        disagg.Pages(1, [module.asarray([-2])])
    with pytest.raises(TypeError):
        disagg.Pages(1, [module.asarray([1.5])])


def test_minus_one_is_a_hole_however_the_array_lies_in_memory():
    ids = np.array([4, -1, 4])
    for array in [np.repeat(ids[:, None], 128, 1)[:, 0], ids[::-1], ids.astype(">i4")]:
        assert disagg.Pages(3, [array]).blocks == [[4, None, 4]]


def test_an_array_of_block_ids_is_not_iterated():
    class Opaque(np.ndarray):
        def __iter__(self):
            raise AssertionError("it was iterated")

    ids = np.arange(3, dtype=np.uint32).view(Opaque)
    ids.flags.writeable = False
    assert disagg.Pages(3, [ids]).blocks == [[0, 1, 2]]
