"""Command lines from public reports by people who run SGLang, alone or with KTransformers."""

DEEPSEEK_V4 = """
    --host ::0 --port 30000 --model deepseek-ai/DeepSeek-V4-Flash
    --kt-weight-path ~/.cache/huggingface/hub/models--deepseek-ai--DeepSeek-V4-Flash --kt-method MXFP4
    --kt-num-gpu-experts 120 --kt-cpuinfer 24 --kt-threadpool-count 1 --kt-gpu-prefill-token-threshold 4096
    --kt-enable-dynamic-expert-update --tensor-parallel-size 1 --context-length 16384 --attention-backend flashinfer
    --mem-fraction-static 0.85 --chunked-prefill-size 2048 --max-prefill-tokens 2048 --max-running-requests 2
    --watchdog-timeout 1200 --disable-shared-experts-fusion --trust-remote-code --cuda-graph-bs 1 --cuda-graph-max-bs 1
    --disable-radix-cache --skip-server-warmup
"""
DEEPSEEK_V32 = """
    --host 0.0.0.0 --port 31666 --model /nas/DeepSeek-V3.2 --kt-weight-path /models/deepseek-v3.2-INT4 --kt-cpuinfer 30
    --kt-threadpool-count 4 --kt-num-gpu-experts 4 --attention-backend triton --trust-remote-code
    --mem-fraction-static 0.7 --chunked-prefill-size 2048 --max-running-requests 16 --max-total-tokens 8192
    --served-model-name DeepSeek-V3.2 --enable-mixed-chunk --tensor-parallel-size 2 --enable-p2p-check
    --disable-shared-experts-fusion --kt-method AMXINT4
"""
MINIMAX = """
    --host 0.0.0.0 --port 31666 --model /models/MiniMax-M2.1 --kt-weight-path /models/MiniMax-M2.1 --kt-cpuinfer 60
    --kt-threadpool-count 2 --kt-num-gpu-experts 24 --kt-method FP8 --kt-gpu-prefill-token-threshold 4096
    --attention-backend flashinfer --trust-remote-code --mem-fraction-static 0.8 --chunked-prefill-size 8192
    --max-running-requests 16 --max-total-tokens 20000 --enable-mixed-chunk --tensor-parallel-size 2 --enable-p2p-check
    --served-model-name MiniMax-M2.1 --disable-shared-experts-fusion --fp8-gemm-backend triton
"""
GLM = """
    --model-path iAzure/GLM-4.5-NVFP4 --quantization modelopt_fp4 --tp 4
    --model-loader-extra-config '{"enable_multithread_load": true, "num_threads": 8}'
"""
