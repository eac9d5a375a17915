"""Real ranks in a pod, with no settings but the pod's variables. As a program, it answers each line of its input."""

import json
import sys

from pair import MODEL, PATIENCE, Rank
from ranks import on_ranks

import disagg

TOKENS = 61


class Ranks:
    def __init__(self, pod, size, **variables):
        self._pod = pod
        self._process = pod.start(sys.executable, "-u", __file__, size, **variables)

    def ask(self, question):
        print(json.dumps(question), file=self._process.stdin, flush=True)
        answer = self._process.stdout.readline()
        assert answer, self._pod.log.read_text()
        return json.loads(answer)

    def offer(self):
        """Returns the request's parameters."""
        return self.ask(None)

    def receive_from(self, prefill):
        """Returns the `wrong_tokens` and the `peers`, or the `error`."""
        return self.ask(prefill.offer())


def _offer(ranks, sessions):
    params = ranks[0].new_params()
    for rank in ranks:
        session = rank.transceiver.send(params, rank.prefill(TOKENS))
        session.send(disagg.KvSlice())
        session.finish()
        sessions.append(session)
    return params.to_dict()


def _receive(rank, params):
    pages = rank.cache.allocate(TOKENS)
    try:
        rank.transceiver.receive(disagg.RequestParams(params), pages).wait(PATIENCE)
    except disagg.Error as error:
        return {"error": str(error)}
    return {"wrong_tokens": rank.wrong_tokens(pages), "peers": rank.transceiver.snapshot()["peers"]}


def _serve(size):
    ranks = on_ranks(size, lambda group: Rank(MODEL, disagg.Holding.of(MODEL, f"tp{size}", group.rank), group))
    sessions = []
    for line in sys.stdin:
        params = json.loads(line)
        print(json.dumps(_receive(ranks[0], params) if params else _offer(ranks, sessions)))


if __name__ == "__main__":
    _serve(int(sys.argv[1]))
