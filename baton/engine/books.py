"""What the scheduler keeps in columns by seat, and what it counts."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from baton.engine.job import Job
from baton.engine.request import Output


class Seats:
    """What changes at every step, by seat."""

    def __init__(self, count: int) -> None:
        column = partial(np.zeros, count, np.int64)
        self.planned = column()  # positions that are computed, or will be by the steps in flight
        self.known = column()  # tokens that exist, or will after those steps
        self.given = column()  # tokens that it had when it got its seat
        self.goal = column()  # positions to compute; 0 while the job must not run
        self.max_length = column()
        self.mapped = column()  # positions whose pages the runner has been told of
        self.save_at = column()  # the next position at which a step ends, to save the state
        self.spans = np.zeros(count, bool)  # whether it has media that attend both ways
        self.flights = column()  # steps in flight that use the seat
        self.stepped = column()  # in a pipeline, the number of the last such step
        self.priority = np.zeros(count)
        self.overdue_at = np.zeros(count)  # when its prompt goes first, whatever its priority
        self.scores = np.zeros(count, bool)  # whether it wants more of a row than a token
        self.quiet = np.zeros(count, bool)  # whether the job decodes, with only tokens to report
        self.alone = np.zeros(count, bool)
        self.guided = np.zeros(count, bool)
        # Where the tokens begin that were forced, and that the runner has not been told of; or 0.
        self.jumped = column()

    def take(self, seat: int, job: Job) -> None:
        self.known[seat] = self.given[seat] = len(job.tokens)
        self.priority[seat], self.alone[seat] = job.request.priority, job.alone
        self.max_length[seat] = job.max_length
        self.scores[seat] = any(job.unreported)
        self.mapped[seat], self.quiet[seat] = 0, False
        self.spans[seat] = any(each.both_ways for each in job.request.media)
        self.guided[seat], self.jumped[seat] = job.guide is not None, 0


@dataclass
class Counts:
    steps: int = 0
    computed_tokens: int = 0
    generated_tokens: int = 0
    # Those of them that a guide forced, and that were appended without a step of their own.
    jumped_tokens: int = 0
    # Drafts that were verified, and those of them that are among the generated tokens.
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    hit_tokens: int = 0
    preemptions: int = 0
    # Those of them that made room for a higher priority.
    displacements: int = 0
    # Jobs summed over steps, and the times that a step ended inside a prompt.
    batched_jobs: int = 0
    split_prompts: int = 0

    def count_output(self, output: Output) -> None:
        self.generated_tokens += len(output.tokens)
        self.jumped_tokens += max(len(output.tokens) - output.accepted - 1, 0)
        self.drafted_tokens += output.drafted
        self.accepted_tokens += output.accepted
