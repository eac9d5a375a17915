"""A vLLM platform plugin that runs its Triton-free CPU runner on x86, with the kernels that build-kernels.sh makes."""

import os
from unittest import mock

import torch
from vllm.platforms.cpu import CpuPlatform


class Platform(CpuPlatform):
    @classmethod
    def import_kernels(cls):
        torch.ops.load_library(os.environ["DISAGG_TEST_VLLM_KERNELS"])

    @classmethod
    def uses_standalone_cpu_model_runner(cls):
        return True

    @classmethod
    def check_and_update_config(cls, vllm_config):
        with mock.patch("vllm.triton_utils.HAS_TRITON", True):
            super().check_and_update_config(vllm_config)
