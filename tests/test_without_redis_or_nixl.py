"""Real GPT-2 on a machine that has neither."""

import subprocess

import openai
import pytest
from transformers import AutoTokenizer

from tests.models.test_against_transformers import TEXT, greedy, oracle
from tests.rig.models import GPT2
from tests.rig.servers import BATON


def test_it_says_what_it_lacks(bare):
    info = bare.get("/server_info").json()
    assert (info["kv_transport"], info["cache_index"]) == ("grpc", "none")
    assert "apt install redis-server" in bare.log and "will travel over gRPC" in bare.log


def test_pages_cross_over_grpc_and_give_transformers_text(bare):
    tokenizer = AutoTokenizer.from_pretrained(GPT2)
    with bare.counting() as grown:
        reply = bare.openai.completions.create(model=GPT2, prompt=TEXT, temperature=0)
        assert grown("baton:kv_received_pages_total", transport="grpc") == 2
    assert reply.choices[0].text == tokenizer.decode(
        greedy(oracle(GPT2), tokenizer.encode(TEXT), 16)
    )


@pytest.mark.parametrize("prompt", ["", [""], [], [[]]], ids=repr)
def test_an_empty_prompt_is_refused(bare, prompt):
    with pytest.raises(openai.BadRequestError, match="prompt: the prompt is empty"):
        bare.openai.completions.create(model=GPT2, prompt=prompt)
    reply = bare.post("/generate", {"input_ids" if prompt in ([], [[]]) else "text": prompt})
    assert reply.status_code == 400 and "the prompt is empty" in reply.text
    bare.assert_unharmed()


def test_chat_without_a_template_says_what_to_do(bare):
    with pytest.raises(openai.BadRequestError, match=r"/v1/completions.*--chat-template"):
        bare.openai.chat.completions.create(model=GPT2, messages=[{"role": "user", "content": "x"}])
    chat = subprocess.run([*BATON, "chat", "Hi", "--url", bare.url], capture_output=True, text=True)
    assert (chat.returncode, chat.stderr.count("\n")) == (1, 1) and "--chat-template" in chat.stderr
