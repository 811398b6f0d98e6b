"""Renders chats as transformers does, and finds the assistant's text in the result. It is compiled into pptrain.

The first line of input holds the template. Each further line is a record, and is answered with the rendered text
in parts that are untrained and trained in turn.
"""

from __future__ import annotations

import json
import re
import signal
import sys
from datetime import datetime
from os.path import commonprefix
from typing import Any, Callable, NoReturn

import jinja2
import jinja2.ext
import jinja2.nodes
import jinja2.parser
import jinja2.sandbox

# Takes the place of an answer, to show where the template puts it. It is a noncharacter, which text does not use.
PLACEHOLDER = "\ufdd0"
STAND_IN = {"role": "assistant", "content": PLACEHOLDER}


class ChatError(Exception):
    """A message for the user."""


class GenerationTag(jinja2.ext.Extension):
    """Lets templates with transformers' `generation` blocks render; the blocks are not needed to find answers."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


class Chat:
    def __init__(self, template: str, variables: dict[str, str], added_tokens: list[str]) -> None:
        environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[GenerationTag, jinja2.ext.loopcontrols]
        )
        environment.filters["tojson"] = to_json
        environment.globals.update(raise_exception=raise_exception, strftime_now=datetime.now().strftime)
        self.template = environment.from_string(template)
        self.variables = {**variables, "tools": None, "documents": None}
        tokens = sorted((token for token in added_tokens if token.strip()), key=len, reverse=True)
        self.terminator = re.compile(r"\s*(?:{})".format("|".join(map(re.escape, tokens)) or "(?!)"))

    def render(self, messages: list[dict[str, Any]], prompt: bool = False) -> str:
        return self.template.render(messages=messages, add_generation_prompt=prompt, **self.variables)

    def verbatim_spans(
        self, text: str, messages: list[dict[str, Any]], turns: list[int]
    ) -> list[tuple[int, int]] | None:
        """Finds all answers with one more rendering, unless the template does more than trim them."""
        frames = self.render([STAND_IN if m["role"] == "assistant" else m for m in messages]).split(PLACEHOLDER)
        if len(frames) != len(turns) + 1 or not text.startswith(frames[0]):
            return None
        spans, at = [], len(frames[0])
        for turn, frame in zip(turns, frames[1:]):
            content = messages[turn]["content"]
            answer = next((form for form in (content, content.strip()) if text.startswith(form + frame, at)), None)
            if answer is None:
                return None
            spans.append((at, at + len(answer)))
            at += len(answer) + len(frame)
        return spans if at == len(text) else None

    def rewritten_span(self, text: str, messages: list[dict[str, Any]], turn: int) -> tuple[int, int]:
        """What survives of one answer is what changes when it is replaced."""
        without = self.render([*messages[:turn], STAND_IN, *messages[turn + 1 :]])
        begin = len(commonprefix([text, without]))
        end = len(text) - len(commonprefix([text[begin:][::-1], without[begin:][::-1]]))
        if begin < end and not without.startswith(PLACEHOLDER, begin):
            # The template gave the stand-in an empty reasoning block, which opens as the answer's own does.
            prompt = self.render(messages[:turn], prompt=True)
            if text.startswith(prompt):
                begin = min(begin, len(prompt))
        return begin, end

    def parts(self, record: dict[str, Any]) -> list[str]:
        messages = record["messages"]
        text = self.render(messages)
        turns = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
        spans = self.verbatim_spans(text, messages, turns) or [self.rewritten_span(text, messages, t) for t in turns]
        cuts = [0]
        for turn, (begin, end) in zip(turns, spans):
            if begin == len(text):
                continue  # the template drops this turn
            terminator = self.terminator.match(text, end)
            if not terminator and turn == len(messages) - 1:
                raise ChatError(
                    "the chat template puts no special token after the answer, so the model could not learn to stop. "
                    "Add eos_token there, in a chat_template.jinja in the model's folder"
                )
            cuts += [max(begin, cuts[-1]), max(terminator.end() if terminator else end, cuts[-1])]
        return [text[begin:end] for begin, end in zip(cuts, [*cuts[1:], len(text)])]


def answer(work: Callable[[Any], Any], line: bytes) -> None:
    try:
        reply = json.dumps({"parts": work(json.loads(line))}, ensure_ascii=False).encode()
    except ChatError as error:
        reply = json.dumps({"error": str(error)}).encode()
    except Exception as error:  # a template can fail in any way
        reply = json.dumps({"error": f"the model's chat template says: {error}. Change the record to suit it"}).encode()
    sys.stdout.buffer.write(reply + b"\n")
    sys.stdout.buffer.flush()


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle
    chats: list[Chat] = []

    def set_up(setup: dict[str, Any]) -> None:
        try:
            chats.append(Chat(**setup))
        except jinja2.TemplateSyntaxError as error:
            raise ChatError(f"line {error.lineno} of the model's chat template: {error}. Repair it") from error

    answer(set_up, sys.stdin.buffer.readline())
    for line in sys.stdin.buffer:
        answer(chats[0].parts, line)


if __name__ == "__main__":
    main()
