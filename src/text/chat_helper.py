"""Renders chats as transformers does, and finds the assistant's text in the result. It is compiled into pptrain.

A line of input holds a template for the lines after it, or a list of chats. The answer has, for each chat, either a
message or the rendered text in parts, of which every second one is an assistant turn. A turn that has tool results
inside it is again a list of parts, of which those are every second one.
"""

from __future__ import annotations

import contextlib
import functools
import json
import os
import re
import sys
import time
from datetime import datetime
from typing import Any, Dict, List, NoReturn, Optional, Tuple, Union

import jinja2
import jinja2.ext
import jinja2.nodes
import jinja2.parser
import jinja2.runtime
import jinja2.sandbox
import jinja2.utils

Message = Dict[str, Any]
Tools = Optional[List[Any]]
Span = Tuple[int, int]
Parts = List[Union[str, List[str]]]

# Takes the place of a turn's text, to show where the template puts it. It is a noncharacter, which text does not use.
PLACEHOLDER = "\ufdd0"
NUMBERED = re.compile(f"{PLACEHOLDER}([0-9]+){PLACEHOLDER}")
STAND_IN = {"role": "assistant", "content": PLACEHOLDER}
STAND_IN_TOOLS = [
    {"type": "function", "function": {"name": PLACEHOLDER, "description": "", "parameters": {"properties": {}}}}
]
DICT_ATTRIBUTES = frozenset(dir(dict))
PLAIN_TYPES = (str, jinja2.runtime.LoopContext, jinja2.utils.Namespace)
MUST_BE_SHOWN = {"system": "system prompt", "tool": "tool results"}
# In gpt-oss's format, the model itself names the channel of each message.
CHANNEL = re.compile(r"<\|channel\|>(\w+<\|message\|>)?$")
MOST_OUTLINES = 1000
REASONING_NAMES = ("reasoning_content", "thinking", "reasoning", "thinking_content", "thought", "thoughts")
RESERVED_ARGUMENTS = ("messages", "tools", "add_generation_prompt", "continue_final_message", "chat_template")

OTHER_TEMPLATE = "name another template with data.chat_template"
MERGE_SYSTEM = f'Put it into the first user turn with data.system_turn = "merge", or {OTHER_TEMPLATE}'
NO_TERMINATOR = (
    "the chat template puts no special token after the answer, so the model could not learn to stop. "
    f"Add eos_token there, or {OTHER_TEMPLATE}"
)


class ChatError(Exception):
    """A message for the user."""


def refuse_dropped(what: str) -> NoReturn:
    remedy = MERGE_SYSTEM if what == "system prompt" else f"Take them out of the data, or {OTHER_TEMPLATE}"
    raise ChatError(f"the chat template silently drops the {what}. {remedy}")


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


class Sandbox(jinja2.sandbox.ImmutableSandboxedEnvironment):
    """The environment of transformers. Its verdicts are the same, but take a fraction of the time."""

    def __init__(self, date: str) -> None:
        super().__init__(trim_blocks=True, lstrip_blocks=True, extensions=[GenerationTag, jinja2.ext.loopcontrols])
        self.filters["tojson"] = to_json
        self.globals.update(raise_exception=raise_exception, strftime_now=datetime.fromisoformat(date).strftime)
        self.plain_attributes: set[tuple[type, str]] = set()

    def getattr(self, obj: Any, attribute: str) -> Any:
        kind = type(obj)
        if kind is dict and attribute not in DICT_ATTRIBUTES:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        if (kind, attribute) in self.plain_attributes and hasattr(obj, attribute):
            return getattr(obj, attribute)
        # For these types, safety goes by the name alone. The sandbox has a str.format of its own.
        if kind in PLAIN_TYPES and "format" not in attribute and self.is_safe_attribute(obj, attribute, None):
            self.plain_attributes.add((kind, attribute))
        return super().getattr(obj, attribute)

    def load(self, source: str) -> jinja2.Template:
        template = self.from_string(source)
        template.globals = dict(template.globals)  # each rendering copies them, which is slow for a chain of maps
        return template


