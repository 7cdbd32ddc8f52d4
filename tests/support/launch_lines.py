"""Command lines that people run elsewhere."""

# From a public report of DeepSeek-V4-Flash on one GPU.
LAUNCH_LINE = """
    --host ::0 --port 30000 --model deepseek-ai/DeepSeek-V4-Flash
    --kt-weight-path ~/.cache/huggingface/hub/models--deepseek-ai--DeepSeek-V4-Flash --kt-method MXFP4
    --kt-num-gpu-experts 120 --kt-cpuinfer 24 --kt-threadpool-count 1 --kt-gpu-prefill-token-threshold 4096
    --kt-enable-dynamic-expert-update --tensor-parallel-size 1 --context-length 16384 --attention-backend flashinfer
    --mem-fraction-static 0.85 --chunked-prefill-size 2048 --max-prefill-tokens 2048 --max-running-requests 2
    --watchdog-timeout 1200 --disable-shared-experts-fusion --trust-remote-code --cuda-graph-bs 1 --cuda-graph-max-bs 1
    --disable-radix-cache --skip-server-warmup
"""
