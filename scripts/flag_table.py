"""Prints docs/flags.md from the flags' declarations."""

from dataclasses import fields

from baton.config.flags import default_text, option_name, placeholder, value_type
from baton.config.settings import GROUPS

print("""\
# Flags

<!-- Made by: python scripts/flag_table.py > docs/flags.md -->

Each flag can also be a variable: `--page-size 32` is `BATON_PAGE_SIZE=32`, a switch is `1` or `0`,
and a list has spaces between its items. The command line wins. Any unambiguous prefix of a flag
works. All commands take all flags, so that services can share one set; each reads the groups that
its `--help` shows. A flag that is not listed here is refused.""")

for group in GROUPS:
    print(f"\n## {group.__doc__}\n\n| Flag | Default | Meaning |\n|---|---|---|")
    for flag in fields(group):
        names = ", ".join(filter(None, [option_name(flag), flag.metadata["alias"]]))
        value = "" if value_type(flag)[0] is bool else " " + placeholder(flag).replace("|", "\\|")
        print(f"| `{names}{value}` | {default_text(flag)} | {flag.metadata['meaning']} |")
