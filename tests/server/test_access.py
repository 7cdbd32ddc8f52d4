"""Keys, origins and refusals, as the official clients and browsers meet them."""

from collections.abc import Iterator

import anthropic
import openai
import pytest

from support import gqa_checkpoints
from support.server import HOST, Server, complaint, serve
from support.toy_tokenizer import toy_tokenizer

PAGE = "http://chat.test:3000"
HELLO = {"model": "toy", "messages": [{"role": "user", "content": "Hello"}], "max_tokens": 3}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = gqa_checkpoints.llama().write(tmp_path_factory.mktemp("model"))
    toy_tokenizer().save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def server(folder) -> Iterator[Server]:
    with serve(
        "--model", folder, "--served-model-name", "toy", "--api-key", "k", "--allowed-origins", PAGE + "/"
    ) as running:
        yield running


def test_only_listed_origins_may_read_replies(server, folder):
    def allowed(to, method, origin, body=None):
        reply = to.request(
            method, "/v1/chat/completions", body, {"Origin": origin} | ({"x-api-key": "k"} if body else {})
        )
        return reply.status, reply.headers["Access-Control-Allow-Origin"]

    assert allowed(server, "OPTIONS", PAGE) == (200, PAGE)
    assert allowed(server, "POST", PAGE, HELLO | {"stream": True}) == (200, PAGE)
    assert allowed(server, "POST", PAGE) == (401, PAGE)
    assert allowed(server, "OPTIONS", PAGE + "0") == (403, None)
    with serve("--model", folder) as closed:
        assert allowed(closed, "OPTIONS", PAGE) == (403, None)
        assert allowed(closed, "POST", PAGE, HELLO) == (403, None)


def test_anthropic_client(server):
    def client(**key):
        return anthropic.Anthropic(base_url=f"http://{HOST}:{server.port}", max_retries=0, **key).messages

    reply = client(auth_token="k").create(
        **HELLO, metadata={"user_id": "u"}, extra_body={"temperature": 0, "unheard_of": 1}
    )
    assert (reply.stop_reason, reply.usage.output_tokens) == ("max_tokens", 3)
    stop = reply.content[0].text[-1]
    stopped = client(api_key="k").create(**HELLO, stop_sequences=[stop], extra_body={"temperature": 0})
    assert (stopped.stop_reason, stopped.stop_sequence) == ("stop_sequence", stop)
    with pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
        client(api_key="x").create(**HELLO)
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}}
    with pytest.raises(anthropic.BadRequestError, match="no images"):
        client(api_key="k").create(**HELLO | {"messages": [{"role": "user", "content": [image]}]})


def test_openai_client(server):
    client = openai.OpenAI(base_url=f"http://{HOST}:{server.port}/v1", api_key="k", _strict_response_validation=True)
    assert [model.id for model in client.models.list()] == ["toy"]
    options = {"n": 2, "seed": 3, "presence_penalty": 1, "logit_bias": {"70": 1}, "user": "u"}
    chats = [
        client.chat.completions.create(**HELLO, **options, logprobs=True, top_logprobs=2).choices for _ in range(2)
    ]
    assert [len(choice.logprobs.content[0].top_logprobs) for choice in chats[0]] == [2, 2]
    assert chats[0][0].message == chats[1][0].message != chats[0][1].message
    assert (
        client.completions.create(model="toy", prompt="Hello", echo=True, **options).choices[1].text.startswith("Hello")
    )
    assert client.responses.create(model="toy", input="Hello", max_output_tokens=2).status == "incomplete"
    with pytest.raises(openai.BadRequestError, match="no images"):
        client.responses.create(
            model="toy", input=[{"role": "user", "content": [{"type": "input_image", "image_url": "x"}]}]
        )
    with pytest.raises(openai.BadRequestError, match="no images, audio"):
        client.chat.completions.create(**HELLO | {"messages": [{"role": "user", "content": [{"type": "input_audio"}]}]})
    with pytest.raises(openai.BadRequestError, match="LoRA"):
        client.responses.create(model="toy:adapter", input="Hello")


def test_a_parser_is_named_or_refused(folder):
    with serve("--model", folder, "--tool-call-parser", "glm47", "--reasoning-parser", "deepseek-r1") as server:
        assert "reasoning is parsed; tool calls are parsed as glm45" in server.log
        message = server.post("/v1/chat/completions", HELLO | {"seed": 0})["choices"][0]["message"]
        assert (message["content"], bool(message["reasoning_content"])) == ("", True)
    assert "kimi_k2" in complaint(folder, "--tool-call-parser", "kimi")
