"""Guided answers on the engine alone, also with a tokenizer whose tokens cross JSON's marks."""

import asyncio
import json
from dataclasses import replace

import jsonschema
import pytest
import transformers

from baton.config.settings import Settings
from baton.engine.assembly import assemble
from baton.engine.guides.guides import Guides
from baton.engine.request import Guidance, Request, Sampling
from baton.protos.grammar_pb2 import CompileRequest
from baton.services.tokenizer.grammars.compiler import Compiler, Language
from baton.services.tokenizer.parsing import choose_formats
from tests.rig import models
from tests.rig.engines import generate, in_loop, settings_for, settle

FIELDS = {
    "customer_first_name": {"type": "string", "maxLength": 6},
    "internationalization_übersicht": {"type": "boolean"},
    "delivery": {"enum": ["standard shipping", "standardized express"]},
}
SCHEMA = {"properties": FIELDS, "required": list(FIELDS), "additionalProperties": False}
SCHEMA |= {"type": "object"}


async def guided(model, tokenizer, constraint, **flags):
    """An engine, and a request for it."""
    settings = Settings(constrained_json_disable_any_whitespace=True)
    compiler = Compiler(
        language := Language.of(tokenizer, choose_formats(settings, None), settings)
    )
    engine, lexicon = assemble(settings_for(model, **flags)).engine, language.lexicon()
    engine.guides = Guides(engine.vocab_size, 10, has_cores=True)
    engine.guides.learn(lexicon.tokenizer_json, lexicon.size, lexicon.end_id)
    guidance = Guidance((await compiler.compile(CompileRequest(**constraint))).grammar)
    sampling = Sampling(temperature=1, seed=3, stop_token_ids=frozenset([lexicon.end_id]))
    return engine, Request([5, 6, 7], 40, sampling, guidance=guidance)


@in_loop
async def test_an_answer_resumed_at_any_token_of_a_jump_ends_the_same(tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(models.from_hub(models.GPT2))
    # More tokens than the tokenizer has, as in many models.
    model = models.save_random(tmp_path, "llama", vocab_size=50300)
    engine, request = await guided(model, tokenizer, {"json_schema": json.dumps(SCHEMA)})
    running = asyncio.create_task(engine.run())
    whole = await generate(engine, request)
    assert whole.finish == "stop" and engine.scheduler.counts.jumped_tokens > 8
    jsonschema.validate(json.loads(tokenizer.decode(whole.tokens[:-1])), SCHEMA)

    async def rest(cut, jumps):
        guidance = replace(request.guidance, jumps=jumps)
        resumed = replace(request, output=whole.tokens[:cut], guidance=guidance)
        assert (await generate(engine, resumed)).tokens == whole.tokens[cut:]

    await asyncio.gather(*(rest(n, j) for n in range(len(whole.tokens)) for j in (True, False)))
    await settle(engine)
    running.cancel()


@pytest.mark.parametrize(
    "flags",
    [
        {"kernel_backend": "reference"},
        pytest.param(
            {"kernel_backend": "triton", "chunked_prefill_size": 16}, marks=pytest.mark.slow
        ),
    ],
    ids=lambda flags: flags["kernel_backend"],
)
@in_loop
async def test_the_other_back_ends_mask_and_jump(interpreted, tiny, flags):
    tokenizer, small = models.byte_tokenizer(), {"context_length": 48, "max_running_requests": 2}
    engine, request = await guided(tiny, tokenizer, {"regex": "[ab]forced[cd]"}, **flags, **small)
    running = asyncio.create_task(engine.run())
    text = tokenizer.decode((await generate(engine, request)).tokens)
    assert text[0] in "ab" and text[1:7] == "forced" and text[7:] in ("c<eos>", "d<eos>")
    assert engine.scheduler.counts.jumped_tokens == 7
    await settle(engine)
    running.cancel()
