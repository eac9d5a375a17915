# vLLM's own image, with disagg, a router and UCX. Build it from the repository's root:
#     docker build --file deploy/Dockerfile --tag disagg-vllm:v1 .

ARG VLLM_IMAGE=vllm/vllm-openai:v0.35.0

# The wheel runs on any Linux whose C library is no older than this stage's.
FROM rust:1.95-bookworm AS wheel
RUN apt-get update && apt-get install --yes --no-install-recommends python3-venv
COPY . /source
RUN python3 -m venv /build && /build/bin/pip wheel --no-deps --wheel-dir /wheels /source

# Ubuntu's UCX is built without CUDA. Only the `rdma` component loads this one.
FROM mambaorg/micromamba:2 AS ucx
ARG UCX_CUDA_VERSION=13
USER root
RUN micromamba create --yes --prefix /opt/ucx --channel conda-forge ucx=1.22 "cuda-version=${UCX_CUDA_VERSION}"

FROM ${VLLM_IMAGE}
COPY --from=ucx /opt/ucx /opt/ucx
RUN --mount=from=wheel,source=/wheels,target=/wheels \
    uv pip install --system --no-cache /wheels/*.whl vllm-router==0.1.17
# The connector refuses a release of vLLM that it does not support, so such a build ends here.
RUN python3 -c "import disagg.vllm._releases" && disagg --version
