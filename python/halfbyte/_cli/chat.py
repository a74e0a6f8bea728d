"""Talk with a model."""

import argparse
import bisect
import sys

import halfbyte
from halfbyte._cli import common, terminal

_HELP = """\
Enter          sends the message; a pasted block is one message
Alt-Enter      begins a new line
Up, Down       recall earlier messages
Ctrl-C         clears the message, or stops an answer
/clear         starts over
/help          shows this
/exit, Ctrl-D  leaves"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    common.add_model_arguments(parser)
    common.add_sampling_arguments(parser, max_tokens=None)


def run(arguments: argparse.Namespace) -> int:
    conversation = _Conversation(common.load_model(arguments), arguments)
    interactive = sys.stdin.isatty()
    if interactive:
        terminal.note("/help lists the keys and commands. Ctrl-D or /exit leaves.")
    for message in map(_trimmed, terminal.typed_messages() if interactive else terminal.input_lines()):
        if message == "/exit":
            break
        if message == "/clear":
            conversation.clear()
        elif message == "/help":
            terminal.note(_HELP)
        elif message:
            try:
                conversation.answer(message)
            except (KeyboardInterrupt, halfbyte.Error) as error:
                # The conversation goes on without this turn. A GPU that has faulted stays unusable.
                if not interactive or isinstance(error, halfbyte.DeviceError):
                    raise
                if isinstance(error, halfbyte.Error):
                    terminal.report("error", str(error))
    return 0


def _trimmed(message: str) -> str:
    """A block keeps the indentation of its first line."""
    return message.rstrip().lstrip("\n") if "\n" in message.strip() else message.strip()


class _Conversation:
    """A turn is a message with its reply."""

    def __init__(self, model: halfbyte.Model, arguments: argparse.Namespace) -> None:
        self._model = model
        self._arguments = arguments
        self._options = common.sampling_options(model, arguments)
        self._turns: list[tuple[str, str]] = []
        # A missing template or a wrong option should show before the user has typed anything.
        self._start([], "", arguments.max_tokens).close()

    def clear(self) -> None:
        self._turns = []

    def answer(self, message: str) -> None:
        """Shows the reply. If it raises, the conversation is as it was."""
        dropped = self._turns_to_drop(message)
        kept = self._turns[dropped:]
        with self._start(kept, message, self._arguments.max_tokens) as stream:
            if dropped:
                terminal.note(
                    f"The context is full: dropped the oldest {dropped} of {len(self._turns)} turns."
                )
            self._turns = [*kept, (message, common.show(stream))]

    def _turns_to_drop(self, message: str) -> int:
        context, count = self._model.max_context, len(self._turns)
        most = self._arguments.max_tokens
        needed = context // 4 if most is None else min(most, context // 4)

        def leaves(room: int, dropped: int) -> bool:
            try:
                return self._start(self._turns[dropped:], message, 0).prompt_tokens + room <= context
            except (halfbyte.ArgumentError, halfbyte.OutOfMemoryError):
                return False  # If the length is not the cause, the reply itself raises it again.

        if not count or leaves(needed, 0):
            return 0
        if not leaves(needed, count - 1):
            return count
        # After a drop the whole conversation is read again, so one drop should make room for several turns.
        return bisect.bisect_left(range(count - 1), True, key=lambda dropped: leaves(context // 2, dropped))

    def _start(
        self, turns: list[tuple[str, str]], message: str, max_tokens: int | None
    ) -> halfbyte.Stream[str]:
        """With a `max_tokens` of 0 the model reads nothing, and the stream only counts the prompt."""
        messages = []
        for asked, reply in turns:
            messages += [{"role": "user", "content": asked}, {"role": "assistant", "content": reply}]
        messages.append({"role": "user", "content": message})
        arguments = argparse.Namespace(**{**vars(self._arguments), "max_tokens": max_tokens})
        return common.start_reply(self._model, messages, arguments, self._options)
