"""From the keywords of a call to the engine's requests, and from its tokens to continuations."""
