"""A KV connector for vLLM, in `connector`, and a proxy that divides requests between two servers, in `proxy`.

vLLM makes one connector in its scheduler and one in each worker:

- The scheduler's half, `_scheduler`, decides what moves. `_offers` is what it sends, and `_loads` what it receives.
- A worker's half, `_worker`, runs the sessions. `_layers` reads vLLM's cache specs, and `_layout` registers the tensors.
- `_messages` is what the halves tell each other, and `_routing` what the routers carry between two servers.
- `_releases` has all that differs between vLLM's releases.

It goes beyond vLLM's hooks in three ways. It finds vLLM's scheduler and model among its callers, by `caller_with`.
It wraps the scheduler's two calls of each step, to hand over the first token. And where an engine's only worker
shares the scheduler's thread, the halves call each other between the steps.
"""
