#!/usr/bin/env python3
"""A scripted model on loopback for the real agent CLIs.

It speaks Anthropic Messages, OpenAI Responses and Chat Completions, and Gemini generateContent. The
newest user prompt is the script: its ``[[verb argument]]`` directives run in order, as ../README.md
describes. Each tool call carries its position in the script in its id, so the conversation that a
CLI sends back says where to go on, and any number of runs can share one server.
"""

from __future__ import annotations

import argparse
import hashlib
import json
import re
import threading
import time
import uuid
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any, Protocol

Json = dict[str, Any]

INPUT_TOKENS = 120
OUTPUT_TOKENS = 15
CHUNK_CHARS = 12
DEFAULT_ANSWER = "OK"
LONG_WAIT_MS = 3_600_000

DIRECTIVE = re.compile(r"\[\[(say|think|shell|mcp|tool|sleep|fail|turns|digest|echo)(?=[\s\]])")
CALL_ID = re.compile(r"step(\d+)x[0-9a-f]{12}")
# Text that a CLI sends in the user's role although the user did not write it.
INJECTED = re.compile(
    r"\s*(<(system-reminder|environment_context|session_context|turn_aborted|user_info)>"
    r"|# AGENTS\.md instructions|\[System: You previously)"
)
# Grok and Copilot put the prompt in a frame of their own.
FRAME = re.compile(
    r"\A<user_query>\n|\n</user_query>\Z|\A<current_datetime>[^<]*</current_datetime>\n\n"
)
# Grok's and Qwen's housekeeping offers only one of these tools, or ends on one of these texts.
SIDE_TOOLS = (["session_title"], ["respond_in_schema"])
SIDE_TEXTS = ("<system-reminder>Write an ultra-short dashboard line", "[SUGGESTION MODE:")
# Gemini sends the files that a prompt names with @ as further texts between these two.
ATTACHMENT_START = "\n--- Content from referenced files ---"
ATTACHMENT_END = "\n--- End of content ---"


# --- What all four APIs have in common ----------------------------------------------------------


@dataclass
class Conversation:
    """One request, reduced to what the script needs."""

    model: str
    effort: str | None
    tools: list[str]
    prompts: list[str] = field(default_factory=list)
    results: list[tuple[int, str]] = field(default_factory=list)  # (step, text) of this turn

    @property
    def prompt(self) -> str:
        return self.prompts[-1] if self.prompts else ""

    def add_user_texts(self, texts: Iterable[str]) -> None:
        """Count each text as a prompt: one left unanswered shares its message with the next."""
        in_attachment = False
        for text in texts:
            if self.prompts and (in_attachment or text == ATTACHMENT_START):
                self.prompts[-1] += text
                in_attachment = text != ATTACHMENT_END
            elif not INJECTED.match(text):
                self.prompts.append(FRAME.sub("", text))
                self.results.clear()

    def add_result(self, call_id: str, text: str) -> None:
        if match := CALL_ID.search(call_id):
            self.results.append((int(match[1]), text))


@dataclass(frozen=True)
class Text:
    text: str
    thought: bool = False


@dataclass(frozen=True)
class Call:
    name: str
    arguments: Json | str  # a string is the input of a free-form tool
    namespace: str | None = None
    step: int = 0

    def new_id(self, prefix: str) -> str:
        return f"{prefix}_step{self.step}x{uuid.uuid4().hex[:12]}"


@dataclass(frozen=True)
class Pause:
    seconds: float


@dataclass(frozen=True)
class Failure:
    status: int
    message: str

    def code(self, known: dict[int, str], client_error: str, server_error: str) -> str:
        return known.get(self.status, client_error if self.status < 500 else server_error)


Action = Text | Call | Pause


class Api(Protocol):
    name: str

    def read(self, path: str, body: Json) -> Conversation: ...
    def error(self, failure: Failure) -> Json: ...
    def stream(self, talk: Conversation, actions: list[Action]) -> Iterator[Json]: ...
    def whole(self, events: list[Json]) -> Json: ...


def texts_of(content: Any) -> list[str]:
    if isinstance(content, str):
        return [content]
    return [part["text"] for part in content or [] if "text" in part]


