"""Two small ranks in this process, with NumPy views of their caches."""

import atexit
import itertools
import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np

import disagg

PATIENCE = 60
MODEL = disagg.Model.attention(3, 2, 8, "fp32")
_ids = itertools.count(1)


class Rank:
    def __init__(self, model=MODEL, holding=None, group=None, block_tokens=4, capacity_tokens=256, **settings):
        self.cache = disagg.KvCacheManager(model, holding, capacity_tokens=capacity_tokens, block_tokens=block_tokens)
        self.cache.shuffle_free_pages(1)
        self.transceiver = disagg.Transceiver(self.cache, group, disagg.Settings(**settings))
        holding = holding or disagg.Holding.of(model, "tp1", 0)
        self.held = [(buffer, holding.heads(buffer)) for buffer in model.buffers if holding.heads(buffer)]

    def new_params(self):
        return self.transceiver.params().with_id(next(_ids))

    def rows(self, pages):
        """Each token of each held buffer, with the values that belong there."""
        for buffer, heads in self.held:
            view = np.from_dlpack(self.cache.tensor(buffer.layer, buffer.role))
            blocks, size = pages.blocks[0], view.shape[2]
            for token in range(pages.tokens):
                start = (buffer.layer * 2 + (buffer.role == "key")) * 100_000 + token * 100 + 1
                values = start + np.arange(16).reshape(2, 8)[heads.start : heads.stop]
                yield token, view[blocks[token // size], :, token % size], values

    def prefill(self, tokens):
        pages = self.cache.allocate(tokens)
        for _, row, values in self.rows(pages):
            row[:] = values
        return pages

    def wrong_tokens(self, pages):
        return sorted({token for token, row, values in self.rows(pages) if not np.array_equal(row, values)})


def free_address():
    """Stays bound, so that the kernel gives it to nobody else. A server with SO_REUSEADDR can still listen there."""
    holder = socket.socket()
    atexit.register(holder.close)
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("127.0.0.1", 0))
    return f"127.0.0.1:{holder.getsockname()[1]}"


def torchrun(script, *arguments, **variables):
    """Runs two ranks to their end."""
    host, port = free_address().split(":")
    launcher = ["torch.distributed.run", "--nproc-per-node=2", f"--master-addr={host}", f"--master-port={port}"]
    line = [sys.executable, "-m", *launcher, script, *arguments]
    return subprocess.run(line, check=False, stdout=subprocess.PIPE, text=True, env=os.environ | variables, timeout=600)


def python(code, *arguments, **options):
    """Starts a process that can use this module."""
    start = f"import sys; sys.path.insert(0, {str(Path(__file__).parent)!r}); from pair import *\n"
    line = [sys.executable, "-u", "-c", start + code, *map(str, arguments)]
    return subprocess.Popen(line, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, **options)
