"""With --enable-deterministic-inference, nothing that the server did before changes a request's numbers."""

import pytest

from support.setups import CPU, gpu_with
from support.subject import random_tokens
from support.workloads import CROWD, SEED_DECIDES, run


@pytest.mark.parametrize("setup", [CPU.param(), gpu_with(20).param()])
def test_a_request_repeats_bit_for_bit(subjects, setup):
    request = {
        "input_ids": random_tokens(300, seed=3),
        "sampling_params": {"max_new_tokens": 60, "sampling_seed": 1, **SEED_DECIDES},
        "return_logprob": True,
        "logprob_start_len": 0,
    }

    def scores(server):
        meta = server.post("/generate", request)["meta_info"]
        return meta["input_token_logprobs"] + meta["output_token_logprobs"]

    with setup.serve(subjects("v4").folder, "--enable-deterministic-inference") as server:
        first = scores(server)
        run(server, CROWD)
        assert len(first) == 360
        assert scores(server) == first
