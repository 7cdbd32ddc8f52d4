"""Starts ./run.sh with no flags, and has the default model answer and use a tool through `openai`."""

import json
import signal
import subprocess
import time

import openai

from support.server import REPOSITORY

SAMPLES = 20
TOOL = {
    "name": "get_weather",
    "description": "Get the current weather in a city",
    "parameters": {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]},
}


def wait_until_ready(client: openai.OpenAI, server: subprocess.Popen[bytes]) -> None:
    while server.poll() is None:
        try:
            client.models.list()
            return
        except (openai.APIConnectionError, openai.InternalServerError):
            time.sleep(1)
    raise SystemExit("./run.sh has ended")


def completes_a_tool_loop(client: openai.OpenAI, seed: int) -> bool:
    options = {"model": "any", "tools": [{"type": "function", "function": TOOL}], "max_tokens": 100, "seed": seed}
    messages = [{"role": "user", "content": "What is the weather in Oslo?"}]
    first = client.chat.completions.create(messages=messages, **options).choices[0]
    if first.finish_reason != "tool_calls":
        return False
    call = first.message.tool_calls[0]
    if (call.function.name, json.loads(call.function.arguments)) != ("get_weather", {"city": "Oslo"}):
        return False
    result = {"role": "tool", "tool_call_id": call.id, "content": '{"celsius": 17, "sky": "cloudy"}'}
    last = client.chat.completions.create(messages=[*messages, first.message, result], **options).choices[0]
    return last.finish_reason == "stop" and "17" in last.message.content


def knows_a_capital(client: openai.OpenAI, seed: int) -> bool:
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    reply = client.chat.completions.create(model="any", messages=messages, max_tokens=100, seed=seed).choices[0]
    return reply.finish_reason == "stop" and "Paris" in reply.message.content


def main() -> None:
    client = openai.OpenAI(base_url="http://127.0.0.1:30000/v1", api_key="none", max_retries=0)
    with subprocess.Popen([REPOSITORY / "run.sh"]) as server:
        try:
            wait_until_ready(client, server)
            for task in (completes_a_tool_loop, knows_a_capital):
                passed = sum(task(client, seed) for seed in range(SAMPLES))
                print(f"{task.__name__}: {passed} of {SAMPLES} samples")
                assert passed >= 0.8 * SAMPLES
        finally:
            server.send_signal(signal.SIGINT)


if __name__ == "__main__":
    main()
