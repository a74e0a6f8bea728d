"""What the server refuses to go beyond. docs/serving.md states each of these."""

BODY_BYTES = 8 * 2**20
BODY_SECONDS = 60

CHOICES = 128  # Of one request: its prompts times `n`.
QUEUE = 1024  # The choices of all requests that are running or waiting.

# Both are summed over a request's choices.
PROMPT_TOKENS = 2**22
PROMPT_LOGPROBS = 2**20

STOPS = 16
STOP_CHARACTERS = 256
STOP_TOKENS = 256
TOOLS = 128

DRAIN_SECONDS = 60