def chunks(text: str) -> list[str]:
    size = max(CHUNK_CHARS, len(text) // 20)
    return [text[start : start + size] for start in range(0, len(text), size)]


def paced(actions: list[Action]) -> Iterator[Text | Call]:
    for action in actions:
        if isinstance(action, Pause):
            time.sleep(action.seconds)
        else:
            yield action


def sha256(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()


# --- The script ---------------------------------------------------------------------------------


def parse_script(prompt: str) -> list[tuple[str, str]]:
    """Return (verb, argument) pairs. Brackets nest, so an argument may hold another script."""
    steps = []
    position = 0
    while opening := DIRECTIVE.search(prompt, position):
        depth = 2
        for bracket in re.compile(r"[\[\]]").finditer(prompt, opening.end()):
            depth += 1 if bracket[0] == "[" else -1
            if depth == 0:
                position = bracket.end()
                break
        else:
            raise ValueError(f"unbalanced brackets in [[{opening[1]}")
        steps.append((opening[1], prompt[opening.end() : position - 2].strip()))
    return steps


def fill_in(argument: str, talk: Conversation) -> str:
    """Replace each {{key}} with the value that "key" had in the newest tool result naming it."""

    def value(placeholder: re.Match[str]) -> str:
        pattern = rf'"{placeholder[1]}\\*":\s*\\*"?([\w.-]+)'
        for _, text in reversed(talk.results):
            if found := re.search(pattern, text):
                return found[1]
        return placeholder[0]

    return re.sub(r"\{\{(\w+)\}\}", value, argument)


def codex_script(source: str) -> Call:
    """Most Codex models reach their tools only through JavaScript given to `exec`."""
    return Call("exec", f'// @exec: {{"yield_time_ms": {LONG_WAIT_MS}}}\n{source}')


def shell_call(command: str, tools: list[str]) -> Call:
    if "exec" in tools:
        return codex_script(
            f"let r = await tools.exec_command({json.dumps({'cmd': command})}), out = r.output;\n"
            "while (r.session_id !== undefined) {\n"
            "  r = await tools.write_stdin({session_id: r.session_id}); out += r.output;\n"
            "}\n"
            "text(out);"
        )
    if "exec_command" in tools:
        return Call("exec_command", {"cmd": command})
    # A CLI that has withheld its shell tool still gets the call, and shows how it refuses.
    if "list_dir" in tools or "view" in tools:  # Grok, Copilot
        name = "bash" if "view" in tools else "run_terminal_command"
        return Call(name, {"command": command, "description": "Scripted command"})
    if "read_file" in tools or "run_shell_command" in tools:
        return Call("run_shell_command", {"command": command})
    return Call("Bash" if {"Bash", "Read"} & set(tools) else "bash", {"command": command})


def mcp_call(server: str, tool: str, arguments: Json, tools: list[str]) -> Call:
    codex_namespace = "mcp__" + re.sub(r"\W", "_", server)
    if "exec" in tools:
        function = codex_namespace + "__" + re.sub(r"\W", "_", tool)
        return codex_script(
            f"const r = await tools.{function}({json.dumps(arguments)});\n"
            'text(r.content.map(part => part.text).join("\\n"));'
        )
    if "exec_command" in tools:
        return Call(tool, arguments, namespace=codex_namespace)
    for gemini_or_opencode in (f"mcp_{server}_{tool}", f"{server}_{tool}"):
        if gemini_or_opencode in tools:
            return Call(gemini_or_opencode, arguments)
    return Call(f"mcp__{server}__{tool}", arguments)  # Claude may not have listed it yet


def tool_call(verb: str, argument: str, tools: list[str]) -> Call:
    if verb == "shell":
        return shell_call(argument, tools)
    names, brace, rest = argument.partition("{")
    arguments = json.loads(brace + rest or "{}")
    if verb == "mcp":
        server, tool = names.split()
        return mcp_call(server, tool, arguments, tools)
    return Call(names.strip(), arguments)


def unfinished_call(talk: Conversation) -> Call | None:
    """Codex hands control back while a tool is still running; keep waiting for it."""
    if not talk.results:
        return None
    step, text = talk.results[-1]
    if cell := re.match(r"Script running with cell ID (\S+)", text):
        return Call("wait", {"cell_id": cell[1], "yield_time_ms": LONG_WAIT_MS}, step=step)
    if process := re.search(r"^Process running with session ID (\d+)$", text, re.MULTILINE):
        return Call("write_stdin", {"session_id": int(process[1])}, step=step)
    return None


class Player:
    """Turns a conversation into the model's next reply."""

    def __init__(self) -> None:
        self._attempts: Counter[tuple[str, int]] = Counter()
        self._lock = threading.Lock()

    def reply(self, talk: Conversation) -> list[Action] | Failure:
        if waiting := unfinished_call(talk):
            return [waiting]
        try:
            return self._play(talk)
        except ValueError as error:
            return [Text(f"fake_model: bad directive: {error}")]

    def _play(self, talk: Conversation) -> list[Action] | Failure:
        done, last_result = talk.results[-1] if talk.results else (-1, DEFAULT_ANSWER)
        actions: list[Action] = []
        for step, (verb, argument) in enumerate(parse_script(talk.prompt)):
            if step <= done:
                continue
            argument = fill_in(argument, talk)
            if verb in ("say", "think"):
                actions.append(Text(argument, thought=verb == "think"))
            elif verb == "echo":
                actions.append(Text(talk.prompt))
            elif verb == "turns":
                actions.append(Text(f"earlier_turns={len(talk.prompts) - 1}"))
            elif verb == "digest":
                actions.append(Text(f"chars={len(talk.prompt)} sha256={sha256(talk.prompt)}"))
            elif verb == "sleep":
                actions.append(Pause(float(argument)))
            elif verb == "fail":
                status, _, times = argument.partition(" ")
                if not times or self._attempt(talk.prompt, step) <= int(times):
                    time.sleep(sum(a.seconds for a in actions if isinstance(a, Pause)))
                    return Failure(int(status), f"scripted failure {status}")
            else:
                call = tool_call(verb, argument, talk.tools)
                return [*actions, Call(call.name, call.arguments, call.namespace, step)]
        if not any(isinstance(action, Text) and not action.thought for action in actions):
            actions.append(Text(last_result))
        return actions

    def _attempt(self, prompt: str, step: int) -> int:
        with self._lock:
            self._attempts[sha256(prompt), step] += 1
            return self._attempts[sha256(prompt), step]


# --- The four APIs ------------------------------------------------------------------------------


class Anthropic:
    name = "anthropic"
    ERRORS = {401: "authentication_error", 404: "not_found_error", 429: "rate_limit_error"}

    def read(self, path: str, body: Json) -> Conversation:
        effort = body.get("output_config", {}).get("effort")
        talk = Conversation(body["model"], effort, [t["name"] for t in body.get("tools", [])])
        for message in body["messages"]:
            if message["role"] != "user":
                continue
            content = message["content"]
            for block in content if isinstance(content, list) else []:
                if block["type"] == "tool_result":
                    talk.add_result(block["tool_use_id"], "\n".join(texts_of(block.get("content"))))
            talk.add_user_texts(texts_of(content))
        return talk

    def error(self, failure: Failure) -> Json:
        kind = failure.code(self.ERRORS, "invalid_request_error", "api_error")
        return {"type": "error", "error": {"type": kind, "message": failure.message}}

    def stream(self, talk: Conversation, actions: list[Action]) -> Iterator[Json]:
        message: Json = {
            "id": f"msg_{uuid.uuid4().hex[:24]}",
            "type": "message",
            "role": "assistant",
            "model": talk.model,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": {"input_tokens": INPUT_TOKENS, "output_tokens": 1},
        }
        yield {"type": "message_start", "message": message}
        for index, action in enumerate(paced(actions)):
            empty, deltas, block = self._block(action)
            yield {"type": "content_block_start", "index": index, "content_block": empty}
            for delta in deltas:
                yield {"type": "content_block_delta", "index": index, "delta": delta}
            yield {"type": "content_block_stop", "index": index}
            message["content"].append(block)
        message["stop_reason"] = "tool_use" if isinstance(actions[-1], Call) else "end_turn"
        message["usage"]["output_tokens"] = OUTPUT_TOKENS
        yield {
            "type": "message_delta",
            "delta": {"stop_reason": message["stop_reason"], "stop_sequence": None},
            "usage": {"output_tokens": OUTPUT_TOKENS},
        }
        yield {"type": "message_stop"}

    def whole(self, events: list[Json]) -> Json:
        return dict(events[0]["message"])  # stream() has filled it in by now

    @staticmethod
    def _block(action: Text | Call) -> tuple[Json, list[Json], Json]:
        """Return a content block as it starts, its deltas, and the block as it ends."""
        if isinstance(action, Call):
            call = {"type": "tool_use", "id": action.new_id("toolu"), "name": action.name}
            delta = {"type": "input_json_delta", "partial_json": json.dumps(action.arguments)}
            return {**call, "input": {}}, [delta], {**call, "input": action.arguments}
        kind = "thinking" if action.thought else "text"
        deltas: list[Json] = [{"type": f"{kind}_delta", kind: c} for c in chunks(action.text)]
        block = {"type": kind, kind: action.text}
        if action.thought:
            block["signature"] = "ZmFrZQ=="
            deltas.append({"type": "signature_delta", "signature": block["signature"]})
        return {"type": kind, kind: ""}, deltas, block


class Responses:
    name = "openai"
    ERRORS = {401: "invalid_api_key", 404: "model_not_found", 429: "rate_limit_exceeded"}

    def read(self, path: str, body: Json) -> Conversation:
        effort = (body.get("reasoning") or {}).get("effort")
        talk = Conversation(body["model"], effort, self._tool_names(body))
        for item in body["input"]:
            talk.tools += self._tool_names(item)
            if item.get("role") == "user":
                talk.add_user_texts(texts_of(item["content"]))
            elif item.get("type") in ("function_call_output", "custom_tool_call_output"):
                talk.add_result(item["call_id"], "".join(texts_of(item["output"])))
        return talk

    def _tool_names(self, holder: Json) -> list[str]:
        names = []
        for tool in holder.get("tools", []):
            names += self._tool_names(tool) or [tool.get("name", tool["type"])]
        return names

    def error(self, failure: Failure) -> Json:
        code = failure.code(self.ERRORS, "invalid_request_error", "server_error")
        return {"error": {"message": failure.message, "type": code, "param": None, "code": code}}

    def stream(self, talk: Conversation, actions: list[Action]) -> Iterator[Json]:
        response: Json = {
            "id": f"resp_{uuid.uuid4().hex[:24]}",
            "object": "response",
            "created_at": int(time.time()),
            "model": talk.model,
            "status": "in_progress",
            "output": [],
        }
        yield {"type": "response.created", "response": response}
        for index, action in enumerate(paced(actions)):
            item_id = f"item_{uuid.uuid4().hex[:24]}"
            item, unwritten, deltas = self._item(action, final=action is actions[-1])
            item["id"] = item_id
            place = {"output_index": index}
            yield {"type": "response.output_item.added", **place, "item": {**item, **unwritten}}
            for delta in deltas:
                yield {**delta, **place, "item_id": item_id}
            item["status"] = "completed"
            yield {"type": "response.output_item.done", **place, "item": item}
            response["output"].append(item)
        response["status"] = "completed"
        response["usage"] = {
            "input_tokens": INPUT_TOKENS,
            "input_tokens_details": {"cached_tokens": 0},
            "output_tokens": OUTPUT_TOKENS,
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": INPUT_TOKENS + OUTPUT_TOKENS,
        }
        yield {"type": "response.completed", "response": response}

    def whole(self, events: list[Json]) -> Json:
        return dict(events[-1]["response"])

    @staticmethod
    def _item(action: Text | Call, final: bool) -> tuple[Json, Json, list[Json]]:
        """Return an output item, the fields that are blank when it starts, and its deltas."""
        item: Json
        if isinstance(action, Call):
            item = {"call_id": action.new_id("call"), "name": action.name}
            if action.namespace:
                item["namespace"] = action.namespace
            if isinstance(action.arguments, str):
                item.update(type="custom_tool_call", input=action.arguments)
                return item, {"input": ""}, []
            item.update(type="function_call", arguments=json.dumps(action.arguments))
            return item, {"arguments": ""}, []
        if action.thought:
            item = {"type": "reasoning", "summary": [{"type": "summary_text", "text": action.text}]}
            kind = "response.reasoning_summary_text.delta"
            return item, {"summary": []}, [{"type": kind, "summary_index": 0, "delta": action.text}]
        item = {
            "type": "message",
            "role": "assistant",
            "phase": "final_answer" if final else "commentary",
            "content": [{"type": "output_text", "text": action.text, "annotations": []}],
        }
        kind = "response.output_text.delta"
        deltas = [{"type": kind, "content_index": 0, "delta": c} for c in chunks(action.text)]
        return item, {"content": []}, deltas


class Chat:
    name = "chat"

    def read(self, path: str, body: Json) -> Conversation:
        effort = body.get("reasoning_effort") or (body.get("reasoning") or {}).get("effort")
        tools = [tool[tool["type"]]["name"] for tool in body.get("tools") or []]
        last = "".join(texts_of(body["messages"][-1].get("content")))
        side = tools in SIDE_TOOLS or last.startswith(SIDE_TEXTS)
        talk = Conversation(body["model"], effort, [] if side else tools)
        for message in body["messages"]:
            if message["role"] == "user":
                talk.add_user_texts(texts_of(message["content"]))
            elif message["role"] == "tool":
                talk.add_result(message["tool_call_id"], "".join(texts_of(message["content"])))
        return talk

    def error(self, failure: Failure) -> Json:
        return Responses().error(failure)

    def stream(self, talk: Conversation, actions: list[Action]) -> Iterator[Json]:
        head = {
            "id": f"chatcmpl-{uuid.uuid4().hex[:24]}",
            "object": "chat.completion.chunk",
            "created": int(time.time()),
            "model": talk.model,
        }
        for action in paced(actions):
            for delta in self._deltas(action):
                choice = {"index": 0, "delta": {"role": "assistant", **delta}}
                yield {**head, "choices": [{**choice, "finish_reason": None}]}
        reason = "tool_calls" if isinstance(actions[-1], Call) else "stop"
        usage = {
            "prompt_tokens": INPUT_TOKENS,
            "completion_tokens": OUTPUT_TOKENS,
            "total_tokens": INPUT_TOKENS + OUTPUT_TOKENS,
        }
        last = {"index": 0, "delta": {}, "finish_reason": reason}
        yield {**head, "choices": [last], "usage": usage}

    def whole(self, events: list[Json]) -> Json:
        deltas = [event["choices"][0]["delta"] for event in events]
        message: Json = {"role": "assistant", "content": ""}
        for delta in deltas:
            message["content"] += delta.get("content", "")
            if "tool_calls" in delta:
                message["tool_calls"] = delta["tool_calls"]
        reason = events[-1]["choices"][0]["finish_reason"]
        choice = {"index": 0, "message": message, "finish_reason": reason}
        return {**events[-1], "object": "chat.completion", "choices": [choice]}

    @staticmethod
    def _deltas(action: Text | Call) -> list[Json]:
        if isinstance(action, Text):
            key = "reasoning_content" if action.thought else "content"
            return [{key: piece} for piece in chunks(action.text)]
        function = {"name": action.name, "arguments": json.dumps(action.arguments)}
        call = {"index": 0, "id": action.new_id("call"), "type": "function", "function": function}
        return [{"tool_calls": [call]}]


class Gemini:
    name = "gemini"
    ERRORS = {401: "UNAUTHENTICATED", 404: "NOT_FOUND", 429: "RESOURCE_EXHAUSTED"}

    def read(self, path: str, body: Json) -> Conversation:
        model = path.rpartition("/")[2].partition(":")[0]
        thinking = body.get("generationConfig", {}).get("thinkingConfig", {})
        effort = thinking.get("thinkingLevel", thinking.get("thinkingBudget"))
        tools = [
            f["name"] for t in body.get("tools", []) for f in t.get("functionDeclarations", [])
        ]
        talk = Conversation(model, None if effort is None else str(effort), tools)
        for content in body["contents"]:
            if content.get("role") != "user":
                continue
            for part in content["parts"]:
                if result := part.get("functionResponse"):
                    response = result["response"]
                    text = response.get("output") or response.get("error") or json.dumps(response)
                    talk.add_result(result.get("id", ""), str(text))
            talk.add_user_texts(texts_of(content["parts"]))
        return talk

    def error(self, failure: Failure) -> Json:
        status = failure.code(self.ERRORS, "INVALID_ARGUMENT", "INTERNAL")
        return {"error": {"code": failure.status, "message": failure.message, "status": status}}

    def stream(self, talk: Conversation, actions: list[Action]) -> Iterator[Json]:
        for action in paced(actions):
            if isinstance(action, Call):
                call = {"id": action.new_id("call"), "name": action.name, "args": action.arguments}
                yield self._chunk(talk, {"functionCall": call, "thoughtSignature": "ZmFrZQ=="})
            elif action.thought:
                yield self._chunk(talk, {"text": action.text, "thought": True})
            else:
                for piece in chunks(action.text):
                    yield self._chunk(talk, {"text": piece})
        last = self._chunk(talk, {"text": ""})
        last["candidates"][0]["finishReason"] = "STOP"
        last["usageMetadata"] = {
            "promptTokenCount": INPUT_TOKENS,
            "candidatesTokenCount": OUTPUT_TOKENS,
            "totalTokenCount": INPUT_TOKENS + OUTPUT_TOKENS,
        }
        yield last

    def whole(self, events: list[Json]) -> Json:
        parts = [event["candidates"][0]["content"]["parts"][0] for event in events]
        events[-1]["candidates"][0]["content"]["parts"] = parts
        return events[-1]

    @staticmethod
    def _chunk(talk: Conversation, part: Json) -> Json:
        candidate = {"index": 0, "content": {"role": "model", "parts": [part]}}
        return {"candidates": [candidate], "modelVersion": talk.model}


ROUTES: dict[str, Api] = {
    "/messages": Anthropic(),
    "/responses": Responses(),
    "/chat/completions": Chat(),
    ":generateContent": Gemini(),
    ":streamGenerateContent": Gemini(),
}

# Requests that offer no tools are the CLI's own housekeeping (a session title, Gemini's model
# routing). They quote the prompt but must not run its script. This answer satisfies them all.
SIDE_ANSWER = json.dumps({"complexity_reasoning": "scripted", "complexity_score": 1})


# --- The server ---------------------------------------------------------------------------------


class Server(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, port: int, log: Path | None, dump: Path | None) -> None:
        super().__init__(("127.0.0.1", port), Handler)
        self.player = Player()
        self._log = log
        self._dump = dump
        self._lock = threading.Lock()

    def record(self, api: Api, talk: Conversation, body: Json) -> None:
        entry = {
            "time": round(time.time(), 3),
            "api": api.name,
            "model": talk.model,
            "effort": talk.effort,
            "side_request": not talk.tools,
            "earlier_turns": max(len(talk.prompts) - 1, 0),
            "prompt_chars": len(talk.prompt),
            "prompt_sha256": sha256(talk.prompt),
            "prompt_start": talk.prompt[:200],
            "tools": talk.tools,
        }
        with self._lock:
            if self._log:
                with self._log.open("a", encoding="utf-8") as log:
                    log.write(json.dumps(entry) + "\n")
            if self._dump:
                self._dump.mkdir(parents=True, exist_ok=True)
                (self._dump / f"{time.time_ns()}-{api.name}.json").write_text(json.dumps(body))


class Handler(BaseHTTPRequestHandler):
    server: Server

    def do_GET(self) -> None:
        self._send_json(404, {"error": {"message": f"fake_model has no {self.path}"}})

    def do_POST(self) -> None:
        raw = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        path = self.path.partition("?")[0]
        api = next((api for suffix, api in ROUTES.items() if path.endswith(suffix)), None)
        try:
            if api:
                self._answer(api, path, raw)
            elif path.endswith(("/count_tokens", ":countTokens")):
                self._send_json(200, {"input_tokens": INPUT_TOKENS, "totalTokens": INPUT_TOKENS})
            else:
                self.do_GET()
        except ConnectionError:
            pass  # the CLI was killed while we were answering

    def _answer(self, api: Api, path: str, raw: bytes) -> None:
        try:
            body = json.loads(raw)
            talk = api.read(path, body)
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            self._send_json(400, api.error(Failure(400, f"unreadable request: {error!r}")))
            return
        self.server.record(api, talk, body)
        side: list[Action] = [Text(SIDE_ANSWER)]
        reply = self.server.player.reply(talk) if talk.tools else side
        if isinstance(reply, Failure):
            self._send_json(reply.status, api.error(reply))
        elif body.get("stream") or path.endswith(":streamGenerateContent"):
            self._send_events(api.stream(talk, reply))
            if isinstance(api, Chat):
                self.wfile.write(b"data: [DONE]\n\n")
        else:
            self._send_json(200, api.whole(list(api.stream(talk, reply))))

    def _send_json(self, status: int, payload: Json) -> None:
        data = json.dumps(payload).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    def _send_events(self, events: Iterator[Json]) -> None:
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.end_headers()
        for event in events:
            name = f"event: {event['type']}\n" if "type" in event else ""
            self.wfile.write(f"{name}data: {json.dumps(event)}\n\n".encode())

    def log_message(self, format: str, *args: Any) -> None:
        """Stay quiet: the JSONL log is the record."""


def main() -> None:
    parser = argparse.ArgumentParser(description="A scripted model on loopback.")
    parser.add_argument("--port", type=int, default=0, help="default: any free port")
    parser.add_argument("--log", type=Path, help="append one JSON line per request to this file")
    parser.add_argument("--dump", type=Path, help="save every request body in this folder")
    options = parser.parse_args()
    with Server(options.port, options.log, options.dump) as server:
        print(f"http://127.0.0.1:{server.server_port}", flush=True)
        server.serve_forever()


if __name__ == "__main__":
    main()
