"""Starts the tokenizer service."""

from baton.cluster.member import Member
from baton.cluster.parent import report
from baton.config.settings import Settings
from baton.models.source import model_name
from baton.protos.tokenizer_pb2_grpc import add_TokenizerServicer_to_server
from baton.services.tokenizer.loading import load_template, load_tokenizer
from baton.services.tokenizer.service import TokenizerService


async def main(settings: Settings) -> None:
    member = Member("tokenizer", settings)
    report("progress", "loading the tokenizer")
    tokenizer = load_tokenizer(settings)
    path = settings.tokenizer_path or model_name(settings)
    service = TokenizerService(tokenizer, load_template(settings, tokenizer), path)
    member.server.add("Tokenizer", add_TokenizerServicer_to_server, service)
    await member.serve()
