"""What the connector does for releases other than the one that is installed, where that can be tried without them."""

from types import SimpleNamespace

import engines  # noqa: F401  It skips without vLLM.
import numpy as np
import pytest
from vllm.v1.outputs import LogprobsLists

from disagg.vllm import _releases


def table(rows, starts=None):
    ids = np.array(rows, np.int32)
    return LogprobsLists(ids, -ids.astype(np.float32), ids[:, 0], starts)


@pytest.mark.parametrize(
    ("step", "ours", "rows", "starts"),
    [
        (table([[1, 2], [3, 4]], [0, 0]), None, [[1, 2], [3, 4]], [0, 0, 0]),
        (None, table([[7, 8]]), [[7, 8]], [0, 1, 1]),
        (table([[1, 2], [3, 4]], [0, 1]), table([[7]]), [[7, 0], [1, 2], [3, 4]], [0, 1, 2]),
        (table([[1], [3]], [0, 2]), table([[7, 8]]), [[7, 8], [1, 0], [3, 0]], [0, 1, 3]),
    ],
    ids=["only the step's", "only ours", "ours are narrower", "ours are wider"],
)
def test_a_first_token_keeps_every_output_at_its_rows_of_a_packed_table(monkeypatch, step, ours, rows, starts):
    monkeypatch.setattr(_releases, "_PACKS_LOGPROBS", True)
    client = SimpleNamespace(outputs=["a", "b"], packed_logprobs=step)
    _releases.put_first(client, "first", ours)
    assert client.outputs == ["first", "a", "b"]
    assert [np.array(part).tolist() for part in client.packed_logprobs] == [
        np.array(part).tolist() for part in table(rows, starts)
    ]
