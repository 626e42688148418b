"""The sizes of synthetic workloads, from which both their requests and their limits follow."""

from argparse import Namespace
from dataclasses import dataclass
from typing import Literal

Counted = Literal["prompt", "output"]


@dataclass(frozen=True)
class Shape:
    """Groups of chats. A chat starts with its group's prefix, and each turn adds to its prompt."""

    chats_per_group: int
    input_len: int
    output_len: int
    groups: int = 1
    prefix_len: int = 0
    turns: int = 1
    concurrency: int | None = None

    @property
    def chats(self) -> int:
        return self.groups * self.chats_per_group

    @property
    def longest(self) -> int:
        return self.prompt_len(self.turns) + self.output_len

    @property
    def counted(self) -> Counted:
        """The tokens whose rate sums the workload up."""
        return "prompt" if self.output_len == 1 else "output"

    @property
    def counted_tokens(self) -> int:
        if self.counted == "output":
            return self.chats * self.turns * self.output_len
        return self.chats * sum(self.prompt_len(turn + 1) for turn in range(self.turns))

    def prompt_len(self, turns: int) -> int:
        return self.prefix_len + turns * self.input_len


PRESETS = {
    "solo": Shape(1, input_len=64, output_len=128),
    "batch": Shape(16, input_len=128, output_len=128),
    "long": Shape(1, input_len=2048, output_len=1),
    "agents": Shape(8, input_len=64, output_len=32, prefix_len=1024, turns=3),
}


def chosen_shapes(flags: Namespace) -> dict[str, Shape]:
    if flags.preset:
        return {name: PRESETS[name] for name in flags.preset}
    if flags.dataset_name == "random":
        sizes = flags.num_prompts, flags.random_input_len, flags.random_output_len
        return {"random": Shape(*sizes, concurrency=flags.max_concurrency)}
    shape = Shape(
        flags.gsp_prompts_per_group,
        flags.gsp_question_len,
        flags.gsp_output_len,
        flags.gsp_num_groups,
        flags.gsp_system_prompt_len,
        flags.gsp_num_turns,
        flags.max_concurrency,
    )
    return {"shared-prefix": shape}
