"""A request as workers see it, and the tokens that they give back."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

Index = Annotated[int, Meta(ge=0, lt=2**31)]  # a token id, or a place in a table
Count = Annotated[int, Meta(ge=1, lt=2**31)]
FinishReason = Literal["stop", "length"]

NO_TOKEN = -1  # stands for the token when `max_tokens` is 0


class Sampling(Struct, frozen=True, kw_only=True):
    """How to choose tokens and when to stop, validated and with every default filled in."""

    max_tokens: Index
    seed: int = 0  # fits a signed 64-bit integer
    temperature: float = 0.0  # 0 is greedy; otherwise at least 1e-5
    top_k: int = 0  # 0 is off; otherwise below the vocabulary's size
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0  # over prompt and output
    presence_penalty: float = 0.0  # over output
    frequency_penalty: float = 0.0  # over output
    logit_bias: dict[int, float] = {}
    stop_token_ids: tuple[int, ...] = ()  # the EOS ids too, unless they are to be ignored
    min_tokens: int = 0  # stop_token_ids cannot be sampled while the output is shorter
    logprobs: int | None = None  # alternatives to report beside each sampled token
    prompt_logprobs: int | None = None  # the same for the prompt's tokens
    grammar: str | None = None  # in llguidance's form

    @property
    def penalised(self) -> bool:
        return (self.repetition_penalty, self.frequency_penalty, self.presence_penalty) != (1, 0, 0)


class Logprobs(Struct, array_like=True, gc=False):
    """Finite log-probabilities at one position, before penalties, masks and temperature."""

    logprob: float  # of the token that is there
    top_ids: list[int]  # likeliest first
    top_logprobs: list[float]


class Fork(Struct, array_like=True):
    """A further choice, which starts from the prompt's KV and computes its own output again."""

    choice: int
    output: list[Index] = []


class Job(Struct, kw_only=True):
    """The resume record: all that any worker needs to start a choice or to carry it on."""

    id: int  # new for each attempt, so that an earlier attempt's messages match nothing
    prompt: list[Index]
    sampling: Sampling
    choice: int = 0
    output: list[Index] = []
    forks: list[Fork] = []
    priority: int = 0
    request: int = 0  # the same for all prompts of one request, which have one fair share
    arrival: int = 0  # the prompt's queue position, which it keeps from one attempt to the next
    cache_salt: str | None = None
    keys: list[bytes] = []  # of leading full blocks, if the sender has hashed them already


class Token(Struct, array_like=True, gc=False):
    job: int
    choice: int
    position: int  # in the choice's output
    token: Annotated[int, Meta(ge=NO_TOKEN, lt=2**31)]
    finish: FinishReason | None = None
    logprobs: Logprobs | None = None
