"""The Tokenizer service."""

import asyncio
import json
from collections.abc import AsyncIterator
from typing import Any

import grpc

from baton.cluster.rpc import Context
from baton.protos import tokenizer_pb2 as pb
from baton.protos.tokenizer_pb2_grpc import TokenizerServicer
from baton.services.tokenizer.chat import ChatTemplate, PromptError
from baton.services.tokenizer.output import OutputText
from baton.services.tokenizer.pieces import read_pieces

# For each token that may be wanted. Text has about four.
CHARACTERS_AT_FIRST = 8
# Cutting a text may change this many tokens before the cut.
TOKENS_NEAR_A_CUT = 256
NO_TEMPLATE = (
    "messages: this model has no chat template; use /v1/completions, or start the server with "
    "--chat-template and a Jinja file or a built-in name such as chatml"
)


class TokenizerService(TokenizerServicer):
    def __init__(self, tokenizer: Any, template: str | None, path: str) -> None:
        self._tokenizer = tokenizer
        self._chat = None if template is None else ChatTemplate(tokenizer, template)
        self._pieces = read_pieces(tokenizer)
        added = tokenizer.added_tokens_decoder
        self._special = {*tokenizer.all_special_ids, *(n for n in added if added[n].special)}
        self._vocabulary = pb.Vocabulary(
            pieces=self._pieces,
            eos_token_ids=[] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id],
            special_ids=sorted(self._special),
            tokenizer_path=path,
            has_chat_template=self._chat is not None,
        )

    async def GetVocabulary(self, request: pb.VocabularyRequest, context: Context) -> pb.Vocabulary:
        return self._vocabulary

    async def Encode(self, request: pb.EncodeRequest, context: Context) -> pb.EncodeResponse:
        try:
            # On a thread, so that a long prompt holds up no stream.
            return pb.EncodeResponse(ids=await asyncio.to_thread(self.encode, request))
        except PromptError as error:
            # A template may quote the whole message, and gRPC's status has little room.
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error)[:500])

    def encode(self, request: pb.EncodeRequest) -> list[int]:
        text, add_special_tokens = request.text, request.add_special_tokens
        if request.HasField("conversation"):
            if self._chat is None:
                raise PromptError(NO_TEMPLATE)
            chat = request.conversation
            messages, variables = map(json.loads, (chat.messages_json, chat.template_kwargs_json))
            text = self._chat.render(messages, variables, chat.continue_final_message)
            add_special_tokens = False
        enough = request.enough_tokens
        characters = CHARACTERS_AT_FIRST * enough or len(text)
        while True:
            ids = self._tokenizer.encode(text[:characters], add_special_tokens=add_special_tokens)
            if characters >= len(text) or len(ids) > enough + TOKENS_NEAR_A_CUT:
                return list(ids)
            characters *= 2

    async def Detokenize(
        self, request: pb.DetokenizeRequest, context: Context
    ) -> pb.DetokenizeResponse:
        text = await asyncio.to_thread(
            self._tokenizer.decode,
            [token for token in request.ids if token < len(self._pieces)],
            skip_special_tokens=request.skip_special_tokens,
            clean_up_tokenization_spaces=False,
        )
        return pb.DetokenizeResponse(text=text)

    async def Decode(
        self, batches: AsyncIterator[pb.DecodeBatch], context: Context
    ) -> AsyncIterator[pb.DeltaBatch]:
        outputs: dict[int, OutputText] = {}
        async for batch in batches:
            yield self._decode(batch, outputs)

    def _decode(self, batch: pb.DecodeBatch, outputs: dict[int, OutputText]) -> pb.DeltaBatch:
        for options in batch.opens:
            outputs[options.key] = OutputText(options, self._pieces, self._special)
        ids, end, texts, stops = batch.ids[:], 0, list[str](), []
        for key, count, last in zip(batch.keys, batch.counts, batch.last, strict=True):
            text, stop = outputs[key].feed(ids[end : (end := end + count)], last)
            if stop:
                stops.append(pb.StopMatch(feed=len(texts), tokens=stop.tokens, text=stop.text))
            texts.append(text)
        for key in batch.closes:
            del outputs[key]
        return pb.DeltaBatch(texts=texts, stops=stops)
