"""Describing a model's cache."""

import pytest

import disagg


def test_a_recurrent_state_has_its_own_type():
    def types(model):
        return {buffer.role: buffer.dtype for buffer in model.buffers}

    model = disagg.Model.named("qwen3-next-80b", "fp8")
    assert [types(model)[role] for role in ["key", "conv_q", "ssm_state"]] == ["fp8", "bf16", "bf16"]
    assert types(model.with_state_dtype("fp32")) == types(model) | {"ssm_state": "fp32"}


def test_a_buffer_keeps_a_chunk_or_a_window_but_not_both():
    assert "chunks of 16" in repr(disagg.Buffer(0, "key", "bf16", 8, chunk=16))
    with pytest.raises(disagg.InvalidError, match="only one of"):
        disagg.Buffer(0, "key", "bf16", 8, chunk=16, window=16)
