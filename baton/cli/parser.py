"""The command line's flags: their spellings, and the help."""

import argparse
from collections.abc import Collection, Sequence
from dataclasses import Field, fields
from typing import Any, Literal, NoReturn

from baton.config.documents import snake_case
from baton.config.flags import FLAGS, NAMES, full_name, option, to_text, value_type
from baton.config.foreign import FOREIGN
from baton.config.settings import GROUPS

# What --help shows.
COMMON = frozenset(
    """model_path dtype context_length prefill_workers decode_workers host port advertise_host
    redis_url log_level api_key served_model_name chat_template device max_running_requests
    max_total_tokens enable_hierarchical_cache hicache_storage_backend
    mem_fraction_static tp_size""".split()  # noqa: SIM905
)
EPILOG = "--help-all shows every flag. SGLang's other flags get a notice or a reason."


class Parser(argparse.ArgumentParser):
    # The groups that its help shows, if it takes the server's flags.
    groups: Collection[type] | None = None

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message} (see --help)\n")

    def add_flags(self, shown: Collection[type]) -> None:
        """Each such command takes all flags, so that services can share one set."""
        self.groups, self.epilog = shown, EPILOG
        self.add_argument("--help-all", action="help", help=argparse.SUPPRESS)
        self.add_argument("--config", metavar="FILE", help="Flags in YAML or JSON.")

    def parse_known_args(  # type: ignore[override]
        self, args: Sequence[str] | None = None, namespace: Any = None
    ) -> tuple[argparse.Namespace, list[str]]:
        if args is not None and self.groups is not None:
            args = list(map(self._spell_out, args))
            self._declare({word.partition("=")[0] for word in args}, self.groups)
        return super().parse_known_args(args, namespace)

    def _spell_out(self, word: str) -> str:
        typed, equals, value = word.partition("=")
        if not typed.startswith("--") or typed == "--" or " " in typed:
            return word
        own = [snake_case(name) for name in self._option_string_actions if name.startswith("--")]
        try:
            return option(full_name(snake_case(typed), [*own, *NAMES])) + equals + value
        except ValueError as error:
            self.error(f"{typed}: {error}")

    def _declare(self, words: Collection[str], shown: Collection[type]) -> None:
        """Only now, since the help depends on the words, and few of SGLang's flags are in use."""
        for group in GROUPS:
            section = self.add_argument_group(group.__doc__)
            for flag in fields(group):
                is_shown = group in shown and (flag.name in COMMON or "--help-all" in words)
                add_flag(section, flag.name, describe(flag) if is_shown else argparse.SUPPRESS)
        for name, foreign in FOREIGN.items():
            if option(name) in words:
                how: Any = {"nothing": {"action": "store_true"}, "several": {"nargs": "*"}}
                hidden: Any = {"default": argparse.SUPPRESS, "help": argparse.SUPPRESS}
                self.add_argument(option(name), **hidden, **how.get(foreign.takes, {}))


def add_flag(section: argparse._ActionsContainer, name: str, meaning: str) -> None:
    """Its words stay words until read_settings."""
    kind, _ = value_type(flag := FLAGS[name])
    how: dict[str, Any] = {"metavar": placeholder(flag), "nargs": "+" if kind is tuple else None}
    if kind is bool:
        how = {"action": "store_true"}
    section.add_argument(option(name), default=argparse.SUPPRESS, help=meaning, **how)


def placeholder(flag: Field[Any]) -> str:
    kind, choices = value_type(flag)
    names = {int: "N", float: "N", dict: "JSON", Literal: "|".join(map(str, choices))}
    return names.get(choices[0] if kind is tuple else kind, "TEXT")


def default_text(flag: Field[Any]) -> str:
    if flag.default in (None, "", ()) or isinstance(flag.default, bool):
        return ""
    return to_text(flag.default).removesuffix(".0")


def describe(flag: Field[Any]) -> str:
    default = default_text(flag)
    return str(flag.metadata["meaning"]) + (default and f" (default {default})")
