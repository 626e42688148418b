"""A small client for Baton's gRPC API.

with Client("127.0.0.1:30001") as client:
    for piece in client.generate([{"role": "user", "content": "Hello"}], max_new_tokens=32):
        print(piece.text, end="")
"""

import json
from collections.abc import Generator, Mapping, Sequence
from typing import Any, Self

import grpc

from baton.protos import router_pb2 as pb
from baton.protos.generation_pb2 import ChatMessage, LogprobOptions, SamplingParams, TokenIds
from baton.protos.router_pb2_grpc import RouterStub

__all__ = ["Client"]

Messages = Sequence[Mapping[str, str]]


class Client:
    """Calls raise grpc.RpcError, whose details() name the cause."""

    def __init__(
        self,
        address: str = "127.0.0.1:30001",
        api_key: str | None = None,
        *,
        credentials: grpc.ChannelCredentials | None = None,
    ) -> None:
        """For a server with TLS, `credentials` come from grpc.ssl_channel_credentials."""
        options = [("grpc.max_receive_message_length", -1)]
        if credentials is None:
            self._channel = grpc.insecure_channel(address, options)
        else:
            self._channel = grpc.secure_channel(address, credentials, options)
        self._stub = RouterStub(self._channel)
        self._metadata = (("authorization", f"Bearer {api_key}"),) if api_key else ()

    def generate(
        self,
        prompt: str | Sequence[int] | Messages,
        *,
        logprobs: int | None = None,
        rid: str = "",
        cache_salt: str = "",
        priority: int | None = None,
        routing_key: str = "",
        routed_dp_rank: int | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        continue_final_message: bool = False,
        require_reasoning: bool = False,
        custom_logit_processor: str = "",
        lora_path: str = "",
        **sampling: Any,
    ) -> Generator[pb.GenerateResponse, None, None]:
        """Streams the answer to a text, token ids or chat messages. Closing it stops the work.

        `sampling` takes the fields of SamplingParams, and JSON also as a dict. `logprobs` is the
        number of alternatives.
        """
        for name in ("stop", "stop_regex"):
            if isinstance(sampling.get(name), str):
                sampling[name] = [sampling[name]]
        for name in ("json_schema", "structural_tag", "custom_params_json"):
            if isinstance(sampling.get(name), Mapping):
                sampling[name] = json.dumps(sampling[name])
        request = pb.GenerateRequest(
            **prompt_field(prompt, chat_template_kwargs, continue_final_message),
            sampling=SamplingParams(**sampling),
            logprobs=None if logprobs is None else LogprobOptions(top=logprobs),
            rid=rid,
            cache_salt=cache_salt,
            priority=priority,
            routing_key=routing_key,
            routed_dp_rank=routed_dp_rank,
            require_reasoning=require_reasoning,
            custom_logit_processor=custom_logit_processor,
            lora_path=lora_path,
        )
        call = self._stub.Generate(request, metadata=self._metadata)
        try:
            yield from call
        finally:
            call.cancel()

    def embed(
        self,
        prompts: Sequence[str] | Sequence[Sequence[int]],
        second_texts: Sequence[str] = (),
        *,
        dimensions: int | None = None,
        lora_path: str = "",
    ) -> list[list[float]]:
        """For each text, pair or list of ids: its embedding, or its classes' logits."""
        if isinstance(prompts, str):
            raise TypeError("embed takes a list of prompts")
        request = pb.EmbedRequest(
            texts=[each for each in prompts if isinstance(each, str)],
            input_ids=[TokenIds(ids=each) for each in prompts if not isinstance(each, str)],
            second_texts=second_texts,
            dimensions=dimensions,
            lora_path=lora_path,
        )
        vectors = self._stub.Embed(request, metadata=self._metadata).vectors
        return [vector.values[:] for vector in vectors]

    def tokenize(self, prompt: str | Messages) -> list[int]:
        request = pb.TokenizeRequest(**prompt_field(prompt, None, False))
        return list(self._stub.Tokenize(request, metadata=self._metadata).ids)

    def detokenize(self, ids: Sequence[int]) -> str:
        return self._stub.Detokenize(TokenIds(ids=ids), metadata=self._metadata).text

    def abort(self, rid: str) -> None:
        self._stub.Abort(pb.AbortRequest(rid=rid), metadata=self._metadata)

    def model(self) -> pb.Model:
        return self._stub.GetModel(pb.GetModelRequest(), metadata=self._metadata)

    def close(self) -> None:
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def prompt_field(
    prompt: Any, variables: Mapping[str, Any] | None, leave_open: bool
) -> dict[str, Any]:
    if isinstance(prompt, str):
        return {"text": prompt}
    if prompt and not isinstance(prompt[0], Mapping):
        return {"input_ids": TokenIds(ids=prompt)}
    chat = pb.Chat(
        messages=[ChatMessage(**message) for message in prompt],
        template_kwargs_json=json.dumps(dict(variables or {})),
        continue_final_message=leave_open,
    )
    return {"chat": chat}
