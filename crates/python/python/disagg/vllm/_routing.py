"""The `kv_transfer_params` that routers carry between the two servers.

vLLM makes an engine request, here a *sequence*, of each prompt and sample of an HTTP call. It gives them all the same
parameters, and answers with those of only one. So an answer speaks for the whole call, and each sequence's offer has an
id that follows from the call's id and the sequence's place.
"""

import re
from dataclasses import dataclass
from typing import Any, NamedTuple

from vllm import envs

from disagg import InvalidError, RequestParams

_RANDOM_SUFFIX = len("-01234567")
_SAMPLE = re.compile(r"(\d{1,7})_(.*)", re.DOTALL)
_PROMPT = re.compile(r"(cmpl-.*)-(\d{1,7})", re.DOTALL)
_SAMPLE_BITS = 24


class Place(NamedTuple):
    prompt: int = 0
    sample: int = 0

    def params(self, of_call: RequestParams) -> RequestParams:
        return of_call.with_id(of_call.id ^ (self.prompt << _SAMPLE_BITS | self.sample))


@dataclass(frozen=True)
class Sequence:
    call: str
    """The same for all sequences of one HTTP call, on one server."""
    prompt: str
    """The same for all samples of one prompt."""
    place: Place

    @classmethod
    def of(cls, request_id: str) -> "Sequence":
        """vLLM says which sequence a request is only in its id."""
        sample = _SAMPLE.fullmatch(request_id)
        parent = sample[2] if sample else request_id
        prompt = _PROMPT.fullmatch(parent if envs.VLLM_DISABLE_REQUEST_ID_RANDOMIZATION else parent[:-_RANDOM_SUFFIX])
        place = Place(int(prompt[2]) if prompt else 0, int(sample[1]) if sample else 0)
        return cls(prompt[1] if prompt else parent, parent, place)


@dataclass
class Answer:
    """What a prefill offers of one call. With both calls at once, the router writes it."""

    params: RequestParams
    places: set[Place]
    """The sequences that it has seen."""
    has_first_token: bool = False
    """Whether it computes the prompt's last token too, and hands over the token that follows."""
    is_one_of_several_engines: bool = False
    """If so, the call's other sequences may have gone to the others."""
    is_at_once: bool = False
    held_back: int = 1
    """Without the first token, how many of a prompt's last tokens it leaves to the decoder."""

    @classmethod
    def read(cls, keys: dict[str, Any]) -> "Answer":
        places = keys.get("sequences", [[0, 0]])
        if not isinstance(places, list) or not all(map(_is_place, places)):
            raise InvalidError('"sequences" must be a list of pairs of numbers')
        held_back = keys.get("held_back", 1)
        if not _is_count(held_back) or held_back < 1:
            raise InvalidError('"held_back" must be a number of tokens')
        is_at_once = bool(keys.get("at_once"))
        params = params_in(keys)
        return cls(
            params_at_once(params) if is_at_once else params,
            {Place(int(prompt), int(sample)) for prompt, sample in places},
            bool(keys.get("first_token")),
            bool(keys.get("one_of_several_engines")) or not ("sequences" in keys or is_at_once),
            is_at_once,
            int(held_back),
        )

    def write(self) -> dict[str, Any]:
        flags = {
            "first_token": self.has_first_token,
            "one_of_several_engines": self.is_one_of_several_engines,
            "at_once": self.is_at_once,
        }
        keys: dict[str, object] = {
            "do_remote_prefill": True,
            "disagg": self.params.to_dict(),
            "sequences": sorted(map(list, self.places)),
        }
        if self.held_back > 1:
            keys["held_back"] = self.held_back
        return keys | {flag: True for flag, is_set in flags.items() if is_set}

    def offers(self, place: Place) -> bool:
        if self.is_at_once or place in self.places:
            return True
        # The first prompt's answer may leave before a later prompt has reached the engine.
        return not self.is_one_of_several_engines and Place(0, place.sample) in self.places


def params_in(keys: dict[str, Any], key: str = "disagg") -> RequestParams:
    if not isinstance(keys.get(key), dict):
        raise InvalidError(f'"{key}" must be an object')
    return RequestParams(keys[key])


def params_at_once(params: RequestParams) -> RequestParams:
    """No answer can bring the decoder a nonce, so the router's random id is that too."""
    return params.with_nonce(params.id).generation_first()


def _is_place(value: object) -> bool:
    return isinstance(value, list | tuple) and len(value) == 2 and all(map(_is_count, value))


def _is_count(value: object) -> bool:
    """A router may have turned it into a double."""
    return isinstance(value, int | float) and 0 <= value < 1 << _SAMPLE_BITS
