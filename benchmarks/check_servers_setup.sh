#!/usr/bin/env bash
# Makes the two environments of check_servers.py in a folder: ~/.cache/megatron_pp/servers, or the one given.
# Each gets its server's wheel, and of its dependencies only what loading a model on a CPU imports.
# TORCH chooses the torch to install. Its CPU build is enough, and the two environments then take about 5 GB.
set -euo pipefail
folder=${1:-~/.cache/megatron_pp/servers}
shared=(
    "${TORCH:-torch==2.13.0}" triton aiohttp blake3 einops fastapi jsonschema meteorjson msgspec openai
    partial-json-parser prometheus-client psutil pybase64 pydantic pyzmq requests sentencepiece setproctitle tiktoken uvloop
)

make_environment() {
    local wheel=$1 environment=$folder/${1%%==*}
    shift
    "${PYTHON:-python3}" -m venv "$environment"
    local install=("$environment/bin/python" -m pip install --quiet --disable-pip-version-check --no-compile)
    "${install[@]}" "${shared[@]}" "$@"
    "${install[@]}" --no-deps "$wheel" torchvision==0.28.0 xgrammar==0.2.9 apache-tvm-ffi==0.1.11
}

make_environment vllm==0.36.0 transformers==5.27.1 compressed-tensors==0.20.1 cachetools cbor2 cloudpickle ijson lark \
    llguidance mistral_common oss-harmony pillow protobuf py-cpuinfo
make_environment sglang==1.0.1 transformers==5.19.0 compressed-tensors==0.18.0 dill gguf IPython 'pillow<13' scipy \
    uvicorn xxhash
