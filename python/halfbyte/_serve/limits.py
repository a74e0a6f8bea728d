"""What the server refuses to go beyond. docs/serving.md states each of these."""

HEADER_BYTES = 2**16
IDLE_SECONDS = 75  # Longer than clients keep an idle connection, so that none is closed under a request.
SEND_SECONDS = 60  # For which a client may take no byte of its answer.

BODY_BYTES = 8 * 2**20
BODY_SECONDS = 60
JSON_ITEMS = 2**16
SCHEMA_BYTES = 2**18

CHOICES = 128  # Of one request: its prompts times `n`.
QUEUE = 1024  # The choices of all requests that are running or waiting.
QUEUE_BYTES = 2**28  # Their bodies.

# These are summed over a request's choices.
PROMPT_TOKENS = 2**22
PROMPT_LOGPROBS = 2**20
HELD_LOGPROBS = 2**22  # Of an answer that is not streamed.

BIASES = 1024
STOPS = 16
STOP_CHARACTERS = 256
STOP_TOKENS = 256
TOOLS = 128

DRAIN_SECONDS = 60
