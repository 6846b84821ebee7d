"""The limits on one request. docs/api.md states them."""

from kvrelay.proxy.text.formats import lark

MAX_BODY_BYTES = 8 << 20
MAX_BODY_MARKS = 250_000  # decoding holds the GIL, and is slowest for containers and strings
MAX_N = 128
MAX_PROMPTS = 1024
MAX_CHOICES = 2048  # prompts times n
MAX_MESSAGES = 10_000
MAX_STOP_STRINGS = 64
MAX_STOP_CHARS = 1024
MAX_LISTED_TOKENS = 1024  # in stop_token_ids, and in logit_bias
MAX_LOGPROBS = 20
MAX_PROMPT_ENTRIES = 4_000_000  # prompt tokens and their alternatives, repeated in a response
MAX_TOOLS = 512
MAX_TEMPLATE_VARIABLES = 256
MAX_GRAMMAR_CHARS = lark.MAX_CHARS
MAX_NESTING = 64
MAX_TOKENIZE_TOKENS = 1 << 18  # or the context, if that is longer
MAX_LABEL_CHARS = 1024
