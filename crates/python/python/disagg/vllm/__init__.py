"""A KV connector for vLLM, in `connector`, and a proxy that divides requests between two servers, in `proxy`."""