def shared_start(one: str, other: str) -> int:
    """By halving, since a loop over the characters is slow."""
    low, high = 0, min(len(one), len(other))
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if one.startswith(other[low:middle], low) else (low, middle - 1)
    return low


def with_turn(messages: list[Message], turn: int, message: Message) -> list[Message]:
    return [*messages[:turn], message, *messages[turn + 1 :]]


def with_text(message: Message, text: str) -> Message:
    """An assistant turn also loses its other fields, such as its reasoning: they are part of the answer."""
    if message["role"] != "assistant":
        return {**message, "content": text}
    kept = {name: message[name] for name in ("role", "content", "tool_calls") if name in message}
    return {**kept, "content": text} if text or message.get("content") else kept


def with_empty_texts(messages: list[Message]) -> list[Message]:
    return [{**message, "content": message.get("content") or ""} for message in messages]


def checked(arguments: dict[str, Any]) -> dict[str, Any]:
    for name in RESERVED_ARGUMENTS:
        if arguments.pop(name, None):
            raise ChatError(f"{name} cannot be an argument of the chat template, since pptrain sets it. Take it out")
    return arguments


def is_shown(message: Message) -> bool:
    """Templates pass over some empty contents, and a placeholder would stop them."""
    return bool(message.get("content")) or (message["role"] == "assistant" and "tool_calls" not in message)


def verbatim_spans(text: str, messages: list[Message], outline: list[str]) -> dict[int, Span] | None:
    """Where each turn's content stands in the text, unless the template does more than trim or quote it."""
    if not outline or not text.startswith(outline[0]):
        return None
    spans, at = {}, len(outline[0])
    for turn, frame in zip(map(int, outline[1::2]), outline[2::2]):
        content = messages[turn]["content"]
        if not text.startswith(content + frame, at):
            forms = (content.strip(), content.lstrip("\n"), content.rstrip(), to_json(content)[1:-1])
            content = next((form for form in forms if text.startswith(form + frame, at)), None)
        if content is None or turn in spans:
            return None
        spans[turn] = (at, at + len(content))
        at += len(content) + len(frame)
    return spans if at == len(text) else None


class Renderer:
    def __init__(
        self,
        template: str,
        tool_template: str | None,
        variables: dict[str, str],
        added_tokens: list[str],
        stop_tokens: list[str],
        arguments: dict[str, Any],
        date: str,
    ) -> None:
        sandbox = Sandbox(date)
        self.template = sandbox.load(template)
        self.tool_template = sandbox.load(tool_template) if tool_template else self.template
        self.variables = self.usual_variables = {**variables, "documents": None, **checked(arguments)}
        self.own_arguments = ""  # those of the chat at hand, as a key
        source = template + (tool_template or "")
        self.reasoning_name = next((name for name in REASONING_NAMES if re.search(rf"[.'\"]{name}\b", source)), None)
        self.reads_think_block = "</think>" in source
        self.has_channels = "<|channel|>final<|message|>" in source
        tokens = sorted((token for token in added_tokens if token.strip()), key=len, reverse=True)
        self.terminator = re.compile(r"\s*({})".format("|".join(map(re.escape, tokens)) or "(?!)"))
        self.outlines: dict[tuple[Any, ...], list[str]] = {}
        self.roles_that_show_tools: set[tuple[str, ...]] = set()
        self.closers: dict[str, str] = {}
        self.closers = self.missing_closers(stop_tokens)

    def missing_closers(self, stop_tokens: list[str]) -> dict[str, str]:
        """GLM ends an answer with the token that opens the next turn, so a chat's last answer lacks it. By role."""
        question = {"role": "user", "content": "?"}

        def token_after(*later: Message) -> str | None:
            found = self.terminator.match(
                (self.try_render([question, STAND_IN, *later], None) or "").partition(PLACEHOLDER)[2]
            )
            return found[1] if found else None

        if not stop_tokens or token_after():
            return {}
        tokens = {role: token_after({**question, "role": role}) for role in ("user", "tool")}
        return {role: token for role, token in tokens.items() if token and token in stop_tokens}

    def render(self, messages: list[Message], tools: Tools, prompt: bool = False) -> str:
        template = self.tool_template if tools else self.template
        text = template.render(self.variables, messages=messages, tools=tools, add_generation_prompt=prompt)
        if not self.closers or prompt or messages[-1]["role"] != "assistant":
            return text
        return text + self.closers.get("tool" if "tool_calls" in messages[-1] else "user", "")

    def try_render(self, messages: list[Message], tools: Tools) -> str | None:
        """For chats of our own making, which the template may refuse though it takes the user's."""
        try:
            return self.render(messages, tools)
        except Exception:
            return None

    def outline(self, messages: list[Message], tools: Tools) -> list[str]:
        """The text around the contents, with the number of a turn between each two pieces. Plain chats share it."""
        plain = not tools and all(len(message) == 2 and "content" in message for message in messages)
        shape = (self.own_arguments, *[(message["role"], not message.get("content")) for message in messages])
        if plain and shape in self.outlines:
            return self.outlines[shape]
        numbered = [
            with_text(message, f"{PLACEHOLDER}{turn}{PLACEHOLDER}" if is_shown(message) else "")
            for turn, message in enumerate(messages)
        ]
        text = self.try_render(numbered, tools)
        outline = [] if text is None else NUMBERED.split(text)
        if plain and len(self.outlines) < MOST_OUTLINES:
            self.outlines[shape] = outline
        return outline

    def check_nothing_dropped(self, text: str, messages: list[Message], tools: Tools, shown: list[str]) -> None:
        for turn, message in enumerate(messages):
            what = MUST_BE_SHOWN.get(message["role"])
            suspect = what and str(turn) not in shown and message["content"].strip()
            if suspect and self.try_render(with_turn(messages, turn, with_text(message, PLACEHOLDER)), tools) == text:
                refuse_dropped(str(what))
        if (
            tools
            and (roles := (self.own_arguments, *(message["role"] for message in messages)))
            not in self.roles_that_show_tools
        ):
            if self.try_render(messages, STAND_IN_TOOLS) == text:
                refuse_dropped("tools")
            if len(self.roles_that_show_tools) < MOST_OUTLINES:
                self.roles_that_show_tools.add(roles)

    def check_all_calls_shown(self, text: str, messages: list[Message], tools: Tools) -> None:
        """Some templates write only the first call of a turn."""
        for turn, message in enumerate(messages):
            if len(message.get("tool_calls", ())) > 1:
                fewer = {**message, "tool_calls": message["tool_calls"][:-1]}
                if self.try_render(with_turn(messages, turn, fewer), tools) == text:
                    refuse_dropped("tool calls after a turn's first")

    def rewritten_span(self, text: str, messages: list[Message], tools: Tools, turn: int) -> Span:
        """What survives of one answer is what changes when it is replaced."""
        without = self.render(with_turn(messages, turn, with_text(messages[turn], PLACEHOLDER)), tools)
        begin = shared_start(text, without)
        end = len(text) - shared_start(text[begin:][::-1], without[begin:][::-1])
        if begin < end and not without.startswith(PLACEHOLDER, begin):
            # The template gave the stand-in an empty reasoning block, which opens as the answer's own does.
            prompt = self.render(messages[:turn], tools, prompt=True)
            if text.startswith(prompt):
                begin = min(begin, len(prompt))
        return begin, end

    def calls_text(self, history: list[Message], tools: Tools, message: Message) -> str:
        """How the template writes a turn's tool calls and ends them: what it puts in the place of a plain answer."""
        plain = self.render([*history, STAND_IN], tools)
        calling = self.render([*history, message], tools)
        calls = calling[shared_start(plain, calling) :]
        if message["tool_calls"][0]["function"]["name"] not in calls:
            refuse_dropped("tool calls")
        usual = self.terminator.match(plain.rpartition(PLACEHOLDER)[2])
        tokens = list(self.terminator.finditer(calls))
        ends = [token.end() for token in tokens if usual and token[1] == usual[1]] or [token.end() for token in tokens]
        if not ends:
            raise ChatError(NO_TERMINATOR)
        return calls[: ends[-1]]

    def calls_span(self, text: str, start: int, messages: list[Message], tools: Tools, turn: int) -> Span:
        """A chat of one question is quick to render, and enough unless the template numbers its calls."""
        message = with_text(messages[turn], "")
        try:
            calls = self.calls_text([{"role": "user", "content": "?"}], tools and STAND_IN_TOOLS, message)
        except jinja2.TemplateError:
            calls = PLACEHOLDER
        if text.find(calls, start) < 0:
            calls = self.calls_text(messages[:turn], tools, message)
        if text.find(calls, start) < 0 and message.get("content") is not None:
            # The template may write any text, even an empty one, as a turn of its own.
            with contextlib.suppress(jinja2.TemplateError, TypeError):
                calls = self.calls_text(messages[:turn], tools, {**message, "content": None})
        if text.find(calls, start) < 0 and messages[turn].get("content"):
            # The turn's text may stand between its calls and their terminator.
            calls = calls[: max((token.start() for token in self.terminator.finditer(calls)), default=0)] or calls
        begin = text.find(calls, start)
        if begin < 0:
            raise ChatError(
                f"the chat template drops or rewrites earlier tool calls. Split the chat, or {OTHER_TEMPLATE}"
            )
        return begin, begin + len(calls)

    def plain_span(self, text: str, content: Span, is_last: bool) -> Span:
        if content[0] == len(text):
            return 0, 0  # the template drops this turn
        terminator = self.terminator.match(text, content[1])
        if not terminator and is_last:
            raise ChatError(NO_TERMINATOR)
        # Only a chat's history has <|end|> after a final answer. A model that learnt to write it would not stop there.
        if not terminator or (self.has_channels and not is_last and terminator[1] == "<|end|>"):
            return content
        return content[0], terminator.end()

    def calling_spans(
        self, text: str, start: int, messages: list[Message], tools: Tools, turn: int, content: Span
    ) -> list[Span]:
        """Two, if the template writes the calls' results before the turn's text, as Gemma 4's does."""
        begin, end = self.calls_span(text, start, messages, tools, turn)
        if content[0] >= content[1]:
            return [(begin, end)]
        if content[0] < end:
            return [(min(begin, content[0]), end)]
        later = [message["role"] for message in messages[turn + 1 :]]
        text_end = self.plain_span(text, content, False)[1]
        if later[:1] == ["tool"]:
            without = self.render(with_turn(messages, turn + 1, with_text(messages[turn + 1], PLACEHOLDER)), tools)
            if shared_start(text, without) < content[0]:
                goes_on = next((role for role in later if role != "tool"), None) == "assistant"
                return [(begin, end), (content[0], content[1] if goes_on else text_end)]
        return [(begin, text_end)]

    def with_reasoning_named(self, message: Message) -> Message:
        """Templates differ in the field that they read it from, and some find it only in the text."""
        reasoning = message.get("reasoning_content")
        if not reasoning or message["role"] != "assistant":
            return message
        others = {name: value for name, value in message.items() if name != "reasoning_content"}
        if self.reasoning_name or not self.reads_think_block:
            return {**others, self.reasoning_name or "reasoning_content": reasoning}
        return {**others, "content": f"<think>\n{reasoning.strip()}\n</think>\n\n{message.get('content') or ''}"}

    def rendering(self, messages: list[Message], tools: Tools) -> tuple[str, list[Message]]:
        """A turn without text stays so, unless the template then fails or prints None. Also returns the turns taken."""
        if all(message.get("content") is not None for message in messages):
            return self.render(messages, tools), messages
        text, filled = self.try_render(messages, tools), with_empty_texts(messages)
        if text is None:
            return self.render(filled, tools), filled
        other = self.try_render(filled, tools) if "None" in text else None
        return (other, filled) if other and other.count("None") < text.count("None") else (text, messages)

    def parts(self, messages: list[Message], tools: Tools, legacy: bool) -> Parts:
        text, messages = self.rendering(messages, tools)
        outline = self.outline(messages, tools)
        self.check_nothing_dropped(text, messages, tools, outline[1::2])
        if not legacy:
            self.check_all_calls_shown(text, messages, tools)
        found = verbatim_spans(text, messages, outline)
        parts: Parts = []
        done = 0
        for turn, message in enumerate(messages):
            if message["role"] != "assistant":
                continue
            if found is None:
                content = self.rewritten_span(text, messages, tools, turn)
            else:
                content = found.get(turn, (len(text), len(text)))
            if "tool_calls" in message:
                start = max(done, (found or {}).get(turn - 1, (0, 0))[1])
                spans = self.calling_spans(text, start, messages, tools, turn, content)
            else:
                spans = [self.plain_span(text, content, turn == len(messages) - 1)]
            cuts = [done, *(max(cut, done) for span in spans for cut in span)]
            if self.has_channels and (channel := CHANNEL.search(text, max(done, cuts[1] - 40), cuts[1])):
                cuts[1] = channel.start()
            before, *answer = (text[begin:end] for begin, end in zip(cuts, cuts[1:]))
            parts += [before, answer[0] if len(answer) == 1 else answer]
            done = cuts[-1]
        return [*parts, text[done:]]

    def reply_to(self, chat: dict[str, Any]) -> Parts | str:
        try:
            arguments = checked(chat.get("arguments", {}))
            self.variables = {**self.usual_variables, **arguments} if arguments else self.usual_variables
            self.own_arguments = to_json(arguments) if arguments else ""
            messages = chat["messages"]
            if "has_reasoning" in chat:
                messages = [self.with_reasoning_named(message) for message in messages]
            if "open" in chat:
                return [self.render(messages, chat["tools"], True)]
            return self.parts(messages, chat["tools"], "legacy" in chat)
        except ChatError as error:
            return str(error)
        except Exception as error:  # a template can fail in any way
            about_system = str(error).lower().startswith("system")
            remedy = MERGE_SYSTEM if about_system else f"Change the record to suit it, or {OTHER_TEMPLATE}"
            return f"the model's chat template says: {str(error)[:500]}. {remedy}"


def answer(reply: Any) -> None:
    sys.stdout.buffer.write(to_json(reply).encode(errors="replace") + b"\n")
    sys.stdout.buffer.flush()


@functools.lru_cache(maxsize=8)
def renderer_for(setup: bytes) -> Renderer:
    return Renderer(**json.loads(setup))


def replies_to(renderer: Renderer, chats: list[dict[str, Any]]) -> list[Parts | str]:
    replies, last_sign = [], time.monotonic()
    for chat in chats:
        replies.append(renderer.reply_to(chat))
        if time.monotonic() > last_sign + 0.2:
            os.write(sys.stdout.fileno(), b" ")  # shows that a slow template makes progress
            last_sign = time.monotonic()
    return replies


def main() -> None:
    setup = b""
    for line in sys.stdin.buffer:
        if line.startswith(b"["):
            answer(replies_to(renderer_for(setup), json.loads(line)))
            continue
        try:
            renderer_for(setup := line)
            answer(None)
        except jinja2.TemplateSyntaxError as error:
            answer(f"line {error.lineno} of the model's chat template: {error}. Repair it")
        except ChatError as error:
            answer(str(error))


if __name__ == "__main__":
    main()
