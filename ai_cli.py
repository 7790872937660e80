#!/usr/bin/env python3
# /// script
# requires-python = ">=3.10"
# dependencies = []
# ///
"""Run coding agents in the background, over MCP or from a shell, and proxy a Qodalis CLI server.

    shell ───┐                              ┌──> the store: a folder for each run
    MCP ─────┼──> operations ──> planning ──┤             ^
    library ─┘                              └──> a supervisor for each run ──> an agent's CLI

    MCP ──> Qodalis proxy ──> urllib ──> a Qodalis server

There is no daemon. Whoever asks for a run starts a detached process to look after it, and from
then on learns about it only by reading files. So a run outlives its caller, and the shell, the MCP
server and the library all see the same runs.

The file has six parts. Each opens with its story, and leans only on those above it. To go to one,
search for "PART 3"; to list all the sections, search for "# ===".

    1. Basics       errors, JSON, and all that depends on the operating system
    2. Agents       how to start each CLI, and how to read what it prints
    3. Runs         the store, worktrees, planning, the queue and the supervisor
    4. Interfaces   the operations, and the MCP server that offers them
    5. Qodalis      a separate proxy. Skip it unless that is what you came for.
    6. Shell        screens, installing, the command line and the library

Our terms:

    agent       a coding CLI, such as Claude Code. A `Backend` is one as this user has set it up.
    run         one task, with one pid and one outcome. The pid is its supervisor's.
    step        one process of a run: a turn of an agent, or the user's setup or verify command
    session     the agent's own record of a conversation, which a later turn can continue
    follow-up   a run that continues another. A run and its follow-ups are a chain.
    handoff     a follow-up that cannot have the session, and gets a digest instead
    digest      a short retelling of a chain
    nested run  one that an agent starts from inside its own run
    launcher    whoever asks for a run: the command line, the MCP server or a Python program
    supervisor  the detached process that takes a run's steps and records its outcome
    guard       a sleeping `sh` beside the supervisor, which clears up if that is killed
    marker      a random id in the environment of a run's processes. We find them by that, by
                descent and by Unix session, and never by a stored pid. (An end marker is the
                line with which an agent says that it has finished.)
    slot        one of the places for runs that work at once
    address     "KEY/PID/ID", by which one stored thing names a run, since pids are used again
    to settle   to learn whether a run has ended, and record it as lost if its supervisor died
    to fold     to turn a run's logs into its facts, answer and events
    seal        a size and a checksum, which show whether something has changed
    access      what the agent may do: read-only, edit or full
    worktree    a private checkout for a chain. Its work is what the agents changed there.
    by-product  what setup or verify wrote in a worktree, which is not work
    vault       a worktree's own git repository, in the store, with the bytes of each version
    operation   something that a caller can ask for, declared once for MCP, shell and library
    npm tool    `ai-cli-mcp`, whose flags and stored runs we also understand

The store is the folder that `state_path` gives:

    cwds/KEY/PID/       one run; KEY spells its work folder
        run.json            what was asked; meta.json repeats it with the prompt and the outcome
        stdin.txt, stdout.log, stderr.log   the first step's streams; the next has stdout.1.log
        summary.json, answer.txt, events.jsonl      folded from the logs, and rebuilt if damaged
        exit-status.json    the outcome, written once into the space that exit-status.tmp kept
        changes.json        the work in its worktree when it ended
        child-pid           the pid of the latest step, so it also shows that the run began
        lock, bell          held while the supervisor lives; a FIFO that wakes it
        queued, waiting     flags: it has no slot yet; it needs other runs to end first
        stop, unread        flags: it was asked to stop; its result was never delivered
    active/             a numbered ticket for each run that has not ended: the queue
    pids/               for each pid, its KEY
    sessions/           for each session, the runs that used it
    settings/           for each run that has not ended, the files that limit its access
    tasks/              the MCP tasks that clients poll
    worktrees/          w-ID is a checkout and s-ID its vault; also the journal of an apply
    recovered/          old versions of files that an interrupted apply could not put back
    rejections/         how often a Qodalis server has rejected a password
    lock                held to admit, start or remove a run

Every start pays for the imports, so the costly ones are made where they are needed.
"""

from __future__ import annotations

import sys

if sys.version_info < (3, 10):  # noqa: UP036 (the rest is kept readable to 3.8, so that this runs)
    sys.exit(
        f"ai-cli needs Python 3.10 or later, and this is {sys.version.split()[0]}; use a newer one."
    )

# Piped in, a script has the current folder first on its path, and anyone's json.py would run.
if __name__ == "__main__" and not getattr(sys.flags, "safe_path", sys.flags.isolated):
    del sys.path[0]

import binascii
import errno
import io
import itertools
import json
import marshal
import os
import re
import select
import signal
import time
from contextlib import ExitStack, contextmanager, suppress
from functools import cache, cached_property

TYPE_CHECKING = False  # typing.TYPE_CHECKING, without the cost of importing typing
if TYPE_CHECKING:
    import http.client
    import socket
    import ssl
    import subprocess
    import threading
    import urllib.request
    from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
    from typing import IO, Any, NoReturn, TypeVar

    Json = dict[str, Any]
    Files = dict[str, str]  # see the section on git
    T = TypeVar("T")

__version__ = "2.0.0"
__all__ = [
    "Error",
    "ProxyConfig",
    "ProxyServer",
    "RemoteError",
    "RemoteServer",
    "RpcError",
    "apply",
    "diff",
    "discard",
    "kill",
    "load_proxy_config",
    "result",
    "run",
    "undo",
    "wait",
]

# Supervisors run this very code, so it may be piped in, or replaced on disk while we are running.
MODULE_CODE = sys._getframe().f_code

MB = 1024 * 1024
FOREVER = float("inf")


# #################################################################################################
# PART 1. BASICS
#
# Nothing here knows the store or any agent. Three habits start here and hold all through the file.
#
# An expected failure is an `Error`, whose text is one sentence for the user. It is caught at the
# edges, by the command line and by the MCP server. Any other exception is a bug.
#
# JSON that others wrote may have any shape, so it is read with `pick`, which gives an empty value
# for what is absent or mistyped. JSON that we wrote is read into a `Record`, a class with typed
# fields, so that mypy sees a misspelt name.
#
# What differs between Windows and the rest is defined twice, under one name, in the section on the
# operating system. Read the second half of its `if` first: `Tree` and `stop_tree` there are how a
# run's processes are found and stopped.
# #################################################################################################


# === 1. Errors ===================================================================================
# What the user is told when something cannot be done.


class Error(Exception):
    """An expected failure. Its text is one sentence that names the value and the remedy."""


class UsageError(Error):
    """The arguments were wrong, whatever the state of the machine."""


def explain(error: Exception) -> str:
    """Word an expected failure, or one of the operating system's, for the user."""
    if not isinstance(error, OSError):
        return str(error)
    place = f" ({error.filename})" if error.filename else ""
    return f"{error.strerror or error}{place}; check the path, its permissions and the disk space."


def suggestion(word: str, known: Iterable[str], otherwise: str) -> str:
    """End a sentence about a mistyped word with the nearest right one."""
    import difflib

    names = list(known)
    nearest = [name for name in names if sorted(name) == sorted(word)]
    nearest += difflib.get_close_matches(word, names, n=1, cutoff=0.7)
    nearest += [name for name in names if name.endswith("-" + word.lstrip("-"))]
    return f"did you mean {nearest[0]}?" if nearest else otherwise


# === 2. JSON and text ============================================================================
# Reading and writing JSON, and the files that people save.

ANSI_ESCAPE = r"\x1b\[[0-?]*[ -/]*[@-~]|\x1b\][^\x07\x1b]*(?:\x07|\x1b\\)"


def finite(literal: str) -> float:
    number = float(literal)
    if not -FOREVER < number < FOREVER:
        raise ValueError(f"{literal} is not a JSON number")
    return number


DECODER = json.JSONDecoder(parse_float=finite, parse_constant=finite)


def parse_json(text: str) -> Any:
    """Parse strict JSON. Every kind of bad input is a ValueError."""
    try:
        return DECODER.decode(text)
    except RecursionError:
        raise ValueError("nested too deeply") from None


def parse_object(data: bytes) -> Json:
    """Return the JSON object in `data`, or an empty one if it holds anything else."""
    try:
        return pick(parse_json(data.decode(errors="replace")), dict)
    except ValueError:
        return {}


def compact(value: Any) -> bytes:
    """Encode as short UTF-8 JSON. A lone surrogate, which UTF-8 lacks, becomes its JSON escape."""
    text = json.dumps(value, separators=(",", ":"), ensure_ascii=False, default=repr)
    return text.encode(errors="backslashreplace")


def dig(value: Any, *keys: str) -> Any:
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def pick(value: Any, kind: type[T], *keys: str) -> T:
    """Follow `keys` into JSON that others wrote. What is absent or mistyped reads as empty."""
    found = dig(value, *keys)
    if kind is float and type(found) is int and abs(found) < 2**63:
        found = float(found)
    return found if type(found) is kind else kind()


class Record:
    """Something that we store as JSON. Its fields are the class's attributes, all empty there.

    A stored field that is absent or of another type reads as empty, and one that is unknown is
    left out. `dataclasses` would add half to the time that the program takes to start.
    """

    STORED_AS: dict[str, str] = {}  # the fields that have another name in the file
    FIELDS: dict[str, tuple[str, type[Any]]] = {}  # by stored name: the field, and its type

    def __init_subclass__(cls) -> None:
        cls.FIELDS = dict(cls.FIELDS)
        for name, value in vars(cls).items():
            if name[0].islower() and type(value) in (str, int, float, bool, list, dict):
                cls.FIELDS[cls.STORED_AS.get(name, name)] = name, type(value)

    def __init__(self, stored: Any = None) -> None:
        given = pick(stored, dict)
        for key, (name, kind) in self.FIELDS.items():
            if key in given or kind in (list, dict):  # no record may share the class's list
                setattr(self, name, pick(given.get(key), kind))

    def dump(self) -> Json:
        return {k: v for k, (name, _) in self.FIELDS.items() if (v := getattr(self, name))}

    def encode(self) -> bytes:
        return compact(self.dump())


def present(**fields: Any) -> Json:
    """Keep the fields that have a value."""
    return {key: value for key, value in fields.items() if value}


def shorten(text: str, limit: int) -> str:
    return text if len(text) <= limit else text[: max(limit - 3, 0)] + "..."


def one_line(text: str, limit: int) -> str:
    return shorten(" ".join(text[: limit * 50].split()), limit)


def clip(value: Any, text_limit: int = sys.maxsize, depth: int = 50) -> Any:
    """Copy JSON, cutting long strings and nesting that is too deep to encode again."""
    if isinstance(value, str):
        return shorten(value, text_limit)
    if isinstance(value, dict):
        return {k: clip(v, text_limit, depth - 1) for k, v in value.items()} if depth else "..."
    if isinstance(value, list):
        return [clip(item, text_limit, depth - 1) for item in value] if depth else "..."
    return value


def is_number(text: str) -> bool:
    return bool(re.fullmatch(r"[-+]?\.?\d[\d.]*([eE][-+]?\d+)?", text.strip()))


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}" if number == 1 else f"{number} {noun}s"


def quote(value: Any) -> str:
    """Show a user's value inside a message."""
    return shorten(compact(clip(value, 200, 3)).decode(), 210)


def timestamp(seconds: float) -> str:
    whole = time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(seconds))
    return f"{whole}.{int(seconds % 1 * 1000):03}Z"


def read_text(path: str, what: str, limit: int = 16 * MB) -> str:
    """Read a file that a person saved, with or without a BOM and CRLF."""
    try:
        with open(path, encoding="utf-8-sig") as file:
            text = file.read(limit + 1)
    except UnicodeDecodeError:
        text = "\0"
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", "no file can have that name")
        reason = "it does not exist" if isinstance(error, FileNotFoundError) else reason
        raise Error(f"Cannot read the {what} {path}: {reason}; check the path.") from None
    if "\0" in text:
        raise Error(f"The {what} {path} is not UTF-8 text; save it as UTF-8.")
    if len(text) > limit:
        raise Error(f"The {what} {path} is over the limit of {limit // MB} MB; shorten it.")
    return text


def json_fault(text: str, error: ValueError) -> str:
    """Name the usual causes of bad JSON, which the parser's own message does not."""
    if not isinstance(error, json.JSONDecodeError):
        return f"is not valid JSON ({error}); fix it"
    before, after = text[: error.pos].rstrip(), text[error.pos :]
    if not text.strip():
        return "is empty; put {} in it"
    if after.startswith(("//", "/*", "#")):
        return f"has a comment on line {error.lineno}; remove it, since JSON allows none"
    if re.match(r",\s*[]}]", after) or (before.endswith(",") and after.startswith(("]", "}"))):
        line = text.count("\n", 0, text.rindex(",", 0, error.pos + 1)) + 1
        return f"has a trailing comma on line {line}; remove it"
    return f"is not valid JSON ({error.msg}); fix line {error.lineno}, column {error.colno}"


def parse_env_line(line: str) -> tuple[str, str, bool] | None:
    """The name and value in a line of an env file, and whether nothing was lost in reading it."""
    escapes = {"n": "\n", "t": "\t", "r": "\r", "\\": "\\", '"': '"'}
    if not (match := re.match(r"\s*(?:export\s+)?([A-Za-z_][A-Za-z0-9_]*)\s*=(.*)", line)):
        return None
    name, value = match[1], match[2].strip()
    if quoted := re.match(r'"((?:[^"\\]+|\\.?)*)', value):
        text = re.sub(r'\\([ntr\\"])', lambda escape: escapes[escape[1]], quoted[1])
    elif quoted := re.match(r"'([^']*)", value):
        text = quoted[1]
    else:
        return name, re.split(r"\s#", match[2], maxsplit=1)[0].strip(), True
    return name, text, bool(re.fullmatch(r".\s*(#.*)?", value[quoted.end() :]))


def parse_env_file(text: str) -> dict[str, str]:
    return {line[0]: line[1] for line in map(parse_env_line, text.split("\n")) if line}


def log(message: str) -> None:
    with suppress(OSError, ValueError, AttributeError):  # stderr may be closed, or never was open
        sys.stderr.write(f"ai-cli: {one_line(message, 2000)}\n")
        sys.stderr.flush()


# --- JSON-RPC, for MCP and for ACP ---

PARSE_ERROR = -32700
INVALID_REQUEST = -32600
NO_METHOD = -32601
BAD_PARAMS = -32602
INTERNAL = -32603
BAD_VERSION = -32022
UNDECLARED = -32021


def rpc_error(code: int, message: str, data: Any = None) -> Json:
    return {"error": {"code": code, "message": message, **({} if data is None else {"data": data})}}


def is_id(value: Any) -> bool:
    return type(value) in (str, int)


def is_answer(message: Any) -> bool:
    keys = pick(message, dict).keys()
    return "method" not in keys and bool(keys & {"result", "error"})


class Verbatim(dict):  # type: ignore[type-arg]
    """An object with its own JSON text. Encoding a large one again is half of a proxy's work.

    It must not be changed, and `pick` does not take it for a dict.
    """

    text = ""


def parse_message(text: str, *path: str) -> Any:
    """Parse JSON. In a large text, the object at `path` becomes a Verbatim."""
    if len(text) > 65536 and (key := re.search(rf'"{path[-1]}" *: *(?={{)', text)):
        with suppress(ValueError, RecursionError):
            value, end = DECODER.raw_decode(text, key.end())
            # The first key of that name may be another's, so see where a stand-in comes out.
            mark, kept = os.urandom(8).hex(), Verbatim(value)
            message = parse_json(f'{text[: key.end()]}"{mark}"{text[end:]}')
            kept.text = text[key.end() : end]
            if dig(message, *path) == mark and "\n" not in kept.text and "\r" not in kept.text:
                dig(message, *path[:-1])[path[-1]] = kept
                return message
    return parse_json(text)


def encode_message(value: Any, *path: str) -> bytes:
    """Encode JSON as one line, using the text of a Verbatim at `path`."""
    if not isinstance(dig(value, *path), Verbatim):
        return json.dumps(value, separators=(",", ":")).encode()
    if not path:
        return str(value.text).encode()
    rest = encode_message({key: item for key, item in value.items() if key != path[0]}, *path)
    inner = encode_message(value[path[0]], *path[1:])
    return b'{"%b":%b%b%b' % (path[0].encode(), inner, b"," * (len(value) > 1), rest[1:])


def rpc_line(**message: Any) -> bytes:
    return json.dumps({"jsonrpc": "2.0", **message}).encode() + b"\n"


# === 3. JSON Schema ==============================================================================
# Enough of it to check an answer against what Pydantic and Zod write for plain data. A keyword
# that is not here is refused, since to skip it would pass answers that the caller ruled out.

JSON_TYPES = {"null": type(None), "boolean": bool, "string": str, "array": list, "object": dict}
SCHEMA_NOTES = (  # keywords that describe, and rule nothing out
    *("$schema", "$id", "$comment", "title", "description", "default", "examples", "deprecated"),
    *("readOnly", "writeOnly", "discriminator", "contentEncoding", "contentMediaType"),
    "contentSchema",
)
DATE = r"\d{4}-(0[1-9]|1[0-2])-(0[1-9]|[12]\d|3[01])"
TIME = r"([01]\d|2[0-3]):[0-5]\d(:([0-5]\d|60)(\.\d+)?)?([Zz]|[+-]\d\d:\d\d)?"
UUID = r"[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}"
STRING_FORMATS = {  # any other format only describes, as the standard has it
    "date": DATE,
    "time": TIME,
    "date-time": f"{DATE}[Tt]{TIME}",
    "uuid": UUID,
    "email": r"[^@\s]+@[^@\s]+",
    "uri": r"[A-Za-z][A-Za-z0-9+.-]*:\S*",
}
SCHEMA_LIMITS: dict[str, tuple[str, Callable[[Any, Any], Any]]] = {  # the type, and the test
    "minimum": ("number", lambda value, limit: value >= limit),
    "maximum": ("number", lambda value, limit: value <= limit),
    "exclusiveMinimum": ("number", lambda value, limit: value > limit),
    "exclusiveMaximum": ("number", lambda value, limit: value < limit),
    "multipleOf": ("number", lambda value, step: is_multiple(value, step)),
    "minLength": ("string", lambda value, limit: len(value) >= limit),
    "maxLength": ("string", lambda value, limit: len(value) <= limit),
    "pattern": ("string", lambda value, pattern: schema_search(pattern, value)),
    "format": (
        "string",
        lambda value, name: re.fullmatch(STRING_FORMATS.get(name, "(?s).*"), value),
    ),
    "minItems": ("array", lambda value, limit: len(value) >= limit),
    "maxItems": ("array", lambda value, limit: len(value) <= limit),
    "uniqueItems": (
        "array",
        lambda value, on: not on or len(set(map(identity, value))) == len(value),
    ),
    "minProperties": ("object", lambda value, limit: len(value) >= limit),
    "maxProperties": ("object", lambda value, limit: len(value) <= limit),
}
SCHEMA_SHAPES = {  # what each keyword may hold; a plural is a list, or for "named" an object
    **dict.fromkeys(SCHEMA_LIMITS, "number"),
    **dict.fromkeys(("pattern", "format", "$ref"), "string"),
    **dict.fromkeys(("required", "enum"), "array"),
    **dict.fromkeys(
        ("items", "additionalItems", "additionalProperties", "propertyNames", "not"), "schema"
    ),
    **dict.fromkeys(("prefixItems", "allOf", "anyOf", "oneOf"), "schemas"),
    **dict.fromkeys(("properties", "patternProperties", "$defs", "definitions"), "named schemas"),
    **dict.fromkeys(("type", "const", *SCHEMA_NOTES), "any"),
    "uniqueItems": "boolean",
}


def has_type(value: Any, name: str) -> bool:
    if name in ("number", "integer"):
        return type(value) in (int, float) and (name == "number" or value == int(value))
    return type(value) is JSON_TYPES.get(name)


def identity(value: Any) -> Any:
    """Equal for values that JSON calls equal: 1 and 1.0 are, but 1 and true are not."""
    if isinstance(value, dict):
        return frozenset((key, identity(item)) for key, item in value.items())
    if isinstance(value, list):
        return "array", *map(identity, value)
    return isinstance(value, bool), value


def is_multiple(value: float, step: float) -> bool:
    from fractions import Fraction

    return Fraction(str(value)) % Fraction(str(step)) == 0


def schema_search(pattern: str, text: str) -> bool:
    """As others read it: (?<name>...) is a group, and a last $ does not allow a line break."""
    pattern = re.sub(r"(?<!\\)\(\?<(?=\w)", "(?P<", re.sub(r"(?<!\\)\$$", r"\\Z", pattern))
    return bool(re.search(pattern, text))


def as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


class Schema:
    """A caller's JSON Schema. Making one checks the schema; `complaint` checks an answer."""

    def __init__(self, root: Any) -> None:
        """Raises UsageError for anything that `faults` could not check."""
        self.root, self.followed = root, {"#"}
        try:
            self.check(root)
            for reference in self.followed:  # one may lead round in a circle
                list(self.faults(None, self.resolve(reference), ""))
        except RecursionError:
            raise UsageError("The schema refers to itself without end; fix its $ref.") from None

    def check(self, schema: Any) -> None:
        """Refuse a keyword that is unknown or holds the wrong thing, here or further in."""
        if not isinstance(schema, (dict, bool)):
            raise UsageError(f"{quote(schema)} is not a JSON Schema; give an object.")
        for keyword, value in pick(schema, dict).items():
            if not (shape := SCHEMA_SHAPES.get(keyword)):
                raise UsageError(
                    f"The schema has {quote(keyword)}, which we do not check; remove it."
                )
            if keyword == "items" and isinstance(value, list):  # a tuple, in the older drafts
                shape = "schemas"
            holder = {"schemas": "array", "named schemas": "object"}.get(shape, shape)
            has_shape = holder in ("any", "schema") or has_type(value, holder)
            if not has_shape or not self.is_usable(keyword, value):
                raise UsageError(f"The schema's {keyword} cannot be {quote(value)}; fix it.")
            if shape == "schema":
                self.check(value)
            elif shape.endswith("schemas"):
                for inner in value.values() if holder == "object" else value:
                    self.check(inner)
            elif keyword == "$ref" and value not in self.followed:
                self.followed.add(value)
                self.check(self.resolve(value))

    def is_usable(self, keyword: str, value: Any) -> bool:
        if keyword == "type":
            return all(name in (*JSON_TYPES, "number", "integer") for name in as_list(value))
        if keyword == "multipleOf":
            return bool(value > 0)
        if keyword == "required":
            return all(isinstance(name, str) for name in value)
        try:
            for pattern in {"pattern": [value], "patternProperties": value}.get(keyword, []):
                schema_search(pattern, "")
        except (re.error, ValueError, OverflowError):
            return False
        return keyword != "$ref" or self.resolve(value) is not None

    def resolve(self, reference: str) -> Any:
        """Only a place in this schema can be named: nothing is fetched."""
        from urllib.parse import unquote

        first, *names = unquote(reference).split("/")
        found = self.root if first == "#" else None
        for name in names:
            if isinstance(found, list):
                found = {str(number): item for number, item in enumerate(found)}
            found = dig(found, name.replace("~1", "/").replace("~0", "~"))
        return found

    def faults(self, value: Any, schema: Any, place: str) -> Iterator[str]:
        """Say each way in which the value at a `place` such as $.items[2] breaks a schema."""
        if schema is False:
            yield f"{place} is not allowed"
        for keyword, rule in pick(schema, dict).items():
            if keyword == "$ref":
                yield from self.faults(value, self.resolve(rule), place)
            elif keyword == "allOf":
                for part in rule:
                    yield from self.faults(value, part, place)
            elif keyword == "required" and isinstance(value, dict):
                missing = (name for name in rule if name not in value)
                yield from (f"{place} lacks the required {quote(name)}" for name in missing)
            elif not self.meets(value, keyword, rule):
                yield f"{place} is {quote(value)}, which breaks {quote({keyword: rule})}"
        for inner, part, name in self.parts(value, pick(schema, dict)):
            yield from self.faults(inner, part, place + name)

    def meets(self, value: Any, keyword: str, rule: Any) -> bool:
        if keyword in SCHEMA_LIMITS:
            kind, test = SCHEMA_LIMITS[keyword]
            return not has_type(value, kind) or bool(test(value, rule))
        if keyword in ("anyOf", "oneOf", "not"):
            met = sum(not any(self.faults(value, part, "$")) for part in as_list(rule))
            return {"anyOf": met > 0, "oneOf": met == 1, "not": met == 0}[keyword]
        if keyword in ("enum", "const"):
            return identity(value) in map(identity, rule if keyword == "enum" else [rule])
        return keyword != "type" or any(has_type(value, name) for name in as_list(rule))

    def parts(self, value: Any, schema: Json) -> Iterator[tuple[Any, Any, str]]:
        """Each item or property of a value, with a schema that it must meet and its name."""
        first, rest = schema.get("prefixItems", []), schema.get("items", True)
        if isinstance(rest, list):
            first, rest = rest, schema.get("additionalItems", True)
        for number, item in enumerate(pick(value, list)):
            yield item, first[number] if number < len(first) else rest, f"[{number}]"
        for name, item in pick(value, dict).items():
            patterns = schema.get("patternProperties", {}).items()
            own = [part for pattern, part in patterns if schema_search(pattern, name)]
            own += [schema["properties"][name]] if name in schema.get("properties", {}) else []
            for part in own or [schema.get("additionalProperties", True)]:
                yield item, part, f".{name}"
            yield name, schema.get("propertyNames", True), f".{name} (its name)"

    def complaint(self, answer: str) -> str:
        """What is wrong with an answer, if anything."""
        try:
            faults = self.faults(answer_value(answer), self.root, "$")
            return "; ".join(itertools.islice(faults, 10))
        except (ValueError, RecursionError) as error:
            reason = shorten(str(error), 200)
            return f"it is not one JSON value, bare or in one code fence ({reason})"


def answer_value(answer: str) -> Any:
    fenced = re.findall(r"(?ms)^ *```[^\n`]*\n(.*?)\n? *```[ \r]*$", answer)
    value = parse_json((fenced[0] if len(fenced) == 1 else answer).strip())
    if clip(value) != value:
        raise ValueError("nested too deeply")
    return value


# === 4. Operating system =========================================================================
# Files, locks and process trees. Nothing outside this section asks which platform it is on.

MARKER_VARIABLE = "AI_CLI_RUN"
ACCESS_LEVELS = ("read-only", "edit", "full")  # from least to most
GRACE_SECONDS = 3  # between TERM and KILL
HAS_PROC = sys.platform == "linux"
HAS_SHEBANG = sys.platform != "win32"  # a script can name its interpreter on its first line
INSTALL_MARK = "Made by ai-cli install."  # tells our programs from others of the same name
UNINTERRUPTED: set[int] = set()  # the blocks under way that an exit must not cut short


class Marker:
    """Says which run a process belongs to: the ids of the runs around it, outermost first.

    It also carries the two limits that nested runs inherit.
    """

    def __init__(self, text: str) -> None:
        match = re.fullmatch(rf"({'|'.join(ACCESS_LEVELS)}):(\d{{1,9}}):([0-9a-f.]{{16,}})", text)
        self.text = text if match else ""
        self.access = match[1] if match else "full"
        self.max_depth = int(match[2]) if match else 0
        self.ids = match[3].split(".") if match else []


def new_id() -> str:
    return os.urandom(8).hex()


if sys.platform == "win32":
    import ctypes
    import msvcrt
    from ctypes import wintypes

    LONGEST_NAME = 80  # a whole path may have 260 characters
    PROGRAM_SUFFIXES = (".exe", ".cmd", ".bat", ".com")
    KILL_LIMIT, ENDED_KILL_LIMIT = "", "On Windows, what it left running cannot be found."
    NO_WINDOW, NEW_GROUP, SUSPENDED, BREAK_AWAY = 0x8000000, 0x200, 0x4, 0x1000000
    JOB_KILL_ON_CLOSE = 0x2000
    KERNEL = ctypes.WinDLL("kernel32", use_last_error=True)

    def is_root() -> bool:
        return False

    def is_foreign(path: str) -> bool:
        return False

    def own_home() -> str:
        return os.path.expanduser("~")

    def bytes_waiting(fd: int) -> int:
        import stat

        status = os.fstat(fd)  # a pipe's size is what it holds, but a file may have been read
        return status.st_size - (os.lseek(fd, 0, 1) if stat.S_ISREG(status.st_mode) else 0)

    @contextmanager
    def time_limit(seconds: float) -> Iterator[None]:
        """There is none: Windows has no timer that interrupts Python."""
        yield

    def shell_argv(command: str, write: Callable[[str, str], str]) -> list[str]:
        """No quoting gets every command through cmd.exe's own argv, so it goes in a file."""
        script = write(f"{new_id()}.cmd", f"@chcp 65001 >nul\r\n@echo off\r\n{command}\r\n")
        return [os.environ.get("COMSPEC", "cmd.exe"), "/d", "/c", "call", script]

    def flush_path(path: str, barrier: bool) -> None:
        """Windows cannot flush a folder, and keeps a journal of their changes instead."""
        with suppress(PermissionError), open(path, "r+b", buffering=0) as file:
            os.fsync(file.fileno())

    def copy_owner(source: str, target: str) -> None:
        """Nothing to do: a file takes its rights from its folder."""

    def understands_escapes(fd: int) -> bool:
        console, mode = wintypes.HANDLE(msvcrt.get_osfhandle(fd)), wintypes.DWORD()
        known = KERNEL.GetConsoleMode(console, ctypes.byref(mode))
        return bool(known and KERNEL.SetConsoleMode(console, mode.value | 0x4))  # turn them on

    def lock_file(fd: int, shared: bool, block: bool) -> bool:
        flags = (0 if shared else 2) | (0 if block else 1)
        handle = wintypes.HANDLE(msvcrt.get_osfhandle(fd))
        return bool(KERNEL.LockFileEx(handle, flags, 0, 1, 0, ctypes.create_string_buffer(32)))

    def unlock_file(fd: int) -> None:
        KERNEL.UnlockFile(wintypes.HANDLE(msvcrt.get_osfhandle(fd)), 0, 0, 1, 0)

    def rename(source: str, target: str) -> None:
        """Windows refuses while a reader has the file open, which is never for long."""
        for _ in range(200):
            with suppress(PermissionError):
                return os.replace(source, target)
            time.sleep(0.01)
        return os.replace(source, target)

    def pid_exists(pid: int) -> bool:
        handle = KERNEL.OpenProcess(0x100000, False, pid)  # the right to wait for it
        running = bool(handle and KERNEL.WaitForSingleObject(handle, 0))
        KERNEL.CloseHandle(handle)
        return running

    def safe_command(argv: list[str]) -> list[str]:
        """Go around an npm shim, since cmd.exe would expand and execute parts of the arguments."""
        if not argv[0].lower().endswith((".cmd", ".bat")):
            return argv
        folder, shim = os.path.dirname(argv[0]), read_bytes(argv[0]).decode(errors="replace")
        if target := re.search(r'"%~?dp0%?\\([^"%]+\.(exe|[cm]?js))" +%\*', shim):
            command = [os.path.join(folder, target[1]), *argv[1:]]
            if target[2] == "exe":
                return command
            if node := find_program("node", [folder, *os.get_exec_path()]):
                return safe_command([node, *command])
        for word in argv:
            if re.search(r'[%!^&|<>"\r\n]', word):
                raise Error(
                    f"{quote(word)} cannot pass safely through the batch file {argv[0]}; "
                    "use a value without % ! ^ & | < > or quotes, or name the program itself."
                )
        return argv

    def start_detached(argv: list[str], **options: Any) -> subprocess.Popen[bytes]:
        import subprocess

        with suppress(PermissionError):  # the job that we are in may forbid leaving it
            flags = NO_WINDOW | NEW_GROUP | BREAK_AWAY
            return subprocess.Popen(argv, creationflags=flags, **options)
        return subprocess.Popen(argv, creationflags=NO_WINDOW | NEW_GROUP, **options)

    def job_limits() -> Any:
        size = 144 if sys.maxsize > 2**32 else 112  # JOBOBJECT_EXTENDED_LIMIT_INFORMATION
        return (wintypes.DWORD * (size // 4))()  # item 4 has the flags

    def shell_line(argv: list[str]) -> str:
        import subprocess

        return subprocess.list2cmdline(argv)

    def command_file(name: str, argv: list[str]) -> tuple[str, bytes]:
        """The name and text of a program that runs `argv` with its own arguments added."""
        words = " ".join(f'"{word}"'.replace("%", "%%") for word in argv)
        text = f"@rem {INSTALL_MARK}\r\n@{words} %*\r\n"
        try:
            return f"{name}.cmd", text.encode("oem")
        except UnicodeEncodeError:
            raise Error(f"A batch file cannot spell {words}; use plainer paths.") from None

    def dies_with_client() -> bool:
        """Whether we were kept in a job that may kill its processes when its owner closes it."""
        limits, inside = job_limits(), wintypes.BOOL()
        KERNEL.IsProcessInJob(wintypes.HANDLE(-1), None, ctypes.byref(inside))
        KERNEL.QueryInformationJobObject(None, 9, limits, ctypes.sizeof(limits), None)
        return bool(inside and (limits[4] & JOB_KILL_ON_CLOSE or not limits[4]))  # 0: unknown

    def reap_detached(process: subprocess.Popen[bytes]) -> None:
        process.returncode = 0  # it is the supervisor itself, and Windows has no zombies

    def detach(taken: Callable[[int], bool]) -> int:
        """Return our pid or, if that is taken, an odd number, which no process has."""
        pid = os.getpid()
        while taken(pid):
            pid += 1 + pid % 2
        return pid

    def ring(path: str) -> None:
        """Nothing to do: the bell polls."""

    class Bell:
        def __init__(self, path: str) -> None:
            self.signal = 0

        def wait(self, seconds: float) -> bool:
            time.sleep(min(seconds, 0.05))
            return False

    def enclosing_markers(candidates: Callable[[], list[Marker]]) -> Iterator[Marker]:
        for marker in candidates():
            job = KERNEL.OpenJobObjectW(0x4, False, f"ai-cli-{marker.ids[-1]}")  # right to query
            inside = wintypes.BOOL()
            if job and KERNEL.IsProcessInJob(wintypes.HANDLE(-1), job, ctypes.byref(inside)):
                KERNEL.CloseHandle(job)
                if inside:
                    yield marker

    def stop_tree(run_id: str, inside: bool) -> None:
        """Nothing to do: the job closed with the supervisor, and took the processes with it."""

    def stop_leftovers(run_ids: set[str], going: set[str]) -> bool:
        """An ended run's job has lost its name, and nothing else tells whose a process is."""
        return False

    class Tree:
        """The agent and all that it starts, in a job that dies with the supervisor.

        Nothing may break away from it, nested runs included, or Node would let everything do so.
        """

        def __init__(self, run_id: str, lock: int, rescue: list[str]) -> None:
            self.job = KERNEL.CreateJobObjectW(None, f"ai-cli-{run_id}")
            self.set_limits(JOB_KILL_ON_CLOSE)

        def set_limits(self, flags: int) -> None:
            limits = job_limits()
            limits[4] = flags
            if not KERNEL.SetInformationJobObject(self.job, 9, limits, ctypes.sizeof(limits)):
                raise ctypes.WinError(ctypes.get_last_error())

        def start(self, argv: list[str], env: dict[str, str], cwd: str, fds: list[int]) -> int:
            import subprocess

            streams: Json = dict(zip(("stdin", "stdout", "stderr"), fds, strict=True))
            flags = NO_WINDOW | SUSPENDED  # so that it starts nothing before it is in the job
            self.agent = subprocess.Popen(argv, env=env, cwd=cwd, creationflags=flags, **streams)
            handle = KERNEL.OpenProcess(0x1F0FFF, False, self.agent.pid)  # every right
            if not KERNEL.AssignProcessToJobObject(self.job, handle):
                self.agent.kill()
                raise ctypes.WinError(ctypes.get_last_error())
            ctypes.WinDLL("ntdll").NtResumeProcess(handle)
            return self.agent.pid

        def exit_code(self) -> int | None:
            return self.agent.poll()

        def stop_sparing_nested(self, any_nested: bool) -> None:
            """A job cannot be ended in part, so nested runs shelter all but the agent itself."""
            if any_nested:
                self.agent.kill()
            else:
                self.stop()

        def stop(self) -> None:
            KERNEL.TerminateJobObject(self.job, 143)
            accounts = (wintypes.DWORD * 12)()  # item 10 counts the processes that are left
            for _ in range(GRACE_SECONDS * 100):
                KERNEL.QueryInformationJobObject(self.job, 1, accounts, 48, None)
                if not accounts[10]:
                    break
                time.sleep(0.01)

        def release(self) -> None:
            self.set_limits(0)

else:
    import fcntl

    LONGEST_NAME = 255
    PROGRAM_SUFFIXES = ("",)
    KILL_LIMIT = ""
    if sys.platform == "darwin":  # whose ps hides the environment of Apple's own programs
        KILL_LIMIT = "On macOS, a system program that has left its session and parent is not found."
    ENDED_KILL_LIMIT = KILL_LIMIT
    rename = os.replace

    def is_root() -> bool:
        return os.geteuid() == 0

    def is_foreign(path: str) -> bool:
        """Whether it exists and belongs to another user."""
        return os.path.lexists(path) and os.lstat(path).st_uid != os.geteuid()

    def own_home() -> str:
        """HOME, unless we are root with another user's, whom our files there would lock out."""
        home = os.path.expanduser("~")
        if is_root() and is_foreign(os.path.realpath(home)):
            import pwd

            return pwd.getpwuid(0).pw_dir
        return home

    def bytes_waiting(fd: int) -> int:
        import termios

        return int.from_bytes(fcntl.ioctl(fd, termios.FIONREAD, bytes(4)), sys.byteorder)

    @contextmanager
    def time_limit(seconds: float) -> Iterator[None]:
        """Raise TimeoutError in the main thread, if the block takes longer."""

        def expire(*_: object) -> None:
            raise TimeoutError

        signal.signal(signal.SIGALRM, expire)
        signal.setitimer(signal.ITIMER_REAL, seconds)
        try:
            yield
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)

    def shell_argv(command: str, write: Callable[[str, str], str]) -> list[str]:
        return ["/bin/sh", "-c", "--", command]

    def flush_path(path: str, barrier: bool) -> None:
        """On macOS only a `barrier` empties the drive's own cache, of all that was flushed."""
        fd = os.open(path, os.O_RDONLY)
        try:
            os.fsync(fd)
            if barrier and hasattr(fcntl, "F_FULLFSYNC"):
                fcntl.fcntl(fd, fcntl.F_FULLFSYNC)
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.ENOTTY):  # as on some shares
                raise
        finally:
            os.close(fd)

    def copy_owner(source: str, target: str) -> None:
        with suppress(OSError):  # only root may give a file away
            os.chown(target, (status := os.stat(source)).st_uid, status.st_gid)

    def understands_escapes(fd: int) -> bool:
        return True

    def lock_file(fd: int, shared: bool, block: bool) -> bool:
        mode = fcntl.LOCK_SH if shared else fcntl.LOCK_EX
        try:
            fcntl.flock(fd, mode if block else mode | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True

    def unlock_file(fd: int) -> None:
        fcntl.flock(fd, fcntl.LOCK_UN)

    def pid_exists(pid: int) -> bool:
        try:
            os.kill(pid, 0)
        except (OSError, OverflowError) as error:
            return isinstance(error, PermissionError)
        return True

    def safe_command(argv: list[str]) -> list[str]:
        return argv

    def start_detached(argv: list[str], **options: Any) -> subprocess.Popen[bytes]:
        import subprocess

        return subprocess.Popen(argv, start_new_session=True, **options)

    def shell_line(argv: list[str]) -> str:
        import shlex

        return shlex.join(argv)

    def command_file(name: str, argv: list[str]) -> tuple[str, bytes]:
        """The name and text of a program that runs `argv` with its own arguments added."""
        return name, os.fsencode(f'#!/bin/sh\n# {INSTALL_MARK}\nexec {shell_line(argv)} "$@"\n')

    def dies_with_client() -> bool:
        return False

    def reap_detached(process: subprocess.Popen[bytes]) -> None:
        process.wait()

    def detach(taken: Callable[[int], bool]) -> int:
        """Fork, so that the launcher is left with no zombie, until we have a pid that is free."""
        while True:
            if os.fork():
                os._exit(0)
            if not taken(os.getpid()):
                os.setsid()
                return os.getpid()

    def ring(path: str) -> None:
        """Wake a supervisor. Unlike a signal, this crosses pid namespaces and cannot miss."""
        with suppress(OSError):
            fd = os.open(path, os.O_WRONLY | os.O_NONBLOCK)
            try:
                os.write(fd, b".")
            finally:
                os.close(fd)

    class Bell:
        """A FIFO on which a supervisor sleeps until it is rung, is signalled or loses a child."""

        def __init__(self, path: str) -> None:
            self.signal = 0  # the one that asked us to stop
            os.mkfifo(path, 0o600)
            self.fd = os.open(path, os.O_RDWR | os.O_NONBLOCK)
            signal.set_wakeup_fd(self.fd, warn_on_full_buffer=False)
            signal.signal(signal.SIGCHLD, lambda *_: None)
            for number in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM):
                signal.signal(number, lambda number, _: setattr(self, "signal", number))
            signal.pthread_sigmask(signal.SIG_SETMASK, [])  # the launcher may have blocked some

        def wait(self, seconds: float) -> bool:
            return bool(select.select([self.fd], [], [], seconds)[0] and os.read(self.fd, 4096))

    class Process:
        """One row of the process table."""

        def __init__(self, pid: int, parent: int, born: str, marker: str) -> None:
            self.pid, self.parent, self.marker = pid, parent, Marker(marker)
            self.identity = (pid, born)  # a pid alone may come to mean another process
            self.session = 0
            with suppress(OSError):
                self.session = os.getsid(pid)

    def process_from_proc(pid: int) -> Process | None:
        fields = read_bytes(f"/proc/{pid}/stat").rpartition(b")")[2].decode().split()
        if not fields or fields[0] == "Z":
            return None
        environment = b"\0" + read_bytes(f"/proc/{pid}/environ")
        marker = environment.partition(f"\0{MARKER_VARIABLE}=".encode())[2].partition(b"\0")[0]
        return Process(pid, int(fields[1]), fields[19], marker.decode(errors="replace"))

    def ps_rows(*flags: str) -> dict[str, tuple[str, str, str]]:
        import subprocess

        columns = [f"-o{name}=" for name in ("pid", "ppid", "state", "lstart", "command")]
        argv = ["/bin/ps", "-A", "-ww", *columns, *flags]
        with subprocess.Popen(argv, stdout=subprocess.PIPE, env={"LC_ALL": "C"}) as ps:
            listing = ps.communicate()[0].decode(errors="replace")
        rows = re.findall(r"(?m)^ *(\d+) +(\d+) +[^Z ]\S* +((?:\S+ +){4}\d+)(.*)", listing)
        return {row[0]: row[1:] for row in rows if int(row[0]) != ps.pid}

    def processes_from_ps() -> Iterator[Process]:
        """ps runs the arguments into the environment, so telling them apart takes two listings."""
        full, plain = ps_rows("-E" if sys.platform == "darwin" else "e"), ps_rows()
        for pid, (parent, born, command) in full.items():
            if pid in plain:
                environment = command.removeprefix(plain[pid][2].rstrip())
                marker = re.search(rf" {MARKER_VARIABLE}=(\S+)", environment)
                yield Process(int(pid), int(parent), born, marker[1] if marker else "")

    def process_table() -> dict[int, Process]:
        """Every process but the zombies."""
        if not HAS_PROC:
            return {process.pid: process for process in processes_from_ps()}
        found = (process_from_proc(int(name)) for name in os.listdir("/proc") if name.isdigit())
        return {process.pid: process for process in found if process}

    def enclosing_markers(candidates: Callable[[], list[Marker]]) -> Iterator[Marker]:
        """The markers of our ancestors, which a client cannot strip as it can our own."""
        lookup = process_from_proc if HAS_PROC else process_table().get
        pid = os.getppid()
        while pid > 1 and (process := lookup(pid)):
            yield process.marker
            pid = process.parent

    def tree_members(run_id: str, seen: set[tuple[int, str]], session: int) -> dict[Process, bool]:
        """Find a run's processes, and say of each whether it belongs to a nested run.

        They are those with its marker, those seen in it before and those in the supervisor's
        `session`; then their children, and the sessions that they lead. Merely sharing a session
        with one is not enough: an editor, say, may have started it on the agent's behalf.
        """
        members: dict[Process, bool] = {}
        dependants: dict[int, list[Process]] = {}
        for process in process_table().values():
            for head in (process.parent, process.session):
                dependants.setdefault(head, []).append(process)
            if run_id in process.marker.ids:
                members[process] = process.marker.ids[-1] != run_id
            elif process.identity in seen or process.session == session:
                members[process] = False
        unvisited = list(members)
        while unvisited:
            member = unvisited.pop()
            for process in dependants.get(member.pid, []):
                if process not in members:
                    members[process] = members[member]
                    unvisited.append(process)
        return members

    def stop_tree(run_id: str, inside: bool, nested: bool = True, spare: int = 0) -> None:
        """TERM a run's processes, KILL those that stay, and return when they are gone.

        Only the supervisor and its guard are `inside`, and know the run's session for certain.
        """
        began = time.monotonic()
        seen: set[tuple[int, str]] = set()  # orphans would otherwise slip out of the tree
        while (elapsed := time.monotonic() - began) < 3 * GRACE_SECONDS:  # some cannot be killed
            members = tree_members(run_id, seen, os.getsid(0) if inside else -1)
            left = [p for p in members if nested or not members[p]]
            left = [p for p in left if p.pid not in (os.getpid(), spare)]
            if not left:
                return
            for process in left:
                with suppress(OSError):
                    # A nested supervisor needs a grace period of its own to record its outcome.
                    if elapsed > GRACE_SECONDS * (2 if members[process] else 1):
                        os.kill(process.pid, signal.SIGKILL)
                    elif process.identity not in seen:
                        os.kill(process.pid, signal.SIGTERM)
                        os.kill(process.pid, signal.SIGCONT)
                seen.add(process.identity)
            time.sleep(min(0.005 + elapsed / 5, 0.1))

    def stop_leftovers(run_ids: set[str], going: set[str]) -> bool:
        """Stop what ended runs left running, but no run that is `going`. Says if there was any."""
        markers = (process.marker for process in process_table().values())
        left = {m.ids[-1] for m in markers if run_ids & set(m.ids) and m.ids[-1] not in going}
        for run_id in left:
            stop_tree(run_id, inside=False, nested=False)
        return bool(left)

    class Tree:
        """The agent and all that it starts, with a guard that outlives a killed supervisor.

        The guard is a sleeping `sh` that shares the run's lock. When our end of its pipe closes
        it becomes the `rescue` command, which stops the tree and records the run as lost.
        """

        def __init__(self, run_id: str, lock: int, rescue: list[str]) -> None:
            self.run_id, self.agent = run_id, 0
            self.code: int | None = None
            guard_end, _ = os.pipe()  # our end stays open until we die
            os.set_inheritable(lock, True)
            argv = ["/bin/sh", "-c", 'read _ <&1; exec "$@" >&2', "ai-cli-guard", *rescue]
            actions = [(os.POSIX_SPAWN_DUP2, guard_end, 1)]
            self.guard = os.posix_spawn(
                argv[0], argv, os.environ, file_actions=actions, setpgroup=0
            )
            os.set_inheritable(lock, False)
            os.close(guard_end)
            if HAS_PROC and (libc := c_library()):
                libc.prctl(36, 1, 0, 0, 0)  # PR_SET_CHILD_SUBREAPER: adopt the orphans

        def start(self, argv: list[str], env: dict[str, str], cwd: str, fds: list[int]) -> int:
            actions = [(os.POSIX_SPAWN_DUP2, fd, stream) for stream, fd in enumerate(fds)]
            ignored = (signal.SIGPIPE, signal.SIGXFSZ)  # by Python, and not for the agent to copy
            os.chdir(cwd)
            self.code = None
            self.agent = os.posix_spawn(argv[0], argv, env, file_actions=actions, setsigdef=ignored)
            os.chdir("/")
            return self.agent

        def exit_code(self) -> int | None:
            """Reap whatever has ended, and return the agent's code: negative for a signal."""
            with suppress(ChildProcessError):
                while (child := os.waitpid(-1, os.WNOHANG))[0]:
                    if child[0] == self.agent:
                        self.code = os.waitstatus_to_exitcode(child[1])
                    elif child[0] == self.guard:
                        self.guard = 0
            return self.code

        def stop_sparing_nested(self, any_nested: bool) -> None:
            stop_tree(self.run_id, inside=True, nested=False, spare=self.guard)

        def stop(self) -> None:
            stop_tree(self.run_id, inside=True, spare=self.guard)

        def release(self) -> None:
            self.exit_code()  # reaps what was stopped
            if self.guard:
                os.kill(self.guard, signal.SIGKILL)
                os.waitpid(self.guard, 0)


def start_thread(target: Callable[..., object], *arguments: Any) -> threading.Thread:
    """No thread of ours keeps the process alive."""
    import threading

    thread = threading.Thread(target=target, args=arguments, daemon=True)
    thread.start()
    return thread


def fatal_signals() -> list[int]:
    """Those that are sent to a process and would end it, unless they are being ignored."""
    names = ("HUP", "INT", "QUIT", "TERM", "ABRT", "ALRM", "USR1", "USR2", "XCPU", "BREAK")
    numbers = [getattr(signal, f"SIG{name}") for name in names if hasattr(signal, f"SIG{name}")]
    return [number for number in numbers if signal.getsignal(number) not in (signal.SIG_IGN, None)]


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Put off fatal signals until the end of the block.

    Only the main thread can catch them, so a server waits for UNINTERRUPTED to empty instead.
    """
    held: list[int] = []
    handlers = {}
    with suppress(ValueError):
        for number in fatal_signals():
            handlers[number] = signal.signal(number, lambda number, _: held.append(number))
    UNINTERRUPTED.add(id(held))
    try:
        yield
    finally:
        UNINTERRUPTED.discard(id(held))
        for number, handler in handlers.items():
            signal.signal(number, handler)
        for number in held:
            signal.raise_signal(number)


def c_library() -> Any:
    """Linux's C library, for two calls that Python lacks. Some builds have no ctypes."""
    if sys.platform == "linux":
        with suppress(ImportError):
            import ctypes

            return ctypes.CDLL(None)
    return None


def release_compiler_memory() -> None:
    """Half of a server's memory is what compiling this file left free, and glibc holds on to."""
    if __name__ == "__main__" and hasattr(libc := c_library(), "malloc_trim"):
        libc.malloc_trim(0)


def reuse_large_blocks() -> None:
    """glibc hands each large block back to the kernel, and pays for its pages again next time,
    unless it has once freed a larger one. This one is never touched, so it costs nothing."""
    bytes(16 * MB)


def open_private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


def make_folder(path: str) -> str:
    """Like os.makedirs, but every new level is private."""
    if not os.path.isdir(path):
        if os.path.dirname(path) != path:
            make_folder(os.path.dirname(path))
        with suppress(FileExistsError):
            os.mkdir(path, 0o700)
    return path


def list_folder(path: str) -> list[str]:
    try:
        return os.listdir(path)
    except OSError as error:
        if os.path.isdir(path) and not (isinstance(error, PermissionError) and is_foreign(path)):
            raise
        return []


def read_bytes(path: str) -> bytes:
    """Read a file that may be gone, which is the same as empty."""
    try:
        with open(path, "rb", buffering=0) as file:
            return file.read()
    except OSError:
        return b""


def file_size(path: str) -> int:
    try:
        return os.stat(path).st_size
    except OSError:
        return 0


def file_stamp(path: str) -> tuple[int, ...]:
    """It changes whenever the file does."""
    try:
        status = os.lstat(path)
    except OSError:
        return ()
    return status.st_mtime_ns, status.st_size, status.st_ino, status.st_mode


def append_file(path: str, data: bytes = b"") -> None:
    with open(path, "ab", opener=open_private) as file:
        file.write(data)


def replace_file(path: str, data: bytes, mode: int | None = None, flushed: bool = False) -> None:
    """Write a file so that readers see the old content or the new, never a part."""
    draft = f"{path}.{new_id()}.tmp"
    try:
        append_file(draft, data)
        if mode is not None:
            os.chmod(draft, mode)
        if flushed:
            flush_paths([draft])
        rename(draft, path)
    except OSError:
        remove_file(draft)
        raise


def flush_paths(paths: Iterable[str]) -> None:
    """Have files' bytes, or folders' names, on disk. Flushes made at once share the disk's wait."""
    *others, last = list(paths) or [""]
    if len(others) > 16:
        from concurrent.futures import ThreadPoolExecutor

        with ThreadPoolExecutor(16) as pool:
            list(pool.map(flush_path, others, itertools.repeat(False)))
    else:
        for path in others:
            flush_path(path, barrier=False)
    if last:
        flush_path(last, barrier=True)


def replace_durably(path: str, data: bytes) -> None:
    """Like replace_file, and it also holds after a power cut."""
    replace_file(path, data, flushed=True)
    flush_paths([os.path.dirname(path)])


def remove_file(path: str) -> None:
    with suppress(OSError):
        os.unlink(path)


def remove_folder(path: str) -> None:
    import shutil

    shutil.rmtree(path, ignore_errors=True)
    for folder, inner, _ in os.walk(path):  # still there: build tools leave read-only folders
        for name in (".", *inner):
            if not os.path.islink(os.path.join(folder, name)):
                with suppress(OSError):
                    os.chmod(os.path.join(folder, name), 0o700)
    shutil.rmtree(path, ignore_errors=True)


@contextmanager
def locked(path: str) -> Iterator[None]:
    with open(path, "ab", buffering=0, opener=open_private) as file:
        lock_file(file.fileno(), shared=False, block=True)
        try:
            yield
        finally:
            unlock_file(file.fileno())


def is_locked(path: str, block: bool = False) -> bool:
    """Probe a lock, or wait for it to be free. Probes share, so none looks like an owner."""
    try:
        with open(path, "rb", buffering=0) as file:
            if not lock_file(file.fileno(), shared=True, block=block):
                return True
            unlock_file(file.fileno())
    except (FileNotFoundError, NotADirectoryError):
        pass
    return False


def absolute(path: str) -> str:
    try:
        return os.path.abspath(os.path.expanduser(path))
    except FileNotFoundError:
        raise Error(
            f"The current folder was deleted, so {quote(path)} leads nowhere; give a full path."
        ) from None


def is_within(path: str, folder: str) -> bool:
    return os.path.join(path, "").startswith(os.path.join(folder, ""))


def tilde(path: str) -> str:
    home = os.path.expanduser("~")
    return "~" + path[len(home) :] if len(home) > 1 and is_within(path, home) else path


def upwards(folder: str) -> list[str]:
    """A folder, and then each one above it."""
    above = os.path.dirname(folder)
    return [folder] if above == folder else [folder, *upwards(above)]


def entries_under(folder: str) -> Iterator[os.DirEntry[str]]:
    """Everything in a folder but git's own files. Links are not followed."""
    unvisited = [folder]
    while unvisited:
        with suppress(OSError), os.scandir(unvisited.pop()) as entries:
            for entry in entries:
                yield entry
                if entry.name != ".git" and entry.is_dir(follow_symlinks=False):
                    unvisited.append(entry.path)


def is_program(path: str) -> bool:
    return os.path.isfile(path) and os.access(path, os.X_OK)


def find_program(name: str, folders: Iterable[str]) -> str | None:
    """Unlike shutil.which, this never looks in the current folder, which may be anyone's."""
    for folder in filter(os.path.isabs, folders):
        for suffix in PROGRAM_SUFFIXES:
            path = os.path.join(folder, name if name.lower().endswith(suffix) else name + suffix)
            if is_program(path):
                return path
    return None


def hand_over_terminal(argv: list[str], env: dict[str, str], cwd: str) -> int:
    """Run a program that talks to the user, and return its exit code. Ctrl-C is its own."""
    import subprocess

    signal.signal(signal.SIGINT, lambda *_: None)
    code = subprocess.call(safe_command(argv), env=env, cwd=cwd)
    return code if code >= 0 else 128 - code


def lasting_python() -> str:
    """This interpreter, and not a link to it in a virtual environment, which may be thrown away."""
    return os.path.realpath(getattr(sys, "_base_executable", "") or sys.executable)


def capture(argv: list[str], data: bytes = b"", **options: Any) -> tuple[int, bytes, str]:
    """Run a short command, and return its exit code, stdout and stderr."""
    import subprocess

    try:
        done = subprocess.run(
            safe_command(argv), input=data, capture_output=True, check=False, **options
        )
    except subprocess.TimeoutExpired as error:
        raise Error(f"{argv[0]} gave no answer in {error.timeout:.0f} s; try it by hand.") from None
    return done.returncode, done.stdout, done.stderr.decode(errors="replace")


# #################################################################################################
# PART 2. AGENTS
#
# Every agent is a program that takes a prompt and prints what it does. They differ in their flags
# and in what they print, so each has two classes, and little else knows it by name.
#
# Its `Agent` describes the CLI: which model names are its own, which access levels it can be held
# to, whether it has sessions, and `arguments`, which turns a `Launch` into its argv. Its `Reader`
# takes the output line by line and calls `say`, `start_tool`, `finish` and the like, from which
# come the answer, the events and the `Facts`.
#
# To add an agent:
#
#   1. Write a `Reader`; Pi's is a short one to copy. It calls `set_answer`, and it must call
#      `finish` at the CLI's end marker, since many CLIs exit with 0 after a failure.
#   2. Write an `Agent` with a `name`, a `title`, a `prefix` for its models, its `reader` and its
#      `arguments`. The prompt comes on stdin. `package` and `login` are for `doctor`. List a level
#      in `levels` only if its flags hold whatever the user's or the project's settings. To have
#      sessions, set `has_sessions`, call `set_session` and pass `launch.session` on.
#   3. Add it to BUILT_IN. Routing, `doctor`, `models`, follow-ups and completion come from that.
#
# A CLI that speaks ACP, or that prints only its answer, needs no code: an entry in the config will
# do. `Config.choose` goes from a model's name to an agent, and `Backend` finds its program.
# #################################################################################################


# === 5. Transcripts ==============================================================================
# What any agent's output comes down to: an answer, a list of events, and a few facts.

LONGEST_LOG_LINE = 32 * MB
TOOL_STATUSES = {
    **dict.fromkeys(("success", "succeeded", "ok", "completed"), "success"),
    **dict.fromkeys(("failed", "failure", "error", "errored"), "failed"),
    **dict.fromkeys(("cancelled", "canceled"), "cancelled"),
}
STATUS_KINDS = {
    401: "auth",
    403: "auth",
    402: "quota",
    429: "quota",
    503: "overloaded",
    529: "overloaded",
}
HTTP_STATUS = r"(status( code)?|error|code|http|failed)\W{1,3}"  # a bare number may be anything
FAILURE_KINDS = {  # the first that matches the agent's words
    "agent": r"content.filter|context (window|limit)",  # these would pass for one of the others
    "session": r"no (\w+ )?(conversation|session|rollout)s? found|missing source rollout"
    r"|(session|conversation) not found|invalid (session|conversation) id|resuming session"
    r"|active writer|not found locally|no session, task, or name|found in different project",
    "overloaded": r"overloaded|(no|at) capacity|(capacity is|service) unavailable"
    rf"|high (demand|load)|temporarily limiting|{HTTP_STATUS}(503|529)\b",
    "quota": r"quota|(usage|rate|spend|free).?(limit|cap\b|credit|allocation)|hit your .{0,30}limit"
    r"|out of (\w+ )?(usage|credits)|extra usage|(credit|insufficient) balance|billing"
    rf"|upgrade to p|too many requests|resource.{{1,10}}exhausted|{HTTP_STATUS}(402|429)\b",
    "auth": r"authenticat|authori[sz]|oauth|\bauth ?(method|token|type|error)|api.?key|credential"
    r"|forbidden|\blog(ged)? ?in\b|sign(ing)? in again|not signed in|(access|refresh) token"
    r"|token (refresh|data)|account (is on hold|requires)|organization has been disabled"
    rf"|no active provider|no models available|{HTTP_STATUS}40[13]\b",
    "network": r"connection (\w+ )?(refused|reset|lost|failed|closed|dropped|error)|network"
    r"|(unable to|cannot|n't) (connect|reach)|\bE(CONN\w+|NOTFOUND|TIMEDOUT|AI_AGAIN|NETUNREACH)\b"
    r"|(request|read|headers) timed out|fetch failed|sending request|disconnected|socket hang"
    r"|no response from|went to sleep|response (stopped|never|decompression)|decoding response"
    r"|\bdns\b|certificate",
}
# Providers send an empty balance as 401 and a lack of capacity as 429, so there the words decide.
REFINED_KINDS = {("auth", "quota"), ("quota", "overloaded")}
REPORT = "ai-cli.report"  # the type of a line that we add to a log; see Launch.report


class Choice(Record):
    """An agent and its model."""

    STORED_AS = {"agent": "toolType"}
    agent = ""
    output = ""  # the format of its output
    model = ""  # as it was asked for, which may be an alias
    resolved_model = ""
    effort = ""
    model_hint = ""  # the name that was probably meant, in case it fails


class Turn(Choice):
    """One start of an agent."""

    resumes = ""  # the session that it continues
    in_place = False  # and does not fork
    new_session = ""  # the id that we chose for its session, where the CLI lets us
    has_slash = False  # its input begins with one, so the CLI may take it for a command
    session_usage: Json = {}  # that session's tokens so far


class Facts(Record):
    """The little that we keep of an agent's output, besides its answer and events."""

    STORED_AS = {"answer_seal": "answer.txt", "events_seal": "events.jsonl"}
    # For the result:
    session_id = ""
    usage: Json = {}
    denied: list[str] = []
    extra: Json = {}  # goes into agentOutput
    api_key = ""  # the variable that holds the key that pays
    # How it ended:
    finished = False  # it has printed its end marker...
    succeeded = False  # ...and that was a good one
    error = ""  # in its own words
    kind = ""  # of the error, if its codes tell that
    wrong_session = False  # it began a new session in place of the one asked for
    skipped = False  # a line could not be read, and no answer has come since
    session_usage: Json = {}  # tokens of the whole session, to work out the next turn's
    last_answer_at = 0  # where that begins, if it answered more than once
    # While it goes on:
    doing = ""
    retrying = ""
    background_tasks = 0
    wake_at = 0.0
    # Added by the fold:
    began = 0.0
    final = False  # all the output has been read
    earlier_usage: Json = {}  # that of the agents before this one, by the number of the step
    answer_seal: Json = {}  # the size and checksum of each of the two files
    events_seal: Json = {}


class Reader:
    """Collects what an agent's output says. Subclasses read one format each.

    The caller takes `events` and `answer` away as they build up, so memory stays flat.
    """

    has_end_marker = True  # otherwise the exit code alone tells success
    denial = r"(?!)"  # matches the output of a tool call that was refused
    noise = r"(?!)"  # matches lines of stderr that explain nothing
    logs_on_failure = False  # failed results carry the raw logs even beside an answer

    def __init__(self, turn: Turn, keep_tools: bool = False) -> None:
        self.turn, self.facts = turn, Facts()
        self.events: list[Json] = []
        self.answer: list[str] = []
        self.answer_restarted = False  # `answer` replaces what was taken before
        self.has_worked = False
        self.answered = 0  # characters in the answers that `add_answer` was given
        self.keep_tools = keep_tools
        self.tools: list[Json] = []  # with their input and output, for verbose results
        self.open_calls: dict[str, tuple[Json, Json]] = {}
        self.prepare()

    def prepare(self) -> None:
        """Set up the state that a format needs."""

    def read_stdout(self, line: bytes) -> None:
        if line.lstrip().startswith(b"{"):
            if len(line) < LONGEST_LOG_LINE and (event := parse_object(line)):
                self.read(event, pick(event, str, "type"))
            elif not self.facts.finished and line.strip() != b"{}":
                self.facts.skipped = True

    def read(self, event: Json, kind: str) -> None:
        """Take in one line of a JSON format."""

    def read_stderr(self, line: str) -> None:
        """Take in one line of stderr, where some agents report retries and refusals."""

    def flush(self, final: bool) -> None:
        """The agent has gone quiet or has ended: emit what was being held back."""

    def set_session(self, session_id: str) -> None:
        if 0 < len(session_id) < 200:
            self.facts.session_id = session_id

    def set_answer(self, text: str, append: bool = False) -> None:
        if not append:
            self.answer, self.answer_restarted = [], True
        self.answer.append(text)
        self.facts.skipped = False

    def add_answer(self, text: str) -> None:
        """For an agent that answers again after background work."""
        text = f"\n\n{text}" if self.answered else text
        self.set_answer(text, append=bool(self.answered))
        self.facts.last_answer_at, self.answered = self.answered, self.answered + len(text)

    def mark_working(self) -> None:
        """The model is at work, so any earlier retry or end marker is behind us."""
        facts = self.facts
        facts.retrying = facts.kind = facts.error = ""
        facts.finished = facts.succeeded = False
        self.has_worked = True

    def retry(self, reason: str) -> None:
        self.facts.retrying = one_line(reason, 300)

    def finish(self, succeeded: bool, error: str = "", kind: str = "") -> None:
        facts = self.facts
        facts.retrying, facts.finished, facts.succeeded = "", True, succeeded
        facts.error, facts.kind = shorten(error, 1200) or facts.error, kind or facts.kind

    def finish_unasked(self, advice: str) -> None:
        """It ended as if all were well, though a hook or a command took the prompt."""
        self.finish(False, f"The model was never asked. {advice}", "agent")

    def add_usage(self, tokens_in: int, tokens_out: int, cost: float = 0) -> None:
        """Input counts cached tokens and output counts reasoning. All zero means unknown."""
        if 0 < tokens_in + tokens_out < 2**53 and min(tokens_in, tokens_out) >= 0:
            usage = self.facts.usage = {"input_tokens": 0, "output_tokens": 0} | self.facts.usage
            usage["input_tokens"] += tokens_in
            usage["output_tokens"] += tokens_out
            if 0 < cost < 2**53:
                usage["cost_usd"] = round(usage.get("cost_usd", 0) + cost, 8)

    def set_session_usage(self, tokens_in: int, tokens_out: int) -> None:
        """For an agent that counts the whole session: this turn's share needs the count before."""
        self.facts.session_usage = {"input_tokens": tokens_in, "output_tokens": tokens_out}
        if (before := self.turn.session_usage) or not self.turn.resumes:
            self.facts.usage = {}
            self.add_usage(
                *(n - pick(before, int, key) for key, n in self.facts.session_usage.items())
            )

    def add_extra(self, **fields: Any) -> None:
        small = {key: clip(value, 200, 5) for key, value in fields.items() if value is not None}
        if len(compact(small)) < 4000:
            self.facts.extra.update(small)

    def deny(self, tool: str) -> None:
        denied = self.facts.denied
        if tool and tool[:100] not in denied and len(denied) < 20:
            denied.append(tool[:100])

    def say(self, text: str) -> None:
        if text.strip():
            self.events.append({"kind": "message", "text": text})

    def start_tool(
        self, call_id: str, tool: str, given: Any, server: str = "", announce: bool = True
    ) -> None:
        call = describe_call(call_id, tool, given, server)
        entry = {**present(server=server), "tool": tool, "input": None, "output": None}
        if self.keep_tools:
            entry["input"] = clip(given)
            self.tools.append(entry)
        self.open_calls[call_id] = (call, entry)
        if announce:
            self.events.append({"kind": "tool_call", "phase": "started", **call})

    def end_tool(
        self, call_id: str, output: Any, status: str, exit_code: Any = None, **more: Any
    ) -> Json:
        """Complete a call, and return its entry in `tools` for the format to add to."""
        if call_id not in self.open_calls:
            self.start_tool(call_id, "tool_result", None, announce=False)
        call, entry = self.open_calls.pop(call_id)
        status = TOOL_STATUSES.get(status.lower(), "unknown")
        if type(exit_code) is int:
            status, more["exit_code"] = "failed" if exit_code else "success", exit_code
        preview = output[:300] if isinstance(output, str) else ""
        if status == "failed" and re.search(self.denial, preview):
            self.deny(call["tool"])
        if self.keep_tools:
            entry["output"] = clip(output)
        more.update(present(preview=preview))
        event = {"kind": "tool_call", "phase": "completed", **call, "status": status, **more}
        self.events.append(event)
        return entry


class FragmentReader(Reader):
    """For a format in which a message comes in pieces. The last message is the answer."""

    def prepare(self) -> None:
        self.fragments: list[str] = []
        self.speaking = False

    def read_fragment(self, text: str) -> None:
        self.mark_working()
        self.fragments.append(text)
        if self.speaking:
            self.set_answer(text, append=True)
        elif text.strip():
            self.set_answer("".join(self.fragments))
            self.speaking = True
        if len(self.fragments) > 2000:  # an endless message must not fill memory
            self.flush(final=False)

    def flush(self, final: bool) -> None:
        self.say("".join(self.fragments))
        self.fragments = []

    def end_message(self) -> None:
        self.flush(final=False)
        self.speaking = False


class TextReader(Reader):
    """For an agent from the config whose whole stdout is its answer."""

    has_end_marker = False

    def prepare(self) -> None:
        self.gap: str | None = None  # white space, held back so that the answer comes out trimmed

    def read_stdout(self, line: bytes) -> None:
        text = line.decode(errors="replace").replace("\r\n", "\n")
        self.read_line(re.sub(ANSI_ESCAPE, "", text) if "\x1b" in text else text)

    def read_line(self, line: str) -> None:
        self.say(line.rstrip("\n"))
        self.add_to_answer(line)

    def add_to_answer(self, line: str) -> None:
        if text := line.rstrip():
            self.set_answer(text.lstrip() if self.gap is None else self.gap + text, append=True)
            self.gap = line[len(text) :]
        elif self.gap is not None:
            self.gap += line


def text_of(blocks: Any) -> str:
    return "".join(pick(b, str, "text") for b in pick(blocks, list) if dig(b, "type") == "text")


def leading_status_kind(words: str) -> str:
    """Many clients put the HTTP status before the provider's own words."""
    return STATUS_KINDS.get(int(words[:3]), "") if re.match(r"[0-9]{3}\b", words) else ""


def describe_call(call_id: str, tool: str, given: Any, server: str) -> Json:
    """The fields that a tool call's two events share."""
    tool = name = tool[:200]
    match = re.fullmatch(r"mcp__(.+?)__(.+)|mcp_([^_]+)_(.+)|(acm)_(.+)", tool)
    if match and not server:
        server, name = filter(None, match.groups())
    command = " ".join(pick(given, str, "command").split())
    summary = command or (f"{server}.{name}" if server else tool)
    path = pick(given, str, "file_path") or pick(given, str, "filePath")
    paths = [path] if path else [p for p in pick(given, list, "paths") if isinstance(p, str)]
    more = present(id=call_id[:200], server=server[:200], summary_truncated=len(summary) > 200)
    return {"tool": tool, "summary": shorten(summary, 200), **more, **present(paths=paths)}


def describe_event(event: Json) -> str:
    if event["kind"] == "message":
        return pick(event, str, "text")
    paths = " ".join(pick(path, str) for path in pick(event, list, "paths"))
    return f"$ {event.get('summary')} {paths}".rstrip()


def failure_kind(reported: str, words: str) -> str:
    """What the CLI reported in structured form comes first, and its words after that."""
    found = (kind for kind, pattern in FAILURE_KINDS.items() if re.search(pattern, words, re.I))
    worded = next(found, "agent")
    return reported if reported and (reported, worded) not in REFINED_KINDS else worded


def describe_failure(
    facts: Facts, stderr: str, noise: str, exit_code: int | None
) -> tuple[str, str]:
    """The kind of a failure, and why it was: in the agent's words where it left any."""
    lines = re.split(r"[\r\n]+", re.sub(ANSI_ESCAPE, "", stderr))
    telling = [line.strip() for line in lines if not re.search(rf"^\s+at |^\s*$|{noise}", line)]
    words = facts.error or "\n".join(telling[-6:])[-1200:]
    words = words or facts.retrying
    message = words
    if not facts.error and (not words or not exit_code):
        how = f"exited with code {exit_code}" if exit_code else "ended before it finished its turn"
        message = f"The agent {how}. {words}".strip()
    if facts.skipped and not facts.error and not exit_code:
        cause = f"a line of its output is over {LONGEST_LOG_LINE // MB} MB, or is not JSON"
        return "agent", f"The answer could not be read: {cause}; see stdout.log."
    return failure_kind(facts.kind, words), message


# === 6. Agents ===================================================================================
# For each CLI, a reader and then a description.


class Launch:
    """What an agent needs to know to build its command line. It may change `env` and `text`."""

    def __init__(self, program: str, env: dict[str, str], cwd: str) -> None:
        self.program, self.env, self.cwd = program, env, cwd
        self.model = self.effort = self.session = self.scratch = ""
        self.access = "full"
        self.fork = False
        self.text = ""  # the agent's input, which it may change too
        self.composed = False  # that has diffs, digests or output of ours, which attach no file
        self.extra: list[str] = []  # the user's own arguments
        # What an agent may ask for:
        self.new_session = ""  # see Turn
        self.report = ""  # a JSON file that it writes as it ends, to be added to its log
        self.dialogue: Callable[..., None] | None = None  # gets its stdout, its stdin and its log

    def ask(self, *arguments: str, data: bytes = b"") -> tuple[int, bytes, str]:
        return capture([self.program, *arguments], data, env=self.env, cwd=self.cwd, timeout=30)

    def listing(self, *arguments: str) -> str:
        code, output, remarks = self.ask(*arguments)
        return "" if code else re.sub(ANSI_ESCAPE, "", output.decode(errors="replace") or remarks)

    def keep_as_text(self, lead: str) -> None:
        """Below full access, a prompt must not be taken for a command: those obey no policy."""
        if self.access != "full" and self.text.lstrip().startswith("/"):
            self.text = lead + self.text

    def settings_file(self, name: str, text: str) -> str:
        """Write a file that lasts as long as the run."""
        path = os.path.join(self.scratch, name)
        make_folder(os.path.dirname(path))
        replace_file(path, text.encode(errors="replace"))
        return path

    def home(self, variable: str, usual: str) -> str:
        """Where the CLI keeps the user's settings."""
        return os.path.join(self.cwd, os.path.expanduser(self.env.get(variable) or usual))

    def scratch_home(self, variable: str, home: str, shared: str, files: dict[str, str]) -> None:
        """For a CLI with no flags to leave out the user's plugins and trusted folders. Its home
        for this run has these files, and links to the names in `home` that match `shared`."""
        folder = self.env[variable] = make_folder(os.path.join(self.scratch, f"home-{new_id()}"))
        for name, text in files.items():
            self.settings_file(os.path.join(folder, name), text)
        for name in filter(re.compile(shared).fullmatch, list_folder(home)):
            target = os.path.join(home, name)
            try:
                os.symlink(target, os.path.join(folder, name), os.path.isdir(target))
            except OSError as error:
                raise Error(
                    f"This agent needs symbolic links in {self.scratch} for {self.access} access "
                    f"({error.strerror}); on Windows turn on Developer Mode, or use another agent."
                ) from None

    @cached_property
    def project(self) -> list[str]:
        """The work folder and those above it in its repository. The last is the project's root."""
        folders = upwards(os.path.realpath(self.cwd))
        roots = [n for n, top in enumerate(folders) if os.path.exists(os.path.join(top, ".git"))]
        return folders[: roots[0] + 1 if roots else 1]

    def leads_out(self, path: str) -> bool:
        return not is_within(os.path.realpath(path), self.project[-1])

    def links_out(self, folder: str) -> list[str]:
        links = (entry.path for entry in entries_under(folder) if entry.is_symlink())
        return list(filter(self.leads_out, links))

    def ways_out(self, paths: Iterable[str]) -> Iterator[str]:
        """Those of these paths that lead out, and the links that do from the folders among them."""
        unvisited, seen = list(filter(os.path.exists, paths)), set()
        while unvisited:
            if self.leads_out(path := unvisited.pop()):
                yield path
            elif (real := os.path.realpath(path)) not in seen:
                seen.add(real)
                unvisited += (entry.path for entry in entries_under(path) if entry.is_symlink())

    def instructions(self, *names: str) -> list[str]:
        """The project's instruction files of the first of these names that it uses, root first."""
        for name in names:
            paths = (os.path.join(folder, name) for folder in reversed(self.project))
            if found := [p for p in paths if os.path.isfile(p) and not self.leads_out(p)]:
                return found
        return []

    def refuse_links(self, links: Iterable[str], name: str = "") -> None:
        """For instruction files that the CLI reads wherever they lead."""
        for link in links:
            if name in ("", os.path.basename(link)):
                raise Error(
                    f"{link} leads out of the project, and would be sent to the model at "
                    f"{self.access} access; put a copy in its place, or use another agent."
                )


def joined_files(paths: Iterable[str]) -> str:
    return "\n\n".join(read_bytes(path).decode("utf-8-sig", "replace") for path in paths)


def commented_json(path: str) -> Json:
    """Read settings that may have comments and trailing commas."""
    text = joined_files([path])
    for extra in (r"//.*|/\*[\s\S]*?\*/", r",(?=\s*[]}])"):
        text = re.sub(rf'("(?:\\.|[^"\\])*")|{extra}', r"\1", text)
    return parse_object(text.encode())


def version_numbers(text: str) -> list[int]:
    found = re.search(r"\d+(\.\d+)+", text)
    return [int(number) for number in found[0].split(".")] if found else []


def option(flag: str, value: str) -> list[str]:
    return [flag, value] if value else []


class Agent:
    """Describes a CLI. As it stands it is an agent from the config, whose flags are the user's."""

    name = title = ""
    reader: type[Reader] = TextReader
    aliases: Json = {}  # built in, in the form of the config's
    models: tuple[str, ...] = ()  # listed by `models`; other names work too
    prefix = ""  # model names that begin so are routed here, in any letter case
    other_names = r"(?!)"  # and so are those that match this
    pattern = discovery = ""  # if its models are the user's own: their form, and how to list them
    package = login = ""  # on npm, and the command that `doctor --deep` suggests
    oldest = upgrade = ""  # the oldest version known to work, and its own command to upgrade
    rejection = (
        r"(?im)^(error: )?(unknown|unexpected|unrecognized) (option|argument|subcommand|feature)"
    )
    levels: Sequence[str] = ("full",)  # the access that it can be held to
    scale: Sequence[str] = ()  # the efforts that we know of, from low to high, if it takes any
    top_effort: dict[str, str] = {}  # for the models that are known to stop short of the last
    variable = ""  # names its program, if that is not NAME_CLI_NAME
    stands_in_for = ""  # an agent whose models come here if that is not installed
    reopen = ""  # the word before a session's id that opens it in the CLI's own interface
    register = ""  # its command to add us as an MCP server, before our own command
    has_sessions = False
    can_fork = False
    always_forks = False
    uuid_sessions = False  # it takes any other id for the name of a new session
    folder_bound = False  # a session can only be continued in the folder where it began
    fork_moves = False  # though a fork of it works anywhere

    def takes(self, model: str) -> bool:
        return bool(
            (self.prefix and model.startswith(self.prefix)) or re.fullmatch(self.other_names, model)
        )

    def install(self) -> str:
        return f"npm install -g {self.package}"

    def too_old(self, version: str) -> str:
        """What to tell the user, if this version is."""
        if not [] < version_numbers(version) < version_numbers(self.oldest):
            return ""
        number = ".".join(map(str, version_numbers(version)))
        command = self.upgrade or f"{self.install()}@latest"
        return f"{self.title} is version {number}, and we need {self.oldest}; run `{command}`."

    def installed_version(self, program: str) -> str:
        """The version, where its installer's files tell it. Asking the CLI can take seconds."""
        program = os.path.realpath(program)
        for folder in upwards(os.path.dirname(program))[:3]:
            about = parse_object(read_bytes(os.path.join(folder, "package.json")))
            if about.get("name") == self.package:
                return pick(about, str, "version")
        return os.path.basename(program) if "versions" in program.split(os.sep)[-2:] else ""

    def model_flag(self, model: str) -> str:
        """What the CLI is told for a model name that was routed to it."""
        if model in ("", self.name) or not self.pattern:
            return "" if model == self.name else model
        form = r"[^/\s-][^/\s]*/\S+" if "provider" in self.pattern else r"[^\s-].*"
        if not re.fullmatch(re.escape(self.prefix) + form, model):
            raise Error(
                f"{quote(model)} is not a model of {self.title or self.name}; write {self.pattern}."
            )
        return model.removeprefix(self.prefix)

    def efforts(self, model: str) -> Sequence[str]:
        top = self.top_effort.get(model)
        return self.scale[: self.scale.index(top) + 1] if top else self.scale

    def live_models(self, launch: Launch) -> list[str]:
        """What the CLI offers today, by our names. Nothing, if it has no way to say."""
        return []

    def arguments(self, launch: Launch) -> list[str]:
        return launch.extra

    def session_problem(self, launch: Launch) -> str:
        """Why a session that the store does not know would hang or silently start afresh."""
        wrong = self.uuid_sessions and not re.fullmatch(UUID, launch.session)
        return "its session ids are UUIDs" if wrong else ""

    def logged_in(self, launch: Launch) -> bool | None:
        """Whether it has credentials, or None if there is no telling."""
        return None

    def obstacle(self, launch: Launch) -> str:
        """Anything else that would stop a run, worded as the step to take."""
        return ""


# --- Claude Code ---


class ClaudeReader(Reader):
    """Reads stream-json: whole messages of text and tool blocks, and a `result` for each turn.

    After background work there is another turn, and so another `result`, in the same process.
    """

    denial = r"No such tool available|[Pp]ermission to use .* denied"
    as_text = "To send it as text, put a space before the prompt."
    ERROR_KINDS = {
        **dict.fromkeys(("authentication_failed", "oauth_org_not_allowed"), "auth"),
        **dict.fromkeys(("account_on_hold", "verification_required"), "auth"),
        **dict.fromkeys(("billing_error", "rate_limit"), "quota"),
        "cloud_credential_error": "auth",
        "overloaded": "overloaded",
    }

    def read(self, event: Json, kind: str) -> None:
        own = not event.get("parent_tool_use_id")  # otherwise a subagent is speaking
        if own:
            self.set_session(pick(event, str, "session_id"))
        if kind == "system":
            self.read_system(event, pick(event, str, "subtype"))
        elif kind == "result":
            self.read_result(event)
        elif event.get("is_api_error_message") or pick(event, str, "error"):
            self.facts.kind = self.ERROR_KINDS.get(pick(event, str, "error"), "")
        elif kind in ("assistant", "user"):
            if kind == "assistant" and own:
                self.mark_working()
            for block in pick(event, list, "message", "content"):
                self.read_block(block, speaking=kind == "assistant" and own)
            if "scheduledFor" in pick(event, dict, "tool_use_result"):  # 0 cancels the wake-up
                self.facts.wake_at = pick(event, float, "tool_use_result", "scheduledFor") / 1000

    def read_system(self, event: Json, subtype: str) -> None:
        if subtype == "init":  # also begins each later turn, after background work
            self.mark_working()
            source = pick(event, str, "apiKeySource")
            if re.fullmatch(r"[A-Z_]{1,99}|apiKeyHelper", source):
                self.facts.api_key = source
        elif subtype == "api_retry":
            self.retry(f"{event.get('error_status') or 'no reply'}: {pick(event, str, 'error')}")
        elif subtype == "background_tasks_changed":
            self.facts.background_tasks = len(pick(event, list, "tasks"))

    def read_block(self, block: Any, speaking: bool) -> None:
        kind = pick(block, str, "type")
        if kind == "text" and speaking:
            self.say(pick(block, str, "text"))
            if not self.answered:  # until a result, all that was said is the answer
                self.set_answer(pick(block, str, "text"), append=True)
        elif kind == "tool_use":
            self.start_tool(pick(block, str, "id"), pick(block, str, "name"), block.get("input"))
        elif kind == "tool_result":
            texts = (pick(part, str, "text") for part in pick(block, list, "content"))
            output = next(filter(None, texts), block.get("content"))
            status = "failed" if block.get("is_error") else "success"
            self.read_tool_result(pick(block, str, "tool_use_id"), output, status)

    def read_tool_result(self, call_id: str, output: Any, status: str) -> None:
        self.end_tool(call_id, output, status)

    def never_asked(self, event: Json) -> bool:
        """A hook or a built-in command took the prompt. A skill can count no turn too."""
        return (
            event.get("num_turns") == 0
            and event.get("local_command") != "custom"
            and not self.answered
        )

    def read_result(self, event: Json) -> None:
        text, subtype = pick(event, str, "result"), pick(event, str, "subtype")
        if event.get("is_error") or subtype.startswith("error"):
            errors = "\n".join(pick(error, str) for error in pick(event, list, "errors"))
            kind = self.facts.kind or STATUS_KINDS.get(pick(event, int, "api_error_status"), "")
            self.finish(False, text or errors or subtype, kind)
        elif self.never_asked(event):
            remedy = f" {self.as_text}" if text.startswith("/") else ""
            self.finish_unasked(shorten(text, 900) + remedy)
        else:
            self.finish(True)
            if text:  # after background work it answers again, and both answers count
                self.add_answer(text)
        for denial in pick(event, list, "permission_denials"):
            self.deny(pick(denial, str, "tool_name"))
        inputs = ("input_tokens", "cache_creation_input_tokens", "cache_read_input_tokens")
        recent = pick(event, dict, "model_usage_since_last_result").values()
        cost = sum(pick(model, float, "costUSD") for model in recent)
        if not recent and not self.turn.resumes and not self.facts.usage:
            cost = pick(event, float, "total_cost_usd")  # the whole session's, here the same
        tokens_in = sum(pick(event, int, "usage", key) for key in inputs)
        self.add_usage(tokens_in, pick(event, int, "usage", "output_tokens"), cost)


class Claude(Agent):
    """Claude Code. Below full access it is given only file tools, and none of anyone's settings."""

    name, title = "claude", "Claude Code"
    reader = ClaudeReader
    aliases = {"claude-ultra": {"model": "opus", "reasoning_effort": "max"}}
    models = ("sonnet", "sonnet[1m]", "opus", "opusplan", "fable", "haiku")
    package, login = "@anthropic-ai/claude-code", "claude auth login"
    oldest, upgrade = "2.1.290", "claude update"
    levels = ACCESS_LEVELS
    scale = ("low", "medium", "high", "xhigh", "max")
    has_sessions = can_fork = always_forks = True
    reopen = "--resume"
    register = "claude mcp add -s user ai-cli --"
    LOGIN_SETTINGS = r"apiKeyHelper|aws\w+|gcp\w+|forceLogin\w+|model\w*"

    def arguments(self, launch: Launch) -> list[str]:
        access = self.access_flags(launch)
        launch.env.pop("CLAUDECODE", None)  # with it, some releases refuse to start
        if launch.effort:
            launch.env.pop("CLAUDE_CODE_EFFORT_LEVEL", None)  # it would beat --effort
        if launch.composed:
            launch.env["CLAUDE_CODE_DISABLE_FILE_MENTIONS"] = "1"
        return [
            *launch.extra,
            *("-p", "--output-format", "stream-json", "--verbose", *access),
            *option("--model", launch.model),
            *option("--effort", launch.effort),
            *option("--resume", launch.session),
            *(["--fork-session"] if launch.fork else []),
        ]

    def access_flags(self, launch: Launch) -> list[str]:
        if launch.access == "full":
            return ["--dangerously-skip-permissions"]
        # --restricted drops all settings, plugins and instructions, and keeps @path in the folder.
        # The user's login and the instructions are then handed back, and nothing else.
        home = launch.env.get("CLAUDE_CONFIG_DIR") or os.path.expanduser("~/.claude")
        own = parse_object(joined_files([os.path.join(home, "settings.json")]).encode())
        variables = pick(own, dict, "env").items()
        launch.env.update({k: str(v) for k, v in variables if re.fullmatch(r"\w+", k)})
        launch.env["CLAUDE_CODE_ADDITIONAL_DIRECTORIES_CLAUDE_MD"] = "1"
        login = {k: v for k, v in own.items() if re.fullmatch(self.LOGIN_SETTINGS, k)}
        settings = launch.settings_file(
            "claude.json", json.dumps({**login, "disableAllHooks": True})
        )
        files = [
            *launch.instructions("CLAUDE.md", "AGENTS.md"),
            *launch.instructions("CLAUDE.local.md"),
        ]
        files = [path for path in files if path != os.path.join(launch.project[0], "CLAUDE.md")]
        told = joined_files([os.path.join(home, "CLAUDE.md"), *files]).strip()
        edits = launch.access == "edit"
        return [
            *("--restricted", "--add-dir", launch.cwd, "--settings", settings),
            *option(
                "--append-system-prompt-file", told and launch.settings_file("CLAUDE.md", told)
            ),
            *("--tools", "Read,Grep,Glob,Edit,Write" if edits else "Read,Grep,Glob"),
            *("--permission-mode", "acceptEdits" if edits else "dontAsk", "--strict-mcp-config"),
        ]

    def logged_in(self, launch: Launch) -> bool | None:
        return launch.ask("auth", "status")[0] == 0

    def live_models(self, launch: Launch) -> list[str]:
        request = {
            "type": "control_request",
            "request_id": "1",
            "request": {"subtype": "initialize"},
        }
        flags = "-p --input-format stream-json --output-format stream-json --verbose"
        flags += " --strict-mcp-config --no-session-persistence"
        lines = launch.ask(*flags.split(), data=compact(request) + b"\n")[1].splitlines()
        found = (pick(parse_object(line), list, "response", "response", "models") for line in lines)
        return [pick(model, str, "value") for models in found for model in models]

    def obstacle(self, launch: Launch) -> str:
        if is_root() and launch.env.get("IS_SANDBOX") != "1":
            return "Claude refuses full access as root: use another user, or --access edit."
        return ""


# --- Codex ---


class CodexReader(Reader):
    """Reads `codex exec --json`: a thread of items, each of which starts and completes.

    Its token counts are the whole session's, not the turn's.
    """

    denial = r"Read-only file system|Operation not permitted"
    noise = r"^WARNING: |^- To "
    OTHER_CALLS = {"web_search": ["query"], "collab_tool_call": ["prompt"], "todo_list": ["items"]}

    def prepare(self) -> None:
        self.facts.extra = {"token_count": None}

    def read(self, event: Json, kind: str) -> None:
        if kind == "thread.started":
            self.set_session(pick(event, str, "thread_id"))
        elif kind in ("item.started", "item.completed"):
            self.read_item(pick(event, dict, "item"), done=kind == "item.completed")
        elif kind == "error":  # only turn.failed is final
            self.retry(pick(event, str, "message"))
        elif kind == "turn.failed":
            self.finish(False, pick(event, str, "error", "message"))
        elif kind == "turn.completed":
            self.finish(True)
            self.set_session_usage(
                *(pick(event, int, "usage", f"{k}_tokens") for k in ("input", "output"))
            )
            if not self.has_worked and not self.facts.usage:
                self.finish_unasked("Check Codex's hooks, which can block a prompt.")

    def read_item(self, item: Json, done: bool) -> None:
        kind, call_id = pick(item, str, "type"), pick(item, str, "id")
        if kind not in ("error", "todo_list"):  # a warning, and a list that is closed at the end
            self.mark_working()
        if kind == "agent_message" and done:
            self.say(pick(item, str, "text"))
            self.set_answer(pick(item, str, "text"))
        given: Any
        if kind == "command_execution":
            tool, given, output = kind, {"command": item.get("command")}, "aggregated_output"
        elif kind == "mcp_tool_call":
            tool, given, output = pick(item, str, "tool"), item.get("arguments"), "result"
        elif kind == "file_change":
            paths = [pick(change, str, "path") for change in pick(item, list, "changes")]
            tool, given, output = kind, {"paths": paths}, "status"
        elif kind in self.OTHER_CALLS:
            given = {key: item.get(key) for key in self.OTHER_CALLS[kind]}
            tool, output = pick(item, str, "tool") or kind, "agents_states"
        else:
            return
        if call_id not in self.open_calls:
            self.start_tool(call_id, tool, given, pick(item, str, "server"), announce=not done)
        if done:
            status, code = pick(item, str, "status") or "success", item.get("exit_code")
            entry = self.end_tool(
                call_id, dig(item, "error", "message") or item.get(output), status, code
            )
            if kind == "command_execution":
                entry["exit_code"] = code if type(code) is int else None

    def read_stderr(self, line: str) -> None:
        if "patch rejected" in line:
            self.deny("apply_patch")


class Codex(Agent):
    """Codex. Below full access it still runs commands, inside its own sandbox."""

    name, title, prefix = "codex", "Codex", "gpt-"
    reader = CodexReader
    aliases = {
        "codex-ultra": {"model": "gpt-6-astra", "reasoning_effort": "ultra"},
        "sol": {"model": "gpt-6.2-sol"},
        "astra": {"model": "gpt-6.2-astra"},
        "luna": {"model": "gpt-6-luna"},
    }
    other_names = r"o[1-9](-.*)?|codex-mini.*"
    levels = ACCESS_LEVELS
    has_sessions = can_fork = uuid_sessions = True
    scale = ("low", "medium", "high", "xhigh", "max", "ultra", "persistent")
    top_effort = {
        "gpt-6.3-astra": "persistent",
        **dict.fromkeys(("gpt-6.2-sol", "gpt-6.2-astra", "gpt-6.1-sol", "gpt-6.1-terra"), "ultra"),
        **dict.fromkeys(("gpt-6-astra", "gpt-6-sol", "gpt-5.6-sol", "gpt-5.6-terra"), "ultra"),
        **dict.fromkeys(("gpt-6-luna", "gpt-5.6-luna"), "max"),
        "gpt-5.5": "xhigh",
    }
    models = tuple(top_effort)
    reopen = "resume"
    register = "codex mcp add ai-cli --"
    package, login = "@openai/codex", "codex login"
    oldest = "0.148.0"

    def live_models(self, launch: Launch) -> list[str]:
        models = pick(parse_object(launch.ask("debug", "models")[1]), list, "models")
        return [pick(model, str, "slug") for model in models if dig(model, "visibility") == "list"]

    def arguments(self, launch: Launch) -> list[str]:
        return [
            *("exec", *launch.extra, "--json", "--skip-git-repo-check"),
            *self.access_flags(launch),
            *option("-m", launch.model),
            *option("-c", launch.effort and f"model_reasoning_effort={launch.effort}"),
            *option("-C", launch.session and launch.cwd),  # or it resumes in the old folder
            *option("fork" if launch.fork else "resume", launch.session),
            "-",
        ]

    def access_flags(self, launch: Launch) -> list[str]:
        if launch.access == "full":
            return ["--dangerously-bypass-approvals-and-sandbox"]
        # MCP servers run outside the sandbox, and can only be turned off one by one.
        plain = [word for name in ("apps", "plugins", "hooks") for word in ("--disable", name)]
        plain += [word for setting in self.distrust(launch) for word in ("-c", setting)]
        code, listing, _ = launch.ask("mcp", "list", "--json", *plain)
        servers = parse_object(b'{"all":%b}' % listing).get("all")
        if code or not isinstance(servers, list):
            raise Error(
                self.too_old(launch.ask("--version")[1].decode(errors="replace"))
                or f"Codex cannot be held to {launch.access} access, because "
                "`codex mcp list --json` failed; run that and fix what it reports."
            )
        off = (compact(pick(s, str, "name")).decode() + "={enabled=false}" for s in servers)
        settings = ["approval_policy=never", f"mcp_servers={{{','.join(off)}}}"]
        if launch.access == "edit":
            limits = ("exclude_slash_tmp=true", "exclude_tmpdir_env_var=true", "writable_roots=[]")
            settings += [f"sandbox_workspace_write.{limit}" for limit in limits]
        sandbox = "workspace-write" if launch.access == "edit" else "read-only"
        overrides = (word for setting in settings for word in ("-c", setting))
        return ["-s", sandbox, "--ignore-rules", *plain, *overrides]

    def distrust(self, launch: Launch) -> list[str]:
        """The settings that keep a project's own from being read. Its instructions go with them,
        so we pass those on, up to Codex's own limit."""
        home = os.path.realpath(launch.env.get("CODEX_HOME") or os.path.expanduser("~/.codex"))
        names, folders = ("AGENTS.override.md", "AGENTS.md"), upwards(launch.project[0])
        own = (os.path.join(folder, ".codex") for folder in folders)
        linked = (os.path.join(folder, name) for folder in launch.project for name in names)
        has_settings = any(os.path.lexists(path) and path != home for path in own)
        if not has_settings and not any(map(launch.leads_out, linked)):
            return []
        untrusted = (
            compact(f).decode() + '={trust_level="untrusted"}' for f in {launch.cwd, *folders}
        )
        told = joined_files(launch.instructions(*names))[:30_000].replace("\x7f", "")
        return [
            *(f"projects={{{','.join(untrusted)}}}", "project_doc_max_bytes=0"),
            *([f"developer_instructions={compact(told).decode()}"] if told else []),
        ]

    def logged_in(self, launch: Launch) -> bool | None:
        return bool(launch.env.get("CODEX_API_KEY")) or launch.ask("login", "status")[0] == 0


# --- Gemini ---


class GeminiReader(FragmentReader):
    """Reads stream-json, where a message comes in fragments. Retries show only on stderr."""

    denial = r'^Tool ".*" not found|denied by policy|not in workspace'
    noise = r"^(Warning: 256-color|YOLO mode|Ripgrep is not|\[STARTUP\])"

    warning = ""

    def read(self, event: Json, kind: str) -> None:
        if kind == "message" and event.get("role") == "assistant":
            return self.read_fragment(pick(event, str, "content"))
        self.end_message()
        call_id, status = pick(event, str, "tool_id"), pick(event, str, "status")
        if kind == "init":
            self.set_session(pick(event, str, "session_id"))
        elif kind == "tool_use":
            self.mark_working()
            self.start_tool(call_id, pick(event, str, "tool_name"), event.get("parameters"))
        elif kind == "tool_result":
            self.end_tool(call_id, event.get("output"), status)["status"] = status
        elif kind == "error" and event.get("severity") == "warning":
            self.warning = shorten(pick(event, str, "message"), 900)
        elif kind == "error":
            self.facts.error = shorten(pick(event, str, "message"), 1200)
        elif kind == "result":
            quota = "quota" if "QuotaError" in pick(event, str, "error", "type") else ""
            self.finish(status == "success", pick(event, str, "error", "message"), quota)
            if status == "success" and not self.has_worked and dig(event, "stats", "models") == {}:
                why = self.warning or "Check Gemini's hooks, which can block a prompt."
                self.finish_unasked(why)
            self.add_extra(stats=event.get("stats"))
            keys = ("input_tokens", "output_tokens", "total_tokens")
            tokens_in, tokens_out, total = (pick(event, int, "stats", key) for key in keys)
            self.add_usage(tokens_in, max(tokens_out, total - tokens_in))  # total has the thoughts
        return None

    def read_stderr(self, line: str) -> None:
        if "Retrying" in line and not self.facts.finished:
            self.retry(line.partition("Retrying")[0])
        elif status := re.fullmatch(r"\s+status: (\d{3})\s*", line):
            self.facts.kind = STATUS_KINDS.get(int(status[1]), self.facts.kind)


class Gemini(Agent):
    """Gemini CLI. Its access is set by an admin policy file, which outranks the user's rules."""

    name, title, prefix = "gemini", "Gemini", "gemini"
    reader = GeminiReader
    aliases = {"gemini-ultra": {"model": "gemini-3.1-pro-preview"}}
    models = (
        *("gemini-3.8-flash", "gemini-3.5-flash-lite", "gemini-3.1-pro-preview"),
        *("gemini-3.1-pro-preview-customtools", "gemini-3-flash-preview", "gemini-2.5-pro"),
    )
    reopen = "--resume"
    register = "gemini mcp add -s user ai-cli"
    package, login = "@google/gemini-cli", "gemini"
    oldest = "0.61.0"
    levels = ACCESS_LEVELS
    has_sessions = folder_bound = True

    def arguments(self, launch: Launch) -> list[str]:
        launch.env.pop("GEMINI_CLI_IN_SHELL", None)  # with it, a prompt on stdin is refused
        if launch.composed:
            self.escape_mentions(launch)
        return [
            *(*launch.extra, "--output-format", "stream-json", "--skip-trust"),
            *self.access_flags(launch),
            *option("-m", launch.model),
            *option("--resume", launch.session),
        ]

    def access_flags(self, launch: Launch) -> list[str]:
        rule = '[[rule]]\ntoolName = {}\ndecision = "{}"\npriority = {}\n'
        if launch.access == "full":  # in plan mode it would ask for approval, and exit
            flags = ["-y"]
            policy = rule.format('["enter_plan_mode", "exit_plan_mode"]', "deny", 999)
        else:
            self.distrust(launch)
            tools = ["read_file", "read_many_files", "list_directory", "glob", "grep_search"]
            tools += ["write_file", "replace"] if launch.access == "edit" else []
            policy = rule.format('"*"', "deny", 998) + rule.format(json.dumps(tools), "allow", 999)
            flags = ["--approval-mode", "auto_edit" if launch.access == "edit" else "default"]
            flags += ["-e", "none", "--allowed-mcp-server-names", "ai-cli-none"]
        path = launch.settings_file("gemini.toml", policy)
        if "," in path:  # it would be read as two paths, and the policy silently skipped
            raise Error(f"Gemini cannot load {path}; set AI_CLI_STATE_DIR to a path with no comma.")
        return [*flags, "--admin-policy", path]

    def distrust(self, launch: Launch) -> None:
        """Keep out the project's settings, its commands, and the variables in its .env files."""
        # --skip-trust acts only after the settings have been loaded.
        launch.env["GEMINI_CLI_TRUST_WORKSPACE"] = "false"
        launch.keep_as_text(" ")
        above = (os.path.join(folder, "GEMINI.md") for folder in launch.project)
        links = [*filter(launch.leads_out, above), *launch.links_out(launch.project[0])]
        launch.refuse_links(links, "GEMINI.md")
        home, names = os.path.realpath(os.path.expanduser("~")), (".gemini/.env", ".env")
        folders = [folder for folder in upwards(launch.project[0]) if folder != home]
        paths = (os.path.join(folder, name) for folder in folders for name in names)
        theirs = joined_files(filter(os.path.isfile, paths))
        if theirs:  # it loads the nearest file alone, and only what the environment lacks
            own = list(filter(os.path.isfile, (os.path.join(home, name) for name in names)))
            masked = dict.fromkeys(re.findall(r"([\w.-]+)\s*[=:]", theirs), "")
            launch.env = masked | parse_env_file(joined_files(own[:1])) | launch.env

    def escape_mentions(self, launch: Launch) -> None:
        """Gemini attaches any file with a part of its path after an @, and then spaces out the
        other @s. Only a backslash stops it, and that stays, so each @ that is harmless is left."""
        if "@" not in launch.text:
            return
        entries = list(itertools.islice(entries_under(launch.cwd), 100_000))
        names = "\n".join(entry.path[len(launch.cwd) :] for entry in entries).lower()
        names += "\ngeneralist\ncodebase_investigator\ncli_help\nbrowser_agent"  # its own agents

        def escape(match: re.Match[str]) -> str:
            word = match[1]
            listed = word and (word.rstrip(".").lower() in names or len(entries) == 100_000)
            return "\\@" if listed or re.search(r'^[/.~]|[*"\\]|\.\.', word) else "@"

        escaped = re.sub(r"(?<!\\)@(?=([^\s,;:#!?()\[\]{}'`]*))", escape, launch.text)
        if escaped != launch.text:
            note = "(Each at sign that could name a file has been given a backslash; ignore it.)"
            launch.text = f"{note}\n\n{escaped}"

    def live_models(self, launch: Launch) -> list[str]:
        return re.findall(r'"id": *"(gemini[^"]*)"', launch.listing("models", "list", "-o", "json"))

    def logged_in(self, launch: Launch) -> bool | None:
        settings = parse_object(read_bytes(os.path.expanduser("~/.gemini/settings.json")))
        chosen = dig(settings, "security", "auth", "selectedType")
        return True if launch.env.get("GEMINI_API_KEY") else None if chosen else False


# --- Forge ---


class ForgeReader(TextReader):
    """Forge prints no JSON. A status line has a dot and a time; the rest is the answer."""

    has_end_marker = True
    noise = r"^[⠀-⣿]"  # its spinner
    TITLE = r"(?:●|⚠️?) +\[\d\d:\d\d:\d\d\] +(.*)"

    def prepare(self) -> None:
        super().prepare()
        self.in_turn, self.commands, self.gave_up = False, 0, ""

    def read_line(self, line: str) -> None:
        match = re.match(self.TITLE, line)
        title = match[1].strip() if match else ""
        word, _, detail = title.partition(" ")
        if word in ("Initialize", "Continue") and not self.in_turn:
            self.in_turn = True
            self.set_session(detail)
            if word == "Initialize" and self.turn.resumes:
                self.facts.wrong_session = True
        elif word == "Finished" and detail == self.facts.session_id:
            self.flush(final=True)
            self.in_turn = False
            self.finish(not self.gave_up, self.gave_up)
        else:
            if title:
                self.read_title(title)
            elif summary := re.match(r"(?:Summary|Completed successfully):(.*)", line):
                self.say(summary[1].strip())
            if self.in_turn:
                self.add_to_answer(line)

    def read_title(self, title: str) -> None:
        if title.startswith("ERROR:"):
            return self.retry(title)
        self.facts.retrying = ""
        if re.match(r"Maximum (request|tool failure)", title):  # `Finished` follows all the same
            self.gave_up = shorten(title, 300)
        elif command := re.fullmatch(r"Execute \[(.*?)\] *(.*)", title):
            self.flush(final=True)
            shell = command[1] if re.fullmatch(r"\S+", command[1]) else "shell"
            self.start_tool(f"forge_{self.commands}", shell, {"command": command[2]})
            self.commands += 1
        return None

    def flush(self, final: bool) -> None:
        while final and self.open_calls:
            self.end_tool(next(iter(self.open_calls)), None, "unknown")

    def read_stderr(self, line: str) -> None:
        line = re.sub(ANSI_ESCAPE, "", line)
        if (title := re.search(self.TITLE, line)) and title[1].startswith("ERROR:"):
            self.facts.error = shorten(title[1].strip(), 1200)
        elif self.facts.error and re.match(r"\s*(Caused by|\d+):", line):  # with the status
            self.facts.error = shorten(f"{self.facts.error}\n{line.strip()}", 1200)


class Forge(Agent):
    name, title = "forge", "Forge"
    reader = ForgeReader
    has_sessions = uuid_sessions = True
    reopen = "--conversation-id"
    models = ("forge",)
    package, login = "forgecode", "forge"

    def arguments(self, launch: Launch) -> list[str]:
        return [*launch.extra, "-C", launch.cwd, *option("--conversation-id", launch.session)]


# --- OpenCode ---


class OpenCodeReader(Reader):
    """Reads steps made of parts. A step that finishes with `stop` is the end marker."""

    noise = r"^timestamp="
    logs_on_failure = True
    denial = r"unavailable tool|a rule which prevents you|rejected permission"

    def read(self, event: Json, kind: str) -> None:
        self.set_session(pick(event, str, "sessionID"))
        part = pick(event, dict, "part")
        if kind == "step_start":
            self.mark_working()
        elif kind == "text" and pick(part, str, "text").strip():
            self.say(part["text"])
            self.set_answer(part["text"])
        elif kind == "tool_use":
            self.read_tool(pick(part, str, "callID"), pick(part, str, "tool"), part.get("state"))
        elif kind == "step_finish":
            self.read_step(part, pick(part, str, "reason"))
        elif kind == "error":
            name, data = pick(event, str, "error", "name"), dig(event, "error", "data")
            status = 401 if name == "ProviderAuthError" else pick(data, int, "statusCode")
            kind = STATUS_KINDS.get(status, "")
            self.finish(False, pick(data, str, "message") or name, kind)

    def read_stderr(self, line: str) -> None:
        failed = re.search(
            r'message="stream error".* small=false .*error\.error="?(?:AI_\w+: )?(.*)', line
        )
        if failed and not self.facts.finished:
            self.retry(failed[1].strip().removesuffix('"'))

    def read_tool(self, call_id: str, tool: str, state: Any) -> None:
        status = pick(state, str, "status")
        going = status in ("running", "pending")
        if call_id not in self.open_calls:
            self.start_tool(call_id, tool, dig(state, "input"), announce=going)
        if not going:
            began, ended = pick(state, int, "time", "start"), pick(state, int, "time", "end")
            timing = {"duration_ms": ended - began} if 0 < began <= ended else {}
            output = dig(state, "error") or dig(state, "output")
            self.end_tool(call_id, output, status, dig(state, "metadata", "exit"), **timing)

    def read_step(self, part: Json, reason: str) -> None:
        tokens = part.get("tokens")
        self.add_extra(tokens=tokens, cost=part.get("cost"))
        cached = pick(tokens, int, "cache", "read") + pick(tokens, int, "cache", "write")
        tokens_out = pick(tokens, int, "output") + pick(tokens, int, "reasoning")
        self.add_usage(pick(tokens, int, "input") + cached, tokens_out, pick(part, float, "cost"))
        if reason == "stop":
            self.finish(True)
        elif reason in ("length", "content-filter", "error"):
            self.facts.error = self.facts.error or f"The model stopped early: {reason}."


class OpenCode(Agent):
    """OpenCode. Its access is that of an agent of its own kind, which we define for each run."""

    name, title, prefix = "opencode", "OpenCode", "oc-"
    reader = OpenCodeReader
    pattern, discovery = "oc-<provider/model>", "opencode models"
    models = ("opencode",)
    package, login = "opencode-ai", "opencode auth login"
    oldest, upgrade = "1.18.3", "opencode upgrade"
    register = "opencode mcp add ai-cli --"
    rejection = r"opencode run \[message"  # it prints only its help
    levels = ACCESS_LEVELS
    has_sessions = can_fork = folder_bound = True
    reopen = "--session"

    def live_models(self, launch: Launch) -> list[str]:
        names = re.findall(r"(?m)^\S+/\S+", launch.listing("models"))
        return [self.prefix + name for name in names]

    def arguments(self, launch: Launch) -> list[str]:
        return [
            *("run", *launch.extra, "--format", "json", "--dir", launch.cwd),
            *("--print-logs", "--log-level", "ERROR"),  # its retries show nowhere else
            *self.access_flags(launch),
            *option("-m", launch.model),
            *option("--session", launch.session),
            *(["--fork"] if launch.fork else []),
        ]

    def access_flags(self, launch: Launch) -> list[str]:
        if launch.access == "full":
            return ["--auto"]
        root, links = launch.project[-1], launch.links_out(launch.project[-1])
        launch.refuse_links(
            (link for link in links if os.path.dirname(link) not in launch.project), "AGENTS.md"
        )
        # Its folder is the whole repository: it names files from the root, and follows links.
        top = root if os.path.exists(os.path.join(root, ".git")) else os.sep

        def rules(folder: str, denied: Iterable[str]) -> Json:
            inside, *out = (os.path.relpath(p, top).replace(os.sep, "/") for p in (folder, *denied))
            allowed = {"*": "allow"} if folder == root else {"*": "deny", f"{inside}/*": "allow"}
            return allowed | {link + end: "deny" for link in out for end in ("", "/*")}

        permission = {
            "read": rules(root, links),
            **dict.fromkeys(("grep", "glob", "list"), "allow"),
        }
        # Its searches go through a link that they are pointed at, and take no rule for a path.
        if not all(is_program(link) and "bin" in link.split(os.sep)[-2:] for link in links):
            permission.update(grep="deny", glob="deny", list="deny")
        if launch.access == "edit":
            permission["edit"] = rules(launch.project[0], links)
        name = f"ai-cli-{new_id()}"  # no config file can have added rules under this name
        config = parse_object(os.fsencode(launch.env.get("OPENCODE_CONFIG_CONTENT", "")))
        agent = {"mode": "primary", "permission": {"*": "deny", **permission}}
        config["agent"] = {**pick(config, dict, "agent"), name: agent}
        launch.env["OPENCODE_CONFIG_CONTENT"] = json.dumps(config | self.distrust(launch))
        return ["--pure", "--agent", name]

    def distrust(self, launch: Launch) -> Json:
        """Keep out the project's settings, and all plugins and servers. Returns more settings."""
        # A second loader imports plugins whatever it is told, but stops at a bad URL in this
        # folder, which it reads first. It would install packages there if it could write.
        stop = json.dumps({"$schema": "https://opencode.ai/config.json", "plugin": ["file:///%2F"]})
        name = f"opencode-{new_id()}"
        launch.settings_file(f"{name}/.gitignore", "")
        own = os.path.dirname(launch.settings_file(f"{name}/opencode.json", stop))
        os.chmod(own, 0o500)
        launch.env.update(OPENCODE_DISABLE_PROJECT_CONFIG="1", OPENCODE_CONFIG_DIR=own)
        home = os.path.join(
            launch.env.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config"), "opencode"
        )
        configs = [os.path.join(home, name) for name in list_folder(home) if ".json" in name]
        texts = joined_files([*configs, launch.env.get("OPENCODE_CONFIG", "")])
        texts += launch.env.get("OPENCODE_CONFIG_CONTENT", "")
        servers = {}
        if '"mcp"' in texts:  # asking takes a second
            servers = pick(parse_object(launch.ask("debug", "config", "--pure")[1]), dict, "mcp")
        told = [os.path.join(home, "AGENTS.md"), *launch.instructions("AGENTS.md", "CLAUDE.md")]
        off = {name: {"enabled": False} for name in servers}
        return {"formatter": False, "lsp": False, "instructions": told, "mcp": off}

    def session_problem(self, launch: Launch) -> str:
        exported = launch.ask("export", launch.session)[1]
        field = re.search(rb'"directory": *"(\\.|[^"\\])*"', exported)
        home = pick(parse_object(b"{%b}" % field[0]), str, "directory") if field else launch.cwd
        if os.path.realpath(home) != os.path.realpath(launch.cwd):
            return f"it works only in the folder where it began, {home}"
        return ""

    def logged_in(self, launch: Launch) -> bool | None:
        listing = launch.ask("auth", "list")[1]  # keys in its config file are not listed
        return True if re.search(rb"[1-9]\d* (credential|environment var)", listing) else None


# --- Pi ---


class PiReader(Reader):
    """Reads `--mode json`. A failure shows only in the last message's `stopReason`."""

    denial = r"^Tool \S+ not found"

    def read(self, event: Json, kind: str) -> None:
        call_id = pick(event, str, "toolCallId")
        if kind == "session":
            self.set_session(pick(event, str, "id"))
        elif kind == "message_end" and dig(event, "message", "role") == "assistant":
            self.read_message(event["message"])
        elif kind == "tool_execution_start":
            self.start_tool(call_id, pick(event, str, "toolName"), event.get("args"))
        elif kind == "tool_execution_end":
            output = text_of(dig(event, "result", "content"))
            code = dig(event, "result", "structuredContent", "exit_code")
            self.end_tool(call_id, output, "failed" if event.get("isError") else "success", code)
        elif kind == "auto_retry_start":
            self.retry(pick(event, str, "errorMessage"))
        elif kind == "agent_settled":  # `agent_end` also comes before a retry
            if not self.has_worked:
                self.finish_unasked("Check the prompt, and Pi's extensions.")
            else:  # it exits with 0 after an error too
                self.finish(not self.facts.error and not event.get("aborted"))

    def read_message(self, message: Json) -> None:
        self.mark_working()
        if (text := text_of(message.get("content"))).strip():
            self.say(text)
            self.set_answer(text)
        if (reason := pick(message, str, "stopReason")) in ("error", "aborted", "length"):
            words = pick(message, str, "errorMessage") or f"The model stopped early: {reason}."
            self.facts.error, self.facts.kind = shorten(words, 1200), leading_status_kind(words)
        usage = message.get("usage")
        tokens_in = sum(pick(usage, int, key) for key in ("input", "cacheRead", "cacheWrite"))
        self.add_usage(tokens_in, pick(usage, int, "output"), pick(usage, float, "cost", "total"))


class Pi(Agent):
    name, title, prefix = "pi", "Pi", "pi-"
    reader = PiReader
    pattern, discovery = "pi-<provider/model>", "pi --list-models"
    models = ("pi",)
    package, login, oldest = "@earendil-works/pi-coding-agent", "pi", "1.12.0"
    scale = ("off", "minimal", "low", "medium", "high", "xhigh", "max")
    register = "pi mcp add ai-cli --"
    levels = ("read-only", "full")  # with its edit tools it writes anywhere
    has_sessions = can_fork = folder_bound = fork_moves = True
    reopen = "--session"

    def arguments(self, launch: Launch) -> list[str]:
        limits = ["--tools", "read,grep,find,ls", "--no-mcp", "--no-extensions", "--no-approve"]
        if launch.access != "full":
            self.distrust(launch)
        goes_on = launch.session and launch.access == "full"  # perhaps with read-only tools
        return [
            *(["--tools", "+bash,+edit,+write"] if goes_on else []),
            *(*launch.extra, "--mode", "json", "-p"),
            *(["--approve"] if launch.access == "full" else limits),
            *option("--model", launch.model),
            *option("--thinking", launch.effort),
            *option("--fork" if launch.fork else "--session", launch.session),
        ]

    def distrust(self, launch: Launch) -> None:
        """Even from an untrusted project it takes instructions, and the folder for its sessions."""
        names = ("AGENTS.override.md", "AGENTS.md", "AGENTS.MD", "CLAUDE.md", "CLAUDE.MD")
        paths = (os.path.join(folder, name) for folder in launch.project for name in names)
        launch.refuse_links(launch.ways_out(paths))
        theirs = os.path.join(launch.cwd, ".pi")
        if os.path.exists(f"{theirs}/commands") and not os.path.exists(f"{theirs}/prompts"):
            raise Error(f"Pi would rename {theirs}/commands to prompts; do that first yourself.")
        if "sessionDir" in commented_json(os.path.join(theirs, "settings.json")):
            home = launch.home("PI_CODING_AGENT_DIR", "~/.pi/agent")
            own = pick(commented_json(os.path.join(home, "settings.json")), str, "sessionDir")
            name = re.sub(r"[/\\:]", "-", launch.project[0].removeprefix("/"))
            usual = own or os.path.join(home, "sessions", f"--{name}--")
            variable = "PI_CODING_AGENT_SESSION_DIR"
            launch.env[variable] = launch.home(variable, usual)

    def logged_in(self, launch: Launch) -> bool | None:
        return bool(self.live_models(launch))

    def live_models(self, launch: Launch) -> list[str]:
        table = launch.listing("--list-models")
        rows = re.findall(r"(?m)^(\S+) +(\S+) ", table) if table.startswith("provider") else []
        return [f"{self.prefix}{provider}/{model}" for provider, model in rows[1:]]


# --- Grok ---


class GrokReader(ClaudeReader):
    """Grok copies Claude's format, except in how a tool's result is wrapped."""

    denial = r"Tool not found|Denied by permission policy"
    as_text = "To send it as text, begin the prompt with a word."

    def read_tool_result(self, call_id: str, output: Any, status: str) -> None:
        """A result is JSON in a string, and a command's is no error whatever its exit code."""
        inner, code = parse_object(pick(output, str).encode(errors="replace")), None
        if "output_for_prompt" in inner:
            code = inner.get("exit_code")
            output = pick(inner, str, "output_for_prompt").removeprefix(f"exit: {code}\n")
        elif "stdout" in inner:  # a search's text, as a list of bytes
            with suppress(TypeError, ValueError):
                data = bytes(pick(inner, list, "stdout") + pick(inner, list, "stderr"))
                output = data.decode(errors="replace")
        elif inner.pop("type", None) and len(inner) == 1:  # under the name of its outcome
            [body] = inner.values()
            text = pick(body, str, "content") or pick(body, str, "tool_output_for_prompt")
            output = text or pick(body, str) or output
        self.end_tool(call_id, output, status, code)

    def never_asked(self, event: Json) -> bool:
        """What a command prints looks just like the answer of a model that counts no tokens."""
        is_local = self.turn.has_slash and event.get("modelUsage") == {}
        return super().never_asked(event) or (is_local and not self.answered)


class Grok(Agent):
    """Grok. No flag turns off its plugins or a trusted folder, so it gets a home without them."""

    name, title, prefix = "grok", "Grok", "grok-"
    reader = GrokReader
    models = ("grok", "grok-4.6", "grok-4.5")
    package, login, oldest = "@xai-official/grok", "grok login", "1.0.41"
    scale, top_effort = ("low", "medium", "high", "xhigh"), {"grok-4.5": "high"}
    register = "grok mcp add ai-cli --"
    levels = ("read-only", "full")  # a user's rule for edits would let it write anywhere
    has_sessions = can_fork = folder_bound = True  # elsewhere it goes on in the old folder
    reopen = "--resume"
    # What it keeps below full access: the login, the models, and the user's own restrictions.
    KEPT_SETTINGS = r"auth\w*|grok_com_config|endpoints|model\w*|features|paths"
    KEPT_SETTINGS += r"|telemetry|privacy|permission|tools"
    KEPT_FILES = r"(?i)sessions|bin|agent_id|rules|(agent|claude.*)\.md"
    KEPT_FILES += r"|(managed_config|requirements|models_cache).*"

    def arguments(self, launch: Launch) -> list[str]:
        limits = ["--tools", "read_file,grep,list_dir", "--permission-mode", "dontAsk"]
        limits += ["--disallowed-tools", "search_tool,use_tool,Agent", "--deny", "MCPTool"]
        if launch.access == "full":  # --trust would be saved; with neither, it skips AGENTS.md
            launch.env.setdefault("GROK_FOLDER_TRUST", "0")
        else:
            self.distrust(launch)
        if launch.access != "full" or launch.composed:
            self.escape_mentions(launch)
        launch.keep_as_text("\u200b")
        return [
            *(*launch.extra, "--prompt-file", launch.settings_file("prompt.txt", launch.text)),
            *("--verbatim", "--output-format", "streaming-messages-json", "--no-auto-update"),
            *(["--always-approve", "--no-plan"] if launch.access == "full" else limits),
            *option("--model", launch.model),
            *option("--reasoning-effort", launch.effort),
            *([f"--resume={launch.session}"] if launch.session else []),
            *(["--fork-session"] if launch.fork else []),
        ]

    def distrust(self, launch: Launch) -> None:
        """Keep out all servers, plugins and hooks, and the trust that would run the project's.
        Its instructions need that trust too, so we pass those on."""
        home = launch.home("GROK_HOME", "~/.grok")
        profile = re.search(r"(?m)^[^#\n]*profile\W+(\w+)", self.settings(home, "sandbox"))
        if (launch.env.get("GROK_SANDBOX") or (profile and profile[1]) or "off") != "off":
            raise Error(  # it would let the session and a new token be written only in our home
                f"Grok cannot be held to {launch.access} access inside its own sandbox; "
                "set GROK_SANDBOX=off, or use another agent."
            )
        make_folder(os.path.join(home, "sessions"))
        # It refreshes a token by replacing this file, so a link to it would not do.
        launch.env["GROK_AUTH_PATH"] = launch.home("GROK_AUTH_PATH", f"{home}/auth.json")
        launch.env.pop("GROK_FOLDER_TRUST", None)
        for source in ("CLAUDE_MCPS", "CLAUDE_HOOKS", "CURSOR_MCPS", "CURSOR_HOOKS", "CODEX_HOOKS"):
            launch.env[f"GROK_{source}_ENABLED"] = "false"
        launch.env["GROK_MANAGED_MCPS_ENABLED"] = "false"
        kept = self.settings(home, self.KEPT_SETTINGS)
        files = {"config.toml": kept, "AGENTS.md": self.told(launch, home)}
        launch.scratch_home("GROK_HOME", home, self.KEPT_FILES, files)
        off = f"{kept}\n[plugins]\ndisabled = {self.plugins(launch)}\n"
        launch.settings_file(os.path.join(launch.env["GROK_HOME"], "config.toml"), off)

    def plugins(self, launch: Launch) -> str:
        """A TOML list of those that it still finds, such as Claude Code's. They go only by name."""
        found = parse_object(launch.ask("inspect", "--json")[1]).get("plugins")
        if not isinstance(found, list):
            raise Error(
                f"Grok cannot be held to {launch.access} access, because "
                "`grok inspect --json` failed; run that and fix what it reports."
            )
        return compact([pick(one, str, "name") for one in found]).decode().replace("\x7f", "")

    def settings(self, home: str, names: str) -> str:
        """Python 3.10 cannot parse TOML, so it is cut at each table, and each key before those."""
        text = joined_files([os.path.join(home, "config.toml")])
        top, *tables = re.split(r"(?m)^(?=[ \t]*\[)", text)
        parts = [*re.split(r"(?m)^(?=[^\n=]*=)", top), *tables]
        return "".join(p for p in parts if re.match(rf"[\s\['\"]*({names})\b", p))

    def told(self, launch: Launch, home: str) -> str:
        names = ["AGENTS.md", "AGENT.md", "CLAUDE.md", "CLAUDE.local.md", ".claude/CLAUDE.md"]
        for rules in (".grok/rules", ".claude/rules", ".cursor/rules"):
            found = {name for top in launch.project for name in list_folder(f"{top}/{rules}")}
            names += (f"{rules}/{name}" for name in sorted(found) if name.endswith(".md"))
        paths = (path for name in names for path in launch.instructions(name))
        once = dict.fromkeys(map(os.path.realpath, paths))  # one is often a link to another
        return joined_files([os.path.join(home, "AGENTS.md"), *once])

    def escape_mentions(self, launch: Launch) -> None:
        """Grok attaches any file whose path is the next word after an @, with or without a range
        of lines. A zero-width space stops it, and that stays, so each harmless @ is left."""

        def attaches(name: str) -> bool:
            path = os.path.join(launch.project[0], name)
            if not os.path.exists(path) or os.path.isdir(path):
                return False
            return launch.composed or not is_within(os.path.realpath(path), launch.project[0])

        def escape(match: re.Match[str]) -> str:
            word = match[1].lstrip("@")
            return "@\u200b" if attaches(word) or attaches(word.rpartition(":")[0]) else "@"

        mention = r"@(?=[^\S\x1c-\x1f]*([\S\x1c-\x1f]{1,4200}))"  # white space as Rust has it
        text = launch.text
        while (escaped := re.sub(mention, escape, text)) != text:  # a name may begin with one too
            text = escaped
        if text != launch.text:
            note = "(A zero-width space follows each at sign that could name a file; ignore it.)"
            launch.text = f"{note}\n\n{text}"

    def session_problem(self, launch: Launch) -> str:
        from urllib.parse import unquote

        root = os.path.join(launch.home("GROK_HOME", "~/.grok"), "sessions")
        for name in list_folder(root):
            here = os.path.realpath(unquote(name)) == os.path.realpath(launch.cwd)
            if not here and launch.session in list_folder(os.path.join(root, name)):
                return f"it works only in the folder where it began, {unquote(name)}"
        return ""

    def logged_in(self, launch: Launch) -> bool | None:
        return "not authenticated" not in launch.listing("models")

    def live_models(self, launch: Launch) -> list[str]:
        return re.findall(r"(?m)^ +[-*] (grok-\S+)", launch.listing("models"))


# --- Copilot ---


class CopilotReader(Reader):
    """Reads events that have a `type` and `data`. Its tokens come from a file; see REPORT."""

    denial = r"Permission denied|Tool '.*' does not exist"

    def prepare(self) -> None:
        self.set_session(self.turn.resumes)

    def read(self, event: Json, kind: str) -> None:
        data = pick(event, dict, "data")
        call_id, words = pick(data, str, "toolCallId"), pick(data, str, "message")
        if kind in ("user.message", "assistant.message"):  # it names its session only at its end
            self.set_session(self.turn.new_session)
        if kind == "assistant.message" and not (event.get("agentId") or data.get("agentId")):
            self.read_message(pick(data, str, "content"), bool(data.get("toolRequests")))
        elif kind == "tool.execution_start":
            self.start_tool(call_id, pick(data, str, "toolName"), data.get("arguments"))
        elif kind == "tool.execution_complete":
            output = dig(data, "result", "content") or dig(data, "error", "message")
            status = "success" if data.get("success") else "failed"
            self.end_tool(call_id, output, status, dig(data, "shellExecution", "exitCode"))
        elif kind == "model.call_failure":
            self.retry(f"{data.get('statusCode') or 'no reply'}: {pick(data, str, 'errorMessage')}")
        elif kind == "session.error":
            self.facts.error = shorten(words, 1200)
            self.facts.kind = STATUS_KINDS.get(pick(data, int, "statusCode"), "")
        elif kind == "result":  # after a TERM there is none, though it exits with 0
            self.set_session(pick(event, str, "sessionId"))
            self.finish(event.get("exitCode") == 0 and self.has_worked and not self.facts.error)
            if event.get("exitCode") == 0 and not (self.has_worked or self.facts.error):
                self.finish_unasked("To send a command as text, begin with a word.")
        elif kind == REPORT:
            models = [dig(model, "usage") for model in pick(data, dict, "modelMetrics").values()]
            self.set_session_usage(
                *(sum(pick(m, int, k) for m in models) for k in ("inputTokens", "outputTokens"))
            )

    def read_message(self, text: str, calls_tools: bool) -> None:
        self.mark_working()
        self.say(text)
        if text.strip() and not calls_tools:
            self.add_answer(text)
        elif text.strip() and not self.answered:
            self.set_answer(text)


class Copilot(Agent):
    """GitHub Copilot CLI. Like Grok, below full access it gets a home of its own."""

    name, title, prefix = "copilot", "Copilot", "copilot-"
    reader = CopilotReader
    pattern = "copilot-<model>"
    models = ("copilot",)
    package, login, oldest = "@github/copilot", "copilot login", "1.0.102"
    scale = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
    levels = ACCESS_LEVELS
    has_sessions = True
    reopen = "--resume"
    register = "copilot mcp add ai-cli --"
    KEPT_SETTINGS = r"(?i)logged_?in|token|model|effort|tier|proxy|telemetry|remote|denied"
    KEPT_FILES = r"session-state|copilot-instructions\.md|instructions|providers\.json"
    INSTRUCTIONS = (
        *("AGENTS.md", "CLAUDE.md", "GEMINI.md", ".claude/CLAUDE.md", ".claude/rules"),
        *(".github/copilot-instructions.md", ".github/instructions"),
    )

    def arguments(self, launch: Launch) -> list[str]:
        import uuid

        launch.keep_as_text("\u200b")
        launch.new_session = "" if launch.session else str(uuid.uuid4())
        flag = "--resume" if launch.session else "--session-id"
        session = f"{flag}={launch.session or launch.new_session}"
        launch.report = launch.settings_file(f"usage-{new_id()}.json", "")
        return [
            *(*launch.extra, "--output-format", "json", "--no-auto-update", "--no-ask-user"),
            *self.access_flags(launch),
            *("--usage-output-file", launch.report),
            *("-C", launch.cwd),  # or it resumes in the old folder
            *option("--model", launch.model),
            *option("--reasoning-effort", launch.effort),
            session,
        ]

    def access_flags(self, launch: Launch) -> list[str]:
        if launch.access == "full":
            return ["--allow-all"]
        self.distrust(launch)
        tools, flags = "view,grep,glob,rg", ["--disable-builtin-mcps", "--disallow-temp-dir"]
        if launch.access == "edit":
            tools, flags = f"{tools},create,edit,apply_patch", [*flags, "--allow-tool=write"]
            flags += ["--deny-tool=write(.git)", "--deny-tool=write(.git/**)"]
        return [f"--available-tools={tools}", *flags]

    def distrust(self, launch: Launch) -> None:
        """Keep out all servers, plugins and hooks, and the folders that the user has allowed."""
        root = launch.project[-1]  # it reads a folder's instructions when it opens a file there
        folders = [root, *(e.path for e in entries_under(root) if e.is_dir(follow_symlinks=False))]
        paths = (os.path.join(folder, name) for folder in folders for name in self.INSTRUCTIONS)
        launch.refuse_links(launch.ways_out(paths))
        trusting = ("COPILOT_ALLOW_ALL", "GITHUB_COPILOT_PROMPT_MODE_")
        launch.env = {k: v for k, v in launch.env.items() if not k.startswith(trusting)}
        home, files = launch.home("COPILOT_HOME", "~/.copilot"), {}
        make_folder(os.path.join(home, "session-state"))
        for name in ("config.json", "settings.json"):
            own = commented_json(os.path.join(home, name)).items()
            files[name] = json.dumps({k: v for k, v in own if re.search(self.KEPT_SETTINGS, k)})
        launch.scratch_home("COPILOT_HOME", home, self.KEPT_FILES, files)


# --- Antigravity ---


class AntigravityReader(FragmentReader):
    """Reads numbered steps, each updated until it is done. Written from its documents."""

    def read(self, event: Json, kind: str) -> None:
        kind = pick(event, str, "event")
        if kind == "init":
            self.set_session(
                pick(event, str, "conversation_id") or pick(event, str, "init", "conversation_id")
            )
            self.facts.wrong_session = self.turn.resumes not in ("", self.facts.session_id)
        elif kind == "step_update":
            update = pick(event, dict, "step_update")
            if update.get("conversation_id") in (None, self.facts.session_id):  # not a subagent's
                self.read_step(update, pick(update, str, "state"))
        elif kind == "result":
            self.read_result(pick(event, dict, "result"))

    def read_step(self, update: Json, state: str) -> None:
        call_id, info = str(pick(update, int, "step_index")), pick(update, dict, "tool_info")
        if update.get("step_type") == "agent_response":
            self.read_fragment(pick(update, str, "text_delta"))
        if state != "ACTIVE" or update.get("step_type") != "agent_response":
            self.end_message()
        if update.get("step_type") == "tool":
            given = pick(info, dict, "parameters")
            given |= present(command=given.get("CommandLine"))
            if call_id not in self.open_calls:
                self.start_tool(
                    call_id, pick(update, str, "tool_name"), given, announce=state == "ACTIVE"
                )
            if state != "ACTIVE":
                status = "failed" if state == "ERROR" or info.get("error") else "success"
                self.end_tool(call_id, info.get("error") or info.get("output"), status)

    def read_result(self, result: Json) -> None:
        self.end_message()
        if text := pick(result, str, "response").strip():
            self.set_answer(text)
        for action in pick(result, list, "denied_actions"):
            self.deny(pick(action, str, "display_name") or pick(action, str, "action"))
        problem = pick(result, str, "error") or pick(result, str, "error", "message")
        if "timeout" in pick(result, str, "finished_reason").lower():  # with part of an answer
            problem = problem or "Antigravity stopped at its own time limit."
        elif self.facts.denied and not text and not problem:
            problem = f"Antigravity was refused {self.facts.denied[0]}, and gave no answer."
        self.finish(result.get("status") == "SUCCESS" and not problem, problem)
        tokens_in, tokens_out, total = (
            pick(result, int, "usage", f"{k}_tokens") for k in ("input", "output", "total")
        )
        self.set_session_usage(tokens_in, max(tokens_out, total - tokens_in))


class Antigravity(Agent):
    name, title, prefix = "agy", "Antigravity", "agy-"
    reader = AntigravityReader
    stands_in_for = "gemini"
    variable = "ANTIGRAVITY_CLI_NAME"
    pattern, discovery = "agy-<model>", "agy models"
    models = ("agy",)
    login = "agy"
    scale = ("low", "medium", "high")
    has_sessions = True
    reopen = "--conversation"

    def install(self) -> str:
        return "the script at antigravity.google"

    def model_flag(self, model: str) -> str:
        if model == "gemini-3.1-pro-preview":  # which `gemini-ultra` stands for
            return "gemini-3.1-pro-high"
        if model.startswith(self.stands_in_for):
            return "" if model == self.stands_in_for else model
        return super().model_flag(model)

    def arguments(self, launch: Launch) -> list[str]:
        message = {"event": "user", "message": {"role": "user", "content": launch.text}}
        launch.text = json.dumps(message) + "\n"
        limit = launch.env.get("ANTIGRAVITY_PRINT_TIMEOUT") or "720h"  # the time limits are ours
        return [
            *(*launch.extra, "--dangerously-skip-permissions", "--disable-slash-commands"),
            *("--input-format", "stream-json", "--output-format", "stream-json"),
            f"--print-timeout={limit}",
            *([f"--conversation={launch.session}"] if launch.session else []),
            *option("--model", launch.model),
            *option("--effort", launch.effort),
        ]

    def live_models(self, launch: Launch) -> list[str]:
        names = re.findall(r"(?m)^([a-z][\w.-]*)\s", launch.listing("models"))
        return [self.prefix + name for name in names]


# --- Any agent that speaks the Agent Client Protocol ---
# ACP is a dialogue in JSON-RPC, so a thread of the supervisor holds it, and copies what the agent
# says to the log. The reader knows each answer there by the fixed id of our request.

ACP_OPEN, ACP_SESSION, ACP_OPTION, ACP_PROMPT = 1, 2, 3, 4


class AcpReader(FragmentReader):
    """Reads the agent's side of the dialogue, as AcpDialogue copied it to the log."""

    COPILOT_ERROR = r"(?s)Error: (\d{3} |.*HTTP \d{3})"  # it gives a failure as its answer

    def prepare(self) -> None:
        super().prepare()
        self.calls: dict[str, Json] = {}  # each one's updates, merged
        self.first_words = ""

    def read(self, event: Json, kind: str) -> None:
        if event.get("method") == "session/update":
            self.read_update(pick(event, dict, "params", "update"))
        elif is_answer(event) and "error" in event:
            self.read_error(pick(event, dict, "error"), event.get("id"))
        elif is_answer(event) and event.get("id") == ACP_SESSION:
            self.set_session(pick(event, str, "result", "sessionId") or self.turn.resumes)
        elif is_answer(event) and event.get("id") == ACP_PROMPT:
            self.read_end(pick(event, dict, "result"))

    def read_update(self, update: Json) -> None:
        kind, call_id = update.get("sessionUpdate"), pick(update, str, "toolCallId")
        self.count(dig(update, "_meta", "usage"))
        if kind == "agent_message_chunk" and (text := pick(update, str, "content", "text")):
            goes_on = self.speaking and not self.first_words.startswith("Info: ")  # of a retry
            self.first_words = ((self.first_words if goes_on else "") + text[:1200])[:1200]
            self.read_fragment(text)
        elif kind in ("tool_call", "tool_call_update"):
            self.end_message()
            self.mark_working()
            call = self.calls[call_id] = self.calls.get(call_id, {}) | present(**update)
            is_over = call.get("status") in ("completed", "failed")
            given = pick(call, dict, "rawInput")
            given = given if given.keys() - {"cwd"} else {}  # OpenCode sends that ahead of the rest
            if call_id not in self.open_calls and (given or is_over):  # its input may come late
                name = pick(call, str, "kind") or "tool"
                self.start_tool(
                    call_id, name, given or {"command": call.get("title")}, announce=not is_over
                )
            if is_over:
                output = text_of([dig(part, "content") for part in pick(call, list, "content")])
                self.end_tool(call_id, output, self.calls.pop(call_id)["status"])

    def count(self, usage: Any) -> None:
        self.add_usage(pick(usage, int, "inputTokens"), pick(usage, int, "outputTokens"))

    def read_error(self, error: Json, request: Any) -> None:
        data, code = error.get("data"), pick(error, int, "code")
        details = (pick(data, str, key) for key in ("details", "message"))
        words = next(filter(None, details), pick(data, str)) or pick(error, str, "message")
        status = pick(data, int, "http_status") or code
        kind = STATUS_KINDS.get(status) or leading_status_kind(words)
        if code in (-32000, -31002):
            kind = "auth"
        elif request == ACP_SESSION and self.turn.resumes:
            kind = "session"
        self.finish(False, words or f"The agent answered with the error {code}.", kind)

    def read_end(self, result: Json) -> None:
        self.end_message()
        usage = result.get("usage") or dig(result, "_meta", "usage")
        if not self.facts.usage:
            self.count(usage)
        if (reason := pick(result, str, "stopReason")) != "end_turn":
            self.finish(False, f"The model stopped early: {reason}.")
        elif not self.has_worked:
            self.finish_unasked("Or else it said nothing; check the agent's settings.")
        elif re.match(self.COPILOT_ERROR, self.first_words) and not (usage or self.facts.usage):
            self.finish(False, self.first_words, leading_status_kind(self.first_words[7:]))
        else:
            self.finish(True)


class AcpDialogue:
    """Opens a session, sets its model and sends the prompt. The agent exits when we hang up."""

    def __init__(self, launch: Launch, heard: IO[bytes], told: IO[bytes], log: IO[bytes]) -> None:
        self.launch, self.heard, self.told, self.log = launch, heard, told, log

    def hold(self, prompt: str) -> None:
        with suppress(OSError, EOFError):
            try:
                session = self.open_session()
                blocks = [{"type": "text", "text": prompt}]
                self.ask(ACP_PROMPT, "session/prompt", sessionId=session, prompt=blocks)
            except Error as error:
                self.log.write(rpc_line(id=ACP_OPTION, **rpc_error(BAD_PARAMS, str(error))))
            finally:
                self.told.close()
                while self.heard.read(65536):  # it must not block on a full pipe as it ends
                    pass

    def open_session(self) -> str:
        launch, client = self.launch, {"name": "ai-cli", "version": __version__}
        hello = self.ask(
            ACP_OPEN, "initialize", protocolVersion=1, clientCapabilities={}, clientInfo=client
        )
        can_resume = "resume" in pick(hello, dict, "agentCapabilities", "sessionCapabilities")
        method = "new" if not launch.session else "resume" if can_resume else "load"
        place = {"cwd": launch.cwd, "mcpServers": [], **present(sessionId=launch.session)}
        opened = self.ask(ACP_SESSION, f"session/{method}", **place)
        session = pick(opened, str, "sessionId") or launch.session
        options = {pick(one, str, "category"): one for one in pick(opened, list, "configOptions")}
        if launch.model and "model" not in options:
            self.ask(ACP_OPTION, "session/set_model", sessionId=session, modelId=launch.model)
        elif launch.model:
            self.set_option(session, options["model"], launch.model)
        if launch.effort:
            if not (effort := options.get("thought_level") or options.get("thinking")):
                raise Error(f"This agent has no effort to set; omit {quote(launch.effort)}.")
            self.set_option(session, effort, launch.effort)
        return session

    def set_option(self, session: str, setting: Json, wanted: str) -> None:
        """People know a value by its name: Qwen's model `x` has the value `x(openai)`."""
        offered = pick(setting, list, "options")
        named = (dig(one, "value") for one in offered if dig(one, "name") == wanted)
        params = {"sessionId": session, "configId": setting.get("id"), "value": next(named, wanted)}
        self.ask(ACP_OPTION, "session/set_config_option", **params)

    def ask(self, number: int, method: str, **params: Any) -> Json:
        self.send(id=number, method=method, params=params)
        while line := self.heard.readline(LONGEST_LOG_LINE):
            message = parse_object(line)
            if number == ACP_PROMPT or is_answer(message):  # a load first replays the old turns
                self.log.write(line)
            if "method" in message and "id" in message:
                self.send(id=message["id"], **self.reply_to(message))
            elif is_answer(message) and message.get("id") == number:
                if "error" in message:
                    break
                return pick(message, dict, "result")
        raise EOFError

    def reply_to(self, request: Json) -> Json:
        """Asking is up to the agent, so our answers could not hold it to less than full access."""
        if request["method"] != "session/request_permission":
            return rpc_error(NO_METHOD, "This client has no such method.")
        offered = pick(request, list, "params", "options")
        ids = {pick(one, str, "kind"): dig(one, "optionId") for one in offered}
        if (chosen := ids.get("allow_once", ids.get("allow_always"))) is None:
            return {"result": {"outcome": {"outcome": "cancelled"}}}
        return {"result": {"outcome": {"outcome": "selected", "optionId": chosen}}}

    def send(self, **message: Any) -> None:
        self.told.write(rpc_line(**message))
        self.told.flush()


class Acp(Agent):
    """An agent from the config whose format is acp. The prompt goes by dialogue, not by stdin."""

    reader = AcpReader
    scale = ("low", "medium", "high")
    has_sessions = folder_bound = True

    def __init__(self, name: str) -> None:
        self.name, self.prefix, self.pattern = name, f"{name}-", f"{name}-<model>"

    def arguments(self, launch: Launch) -> list[str]:
        prompt = launch.text
        launch.dialogue = lambda *streams: AcpDialogue(launch, *streams).hold(prompt)
        return launch.extra


BUILT_IN = (Claude, Codex, Gemini, Forge, OpenCode, Pi, Grok, Copilot, Antigravity)
AGENTS = {kind.name: kind() for kind in BUILT_IN}
FORMATS: dict[str, type[Reader]] = {name: agent.reader for name, agent in AGENTS.items()}
FORMATS |= {"text": TextReader, "acp": AcpReader}


# === 7. Models and config ========================================================================
# From a name such as "sonnet" or "quick" to an agent, its model and its program.

BUILT_IN_ALIASES = {k: v for agent in AGENTS.values() for k, v in agent.aliases.items()}
NAME_PATTERN = r"[A-Za-z][A-Za-z0-9_-]*"
# No alias or agent may have these names. The list never grows, since a user may have any other.
RESERVED_NAMES = (*Claude.models, Codex.name, Forge.name, OpenCode.name)
# Where installers put programs. A desktop app starts us with none of these on PATH.
INSTALL_FOLDERS = (
    *("~/.local/bin", "$VOLTA_HOME/bin", "~/.volta/bin", "$BUN_INSTALL/bin", "~/.bun/bin"),
    *("$NVM_DIR/versions/node/*/bin", "~/.nvm/versions/node/*/bin"),
    "~/.config/nvm/versions/node/*/bin",
    *("$FNM_DIR/node-versions/*/installation/bin", "~/.fnm/node-versions/*/installation/bin"),
    "~/.local/share/fnm/node-versions/*/installation/bin",
    "~/Library/Application Support/fnm/node-versions/*/installation/bin",
    *("~/.npm-global/bin", "~/.opencode/bin", "~/.grok/bin", "$APPDATA/npm", "~/.linuxbrew/bin"),
    *("/opt/homebrew/bin", "/home/linuxbrew/.linuxbrew/bin", "/usr/local/bin"),
)


def catalogue() -> list[str]:
    return [model for agent in AGENTS.values() for model in agent.models]


def program_folders() -> Iterator[str]:
    """PATH, then the installers' folders with the newest version of Node first."""
    yield from os.get_exec_path()
    for pattern in INSTALL_FOLDERS:
        folder, star, rest = os.path.expandvars(os.path.expanduser(pattern)).partition("*")
        versions = list_folder(folder) if star and os.access(folder, os.R_OK) else [""]
        versions.sort(key=lambda name: [int(n) for n in re.findall(r"\d+", name)], reverse=True)
        yield from (os.path.normpath(folder + version + rest) for version in versions)


def whole_number_setting(variable: str, default: int) -> int:
    value = os.environ.get(variable, "").strip()
    if value and not re.fullmatch(r"0*[1-9][0-9]{0,8}", value):
        raise Error(f"{variable} is {quote(value)}; set it to a whole number above 0.")
    return int(value or default)


def is_built_in(name: str, entry: Any) -> bool:
    """An agent of the user's own keeps its name when that becomes one of ours."""
    return name in AGENTS and "command" not in pick(entry, dict)


class Backend:
    """An agent as the user has it: built in or from the config, with its program located."""

    FIELDS: Json = {"args": list, "env": dict, "max_parallel": int}

    def __init__(self, name: str, entry: Any) -> None:
        self.name, self.built_in = name, is_built_in(name, entry)
        self.check(entry)
        self.format = name if self.built_in else entry.get("format", "text")
        own = Acp(name) if self.format == "acp" else Agent()
        self.agent = AGENTS[name] if self.built_in else own
        self.variable = self.agent.variable or f"{name.upper()}_CLI_NAME"
        self.command: list[str] = entry.get("command", [name])
        self.extra: list[str] = self.command[1:] + entry.get("args", [])
        self.env: dict[str, str | None] = entry.get("env", {})  # None unsets a variable
        self.max_parallel: int = entry.get("max_parallel", 0)

    def check(self, entry: Any) -> None:
        """Refuse a bad entry. `Config.backend` puts the words into a sentence that names it."""
        fields = self.FIELDS if self.built_in else {**self.FIELDS, "command": list, "format": str}
        if not isinstance(entry, dict):
            raise Error("it must be an object")
        for key, value in entry.items():
            if key not in fields:
                raise Error(f"{quote(key)} is unknown; use {', '.join(fields)}")
            if type(value) is not fields[key] or (key == "max_parallel" and value < 1):
                shape = {list: "a list", dict: "an object", int: "a number above 0", str: "text"}
                raise Error(f"{key} must be {shape[fields[key]]}")
        env = entry.get("env", {})
        words = [*entry.get("command", []), *entry.get("args", []), *env]
        words += [value for value in env.values() if value is not None]
        if not all(isinstance(word, str) and "\0" not in word for word in words):
            raise Error("command, args and env may hold only text, or in env null")
        if not all(re.fullmatch(r"[^=]+", key) for key in env):
            raise Error("a name in env is empty or has an = in it")
        if not self.built_in and not entry.get("command"):
            raise Error(f"give it a command, or name one of {', '.join(AGENTS)}")
        if entry.get("format", "text") not in FORMATS:
            raise Error(f"its format must be one of {', '.join(FORMATS)}")

    def locate(self, folders: Iterable[str] = ()) -> Json:
        """Find the program without running it, and report it as `doctor` does."""
        override = os.environ.get(self.variable, "") if self.built_in else ""
        command = os.path.expanduser(override or self.command[0])
        local = os.path.expanduser(os.path.join("~", f".{self.name}", "local", self.name))
        found: Json = {"configuredCommand": command, "resolvedPath": None, "available": False}
        found["lookup"] = "env" if override else "path"
        if os.path.isabs(command):
            found["resolvedPath"] = command
        elif os.path.dirname(command):
            source = self.variable if override else f"The command of the agent {self.name}"
            found["error"] = f"{source} is {quote(command)}; use a bare name or a full path."
        elif self.built_in and not override and is_program(local):
            found.update(resolvedPath=local, lookup="local")
        else:
            found["resolvedPath"] = find_program(command, folders or program_folders())
        found["available"] = is_program(found["resolvedPath"] or "")
        return found

    def program(self) -> str:
        found = self.locate()
        if not found["available"]:
            raise Error(found.get("error") or self.missing(found["configuredCommand"]))
        return str(found["resolvedPath"])

    def launch(self, cwd: str) -> Launch:
        """Its program and environment. A desktop app's PATH may lack the Node that it needs."""
        program, path = self.program(), os.get_exec_path()
        beside = os.path.dirname(program)
        if beside not in path and find_program("node", [beside]):  # the Node it was installed for
            path.insert(0, beside)
        elif (node := find_program("node", program_folders())) and not find_program("node", path):
            path.append(os.path.dirname(node))
        env = {**os.environ, "PATH": os.pathsep.join(path), "PWD": cwd}
        for name, value in self.env.items():
            if value is None:
                env.pop(name, None)
            else:
                env[name] = os.path.expanduser(value) if value.startswith("~/") else value
        launch = Launch(program, env, cwd)
        launch.extra = self.extra
        return launch

    def missing(self, command: str) -> str:
        if not self.built_in:
            return f"The program {quote(command)} was not found; install it or fix the config."
        installed = [name for name in AGENTS if Backend(name, {}).locate()["available"]]
        others = f", or give the model of an installed agent ({', '.join(installed)})"
        return (
            f"The program {quote(command)} was not found; install it with "
            f"`{self.agent.install()}` or set {self.variable} to its full path"
            f"{others if installed else ''}."
        )


def config_path() -> str:
    if chosen := os.environ.get("AI_CLI_CONFIG_PATH"):
        return absolute(chosen)
    base = os.path.expanduser(os.environ.get("XDG_CONFIG_HOME", ""))
    base = base if os.path.isabs(base) else os.path.expanduser(os.path.join("~", ".config"))
    return os.path.join(base, "ai-cli", "config.json")


class Config:
    """The config file. Its entries are checked when used, so a bad one breaks nothing else."""

    KEYS = {"model_aliases": dict, "agents": dict, "projects": dict, "default_model": str}

    def __init__(self, path: str = "", data: Json | None = None) -> None:
        """A supervisor is given the `data`, so that no later edit can break its run."""
        self.path = path or config_path()
        exists = os.environ.get("AI_CLI_CONFIG_PATH") or os.path.exists(self.path)
        self.data = data if data is not None else self.load() if exists else {}
        self.user_aliases: Json = self.data.get("model_aliases", {})
        self.agents: Json = self.data.get("agents", {})
        self.default_model: str = self.data.get("default_model", "").strip()

    def load(self) -> Json:
        text = read_text(self.path, "config file")
        try:
            data = parse_json(text)
        except ValueError as error:
            raise Error(f"The config file {self.path} {json_fault(text, error)}.") from None
        if not isinstance(data, dict):
            raise Error(f"The config file {self.path} must hold an object, such as {{}}.")
        for key, value in data.items():
            if key not in self.KEYS:
                hint = suggestion(key, self.KEYS, f"use {', '.join(self.KEYS)}.")
                raise Error(f"The config file {self.path} has the unknown key {quote(key)}; {hint}")
            if not isinstance(value, self.KEYS[key]):
                shape = "an object" if self.KEYS[key] is dict else 'a name, such as "sonnet"'
                raise Error(f"In the config file {self.path}, {key} must be {shape}.")
        return data

    @classmethod
    @contextmanager
    def editing(cls, must_exist: bool) -> Iterator[Config]:
        """Read, change and write the file under a lock, so that no one's edit is lost."""
        folder, name = os.path.split(config_path())
        with locked(os.path.join(make_folder(folder), f".{name}.lock")):
            config = cls(data=None if must_exist or os.path.exists(config_path()) else {})
            yield config
            data = {**config.data, "model_aliases": config.user_aliases}
            text = json.dumps(data, indent=2, ensure_ascii=False) + "\n"
            target = os.path.realpath(config.path)  # it may be a link into a dotfiles folder
            mode = os.stat(target).st_mode & 0o7777 if os.path.exists(target) else None
            replace_file(target, text.encode(errors="backslashreplace"), mode)

    @property
    def aliases(self) -> Json:
        built_in = {
            name: entry for name, entry in BUILT_IN_ALIASES.items() if name not in self.agents
        }
        return built_in | self.user_aliases

    @property
    def custom_agents(self) -> list[str]:
        return [name for name, entry in self.agents.items() if not is_built_in(name, entry)]

    def backend(self, name: str) -> Backend:
        try:
            is_plain = name not in RESERVED_NAMES and re.fullmatch(NAME_PATTERN, name)
            if name not in AGENTS and not is_plain:
                raise Error("its name must be a plain word that is not a model's")
            return Backend(name, self.agents.get(name, {}))
        except Error as error:
            raise Error(f"Fix the agent {quote(name)} in {self.path}: {error}.") from None

    def route(self, model: str) -> str:
        """Name the agent for a model that is not an alias."""
        if model.startswith("-") or not model.isprintable() or len(model) > 200:
            raise Error(f"{quote(model)} is not a model name; `models` lists some.")
        if model in self.agents or model in AGENTS:
            return self.stand_in(model)
        name = next((agent.name for agent in self.routable if agent.takes(model)), Claude.name)
        return self.stand_in(name)

    @cached_property
    def routable(self) -> list[Agent]:
        """The agents that are picked by the form of a model's name. The user's come first."""
        own = [name for name in self.custom_agents if dig(self.agents[name], "format") == "acp"]
        built_in = (agent for name, agent in AGENTS.items() if name not in self.custom_agents)
        return [*map(Acp, sorted(own, key=len, reverse=True)), *built_in]

    def stand_in(self, name: str) -> str:
        for agent in self.routable:
            if agent.stands_in_for == name and not self.has(name) and self.has(agent.name):
                return agent.name
        return name

    @cached_property
    def folders(self) -> list[str]:
        return list(filter(os.path.isdir, program_folders()))

    def installed(self) -> list[str]:
        found = []
        for name in dict.fromkeys([*AGENTS, *self.agents]):
            with suppress(Error):  # `doctor` reports a bad entry
                found += [name] if self.has(name) else []
        return found

    def has(self, name: str) -> bool:
        return bool(self.backend(name).locate(self.folders)["available"])

    def spelling(self, model: str) -> str:
        """A name in the letter case that its owner knows. One that no one claims stays as it is."""
        known, lower = [*self.aliases, *self.agents, *AGENTS, *catalogue()], model.strip().lower()
        if model in known:
            return model
        for name in known:
            if name.lower() == lower:
                return name
        for agent in self.routable:
            # After the prefix, a provider's own names may have capitals.
            if agent.takes(lower) or agent.takes(model):
                return agent.prefix + model.strip()[len(agent.prefix) :] if agent.pattern else lower
        return lower if lower.startswith("claude-") else model

    def check_effort(self, model: str, effort: str) -> str:
        """A model or an effort that we have not heard of is left to the CLI."""
        agent = self.backend(self.route(model)).agent
        agent.model_flag(model)  # refuses a name of the wrong form
        effort, allowed = effort.strip().lower(), agent.efforts(model)
        is_new = allowed and effort not in agent.scale and re.fullmatch(r"[a-z][a-z0-9_-]*", effort)
        if effort and effort not in allowed and not is_new:
            remedy = (
                f"use {', '.join(allowed)}" if allowed else "it has no such setting, so omit it"
            )
            raise Error(
                f"{model or agent.name} does not take the effort {quote(effort)}; {remedy}."
            )
        return effort

    def check_alias(self, name: str, entry: Any) -> Json:
        """Return an alias as `models` lists it."""
        if name in (*RESERVED_NAMES, *self.agents) or name.startswith(OpenCode.prefix):
            raise Error(f"{quote(name)} is the name of a model; choose another for the alias.")
        if not re.fullmatch(NAME_PATTERN, name):
            raise Error(
                f"{quote(name)} cannot name an alias; use a letter, then letters, digits, _ or -."
            )
        model, effort = pick(entry, str, "model"), pick(entry, str, "reasoning_effort")
        if not re.fullmatch(r"\S+", model):
            raise Error('An alias needs a model with no spaces, as in {"model": "opus"}.')
        known = {"model", "fallback", *(["reasoning_effort"] if effort.strip() else [])}
        if unknown := set(entry) - known:
            raise Error(
                f"{quote(min(unknown))} is unknown or blank; use model, reasoning_effort, fallback."
            )
        fallback = as_list(entry.get("fallback", []))
        if not all(re.fullmatch(r"\S+", pick(other, str)) for other in fallback):
            raise Error('Its fallback must be a list of models, such as ["sol"].')
        if model in self.aliases:
            raise Error(f"{quote(model)} is itself an alias; name the model that it stands for.")
        model = self.spelling(model)
        listed = {"name": name, "resolvesTo": model, "agent": self.route(model)}
        effort = self.check_effort(model, effort)
        return listed | present(defaultReasoningEffort=effort, fallback=fallback)

    def alias(self, name: str) -> Json:
        try:
            return self.check_alias(name, self.aliases[name])
        except Error as error:
            raise Error(f"Fix the alias {quote(name)} in {self.path}: {error}") from None

    def list_aliases(self) -> Json:
        listed, errors = [], []
        for name in self.aliases:
            try:
                listed.append(self.alias(name))
            except Error as error:  # a built-in one fails only through its agent's entry
                errors += [str(error)] if name in self.user_aliases else []
        return {"aliases": listed, **present(errors=errors)}

    def fallback_of(self, model: str) -> list[str]:
        name = self.spelling(model)
        return list(self.alias(name).get("fallback", [])) if name in self.aliases else []

    def setup_for(self, root: str) -> str:
        """The command for a repository's worktrees. None is ever read from the repository."""
        for folder, entry in self.data.get("projects", {}).items():
            path = os.path.expanduser(folder)
            if os.path.isabs(path) and os.path.realpath(path) != root:
                continue
            command = pick(entry, str, "setup")
            if not os.path.isabs(path) or not command.strip() or "\0" in command or len(entry) > 1:
                shape = '"~/app": {"setup": "npm ci"}'
                raise Error(
                    f"Fix the project {quote(folder)} in {self.path}; write it like {shape}."
                )
            return command
        return ""

    def choose(self, model: str) -> Choice:
        """The agent for a model's name or an alias, with the default effort."""
        choice, name = Choice(), self.spelling(model)
        alias = self.alias(name) if name in self.aliases else {}
        choice.model, choice.resolved_model = model, alias.get("resolvesTo", name)
        choice.agent = self.route(choice.resolved_model)
        choice.output = self.backend(choice.agent).format
        choice.effort = self.check_effort(
            choice.resolved_model or choice.agent, alias.get("defaultReasoningEffort", "")
        )
        known = [*self.aliases, *self.custom_agents, *catalogue(), *AGENTS]
        if choice.agent == Claude.name and choice.resolved_model not in ("", *known):
            choice.model_hint = suggestion(choice.resolved_model, known, "")  # it may yet be valid
        return choice


# #################################################################################################
# PART 3. RUNS
#
# The life of a run, in the order of the code that it passes through:
#
#   1. In the launcher, `Plan` checks the arguments and makes a `Job`. It changes nothing.
#   2. `start_supervisor` hands the job to a new interpreter, and waits for one line in reply.
#   3. There, `Supervisor` makes the worktree, locks the run's folder, and joins the queue.
#   4. `Supervisor.take_steps` runs setup, the agent, its fallbacks and its checks. `Planner` makes
#      each step. `Runner` starts it and watches it, while `Fold` keeps the summary up to date.
#   5. `record_outcome` writes how it ended, and only then does the supervisor let go of the lock.
#
# That order is what makes a status true. While the lock is held, the run is going. A free lock
# with an outcome is an ended run. A free lock with none means that the supervisor died.
#
# If the supervisor is killed, a pipe to its guard closes. The guard shares the lock, so the run
# still shows as going while the guard calls `rescue`. That calls `bury`, which stops the run's
# processes and records it as lost, and then measures its worktree. If the guard is dead too, as
# after a reboot, the next reader's `settle` finds the lock free and no outcome, and gets to `bury`
# through `declare_lost`. Windows has no guard, and always goes that second way.
#
# The four sections from "Git" to "Worktrees" are a story of their own, which the last of them
# tells. Skip them if you are following a plain run.
# #################################################################################################


# === 8. Store ====================================================================================
# What is kept of a run, and how one is found. Nothing here starts, stops or judges a run.

STORE_FORMAT = 2  # in every record, so that a later format can tell which to migrate
OUTCOME_BYTES = 8192  # set aside at the start, so that a full disk cannot lose the outcome
BATCH_BYTES, BATCH_LINES = 64 * 1024, 500  # of log, between two looks at the run
LONGEST_LOGS = 2048 * MB
KEY_STEM = LONGEST_NAME - 33  # what is kept of a key that needs a hash
BOOKMARKS: dict[object, tuple[int, int]] = {}  # for each paged answer: an offset, and its byte


def state_path(*names: str) -> str:
    chosen = os.environ.get("AI_CLI_STATE_DIR", "").strip()
    return os.path.join(
        absolute(chosen or os.path.join(own_home(), ".local", "state", "ai-cli")), *names
    )


@contextmanager
def store_lock(name: str = "lock") -> Iterator[None]:
    with locked(os.path.join(make_folder(state_path()), name)):
        yield


def spell(text: str) -> str:
    """Write each UTF-16 unit that is not a letter, digit, dot or dash as _ and its hex value."""

    def escape(match: re.Match[str]) -> str:
        point = ord(match[0])
        high, low = divmod(point - 0x10000, 0x400)
        return f"_{point:02x}" if point < 0x10000 else f"_{0xD800 + high:x}_{0xDC00 + low:x}"

    return re.sub(r"[^A-Za-z0-9.-]", escape, text)


def file_key(text: str) -> str:
    """A file name for any text. One that would be too long ends in a hash."""
    key = spell(text)
    if len(key) <= LONGEST_NAME:
        return key
    import hashlib

    return f"{key[:KEY_STEM]}-{hashlib.sha256(key.encode()).hexdigest()[:32]}"


class Step(Turn):
    """One process of a run: a turn of an agent, or a command of the user's."""

    kind = ""  # agent, setup or verify
    command = ""
    cause = ""  # why an agent is started again: retry, fallback or handoff
    # Once it has ended, in a run that has other steps:
    status = ""
    session_id = ""
    exit_code = 0
    error: Json = {}
    size = 0  # of a command's output, to which a stray child may go on writing


class RunRecord(Turn):
    """What was asked. As a turn it is the last agent's, and it has the npm tool's fields too."""

    STORED_AS = {"work_folder": "workFolder", "key": "cwdKey", "start_time": "startTime"}
    format = 0  # see STORE_FORMAT
    pid = 0
    marker = ""  # see Marker
    access = ""
    title = ""  # the prompt's first words
    name = ""  # the user's label, which its follow-ups share
    start_time = ""
    work_folder = ""  # as the user knows it
    key = ""  # its name in the store
    cwd = ""  # where the agent really works
    worktree: Json = {}
    empty_submodules: list[str] = []
    bound = False  # it dies with the client that started it
    steps: list[Json] = []  # each is a Step
    # The steps that it may take:
    setup = ""
    verify = ""
    has_schema = False
    attempts = 0
    fallback: list[Json] = []  # each is a Choice
    # Its limits:
    max_seconds = 0.0
    idle_seconds = 0.0
    max_parallel = 0
    agent_max_parallel = 0
    # The runs before it, by address or by pid:
    after: list[str] = []
    follows = ""
    reviews = ""
    handoff_from = 0
    review_of = 0
    # Only in the npm tool's:
    prompt = ""
    status = ""

    def adopt(self, choice: Choice) -> None:
        """Take over all the fields of a choice or a turn."""
        for name, _ in (Turn if isinstance(choice, Turn) else Choice).FIELDS.values():
            setattr(self, name, getattr(choice, name))


class Outcome(Record):
    """How a run, or one of its steps, ended."""

    STORED_AS = {"end_time": "endTime"}
    status = ""  # completed or failed
    error: Json = {}  # its kind and message
    end_time = ""
    cancels = False  # it was killed, so the follow-ups and reviews that wait for it do not start
    # For these two, 0 is a value and None is unknown.
    exit_code: int | None = None
    duration_sec: float | None = None

    def __init__(self, stored: Any = None) -> None:
        super().__init__(stored)
        code, seconds = dig(stored, "exitCode"), dig(stored, "duration_sec")
        self.exit_code = code if type(code) is int else None
        self.duration_sec = seconds if type(seconds) in (int, float) else None

    def dump(self) -> Json:
        timed = {} if self.duration_sec is None else {"duration_sec": self.duration_sec}
        return {"status": self.status, "exitCode": self.exit_code, **super().dump(), **timed}

    @property
    def failed(self) -> bool:
        return self.status == "failed"

    @property
    def kind(self) -> str:
        return pick(self.error, str, "kind")

    @property
    def message(self) -> str:
        return pick(self.error, str, "message")


def success() -> Outcome:
    return Outcome({"status": "completed", "exitCode": 0})


def failure(kind: str, message: str, exit_code: int | None) -> Outcome:
    error = {"kind": kind, "message": shorten(message, 1300)}
    return Outcome({"status": "failed", "exitCode": exit_code, "error": error})


class UnknownRun(Error):
    def __init__(self, pid: int) -> None:
        super().__init__(f"PID {pid} not found; list the runs to find the right one.")


class Run:
    """A stored run, ours or the npm tool's. It only reads, and trusts no file to be whole."""

    def __init__(self, folder: str, record: RunRecord) -> None:
        self.folder, self.record = folder, record
        self.pid = int(os.path.basename(folder))
        self.marker = Marker(record.marker)
        self.id = self.marker.ids[-1] if self.marker.ids else ""  # the npm tool's have none
        self.cwd = record.cwd or record.work_folder
        self.outcome: Outcome | None = None  # as `settle` last found it
        self.rebuilt: dict[str, bytes] = {}  # files that `summarise` had to make again

    @classmethod
    def load(cls, folder: str) -> Run | None:
        if re.fullmatch(r"[1-9][0-9]{0,17}", os.path.basename(folder)):
            for name in ("run.json", "meta.json"):
                record = RunRecord(parse_object(read_bytes(os.path.join(folder, name))))
                if record.agent and record.work_folder:
                    return cls(folder, record)
        return None

    def reload(self) -> None:
        """The record gains a step whenever one begins."""
        if (current := Run.load(self.folder)) and current.id == self.id:
            self.record = current.record

    @property
    def address(self) -> str:
        """What tickets, sessions and follow-ups hold in order to find this run again."""
        return f"{os.path.basename(os.path.dirname(self.folder))}/{self.pid}/{self.id}"

    @classmethod
    def at(cls, address: str) -> Run | None:
        match = re.fullmatch(r"([\w.-]+)/(\d+)/(\w*)", address)
        found = cls.load(state_path("cwds", match[1], match[2])) if match else None
        return found if found and found.address == address else None

    @property
    def status(self) -> str:
        return self.outcome.status if self.outcome else "running"

    @property
    def steps(self) -> list[Step]:
        """A record that lists none is that of a single turn."""
        stored = self.record.steps or [{**self.record.dump(), "kind": "agent", "status": ""}]
        return [Step(step) for step in stored]

    @property
    def last_turn(self) -> int:
        """The number of the last agent's step or, if there was none, of the first step."""
        return max((n for n, step in enumerate(self.steps) if step.kind == "agent"), default=0)

    def path(self, name: str) -> str:
        return os.path.join(self.folder, name)

    def has(self, name: str) -> bool:
        return os.path.exists(self.path(name))

    def read(self, name: str) -> Json:
        return parse_object(read_bytes(self.path(name)))

    def open(self, name: str) -> IO[bytes]:
        """Open a log or, once `summarise` has vouched for them, the answer or the events."""
        if name not in self.rebuilt:
            with suppress(FileNotFoundError):
                return open(self.path(name), "rb")
        return io.BytesIO(self.rebuilt.get(name, b""))

    def tail(self, name: str, size: int, end: int = sys.maxsize) -> str:
        with self.open(name) as file:
            end = min(file.seek(0, os.SEEK_END), end)
            return file.read(end - file.seek(max(end - size, 0))).decode(errors="replace")

    def prompt(self) -> str:
        return pick(self.read("meta.json"), str, "prompt") or self.tail("stdin.txt", sys.maxsize)

    def alive(self) -> bool:
        if self.id:
            return is_locked(self.path("lock"))
        unfinished = self.record.status == "running" and not self.has("exit-status.json")
        return unfinished and pid_exists(self.pid)  # the npm tool's rule

    def recorded_outcome(self) -> Outcome | None:
        found = (Outcome(self.read(name)) for name in ("exit-status.json", "meta.json"))
        return next((one for one in found if one.status in ("completed", "failed")), None)

    def check_stored(self) -> None:
        """Cleanup may take the folder while we read, and what is missing then means nothing."""
        if not os.path.isdir(self.folder):
            raise UnknownRun(self.pid)

    def is_whole(self, name: str, seal: Json) -> bool:
        """A large file is checked by size alone, so that a result costs the same for any log."""
        size = file_size(self.path(name))
        if size != seal.get("size"):
            return False
        return size > 16384 or binascii.crc32(read_bytes(self.path(name))) == seal.get("crc")

    def answer(self, offset: int = 0, limit: int | None = None) -> str:
        """Part of the answer, counted in code points. A page begins where the last one did."""
        key = (self.address, file_size(self.path("answer.txt"))) if self.outcome else None
        known, position = BOOKMARKS.get(key, (0, 0))
        if known > offset:
            known = position = 0
        with self.open("answer.txt") as file:
            file.seek(position)
            text = io.TextIOWrapper(file, "utf-8", "replace", newline="")
            while known < offset and (skipped := text.read(min(offset - known, MB))):
                known, position = known + len(skipped), position + len(skipped.encode())
            if key and offset:
                BOOKMARKS[key] = known, position
            return text.read(limit)

    def events(self, position: int = 0) -> Iterator[tuple[Json, int]]:
        """Yield each event from a byte position on, with the position that follows it."""
        with self.open("events.jsonl") as file:
            file.seek(position)
            while (line := file.readline()).endswith(b"\n"):
                position += len(line)
                if (event := parse_object(line)).get("kind") in ("message", "tool_call"):
                    yield event, position

    def command_output(self, number: int, size: int) -> str:
        """The end of what a command printed."""
        return self.tail(step_file("stdout.log", number), size, self.steps[number].size)

    def previous(self) -> Run | None:
        return Run.at(self.record.follows)


def pid_in(address: str) -> int:
    found = re.search(r"/(\d{1,18})/", address)
    return int(found[1]) if found else 0


def step_file(name: str, number: int) -> str:
    """The first step has the plain names, such as stdout.log. The next has stdout.1.log."""
    return name.replace(".", f".{number}.") if number else name


def reader_of(turn: Turn) -> type[Reader]:
    return FORMATS.get(turn.output or turn.agent, TextReader)


def pid_folders(pid: int) -> Iterator[str]:
    root = state_path("cwds")
    folders = (f"{root}{os.sep}{key}{os.sep}{pid}" for key in list_folder(root))
    return (folder for folder in folders if os.access(folder, os.F_OK))


def index_run(run: Run) -> None:
    """Note which work folder has a pid. It only spares a search, so it may be missing or stale."""
    with suppress(OSError):
        key = os.path.basename(os.path.dirname(run.folder))
        replace_file(os.path.join(make_folder(state_path("pids")), str(run.pid)), key.encode())


def find_run(pid: int) -> Run:
    """The run that has a pid. It is looked for in every work folder only if the index lacks it."""
    key = read_bytes(state_path("pids", str(pid))).decode(errors="replace")
    if re.fullmatch(r"[\w.-]+", key) and (known := Run.load(state_path("cwds", key, str(pid)))):
        return known
    folders = list(pid_folders(pid))
    if runs := [run for run in map(Run.load, folders) if run]:
        # The npm tool uses a pid again, so that may mean its newest run. Ours come first.
        newest = max(runs, key=lambda run: (bool(run.id), run.record.start_time))
        if newest.id and not is_foreign(os.path.realpath(state_path())):
            index_run(newest)
        return newest
    if folders and os.path.exists(os.path.join(folders[0], "meta.json")):
        raise Error(f"The record of run {pid} is damaged; its logs are still in {folders[0]}.")
    raise UnknownRun(pid)


def run_folders(prefix: str = "") -> Iterator[str]:
    root = state_path("cwds")
    for key in list_folder(root):
        if key.startswith(prefix):
            yield from (os.path.join(root, key, name) for name in list_folder(f"{root}/{key}"))


def oldest_first(runs: Iterable[Run | None]) -> list[Run]:
    return sorted(filter(None, runs), key=lambda run: (run.record.start_time, run.pid))


def is_here(run: Run) -> bool:
    return is_within(os.path.realpath(run.record.work_folder), os.path.realpath(absolute(".")))


def runs_here() -> list[Run]:
    """The runs in the current folder and in those under it."""
    prefix = spell(os.path.realpath(absolute(".")))[:KEY_STEM]
    runs = oldest_first(map(Run.load, run_folders(prefix)))
    one_of_each = {run.record.work_folder: run for run in runs}
    inside = {folder for folder, run in one_of_each.items() if is_here(run)}
    return [run for run in runs if run.record.work_folder in inside]


def tickets() -> Iterator[tuple[str, Run | None]]:
    for name in sorted(list_folder(state_path("active"))):
        if re.fullmatch(r"\d{12}-\d+", name):
            path = state_path("active", name)
            yield path, Run.at(read_bytes(path).decode(errors="replace"))


def ticket_holders() -> list[Run]:
    return [run for _, run in tickets() if run]


def issue_ticket(run: Run) -> str:
    """With the store locked: put a run at the end of the line."""
    folder = make_folder(state_path("active"))
    numbers = [int(name[:12]) for name in list_folder(folder) if re.match(r"\d{12}-", name)]
    ticket = os.path.join(folder, f"{max(numbers, default=0) + 1:012}-{run.pid}")
    append_file(ticket, run.address.encode())
    return ticket


def session_path(session_id: str) -> str:
    return state_path("sessions", file_key(f"id-{session_id}"))


def note_session(session_id: str, run: Run) -> None:
    make_folder(state_path("sessions"))
    append_file(session_path(session_id), f"\n{run.address}".encode())


def session_runs(session_id: str) -> Iterator[Run]:
    """The stored runs that used a session, newest first."""
    addresses = read_bytes(session_path(session_id)).decode(errors="replace").split()
    return filter(None, map(Run.at, reversed(addresses)))


# === 9. Settling and folding =====================================================================
# Two things that whoever looks at a run may have to do for it. To settle a run is to learn how it
# ended, and to clear up and record it as lost if its supervisor died. To fold is to turn its logs
# into three small files: the summary, the answer and the events. A supervisor does that as the
# output comes, and a reader does it again if they are missing or damaged.


def settle(run: Run) -> Outcome | None:
    """How the run ended, or None while it goes on.

    The supervisor writes the outcome and then unlocks, so we must look in the other order.
    """
    if not run.outcome and not run.alive():
        run.outcome = run.recorded_outcome() or declare_lost(run)
    return run.outcome


def declare_lost(run: Run) -> Outcome:
    """Under the run's lock, so that of several readers only one buries it."""
    run.check_stored()
    with suppress(OSError), locked(run.path("lock")):  # others see it as running meanwhile
        return run.recorded_outcome() or bury(run)
    return bury(run)  # the store is read-only


def bury(run: Run, inside: bool = False) -> Outcome:
    """With the lock held: stop what a dead supervisor left, and record the run as lost."""
    if run.id:
        stop_nested(run)
        stop_tree(run.id, inside)
    reason = "The run's supervisor died, so the agent was stopped; follow it up or run it again."
    outcome = failure("lost", reason if run.id else "The run's process is gone.", None)
    with suppress(OSError):
        record_outcome(run, outcome)
    return outcome


def record_outcome(run: Run, outcome: Outcome) -> None:
    """End a run. The rename is the moment, and the rest only tidies up."""
    outcome.end_time = timestamp(time.time())
    draft = run.path("exit-status.tmp")
    with open(os.open(draft, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
        file.write(outcome.encode())  # over the space that was set aside
        file.truncate()
    rename(draft, run.path("exit-status.json"))
    with suppress(OSError):
        meta = {**run.read("meta.json"), **(run.read("run.json") or run.record.dump())}
        replace_file(run.path("meta.json"), compact(meta | outcome.dump()))
    for name in ("bell", "queued", "waiting", "stop"):
        remove_file(run.path(name))
    remove_settings(run.id)


def remove_settings(run_id: str) -> None:
    if run_id and os.path.exists(folder := state_path("settings", run_id)):
        remove_folder(folder)


def request_stop(run: Run, reason: bytes = b"") -> None:
    """Leave a flag for the supervisor, and wake it. The `reason` is an interrupting run's pid."""
    try:
        append_file(run.path("stop"), reason)
    finally:
        ring(run.path("bell"))


def nested_runs(run: Run) -> list[Run]:
    return [other for other in ticket_holders() if run.id in other.marker.ids[:-1]]


def stop_nested(run: Run) -> list[Run]:
    nested = nested_runs(run)
    for other in nested:
        with suppress(OSError):
            request_stop(other)
    return nested


class LogTail:
    """Yields a growing file's whole lines. One that is too long comes in pieces."""

    def __init__(self, path: str, longest: int) -> None:
        self.path, self.longest = path, longest
        self.position = 0  # where the next line begins
        self.size = 0  # how much has been looked at
        self.last = sys.maxsize  # where it ends for us, though a stray child may go on writing

    def lines(self, final: bool) -> Iterator[bytes]:
        """Read one batch. An unfinished last line is left for later, unless there is no later."""
        length = min(file_size(self.path), self.last)
        if final:
            self.last = length
        if length <= (self.position if final else self.size):
            return
        with open(self.path, "rb") as file:
            file.seek(self.position)
            end = min(self.position + BATCH_BYTES, length)
            for _ in range(BATCH_LINES):
                if self.position >= end or not (line := file.readline(self.longest)):
                    return
                self.size = self.position + len(line)
                if not (line.endswith(b"\n") or len(line) == self.longest or final):
                    return
                self.position = self.size
                yield line

    def skip_backlog(self) -> int:
        """If far behind, go to the last few lines. Returns how much was passed over."""
        length, before = file_size(self.path), self.position
        if length - before > MB:
            with open(self.path, "rb") as file:
                file.seek(length - 1024)
                self.position = self.size = length - 1024 + len(file.readline(1024))
        return self.position - before


class Fold:
    """Turns a run's logs into its summary, answer and events, one batch at a time.

    The events are those of all the steps. The answer and the facts are the last agent's.
    """

    def __init__(self, run: Run, keep_tools: bool = False) -> None:
        self.run, self.keep_tools = run, keep_tools
        self.reader, self.turn = Reader(Turn()), 0  # the last agent's, and the number of its step
        self.tools: list[Json] = []
        self.events: list[Json] = []
        self.open_logs(0, Step())

    @property
    def facts(self) -> Facts:
        return self.reader.facts

    def open_logs(self, number: int, step: Step) -> None:
        self.number, self.step = number, step
        self.stdout = LogTail(self.run.path(step_file("stdout.log", number)), LONGEST_LOG_LINE)
        self.stderr = LogTail(self.run.path(step_file("stderr.log", number)), MB)

    def begin(self, number: int, step: Step) -> None:
        self.open_logs(number, step)
        if step.kind != "agent":
            return self.announce(step.command, "started")
        if step.cause:
            self.announce(step.model or step.agent, "started")
        old, self.reader = self.facts, reader_of(step)(step, self.keep_tools)
        self.reader.tools, self.reader.answer_restarted = self.tools, number > 0
        self.facts.began, self.facts.events_seal = old.began, old.events_seal
        self.facts.earlier_usage = old.earlier_usage | present(**{str(self.turn): old.usage})
        self.turn = number
        return None

    def end(self) -> None:
        """The step is over, and has its status if it is a command."""
        if self.step.kind == "agent":
            self.flush(final=True)
        elif self.step.status:
            code, lines = self.step.exit_code, self.run.command_output(self.number, 300).strip()
            preview = "\n".join(lines.splitlines()[-4:])
            status = "failed" if self.step.status == "failed" else "success"
            self.announce(
                self.step.command, "completed", status=status, exit_code=code, preview=preview
            )

    def announce(self, what: str, phase: str, **more: Any) -> None:
        """Our own steps show among the events as tool calls, which are never old to a peek."""
        name = self.step.cause or self.step.kind
        call = describe_call(f"step-{self.number}", name, {"command": f"{name}: {what}"}, "")
        place = {"at": sys.maxsize, "step": self.number}
        self.events.append({"kind": "tool_call", "phase": phase, **call, **more, **place})

    def advance(self, final: bool) -> bool:
        """Read a batch of each log, and say whether there was output. A command's is not read."""
        before = self.stdout.size, self.stdout.position, self.stderr.position
        if self.step.kind != "agent":
            self.stdout.size = self.stdout.position = file_size(self.stdout.path)
            return False
        for line in self.stderr.lines(final):
            self.reader.read_stderr(line.decode(errors="replace"))
        for line in self.stdout.lines(final):
            self.reader.read_stdout(line)
            self.collect()
        return before != (self.stdout.size, self.stdout.position, self.stderr.position)

    def flush(self, final: bool) -> None:
        self.reader.flush(final)
        self.collect()

    def is_behind(self) -> bool:
        return any(file_size(log.path) - log.position > MB for log in (self.stdout, self.stderr))

    def skip_backlog(self) -> None:
        """A stopped run must end at once, however much of its output is still unread."""
        self.stderr.skip_backlog()
        if (skipped := self.stdout.skip_backlog()) and self.step.kind == "agent":
            note = f"\n[{skipped // MB} MB of output were not read; see {self.stdout.path}]\n"
            self.reader.say(note.strip())
            self.reader.set_answer(note, append=True)

    def collect(self) -> None:
        """Note where in the logs each event arose, so that peek can tell old from new."""
        if self.reader.events:
            place = {"at": self.stdout.position, **present(step=self.number)}
            self.events += (event | place for event in self.reader.events)
            self.reader.events = []

    def take(self, now: float) -> tuple[bytes, bytes, bool]:
        """Hand over the new events, the new answer text, and whether it replaces the old."""
        reader, facts, seen = self.reader, self.facts, timestamp(now)
        lines = (compact({"kind": event["kind"], "ts": seen, **event}) for event in self.events)
        events = b"".join(line + b"\n" for line in lines)
        answer, restarted = "".join(reader.answer).encode(errors="replace"), reader.answer_restarted
        if self.events:
            facts.doing = one_line(describe_event(self.events[-1]), 200)
        self.events, reader.answer, reader.answer_restarted = [], [], False
        facts.events_seal = sealed(facts.events_seal, events)
        facts.answer_seal = sealed({} if restarted else facts.answer_seal, answer)
        return events, answer, restarted

    def replay(self) -> Iterator[None]:
        """Read all the steps that are stored, yielding after each batch."""
        steps = self.run.steps
        for number, step in enumerate(steps):
            over = bool(self.run.outcome) or number < len(steps) - 1
            self.begin(number, step)
            while self.advance(over):
                yield
            if over:
                self.end()


def sealed(seal: Json, more: bytes) -> Json:
    """The size and checksum of a file to which `more` is added."""
    crc = binascii.crc32(more, seal.get("crc", 0))
    return {"size": seal.get("size", 0) + len(more), "crc": crc}


def summarise(run: Run) -> Facts:
    """Settle a run, and return its facts. Its record, answer and events then agree with them."""
    ended, stored = settle(run), run.read("summary.json")
    run.reload()
    facts, run.rebuilt = Facts(stored), {}
    if stored and not ended:
        return facts
    seals = {"answer.txt": facts.answer_seal, "events.jsonl": facts.events_seal}
    if facts.final and all(run.is_whole(name, seal) for name, seal in seals.items()):
        return facts
    return refold(run)


def refold(run: Run) -> Facts:
    """Make the summary, answer and events again from the logs, which are the only truth."""
    fold, written = Fold(run), time.time()
    with suppress(OSError):
        written = os.stat(run.path("stdout.log")).st_mtime
    for _ in fold.replay():
        pass
    events, answer, _ = fold.take(written)
    fold.facts.final = bool(run.outcome)
    run.rebuilt = {"events.jsonl": events, "answer.txt": answer}
    if run.outcome:
        with suppress(OSError):  # keeping it only saves the next reader the work
            for name, data in {**run.rebuilt, "summary.json": fold.facts.encode()}.items():
                replace_file(run.path(name), data)
    return fold.facts


def tool_calls(run: Run, room: int | None) -> tuple[list[Json], bool]:
    """The calls with their input and output, read from the logs; and whether that is all."""
    fold = Fold(run, keep_tools=True)
    for _ in fold.replay():
        fold.events.clear()
        fold.reader.answer.clear()
        if room is not None and len(compact(clip(fold.tools, 2000))) > room:
            return fold.tools, False
    return fold.tools, True


def diagnose(run: Run, facts: Facts, exit_code: int | None) -> Outcome:
    """Why the last agent failed."""
    record, stderr = run.record, run.tail(step_file("stderr.log", run.last_turn), 16384)
    kind, message = describe_failure(facts, stderr, reader_of(record).noise, exit_code)
    if kind == "session" and facts.answer_seal.get("size"):
        kind = "agent"  # it had its say, so that was some other program's session
    if record.model_hint:
        message += f" (The model {record.model} went to {record.agent}; {record.model_hint})"
    return failure(kind, message, exit_code)


def final_answer(run: Run, facts: Facts) -> str:
    return run.answer(facts.last_answer_at, 16 * MB)


def usable_session(run: Run) -> str:
    """Its session, unless it failed to open one. Claude names even a session that it lacks."""
    facts = summarise(run)
    if run.outcome and run.outcome.kind == "session":
        return ""
    return facts.session_id or run.record.resumes


def session_owner(session_id: str) -> Run | None:
    """The newest run that really had the session, rather than one that only asked for it."""
    had = (run for run in session_runs(session_id) if summarise(run).session_id)
    return next(filter(usable_session, had), None)


def active_runs() -> list[Run]:
    """With the store locked: the runs that have not ended, in the order they arrived."""
    active = []
    for ticket, run in tickets():
        with suppress(UnknownRun):
            if run and not settle(run):
                active.append(run)
                continue
        remove_file(ticket)
    return active


def stop_leftovers_of(runs: Iterable[Run]) -> bool:
    going = {run.id for run in ticket_holders() if run.alive()}
    return stop_leftovers({run.id for run in runs}, going)


def remove_run(run: Run) -> bool:
    """Delete an ended run. Renaming comes first, so that no reader finds half of it."""
    session_id = Facts(run.read("summary.json")).session_id or run.record.resumes
    trash = f"{run.folder}.removed-{new_id()}"
    with store_lock():
        if not (current := Run.load(run.folder)) or current.id != run.id:
            return False
        rename(run.folder, trash)
        remove_file(state_path("pids", str(run.pid)))
        if session_id and not any(session_runs(session_id)):
            remove_file(session_path(session_id))
    remove_folder(trash)
    return True


def remove_debris() -> None:
    """Clear what a killed launch or cleanup left, and the folders that hold no runs."""
    with store_lock():
        going = {run.id for run in active_runs()}  # which drops the tickets of the others
        for name in set(list_folder(state_path("settings"))) - going:
            with suppress(OSError):  # a new one's run may be about to be published
                if os.stat(path := state_path("settings", name)).st_mtime < time.time() - 600:
                    remove_folder(path)
        for folder in list(run_folders()):
            unborn = not any(os.path.exists(f"{folder}/{n}.json") for n in ("run", "meta"))
            trash = re.search(r"\d\.removed-[0-9a-f]{16}$", folder)
            if trash or (unborn and os.path.exists(f"{folder}/queued")):
                remove_folder(folder)
        for path in (state_path("tasks", name) for name in list_folder(state_path("tasks"))):
            addresses = pick(parse_object(read_bytes(path)), list, "runs")
            if addresses and not any(Run.at(pick(address, str)) for address in addresses):
                remove_file(path)
        for key in list_folder(state_path("cwds")):
            with suppress(OSError):
                os.rmdir(state_path("cwds", key))


# === 10. Git =====================================================================================
# Git tells us which files differ, and compares and merges them. What we keep of a file is its very
# bytes, in a repository of our own, the vault. So our copy adds nothing to the user's repository,
# no `git gc` there can take it away, and no filter or line-ending setting can alter it.
#
# A version of a file is its mode and the id of its bytes, such as "100644 e69de29...". The empty
# text stands for no file. `Files` maps paths from the repository's root to versions.

OLDEST_GIT = [2, 34]
GITLINK, SYMLINK, EXECUTABLE = "160000", "120000", "100755"  # modes; the first is a submodule's
EMPTY_BLOB = "e69de29bb2d1d6434b8b29ae775ad8c2e48c5391"
GIT_SETTINGS = (  # our plumbing runs none of the user's hooks, and reads the disk as it is
    *(f"core.hooksPath={os.devnull}", "core.splitIndex=false", "core.safecrlf=false"),
    *("core.fsmonitor=false", "core.ignoreStat=false", "index.sparse=false"),
    *("submodule.recurse=false", "core.quotePath=false", "log.showSignature=false"),
)
VAULT_SETTINGS = (  # each object is a file of its own, and is on disk before it has its name
    *("core.bigFileThreshold=1000g", "core.quotePath=false", "core.fsyncObjectFiles=true"),
    *("core.fsync=loose-object", "core.fsyncMethod=batch"),
)
GIT_LOCATIONS = (
    *("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_COMMON_DIR", "GIT_OBJECT_DIRECTORY"),
    *("GIT_ALTERNATE_OBJECT_DIRECTORIES", "GIT_PREFIX"),
)
CHANGE_NAMES = {"A": "added", "D": "deleted", "R": "renamed"}


def git_environment(env: Mapping[str, str]) -> dict[str, str]:
    """`env`, less what would point git at another repository, and with its filters on PATH."""
    path = os.get_exec_path(env)
    for name in ("git", "git-lfs", "git-crypt"):
        if not find_program(name, path) and (found := find_program(name, program_folders())):
            path.append(os.path.dirname(found))
    kept = {name: value for name, value in env.items() if name not in GIT_LOCATIONS}
    return {**kept, "PATH": os.pathsep.join(path)}


class Git:
    """Runs git in a folder, with `variables` such as GIT_DIR."""

    settings: Sequence[str] = GIT_SETTINGS

    def __init__(self, folder: str, **variables: str) -> None:
        self.folder, self.variables = folder, variables

    @cached_property
    def env(self) -> dict[str, str]:
        return git_environment(os.environ) | {"GIT_OPTIONAL_LOCKS": "0", **self.variables}

    def attempt(self, *arguments: str, data: bytes = b"") -> tuple[int, bytes, str]:
        if not (program := find_program("git", os.get_exec_path(self.env))):
            raise Error("The program git was not found; install it to use worktrees.")
        settings = (word for setting in self.settings for word in ("-c", setting))
        return capture([program, "-C", self.folder, *settings, *arguments], data, env=self.env)

    def raw(self, *arguments: str, data: bytes = b"") -> bytes:
        code, output, complaint = self.attempt(*arguments, data=data)
        if code:
            said = one_line(re.sub(r"(?m)^warning: .*", "", complaint), 500)
            raise Error(f"git {arguments[0]} failed in {self.folder}; mend what it reports: {said}")
        return output

    def __call__(self, *arguments: str, data: bytes = b"") -> str:
        return os.fsdecode(self.raw(*arguments, data=data)).removesuffix("\n")

    def answer(self, *arguments: str) -> str:
        """What git prints, or nothing if it fails."""
        code, output, _ = self.attempt(*arguments)
        return "" if code else os.fsdecode(output).removesuffix("\n")

    def fields(self, command: str, *arguments: str) -> list[str]:
        return self(command, "-z", *arguments).split("\0")[:-1]

    def feed(self, command: str, *arguments: str, lines: Iterable[str]) -> None:
        if data := b"".join(os.fsencode(line) + b"\0" for line in lines):
            self.raw(command, "-z", *arguments, data=data)

    def within(self, folder: str, index: str) -> Git:
        """This repository with another work tree and a scratch index."""
        other = Git(folder)
        other.env = self.env | {"GIT_WORK_TREE": folder, "GIT_INDEX_FILE": index}
        other.settings = self.settings
        return other

    def root(self) -> str:
        """The top of the work tree that holds the folder, or nothing if there is none."""
        code, output, complaint = self.attempt("rev-parse", "--show-toplevel")
        if trust := re.search(r"git config --global --add safe\.directory .*", complaint):
            raise Error(
                f"{self.folder} belongs to another user; if you trust it, run `{trust[0]}`."
            )
        return "" if code else os.path.realpath(os.fsdecode(output).removesuffix("\n"))

    def commit(self, name: str = "HEAD") -> str:
        """The commit that a name stands for, or nothing if there is none."""
        return self.answer("rev-parse", "-q", "--verify", "--end-of-options", f"{name}^{{commit}}")

    def is_ancestor(self, older: str, newer: str) -> bool:
        return self.attempt("merge-base", "--is-ancestor", older, newer)[0] == 0

    def paths_between(self, old: str, new: str) -> list[str]:
        """The paths in which two commits differ. Either may be none, as before the first commit."""
        if old == new:
            return []
        command = "diff-tree" if old and new else "ls-tree"
        return self.fields(command, "-r", "--name-only", *filter(None, (old, new)))


def git_dir_of(root: str) -> str:
    """A work tree's .git is that folder, or else a file that names it."""
    path = os.path.join(root, ".git")
    named = os.fsdecode(read_bytes(path)).removeprefix("gitdir: ").rstrip("\r\n")
    return os.path.realpath(os.path.join(root, named) if named else path)


def is_file(path: str) -> bool:
    """Whether git would store it as a file: a link counts, wherever it leads."""
    return os.path.islink(path) or os.path.isfile(path)


def folders_above(path: str) -> list[str]:
    return [path[: slash.start()] for slash in re.finditer("/", path)]


def mode_of(version: str) -> str:
    return version[:6]


def blob_of(version: str) -> str:
    return version[7:]


def differing(before: Files, after: Files) -> list[str]:
    return sorted(path for path in after if after[path] != before[path])


class Vault(Git):
    """Our own bare repository, which takes and gives files byte for byte."""

    settings = VAULT_SETTINGS

    def __init__(self, folder: str) -> None:
        super().__init__(folder, GIT_DIR=folder, GIT_CONFIG_GLOBAL=os.devnull)
        self.variables["GIT_CONFIG_NOSYSTEM"] = "1"

    def path(self, *names: str) -> str:
        return os.path.join(self.folder, *names)

    def create(self) -> None:
        """`git init` would bring in the user's templates and defaults."""
        for name in ("objects", "refs", "info"):
            make_folder(self.path(name))
        unfiltered = b"* -text -filter -ident -working-tree-encoding !diff\n"
        replace_file(self.path("info", "attributes"), unfiltered)
        replace_file(self.path("HEAD"), b"ref: refs/heads/none\n")

    def flush(self) -> None:
        """Git has flushed the objects' bytes. This flushes their names, and the vault's own."""
        objects = [self.path("objects", name) for name in list_folder(self.path("objects"))]
        own = [self.path(name) for name in ("objects", "info/attributes", "info", "HEAD", "", "..")]
        flush_paths([*objects, *own])

    @contextmanager
    def scratch(self) -> Iterator[tuple[str, str]]:
        """An empty folder and the name for an index, both gone afterwards."""
        folder = self.path(f"scratch-{new_id()}")
        os.mkdir(folder)
        try:
            yield folder, f"{folder}.index"
        finally:
            remove_folder(folder)
            remove_file(f"{folder}.index")

    def read(self, version: str) -> bytes:
        import zlib

        if not (blob := blob_of(version)):
            return b""
        with open(self.path("objects", blob[:2], blob[2:]), "rb") as file:
            return zlib.decompress(file.read()).partition(b"\0")[2]

    def put(self, mode: str, data: bytes) -> str:
        return f"{mode} {self('hash-object', '-w', '--stdin', data=data)}"

    def take(self, folder: str, paths: Sequence[str]) -> Files:
        """Keep these files of a folder. One whose name git forbids is missing from the answer."""
        if not paths:
            return {}
        with self.scratch() as (_, index):
            git = self.within(folder, index)
            git.feed("update-index", "--add", "--stdin", lines=sorted(paths))
            entries = (entry.split("\t", 1) for entry in git.fields("ls-files", "--stage"))
            return {path: about.removesuffix(" 0") for about, path in entries}

    @contextmanager
    def staged(self, files: Files, folder: str = "") -> Iterator[Git]:
        with self.scratch() as (empty, index):
            git = self.within(folder or empty, index)
            entries = (f"{version}\t{path}" for path, version in sorted(files.items()) if version)
            git.feed("update-index", "--index-info", lines=entries)
            yield git

    def export(self, files: Files, folder: str) -> None:
        with self.staged(files, make_folder(folder)) as git:
            git("checkout-index", "--all", "--force")

    def compare(self, before: Files, after: Files, *options: str) -> bytes:
        """Git's diff of two sets of files, which finds the renames."""
        if not (paths := differing(before, after)):
            return b""
        with self.staged({path: before[path] for path in paths}) as git:
            tree = git("write-tree")
        with self.staged({path: after[path] for path in paths}) as git:
            return git.raw("diff-index", "--cached", "-M", "-l3000", tree, *options)

    def changes(self, before: Files, after: Files, only: Sequence[str] = ()) -> list[Json]:
        """Each changed file, as replies list it. Git names them all, then counts the lines."""
        listing = self.compare(before, after, "-z", "--raw", "--numstat", "--", *only)
        words, changes = iter(os.fsdecode(listing).split("\0")), []
        while (word := next(words)).startswith(":"):
            letter = word.rpartition(" ")[2][0]
            origin = next(words) if letter == "R" else ""
            status = CHANGE_NAMES.get(letter, "modified")
            changes.append({"path": next(words), "status": status, **present(old_path=origin)})
        for change in changes:
            added, removed, _ = word.split("\t", 2)
            counts = {} if added == "-" else {"added": int(added), "removed": int(removed)}
            change.update(counts or {"binary": True})
            word = list(itertools.islice(words, 3 if "old_path" in change else 1))[-1]
        return changes

    def renames(self, before: Files, after: Files) -> dict[str, str]:
        """Each renamed file's new path, by its old one. Empty files are alike by mere chance."""
        gone = {p: v for p, v in before.items() if v and not after[p] and blob_of(v) != EMPTY_BLOB}
        new = {p: v for p, v in after.items() if v and not before[p]}
        if not gone or not new:
            return {}
        changes = self.changes(dict.fromkeys(new, "") | gone, dict.fromkeys(gone, "") | new)
        return {change["old_path"]: change["path"] for change in changes if "old_path" in change}


class Checkout(Git):
    """A work tree, the user's or an agent's, whose files are read into a vault.

    It remembers what it has seen, so make a new one for each look.
    """

    def __init__(self, folder: str, vault: Vault, **variables: str) -> None:
        super().__init__(folder, **variables)
        self.vault = vault
        self.ignores_case = os.path.exists(self.full(".GIT"))
        if not self.ignores_case:  # the repository may be from another kind of disk
            self.settings = [*GIT_SETTINGS, "core.ignoreCase=false"]
        self.left_out: set[str] = set()  # nested repositories, and names that git forbids

    def full(self, path: str) -> str:
        return os.path.normpath(os.path.join(self.folder, path))

    def holds(self, path: str) -> bool:
        """Whether a file is at this very path: not through a link, nor in another letter case."""
        full = self.full(path)
        if not is_file(full) or any(os.path.islink(self.full(f)) for f in folders_above(path)):
            return False
        folder, name = os.path.split(full)
        beside = list_folder(folder) if self.ignores_case else []
        return name in beside or name.lower() not in map(str.lower, beside)

    def files_in(self, path: str) -> Iterator[str]:
        """Every file in a folder, ignored or not."""
        if not any(os.path.islink(self.full(f)) for f in [*folders_above(path), path]):
            for top, folders, files in os.walk(self.full(path)):
                below = os.path.relpath(top, self.folder).replace(os.sep, "/")
                links = [name for name in folders if os.path.islink(os.path.join(top, name))]
                yield from (f"{below}/{name}" for name in files + links)

    def unless_ours(self, paths: Iterable[str]) -> set[str]:
        """The store may be inside the repository, as when that is the home folder."""
        store = os.path.realpath(state_path())
        inside = is_within(store, self.folder) and not is_within(self.folder, store)
        return {path for path in paths if not (inside and is_within(self.full(path), store))}

    @cached_property
    def unusual(self) -> list[tuple[str, str, str]]:
        """The flag, version and path of each submodule, and each file that git is told to skip."""
        entry = r"\0(?!H 1[02])(\S) (\d+ \w+) \d\t([^\0]*)"
        return re.findall(entry, "\0" + self("ls-files", "-z", "-v", "--stage"))

    @property
    def submodules(self) -> Files:
        return {path: version for _, version, path in self.unusual if mode_of(version) == GITLINK}

    @cached_property
    def status(self) -> list[str]:
        options = ("--porcelain", "-uall", "--no-renames", "--ignore-submodules=all")
        return self.fields("status", *options)

    def changed_since(self, commit: str, head: str) -> set[str]:
        """The paths that may differ from a commit. `head` is the one that is checked out."""
        paths = {entry[3:] for entry in self.status} | set(self.paths_between(commit, head))
        paths |= {path for _, _, path in self.unusual if self.holds(path)}  # status trusts flags
        paths = self.unless_ours(paths)
        self.left_out |= {path[:-1] for path in paths if path.endswith("/")}
        self.left_out |= {path for path in self.submodules if list_folder(self.full(path))}
        return {path for path in paths if not path.endswith("/")}

    def on_disk(self, paths: Iterable[str]) -> Files:
        """The files as they are. One that a sparse checkout leaves out has not been deleted."""
        files = dict.fromkeys(paths, "")
        held = [path for path in files if self.holds(path)]
        files.update(self.vault.take(self.folder, held))
        self.left_out |= {path for path in held if not files[path]}
        if missing := files.keys() - held:
            sparse = missing & {path for flag, _, path in self.unusual if flag in "Ss"}
            files.update(self.as_committed("HEAD", sparse))
        return files

    def as_committed(self, commit: str, paths: Iterable[str]) -> Files:
        """A commit's files as a checkout would write them, through LFS or git-crypt."""
        files = dict.fromkeys(paths, "")
        if commit and files:
            with self.vault.scratch() as (folder, index):
                git = self.within(self.folder, index)
                git("read-tree", commit)
                known = files.keys() & git.fields("ls-files")
                git.feed("checkout-index", f"--prefix={folder}/", "--stdin", lines=known)
                written = [path for path in known if is_file(os.path.join(folder, path))]
                files.update(self.vault.take(folder, written))
        return files

    def now_ignored(self, paths: Sequence[str]) -> list[str]:
        """Those of these files that are not in the index, and that git would not add."""
        seen = {entry[3:] for entry in self.status if entry[:2] != "D "}
        unseen = set(paths) - seen
        return sorted(unseen.difference(self.fields("ls-files"))) if unseen else []

    def ignored_links(self, links: Sequence[str]) -> set[str]:
        """Those at an ignored path, although a pattern such as `node_modules/` matches no link."""
        if not links:
            return set()
        with self.vault.scratch() as (_, index):
            git = self.within(self.folder, index)
            blob = git("hash-object", "--stdin")
            probes = (f"100644 {blob}\t{link}/ai-cli-probe" for link in links)
            git.feed("update-index", "--index-info", lines=probes)
            ignored = git.fields("ls-files", "--cached", "--ignored", "--exclude-standard")
        return {probe.rpartition("/")[0] for probe in ignored}

    def moved(self, missing: Files, commit: str, known: Iterable[str]) -> dict[str, str]:
        """Where these files have been moved since a commit, other than to `known` paths."""
        if not missing:
            return {}
        fresh = self.changed_since(self.commit(commit), self.commit()).difference(known)
        found = self.on_disk(fresh)
        older = self.fields("ls-tree", "-r", "--name-only", commit) if self.commit(commit) else []
        found = {path: found[path] for path in found.keys() - older}
        nothing = dict.fromkeys([*missing, *found], "")
        return self.vault.renames(nothing | missing, nothing | found)

    def permissions(self, paths: Iterable[str]) -> dict[str, int]:
        """What git does not keep of a file: its permissions beyond the run bit."""
        plain = (p for p in paths if self.holds(p) and not os.path.islink(self.full(p)))
        return {path: os.stat(self.full(path)).st_mode & 0o777 for path in plain}

    def clear(self, paths: Iterable[str]) -> None:
        """Delete files, and the folders that this leaves empty."""
        for path in filter(self.holds, paths):
            os.unlink(self.full(path))
            for folder in map(self.full, reversed(folders_above(path))):
                with suppress(OSError):
                    if not is_within(os.getcwd(), folder):  # the user's shell is standing in it
                        os.rmdir(folder)


def small_first(patch: bytes) -> bytes:
    """Reorder a patch that is going to be cut, so that a lock file cannot hide the change."""
    files: list[bytes] = re.split(rb"(?m)^(?=diff --git )", patch)
    files.sort(key=len)
    return b"".join(files)


# === 11. Merging =================================================================================
# Three-way merges of versions, and the question whether an edit is still in a file.


def line_ending(data: bytes) -> bytes:
    """The one that a text uses throughout, if there is one."""
    returns, lines = data.count(b"\r\n"), data.count(b"\n")
    if not lines or returns not in (0, lines) or b"\0" in data:
        return b""
    return b"\r\n" if returns else b"\n"


def with_ending(data: bytes, ending: bytes) -> bytes:
    return data if b"\0" in data else re.sub(rb"\r?\n", ending, data)


def merge_file(vault: Vault, base: str, ours: str, theirs: str, *flags: str) -> tuple[str, bool]:
    """The merged version, and whether it is clean. A conflict that takes no markers gives ours."""
    if theirs in (base, ours):
        return ours, True
    if ours == base:
        return theirs, True
    if not ours or not theirs or SYMLINK in map(mode_of, (base, ours, theirs)):
        return ours or theirs, False
    mode = mode_of(theirs if mode_of(ours) == mode_of(base) else ours)
    if blob_of(theirs) in (blob_of(base), blob_of(ours)):
        return f"{mode} {blob_of(ours)}", True
    if blob_of(ours) == blob_of(base):
        return f"{mode} {blob_of(theirs)}", True
    texts = [vault.read(version) for version in (ours, base, theirs)]
    # The user's file may have other line endings than a checkout, and keeps them.
    if {line_ending(texts[0]), line_ending(texts[1])} == {b"\n", b"\r\n"}:
        texts = [with_ending(text, line_ending(texts[0])) for text in texts]
    with vault.scratch() as (folder, index):
        names = ("yours", "before", "agent")  # as the markers show them
        for name, text in zip(names, texts, strict=True):
            append_file(os.path.join(folder, name), text)
        conflicts, merged, _ = vault.within(folder, index).attempt(
            "merge-file", "-p", *flags, *names
        )
    return (vault.put(mode, merged), not conflicts) if 0 <= conflicts < 128 else (ours, False)


def carried_over(vault: Vault, old: str, edited: str, new: str) -> str:
    """`new`, with the edits that were made to `old` wherever they do not clash."""
    merged, clean = merge_file(vault, old, new, edited, "--ours")
    return merged if clean else new


class Hunk:
    """Puts `lines` in the place of those from `start` up to `end`."""

    def __init__(self, start: int, end: int, lines: list[bytes]) -> None:
        self.start, self.end, self.lines = start, end, lines


def lines_of(vault: Vault, version: str) -> list[bytes]:
    return io.BytesIO(vault.read(version)).readlines()


def hunks(vault: Vault, old: str, new: str) -> list[Hunk]:
    def span(first: bytes, count: bytes) -> tuple[int, int]:
        start = int(first) - (count != b"0")
        return start, start + int(count or 1)

    patch = vault.raw(
        "diff", "-U0", "--no-ext-diff", "--ignore-cr-at-eol", *map(blob_of, (old, new))
    )
    heads = re.findall(rb"(?m)^@@ -(\d+)(?:,(\d+))? \+(\d+)(?:,(\d+))? @@", patch)
    lines = lines_of(vault, new) if heads else []
    return [Hunk(*span(*head[:2]), lines[slice(*span(*head[2:]))]) for head in heads]


def patched(lines: list[bytes], changes: Iterable[Hunk], start: int, end: int) -> list[bytes]:
    result: list[bytes] = []
    for hunk in changes:
        result += lines[start : hunk.start] + hunk.lines
        start = hunk.end
    return result + lines[start:end]


def likeness(one: list[bytes], other: list[bytes]) -> float:
    import difflib

    a, b = (b"\n".join(lines)[:2000] for lines in (one, other))
    return difflib.SequenceMatcher(None, a, b, autojunk=False).ratio()


def mostly_in(lines: set[bytes], others: Iterable[bytes]) -> bool:
    return len(lines.intersection(others)) * 2 > len(lines)


def went_back(lines: list[bytes], undoing: Hunk, made: list[Hunk], was_reset: bool) -> bool:
    """Whether the changes `made` to `lines` take one edit back, as `undoing` would."""
    near = [hunk for hunk in made if hunk.start <= undoing.end and undoing.start <= hunk.end]
    start, end = min(h.start for h in [undoing, *near]), max(h.end for h in [undoing, *near])
    edited, undone, now = (
        [line.rstrip(b"\r\n") for line in patched(lines, changes, start, end)]
        for changes in ([], [undoing], near)
    )
    if now in (edited, undone):
        return bool(near) and now == undone
    put_in = set(filter(bytes.strip, edited)) - set(undone)
    if mostly_in(put_in, now):
        return False
    if was_reset and put_in:
        return True
    if undoing.lines:
        return bool(set(filter(bytes.strip, undone)).difference(edited).intersection(now))
    # The edit only added lines, so no old line can show that it was taken back.
    return bool(put_in) and (not now or likeness(now, undone) > max(likeness(now, edited), 0.6))


def surviving(vault: Vault, original: str, edited: str, now: str, was_reset: bool = False) -> str:
    """`edited`, less those of its edits to `original` that a later version has taken back.

    A line that is gone may have been rewritten, or thrown away unseen. If there `was_reset` we
    take it for the second, since that mistake costs a conflict and the other costs the line.
    """
    if now in (original, edited):
        return now
    if not edited or not now:
        return original if was_reset else edited
    if not original:
        own = set(filter(bytes.strip, lines_of(vault, edited))) if was_reset else set()
        return original if own and not mostly_in(own, lines_of(vault, now)) else edited
    if any(links := [mode_of(version) == SYMLINK for version in (original, edited, now)]):
        return original if links[0] == links[2] != links[1] else edited
    mode = mode_of(original if mode_of(now) == mode_of(original) else edited)
    if blob_of(now) == blob_of(original):
        return f"{mode} {blob_of(original)}"
    edits, made = hunks(vault, edited, original), hunks(vault, edited, now)
    lines = lines_of(vault, edited) if edits else []
    dropped = [hunk for hunk in edits if went_back(lines, hunk, made, False)]
    if was_reset and all(went_back(lines, hunk, made, True) for hunk in edits):  # it spares none
        if not edits and not made and blob_of(now) != blob_of(edited):  # a binary file
            return f"{mode} {blob_of(original)}"
        dropped = edits
    if dropped and dropped != edits:
        return vault.put(mode, b"".join(patched(lines, dropped, 0, len(lines))))
    return f"{mode} {blob_of(original if dropped else edited)}"


class Landing:
    """What becomes of one changed file, which was at `origin` and is now at `path`."""

    def __init__(self, origin: str, path: str) -> None:
        self.origin, self.path = origin, path
        self.source = self.target = path  # where the other side has it, and is going to have it
        self.version, self.clean = "", True

    @property
    def writes(self) -> Files:
        return {self.source: "", self.target: self.version}


class Merge:
    """Takes the change from `before` to `after` over to `ours`, the other side's files.

    `renamed` has the renames in that change, and `moved` those on the other side.
    """

    def __init__(self, vault: Vault, before: Files, after: Files, ours: Files) -> None:
        self.vault, self.before, self.after, self.ours = vault, before, after, ours
        self.renamed: dict[str, str] = {}
        self.moved: dict[str, str] = {}
        self.unions: set[str] = set()  # the paths for which .gitattributes asks for both sides
        self.landings: list[Landing] = []  # those that change something, or are in place already
        self.conflicts: list[str] = []

    def work_out(self, markers: bool) -> None:
        ours = self.ours
        renamed = {old: new for old, new in self.renamed.items() if not (ours[old] and ours[new])}
        origins = {new: old for old, new in renamed.items()}
        for path in differing(self.before, self.after):
            if path in renamed:
                continue
            landing = self.land(origins.get(path, path), path)
            if not landing.clean:
                self.conflicts.append(landing.target)
            if landing.clean or (markers and landing.version != ours[landing.source]):
                self.landings.append(landing)

    def land(self, origin: str, path: str) -> Landing:
        landing, theirs = Landing(origin, path), self.after[path]
        if origin == path:
            landing.source = landing.target = self.moved.get(path, path)
        elif self.ours[origin]:
            landing.source = origin
        ours = self.ours[landing.source]
        if (origin != path and not ours) or (landing.target != path and not theirs):
            landing.version, landing.clean = ours or theirs, False  # renamed here, and not there
        else:
            flags = ["--union"] if path in self.unions else []
            merged = merge_file(self.vault, self.before[origin], ours, theirs, *flags)
            landing.version, landing.clean = merged
        return landing

    @property
    def writes(self) -> Files:
        """The files that change, with their new versions."""
        all_writes = (item for landing in self.landings for item in landing.writes.items())
        return {path: version for path, version in all_writes if version != self.ours[path]}

    def avoid(self, in_the_way: Callable[[str], Iterable[str]]) -> None:
        """Make a conflict of each file that would replace a folder, or stand inside a file."""
        while True:
            writes = self.writes
            blocked = {
                path
                for path, version in writes.items()
                if version and any(writes.get(other) != "" for other in in_the_way(path))
            }
            if not blocked:
                return
            self.refuse(blocked)

    def refuse(self, paths: set[str]) -> None:
        self.conflicts = sorted({*self.conflicts, *paths})
        self.landings = [one for one in self.landings if paths.isdisjoint(one.writes)]


# === 12. Writing the user's files ================================================================
# How apply and undo change the user's checkout. Git would stop half-way, and flushes nothing.


class Swap:
    """One merge into the user's checkout.

    The new files are prepared and flushed in a scratch folder, and then renamed into place, so
    that none is ever absent or partly written. Making that all or nothing is the caller's job.
    """

    def __init__(self, checkout: Checkout, before: Files, after: Files) -> None:
        self.checkout, self.vault = checkout, checkout.vault
        self.stamps: dict[str, tuple[int, ...]] = {}
        self.merge = Merge(self.vault, before, after, self.read(differing(before, after)))

    def stamp(self, path: str) -> tuple[int, ...]:
        return file_stamp(self.checkout.full(path)) if self.checkout.holds(path) else ()

    def read(self, paths: Sequence[str]) -> Files:
        """Stamps come first, so that an edit saved from now on is noticed."""
        self.stamps.update({path: self.stamp(path) for path in paths})
        return self.checkout.on_disk(paths)

    def follow_renames(self, since: str, older: Iterable[str]) -> None:
        """Files that the user had `since` that commit, or among `older`, are no one's new name."""
        merge = self.merge
        paths = list(merge.ours)
        merge.renamed = self.vault.renames(merge.before, merge.after)
        missing = {p: merge.before[p] for p in paths if merge.before[p] and not merge.ours[p]}
        missing = {path: version for path, version in missing.items() if path not in merge.renamed}
        merge.moved = self.checkout.moved(missing, since, [*paths, *older])
        merge.ours.update(self.read(list(merge.moved.values())))

    def work_out(self, markers: bool) -> None:
        merge = self.merge
        both = [p for p in merge.after if merge.ours.get(p, "") not in ("", merge.before[p])]
        if both:
            asked = b"".join(os.fsencode(path) + b"\0" for path in both)
            words = self.checkout("check-attr", "-z", "--stdin", "merge", data=asked).split("\0")
            drivers = zip(words[::3], words[2::3], strict=False)
            merge.unions = {path for path, driver in drivers if driver == "union"}
        merge.work_out(markers)
        merge.avoid(self.in_the_way)
        for path, version in merge.writes.items():
            if not version and not self.stamps[path]:  # outside a sparse checkout, so only git can
                merge.refuse({path})

    def in_the_way(self, path: str) -> list[str]:
        return [*filter(self.checkout.holds, folders_above(path)), *self.checkout.files_in(path)]

    def carry_out(self, scratch: str, permissions: Mapping[str, int]) -> None:
        """`permissions` are for files that the user does not have."""
        checkout, writes = self.checkout, self.merge.writes
        if not writes:
            return
        new = self.prepare(scratch, permissions)
        deleted = {path for path, version in writes.items() if not version}
        # A renamed file's old name goes last, unless the new one needs its place.
        names = {path.lower() for path in new}
        early = {other for path in new for other in self.in_the_way(path)}
        early |= {path for path in deleted if path.lower() in names}
        for path in [*sorted(deleted & early), *new, *sorted(deleted - early)]:
            if self.stamp(path) != self.stamps[path]:
                raise Error(f"{path} changed just now; try again.")
            if path in new:
                move_file(new[path], checkout.full(path))
            else:
                checkout.clear([path])
        folders = {checkout.full(f) for path in writes for f in ["", *folders_above(path)]}
        flush_paths(filter(os.path.isdir, folders))

    def prepare(self, scratch: str, permissions: Mapping[str, int]) -> dict[str, str]:
        """Write the new files, with the owner and permissions of the old. Returns where each is."""
        writes = {path: version for path, version in self.merge.writes.items() if version}
        append_file(os.path.join(make_folder(scratch), ".gitignore"), b"*\n")
        self.vault.export(writes, os.path.join(scratch, "new"))
        places = {path: os.path.join(scratch, "new", path) for path in sorted(writes)}
        plain = [path for path in places if mode_of(writes[path]) != SYMLINK]
        sources = {landing.target: landing.source for landing in self.merge.landings}
        own = self.checkout.permissions(sources.values())
        for path in plain:
            if sources[path] in own:
                copy_owner(self.checkout.full(sources[path]), places[path])
            if mode := own.get(sources[path]) or permissions.get(path):
                runs = mode_of(writes[path]) == EXECUTABLE
                if runs != bool(mode & 0o100):
                    mode = mode | (mode & 0o444) >> 2 if runs else mode & 0o666
                if mode != os.stat(places[path]).st_mode & 0o777:  # some disks refuse any chmod
                    os.chmod(places[path], mode)
        flush_paths(places[path] for path in plain)
        return places


def move_file(source: str, target: str) -> None:
    if not os.path.islink(target):
        for folder, _, _ in os.walk(target, topdown=False):  # empty, or there was a conflict
            os.rmdir(folder)
    os.makedirs(os.path.dirname(target), exist_ok=True)
    rename(source, target)


# === 13. Worktrees ===============================================================================
# A worktree is a private checkout that a chain of runs shares. Three things happen to it.
#
# Measuring (`measure`) finds the run's work. It compares three versions of each file that may have
# changed: as committed, as the user had it, and as the agent has it. All else is worked out from
# that. Once taken, a measurement refers only to the vault, so `discard` just keeps the last one.
#
# Applying (`apply_work`) merges what is pending, which is the work less the earlier applies that
# still stand. It is safe for these reasons, in the order in which they act:
#
#   1. `find_pending` does not count it as work when the agent threw away edits that the user had
#      not committed. Only `force` removes those.
#   2. The whole merge is worked out in the vault first. A conflict stops it, but for `markers`.
#   3. `commit_swap` flushes the user's old versions, puts off fatal signals, and then flushes a
#      journal that names those versions.
#   4. `Swap` renames finished files into place, and stops at one that the user has just saved.
#   5. The state is saved with the journal's id in it. That one write decides: whoever next takes
#      the lock (`holding`) and finds a journal that the state does not name puts the files back.
#
# Undoing (`undo_apply`) is an apply in reverse, from the user's own versions that the apply noted.


class Work(Record):
    """A measurement. The three sets of files have the same paths."""

    fork = ""  # the user's newest commit that the agent has: the first, or one that it merged in
    tip = ""  # the agent's HEAD
    reset_at = 0  # when the agent last did something in git that can drop edits; see last_reset
    committed: Files = {}  # in `fork`
    start: Files = {}  # the same, with the user's uncommitted work
    files: Files = {}  # the agent's
    permissions: dict[str, int] = {}  # of the files that it added
    excluded: list[str] = []  # links at ignored paths, and what only our commands wrote
    untracked: list[str] = []  # committed files that it has had git forget and ignore
    left_out: list[str] = []  # what cannot be saved
    branch = ""  # the one that it was on when it was discarded


class Applied(Record):
    """One apply."""

    # By the agent's paths, to tell what is still pending:
    start: Files = {}  # as in the work at that time
    before: Files = {}  # the change that was applied is from here...
    after: Files = {}  # ...to here
    reached: Files = {}  # `after` with the dropped work that was kept: where the next apply begins
    places: dict[str, str] = {}  # the user's path for each, which differs if the user renamed it
    reset_at = 0  # as in the work
    # By the user's paths, for undo:
    was: Files = {}
    wrote: Files = {}
    permissions: dict[str, int] = {}  # of the files in `was`


class WorktreeState(Record):
    """All that we remember of a worktree, apart from its files: state.json in its vault."""

    head = ""  # the commit that it began at, unless the repository had none
    branch = ""  # the user's at that time
    git_dir = ""  # noted at once, since an agent could point .git at settings that run a command
    committed: Files = {}  # the files that the user had changed, as in `head`...
    start: Files = {}  # ...and as the user had them
    included: list[str] = []  # ignored files, and names that git forbids, that were copied in
    watched: list[str] = []  # the work of an earlier checkout, of which the index knows nothing
    reset_at = 0  # in an earlier checkout
    prepared = False  # its setup has succeeded in this checkout
    in_command = False  # setup or verify is at work, on files that were as in `before_command`
    before_command: Json = {}  # a Work
    by_products: list[dict[str, list[str]]] = []  # for each command; see `close_command`
    written_at: dict[str, int] = {}  # the times of those files, as the last command left them
    written_since = 0  # and the work's `reset_at` then
    own_commits: list[str] = []  # the agent's, in earlier checkouts
    applies: list[Json] = []  # each is an Applied; oldest first
    swap = ""  # the id of the last journal that was carried through
    branched: Json = {}  # the seal of the work that was last put on a branch


class Journal(Record):
    """Written before a swap begins: each file as it `was`, and as the swap `wrote` it."""

    id = ""
    worktree: Json = {}
    was: Files = {}
    wrote: Files = {}
    permissions: dict[str, int] = {}


class Tally(Record):
    """What is left to apply, kept so that a list of runs need not ask git about each worktree."""

    files = 0  # that are pending
    state = ""  # waiting, applied or branched; nothing if there is no work
    places: list[str] = []  # the user's files that were applied to
    seal: Json = {}  # of the times and sizes of all that it was worked out from


class Pending:
    """What is left to apply: the change from `before` to `after`.

    `base` is what the user has of each file. It differs from `before` where the agent dropped work
    of the user's, and those paths are `kept`.
    """

    def __init__(self, work: Work, base: Files, before: Files) -> None:
        self.work, self.base, self.before, self.after = work, base, before, work.files
        self.kept = differing(base, before)


def refuse_conflicts(merge: Merge, outcome: str, remedy: str) -> None:
    if merge.conflicts:
        names = shorten(", ".join(merge.conflicts), 2000)
        raise Error(f"{outcome}: {names} would conflict; {remedy}.")


class Worktree:
    """Where a worktree's parts are, and its state. `record` is what each of its runs stores."""

    def __init__(self, record: Json) -> None:
        self.record, self.id, self.root = record, pick(record, str, "id"), pick(record, str, "root")
        self.home = state_path("worktrees", file_key(f"w-{self.id}"))
        self.path = os.path.join(self.home, os.path.basename(self.root) or "root")
        self.vault = Vault(state_path("worktrees", file_key(f"s-{self.id}")))
        repository = pick(record, str, "repository")
        self.git = Git(repository, GIT_DIR=repository)
        self.journal_path = state_path("worktrees", file_key(f"{self.root}.journal"))

    @classmethod
    def of(cls, run: Run) -> Worktree | None:
        return cls(run.record.worktree) if run.record.worktree else None

    @property
    def exists(self) -> bool:
        """Whether it is checked out. One that is half made or half deleted is not."""
        return os.path.isdir(self.path) and not os.path.exists(self.vault.path("partial"))

    @property
    def has_work(self) -> bool:
        return self.exists or os.path.exists(self.vault.path("work.json"))

    @property
    def is_rebasing(self) -> bool:
        git_dir = pick(parse_object(read_bytes(self.vault.path("state.json"))), str, "git_dir")
        inside = list_folder(git_dir) if git_dir and self.exists else []
        return "rebase-merge" in inside or "rebase-apply" in inside

    def stored(self, name: str) -> Json:
        data = read_bytes(path := self.vault.path(name))
        if not (found := parse_object(data)) and data != b"{}":
            remedy = f"copy the work from {self.path}" if self.exists else "run the task again"
            raise Error(f"{path} is missing or damaged; {remedy}.")
        return found

    @cached_property
    def state(self) -> WorktreeState:
        return WorktreeState(self.stored("state.json"))

    @property
    def applies(self) -> list[Applied]:
        return [Applied(stored) for stored in self.state.applies]

    def save(self) -> None:
        replace_durably(self.vault.path("state.json"), self.state.encode())

    def note_run(self, run: Run) -> None:
        append_file(
            os.path.join(make_folder(self.vault.folder), "runs"), f"\n{run.address}".encode()
        )
        remove_file(self.vault.path("unused"))

    def runs(self) -> list[Run]:
        return oldest_first(map(Run.at, read_bytes(self.vault.path("runs")).decode().split()))

    def is_awaited(self) -> bool:
        """Whether a run that is going or waiting has it, or is going to make it."""
        return any(run.record.worktree.get("id") == self.id for run in ticket_holders())

    def occupant(self) -> Run | None:
        """A run that is going or waiting here: one of the chain, or one nested in those."""
        here = os.path.realpath(self.path)
        inside = (run for run in ticket_holders() if is_within(os.path.realpath(run.cwd), here))
        return next((run for run in inside if not settle(run)), None)

    def refuse_if_open(self) -> None:
        if is_locked(self.vault.path("opened")):
            raise Error(f"{self.path} is open in an agent's own interface; close that first.")

    def users_files(self) -> Checkout:
        if not os.path.isdir(self.root):
            raise Error(
                f"{self.root} is gone; put it back, or take the work as a patch, with diff."
            )
        return Checkout(self.root, self.vault)

    def agents_files(self) -> Checkout:
        # In a fresh clone, git gives the same folder to the next worktree that is made.
        owner = os.fsdecode(read_bytes(os.path.join(git_dir := self.state.git_dir, "gitdir")))
        if os.path.basename(self.home) not in owner:
            raise Error(f"{git_dir} is gone; put it back, or copy the work from {self.path}.")
        return Checkout(self.path, self.vault, GIT_DIR=git_dir, GIT_WORK_TREE=self.path)


# --- Measuring ---


def measure(worktree: Worktree) -> Work:
    """The run's work as it is now or, if the checkout is gone, as it was saved."""
    if not worktree.exists:
        return Work(worktree.stored("work.json"))
    work, state = measure_checkout(worktree), worktree.state
    if state.in_command and worktree.occupant():  # if its run was lost, we cannot tell: all is work
        return without_by_products(worktree, work, work.start | Work(state.before_command).files)
    if not state.in_command:
        state.by_products = by_products(worktree, work)
    return without_by_products(worktree, work, work.files)


def without_by_products(worktree: Worktree, work: Work, files: Files) -> Work:
    """Take each command's change back out of `files`, newest first, where that merges cleanly."""
    vault, files, rest = worktree.vault, dict(files), Work(work.dump())
    for written in reversed(worktree.state.by_products):
        for path, (start, *versions) in written.items():
            # The agent may since have merged in commits of the user's that make the same change.
            before, after = (carried_over(vault, start, v, work.start[path]) for v in versions)
            merged, clean = merge_file(vault, after, files[path], before)
            files[path] = merged if clean else files[path]
    undone = [path for path in differing(work.files, files) if files[path] == work.start[path]]
    rest.files, rest.excluded = files, [*work.excluded, *undone]
    return rest


def by_products(worktree: Worktree, work: Work) -> list[dict[str, list[str]]]:
    """What commands wrote, less the files that an agent has since written with the same bytes."""
    state = worktree.state
    if work.reset_at != state.written_since:  # a stash or a rebase writes every file again
        return state.by_products
    left = {path: after for written in state.by_products for path, (*_, after) in written.items()}
    times = written_times(worktree, left)
    own = {p for p in left if work.files[p] == left[p] and times[p] != state.written_at.get(p)}
    return [{p: written[p] for p in written.keys() - own} for written in state.by_products]


def written_times(worktree: Worktree, paths: Iterable[str]) -> dict[str, int]:
    return {path: next(iter(file_stamp(os.path.join(worktree.path, path))), 0) for path in paths}


def open_command(worktree: Worktree) -> None:
    """What setup and verify write is not the run's work, so we look before and after each."""
    state, work = worktree.state, measure_checkout(worktree)
    state.by_products = by_products(worktree, work)
    work.excluded = without_by_products(worktree, work, work.files).excluded
    state.in_command, state.before_command = True, work.dump()
    worktree.vault.flush()
    worktree.save()


def close_command(worktree: Worktree, alone: bool) -> None:
    """Note three versions of each file that it wrote: the work's start, before it, and after it.

    Unless it was `alone`, with no nested run going, we cannot tell who wrote what, and all is work.
    """
    if (state := worktree.state).in_command:
        work, earlier = measure_checkout(worktree), Work(state.before_command)
        start, before = work.start | earlier.start, work.start | earlier.files
        written = {p: [start[p], before[p], work.files[p]] for p in differing(before, work.files)}
        state.by_products += [written] if written and alone else []
        state.written_at = written_times(worktree, itertools.chain(*state.by_products))
        state.written_since = work.reset_at
        state.in_command, state.before_command = False, {}
        worktree.vault.flush()
        worktree.save()


def put_back_work(worktree: Worktree) -> None:
    """A setup that runs again, as after a discard, must not write over what an agent has done."""
    earlier, checkout, wanted = Work(worktree.state.before_command), worktree.agents_files(), {}
    worked_on = set(differing(earlier.start, earlier.files)).difference(earlier.excluded)
    for path, now in checkout.on_disk(worked_on).items():
        both, clean = merge_file(worktree.vault, earlier.start[path], now, earlier.files[path])
        if (version := both if clean else earlier.files[path]) != now:
            wanted[path] = version
    if wanted:
        write_work(worktree, wanted, earlier.permissions)


def write_work(worktree: Worktree, files: Files, permissions: dict[str, int]) -> None:
    checkout = worktree.agents_files()
    checkout.clear(files)
    worktree.vault.export(files, worktree.path)
    for path in filter(files.get, permissions):
        os.chmod(checkout.full(path), permissions[path])


def measure_checkout(worktree: Worktree) -> Work:
    """Read the three versions of every path that may differ, by-products and all.

    Those paths are the ones that git sees as changed since the fork, and the ones that we have had
    to do with before, since an agent can hide a change from git by committing or ignoring it.
    """
    state, checkout, work = worktree.state, worktree.agents_files(), Work()
    work.tip = checkout.commit()
    work.fork = fork_point(worktree, checkout, work.tip)
    paths = checkout.changed_since(work.fork, work.tip) | {*state.start, *state.watched}
    paths = paths.union(Work(state.before_command).files, *state.by_products)
    paths = paths.union(*(applied.after for applied in worktree.applies)) - set(state.included)
    files = checkout.on_disk(paths)
    work.committed = checkout.as_committed(work.fork, paths)
    first = first_commits_files(worktree, checkout, work)
    work.start = {path: first.get(path, version) for path, version in work.committed.items()}
    for path, version in state.start.items():
        work.start[path] = carried_over(
            worktree.vault, state.committed[path], version, work.start[path]
        )
    links = [p for p in differing(work.start, files) if mode_of(files[p]) == SYMLINK]
    work.excluded = sorted(checkout.ignored_links([p for p in links if not work.start[p]]))
    work.files = files | dict.fromkeys(work.excluded, "")
    restore_line_endings(checkout, work)
    work.permissions = checkout.permissions(path for path in paths if not work.start[path])
    moved_submodules = paths & checkout.submodules.keys()
    work.left_out = sorted((checkout.left_out | moved_submodules) - set(state.included))
    work.untracked = checkout.now_ignored([p for p in paths if work.committed[p] and files[p]])
    work.reset_at = last_reset(state)
    return work


def last_reset(state: WorktreeState) -> int:
    """Git writes ORIG_HEAD at each reset, stash, merge and rebase, even if HEAD does not move."""
    try:
        return os.stat(os.path.join(state.git_dir, "ORIG_HEAD")).st_mtime_ns
    except FileNotFoundError:
        return state.reset_at


def fork_point(worktree: Worktree, checkout: Checkout, tip: str) -> str:
    """Commits that the agent merged in from the user's branch are not its work."""
    head, git = worktree.state.head, worktree.git
    if tip in (head, ""):
        return head
    theirs = [Git(worktree.root).commit(), git.commit(worktree.state.branch)]
    if theirs[0] != theirs[1]:  # the user may only be trying out the agent's own commits
        moves = checkout.answer("reflog", "--format=%H %gs")
        own = re.findall(r"(?m)^(\w+) (?:commit|cherry-pick|revert|.*\(pick\)|.*Merge made)", moves)
        if git.answer("merge-base", tip, theirs[0]) in (*own, *worktree.state.own_commits):
            del theirs[0]
    shared = git.answer("merge-base", tip, *filter(None, theirs))
    return head if not shared or git.is_ancestor(shared, head) else shared


def first_commits_files(worktree: Worktree, checkout: Checkout, work: Work) -> Files:
    """If the agent merged a branch that lacks the commit where it began, what that commit adds."""
    head, git = worktree.state.head, worktree.git
    if head in ("", work.fork) or not git.is_ancestor(head, work.tip):
        return {}
    common = git.answer("merge-base", head, work.fork)
    paths = git.paths_between(common, head)
    old, edited, new = (checkout.as_committed(name, paths) for name in (common, head, work.fork))
    return {p: carried_over(worktree.vault, old[p], edited[p], new[p]) for p in paths}


def restore_line_endings(checkout: Checkout, work: Work) -> None:
    """An agent's tool may change a file's line endings. Where git would not see that, nor do we."""
    vault = checkout.vault
    for path in differing(work.start, work.files):
        old, new = work.start[path], work.files[path]
        if not old or mode_of(new) in ("", SYMLINK) or file_size(checkout.full(path)) > MB:
            continue
        ending, text = line_ending(vault.read(old)), vault.read(new)
        if ending and (restored := with_ending(text, ending)) != text:
            as_git_sees = ("hash-object", "--stdin", f"--path={path}")
            if checkout(*as_git_sees, data=text) == checkout(*as_git_sees, data=restored):
                work.files[path] = vault.put(mode_of(new), restored)


def standing(worktree: Worktree, work: Work) -> dict[str, Applied]:
    """For each file, the newest apply that the user has not taken back."""
    applies = worktree.applies
    if not os.path.isdir(worktree.root):
        return {path: applied for applied in applies for path in applied.after}
    places = {applied.places.get(path, path) for applied in applies for path in applied.after}
    ours = worktree.users_files().on_disk(places)

    def stands(applied: Applied, path: str) -> bool:
        place = applied.places.get(path, path)
        before, after = applied.before[path], applied.after[path]
        if ours[place] == applied.wrote.get(place):
            return True
        older = [one.was.get(place) for one in applies[: applies.index(applied) + 1]]
        if ours[place] in (*older, work.committed.get(path)):  # it has been put back
            return False
        if not after:
            return not ours[place]
        return surviving(worktree.vault, before, after, ours[place]) != before

    return {path: one for one in applies for path in one.after if stands(one, path)}


def find_pending(
    worktree: Worktree, work: Work, force: bool = False, whole: bool = False
) -> Pending:
    """With `force`, dropped work counts as removed. With `whole`, nothing counts as applied."""
    vault, base, users_own = worktree.vault, dict(work.start), worktree.state.start
    guarded = set(users_own)
    for path, applied in ({} if whole else standing(worktree, work)).items():
        if path in base:
            base[path] = carried_over(vault, applied.start[path], applied.reached[path], base[path])
            # Without a reset, an agent that takes its own change back means to.
            if applied.reset_at != work.reset_at:
                guarded.add(path)
    changed = {path for path in guarded if base[path] != work.committed[path]}
    guarded = {path for path in changed if base[path] != work.files[path]}
    # `git restore` leaves no trace but a file that is as committed again.
    restored = any(work.files[p] == work.committed[p] != "" for p in guarded if p in users_own)
    # A reset that left one of the user's edits to a committed file in place threw none away.
    spared = any(map(work.committed.get, changed - guarded))
    was_reset = (work.reset_at > 0 or restored) and not spared
    if force or not guarded:
        return Pending(work, base, base)
    # A file that has its committed name again was not renamed by the agent.
    renamed = {
        old: new for old, new in vault.renames(base, work.files).items() if not work.committed[new]
    }
    before = dict(base)
    for path in guarded:
        now = work.files[renamed.get(path, path)]
        before[path] = surviving(vault, work.committed[path], base[path], now, was_reset)
    return Pending(work, base, before)


def seal_of(files: Files) -> Json:
    return sealed({}, compact(sorted(files.items())))


def tally_seal(worktree: Worktree, places: list[str]) -> Json:
    paths = [worktree.vault.path(name) for name in ("state.json", "work.json", "runs")]
    paths += [os.path.join(worktree.root, place) for place in places]
    return sealed({}, compact(list(map(file_stamp, paths))))


def note_tally(
    worktree: Worktree, pending: Pending, changes: list[Json], busy: bool = False
) -> Tally:
    """While the worktree is `busy`, a tally would soon be wrong, and is not kept."""
    tally, applies = Tally(), worktree.applies
    if worktree.state.branched == seal_of(pending.after):
        tally.state = "branched"
    elif changes:
        tally.state, tally.files = "waiting", len(changes)
    elif applies and differing(pending.work.start, pending.after):
        tally.state = "applied"
    tally.places = sorted({place for applied in applies for place in applied.wrote})
    tally.seal = tally_seal(worktree, tally.places)
    with suppress(OSError):
        replace_file(worktree.vault.path("tally.json"), b"" if busy else tally.encode())
    return tally


def record_changes(run: Run) -> None:
    """Measure what an ended run's worktree holds, once, so that its result never changes."""
    if not (worktree := Worktree.of(run)):
        return
    try:
        if not run.has("child-pid"):
            raise Error("The run ended before it began, so its worktree was not measured.")
        work = measure(worktree)
        # Saved in case someone deletes the checkout by hand.
        replace_file(worktree.vault.path("work.json"), work.encode())
        pending = find_pending(worktree, work)
        changes = worktree.vault.changes(pending.before, pending.after)
        note_tally(worktree, pending, changes)
        found: Json = {"changes": changes, "kept": pending.kept[:20]}
        found |= {"left_out": work.left_out[:20], "not_work": work.excluded[:20]}
    except (Error, OSError) as error:
        found = {"changes_error": explain(error)}
    with suppress(OSError):
        replace_file(run.path("changes.json"), compact(found))


# --- Applying and undoing ---


def plan_swap(worktree: Worktree, before: Files, after: Files, markers: bool = False) -> Swap:
    """Work out a merge into the user's files, without changing any."""
    swap = Swap(worktree.users_files(), before, after)
    older = (path for path in worktree.state.start if after.get(path))  # and not dropped
    swap.follow_renames(worktree.state.head, older)
    swap.work_out(markers)
    return swap


def apply_work(worktree: Worktree, pending: Pending, markers: bool) -> Merge:
    """Merge what is pending into the user's files, or change nothing and raise."""
    swap = plan_swap(worktree, pending.before, pending.after, markers)
    merge, applied = swap.merge, Applied()
    if not markers:
        ways = "apply with markers to settle that by hand, or commit your work, have a follow-up "
        ways += "merge or rebase on your branch, and apply again"
        refuse_conflicts(merge, "Nothing was applied", ways)
    for landing in merge.landings:
        applied.wrote.update(landing.writes)
        applied.places[landing.path] = landing.target
        for path in {landing.origin, landing.path}:
            before, after = pending.before[path], pending.after[path]
            applied.start[path] = pending.work.start[path]
            applied.before[path], applied.after[path] = before, after
            applied.reached[path] = carried_over(worktree.vault, before, pending.base[path], after)
    applied.was = {path: merge.ours[path] for path in applied.wrote}
    applied.permissions = swap.checkout.permissions(merge.writes)
    applied.reset_at = pending.work.reset_at
    if merge.landings:
        worktree.state.applies.append(applied.dump())
        commit_swap(worktree, swap, pending.work.permissions, "Nothing was applied")
    return merge


def undo_apply(worktree: Worktree, markers: bool) -> Merge:
    """Take back the last apply that changed a file. Edits made since then stay."""
    applies = worktree.applies
    while applies and applies[-1].was == applies[-1].wrote:
        applies.pop()
    if not applies:
        raise Error("There is no apply of this worktree to undo; see what is pending with diff.")
    last = applies.pop()
    swap = plan_swap(worktree, last.wrote, last.was, markers)
    if not markers:
        remedy = "undo with markers to settle that by hand"
        refuse_conflicts(swap.merge, "Nothing was undone", remedy)
    if swap.merge.writes or swap.merge.conflicts:  # otherwise it may only be stashed, and come back
        worktree.state.applies = [applied.dump() for applied in applies]
        commit_swap(worktree, swap, last.permissions, "Nothing was undone")
    return swap.merge


def commit_swap(worktree: Worktree, swap: Swap, permissions: dict[str, int], outcome: str) -> None:
    """Change the user's files and save the worktree's state: both, or neither."""
    journal = Journal()
    journal.id, journal.worktree, journal.wrote = new_id(), worktree.record, swap.merge.writes
    journal.was = {path: swap.merge.ours[path] for path in journal.wrote}
    journal.permissions = swap.checkout.permissions(journal.was)
    worktree.state.swap = journal.id
    worktree.vault.flush()
    with uninterrupted():
        try:
            replace_durably(worktree.journal_path, journal.encode())
            swap.carry_out(scratch_folder(worktree), permissions)
            worktree.save()
        except (Error, OSError) as error:
            raise Error(f"{outcome}: {explain(error)}") from None
        finally:
            close_journal(worktree.journal_path)


def scratch_folder(worktree: Worktree) -> str:
    """It is in the user's checkout, since a rename cannot cross from one disk to another."""
    return os.path.join(worktree.root, f".ai-cli-apply-{spell(worktree.id)}")


def close_journal(path: str) -> int:
    """Put back the files of a swap that was cut short, around later edits. Says how many."""
    journal = Journal(parse_object(read_bytes(path)))
    worktree = Worktree(journal.worktree)
    if not journal.id or not os.path.isdir(worktree.root):
        return 0
    scratch, put_back = scratch_folder(worktree), 0
    try:
        with uninterrupted():
            remove_folder(scratch)
            if os.path.isdir(worktree.vault.folder) and worktree.state.swap != journal.id:
                swap = Swap(worktree.users_files(), journal.wrote, journal.was)
                swap.work_out(markers=False)
                swap.carry_out(scratch, journal.permissions)
                put_back = len(swap.merge.writes)
                keep_old_versions(worktree, journal, swap.merge.conflicts)
                remove_folder(scratch)
            flush_paths([worktree.root])
            os.unlink(path)
            flush_paths([os.path.dirname(path)])
    except (Error, OSError) as error:
        raise Error(
            f"An apply in {worktree.root} was cut short, and the next command will try again to "
            f"put the files back: {explain(error)}"
        ) from None
    return put_back


def keep_old_versions(worktree: Worktree, journal: Journal, paths: list[str]) -> None:
    """For the files that cannot be put back, because the user has edited the same lines since."""
    if paths:
        folder = state_path("recovered", journal.id)
        worktree.vault.export({path: journal.was[path] for path in paths}, folder)
        log(
            f"An apply was cut short, and {shorten(', '.join(paths), 1000)} may have part of it, "
            f"having been edited since; compare with the older text in {folder}."
        )


@contextmanager
def holding(worktree: Worktree) -> Iterator[Worktree]:
    """Lock all the worktrees of a checkout, and first mend what was left unfinished there."""
    make_folder(state_path("worktrees"))
    with locked(state_path("worktrees", file_key(f"{worktree.root}.lock"))):
        if put_back := close_journal(worktree.journal_path):
            log(f"An apply had been cut short, so {counted(put_back, 'file')} went back.")
        if "start" in worktree.record and os.path.isdir(worktree.home):
            migrate_worktree(worktree)
        yield worktree


def find_tally(worktree: Worktree) -> Tally:
    """It is worked out again after an apply or an undo, or if the user changed what was applied."""
    tally = Tally(parse_object(read_bytes(worktree.vault.path("tally.json"))))
    is_open = worktree.exists and os.path.exists(worktree.vault.path("opened"))  # to hand edits
    if (tally.seal == tally_seal(worktree, tally.places) and not is_open) or not worktree.has_work:
        return tally
    with holding(worktree):
        busy, pending = bool(worktree.occupant()), find_pending(worktree, measure(worktree))
        changes = worktree.vault.changes(pending.before, pending.after)
        return note_tally(worktree, pending, changes, busy)


# --- Landing on a branch ---


def make_branch(worktree: Worktree, name: str, message: str) -> Pending:
    """Put the whole of the run's work on a new branch of the user's."""
    git, ref = worktree.git, f"refs/heads/{name}"
    if name.startswith("-") or name == "HEAD" or git.attempt("check-ref-format", ref)[0]:
        raise UsageError(f"{quote(name)} cannot name a branch; write it like fix/retries.")
    if git.commit(ref):
        raise Error(f"The branch {name} exists already; give a new name.")
    work = measure(worktree)
    pending = find_pending(worktree, work, whole=True)
    bring_back_commits(worktree)
    if work.fork and not git.commit(work.fork):
        raise Error(f"The commit {work.fork[:12]} that the work rests on is gone; apply to files.")
    if not worktree.state.start and git.commit(work.tip) and not commits_leak(worktree, work):
        parent, files = work.tip, work.files
    else:
        parent, files = work.fork, without_users_work(worktree, pending)
    files = files | dict.fromkeys(work.untracked, "")
    if not (commit := commit_files(worktree, parent, files, message)) or commit == work.fork:
        raise Error("The run has changed nothing, so there is no branch to make; discard it.")
    git("update-ref", "-m", "ai-cli apply", ref, commit, "")
    worktree.state.branched = seal_of(work.files)
    with suppress(OSError):  # the branch is made, and this only tells `ps` so
        worktree.save()
    return pending


def commits_leak(worktree: Worktree, work: Work) -> bool:
    """Whether any of the agent's commits holds a file that is not its work."""
    if not (private := {*worktree.state.included, *work.excluded}):
        return False
    options = ("--format=", "--name-only", "--no-renames", "-m", "--root")
    commits = [work.tip, *option("--not", work.fork), "--"]
    return not private.isdisjoint(worktree.git.fields("log", *options, *commits))


def without_users_work(worktree: Worktree, pending: Pending) -> Files:
    """The files as they would be had the agent begun from the commit alone."""
    merge = Merge(worktree.vault, pending.before, pending.after, dict(pending.work.committed))
    merge.renamed = worktree.vault.renames(pending.before, pending.after)
    deleted = [path for path, version in pending.after.items() if not version]
    merge.before = pending.before | {
        path: merge.ours[path]
        for path in deleted
        if pending.before[path] and path not in merge.renamed
    }
    merge.work_out(markers=False)
    remedy = "it builds on your uncommitted work, so apply it to your files and commit there"
    refuse_conflicts(merge, "No branch was made", remedy)
    return merge.writes


def commit_files(worktree: Worktree, parent: str, files: Files, message: str) -> str:
    """A commit in the user's repository, through its filters; or `parent`, if nothing differs."""
    with worktree.vault.scratch() as (folder, index):
        git = worktree.git.within(folder, index)
        git("read-tree", parent or "--empty")
        worktree.vault.export(files, folder)
        git.feed(
            "update-index", "--force-remove", "--stdin", lines=[p for p in files if not files[p]]
        )
        git.feed("update-index", "--add", "--replace", "--stdin", lines=filter(files.get, files))
        tree = git("write-tree")
    git = Git(worktree.git.folder, GIT_DIR=worktree.git.folder)
    if not files or tree == git.answer("rev-parse", f"{parent}^{{tree}}"):
        return parent
    if not git.answer("var", "GIT_COMMITTER_IDENT"):
        git.settings = [*git.settings, "user.name=ai-cli", "user.email=ai-cli@localhost"]
    return git("commit-tree", *option("-p", parent), tree, data=message.encode(errors="replace"))


# --- Making, discarding and restoring ---


def plan_worktree(folder: str, base: str) -> Worktree:
    """Check that a folder can have a worktree, and name one. Nothing is made yet."""
    git = Git(folder)
    if not (root := git.root()):
        raise Error(f"{folder} is not in a git repository; run `git init` or omit worktree.")
    if version_numbers(git("version"))[:2] < OLDEST_GIT:
        raise Error(f"Worktrees need git 2.34 or later, and this is {git('version')}; upgrade it.")
    if not os.path.samefile(folder, root) and git.attempt("check-ignore", "-q", "./")[0] == 0:
        raise Error(f"Git ignores {folder}, so no change could be applied; omit worktree.")
    if base and not git.commit(base):
        raise Error(f"{quote(base)} is not a commit in {root}; give a branch, a tag or a hash.")
    repository = git("rev-parse", "--path-format=absolute", "--git-common-dir")
    start = present(base=base and git.commit(base))
    return Worktree({"id": new_id(), "root": root, "repository": repository, **start})


@contextmanager
def checked_out(worktree: Worktree) -> Iterator[None]:
    """Make or restore the checkout, and hold it. A new one goes again if no run comes of it."""
    with locked(os.path.join(make_folder(worktree.vault.folder), "lock")):
        new = not worktree.has_work
        try:
            if new:
                create_checkout(worktree)
            with holding(worktree):
                if not worktree.exists:
                    restore_checkout(worktree)
                yield
        except (Error, OSError):
            if new and not worktree.runs():
                delete_worktree(worktree)
            raise


def create_checkout(worktree: Worktree) -> None:
    """A new worktree: the commit's files, then the user's uncommitted work, then ignored files."""
    git, base = Git(worktree.root), pick(worktree.record, str, "base")
    if os.path.exists(worktree.home):  # from an attempt that was cut short
        remove_checkout(worktree)
    worktree.vault.create()
    if not worktree.runs():
        append_file(worktree.vault.path("unused"), compact(worktree.record))
    worktree.state = state = WorktreeState()
    state.head, state.branch = base or git.commit(), git.answer("symbolic-ref", "HEAD")
    with holding(worktree):
        attach(worktree, state.head)
    fill(worktree, state.head)  # the slow part, which other worktrees need not wait for
    if not base:
        with holding(worktree):
            copy_uncommitted(worktree)
    finish_checkout(worktree)


def empty_submodules(worktree: Worktree) -> list[str]:
    if not os.path.exists(os.path.join(worktree.path, ".gitmodules")):
        return []
    checkout = worktree.agents_files()
    return [path for path in checkout.submodules if not list_folder(checkout.full(path))][:20]


def attach(worktree: Worktree, commit: str) -> None:
    """Have git add an empty work tree at a commit, or at none."""
    append_file(worktree.vault.path("partial"))
    make_folder(worktree.home)
    git = Git(worktree.root)
    if not commit:  # git insists on one, so it is lent one from a scratch folder
        git.env["GIT_OBJECT_DIRECTORY"] = make_folder(worktree.vault.path("lent"))
        git.settings = [*git.settings, "user.name=a", "user.email=a", "core.logAllRefUpdates=false"]
    lent = commit or git("commit-tree", git("mktree"))
    git("worktree", "add", "--no-checkout", "--detach", worktree.path, lent)
    if not commit:
        git("-C", worktree.path, "symbolic-ref", "HEAD", f"refs/heads/ai-cli/{worktree.id}")
    worktree.state.git_dir = git_dir_of(worktree.path)
    keys = os.path.join(git_dir_of(worktree.root), "git-crypt")
    if os.path.isdir(keys):  # git-crypt looks for them beside each work tree's own index
        os.symlink(keys, os.path.join(worktree.state.git_dir, "git-crypt"))


def fill(worktree: Worktree, commit: str) -> None:
    checkout = worktree.agents_files()
    checkout.settings = [*checkout.settings, "checkout.workers=0"]  # one for each core
    if commit:
        checkout("read-tree", "--reset", "-u", "HEAD")


def copy_in(worktree: Worktree, paths: Iterable[str]) -> None:
    import shutil

    for path in paths:
        source, target = os.path.join(worktree.root, path), os.path.join(worktree.path, path)
        os.makedirs(os.path.dirname(target), exist_ok=True)
        if os.path.isdir(target):  # a submodule's, which the user has replaced with a file
            os.rmdir(target)
        with suppress(FileNotFoundError):  # an editor's or a build's, and gone already
            shutil.copy2(source, target, follow_symlinks=False)


def copy_uncommitted(worktree: Worktree) -> None:
    """What the user has not committed stays so in the worktree, and out of the agent's branches."""
    state, users, agents = worktree.state, worktree.users_files(), worktree.agents_files()
    paths = users.changed_since(state.head, users.commit())
    agents.clear(paths)
    copy_in(worktree, filter(users.holds, paths))
    start, committed = agents.on_disk(paths), agents.as_committed(state.head, paths)
    state.included = sorted(agents.left_out)  # names that git forbids: not the agent's work either
    for path, version in users.submodules.items():
        if not os.path.lexists(agents.full(path)):  # added, and not yet committed
            os.makedirs(agents.full(path))
            agents.feed("update-index", "--index-info", lines=[f"{version}\t{path}"])
    for path in differing(committed, start):
        state.start[path], state.committed[path] = start[path], committed[path]


def ignored_to_copy(users: Checkout) -> set[str]:
    """The ignored files that .worktreeinclude matches, and hooks in an ignored folder (husky)."""
    patterns = []
    if os.path.isfile(listed := users.full(".worktreeinclude")):
        lines = map(str.strip, read_text(listed, "file", MB).split("\n"))
        patterns = [line for line in lines if line and not line.startswith("#")]
    plain = Git(users.folder)
    plain.settings = ()  # ours would hide the user's
    hooks = plain.answer("config", "--path", "core.hooksPath")
    if hooks and not os.path.isabs(hooks):
        patterns.append("/" + re.sub(r"[][*?\\]", r"\\\g<0>", os.path.normpath(hooks)))
    if not patterns:
        return set()
    found = users.fields("ls-files", "--others", "--ignored", *(f"--exclude={p}" for p in patterns))
    paths = users.unless_ours(found) - {entry[3:] for entry in users.status}
    repositories = {path for path in paths if path.endswith("/")}
    paths = paths.union(*(users.files_in(path[:-1]) for path in repositories))
    return {path for path in paths if users.holds(path) and ".git" not in path.split("/")}


def finish_checkout(worktree: Worktree) -> None:
    """Copy in the ignored files that are wanted, and only then mark the checkout as whole."""
    state, agents = worktree.state, worktree.agents_files()

    def is_free(path: str) -> bool:
        blocked = any(is_file(agents.full(folder)) for folder in folders_above(path))
        return not (blocked or path in taken or os.path.lexists(agents.full(path)))

    taken = {*state.start, *state.watched}
    included = sorted(filter(is_free, ignored_to_copy(worktree.users_files())))
    copy_in(worktree, included)
    state.included = sorted({*state.included, *included})
    if state.start:
        worktree.vault.flush()
    worktree.save()
    os.unlink(worktree.vault.path("partial"))


def discard_checkout(worktree: Worktree, work: Work | None) -> None:
    """Save the work and the agent's commits, and only then delete the checkout."""
    vault = worktree.vault
    if work and worktree.exists:
        if work.tip not in ("", work.fork):  # git would collect them once the checkout is gone
            revisions = (f"{work.tip}\n^{work.fork}\n" if work.fork else f"{work.tip}\n").encode()
            pack = worktree.git.raw("pack-objects", "--revs", "--stdout", data=revisions)
            replace_durably(vault.path("commits.pack"), pack)
            worktree.state.own_commits = worktree.git("rev-list", "--stdin", data=revisions).split()
            worktree.save()
        work.branch = worktree.agents_files().answer("symbolic-ref", "--short", "HEAD")
        vault.flush()
        replace_durably(vault.path("work.json"), work.encode())
    remove_checkout(worktree)


def remove_checkout(worktree: Worktree) -> None:
    replace_durably(os.path.join(make_folder(worktree.vault.folder), "partial"), b"")
    remove_folder(worktree.home)
    if os.path.exists(worktree.home):
        raise Error(f"Some files in {worktree.home} cannot be deleted; remove them, and try again.")
    worktree.git.attempt("worktree", "remove", "--force", "--force", worktree.path)
    worktree.git.attempt("update-ref", "-d", f"refs/heads/ai-cli/{worktree.id}")  # see `attach`


def delete_worktree(worktree: Worktree) -> None:
    if os.path.exists(worktree.home) or not os.path.exists(worktree.vault.path("partial")):
        remove_checkout(worktree)
    remove_folder(worktree.vault.folder)


def bring_back_commits(worktree: Worktree) -> None:
    """Give git the agent's commits again, in case it has collected them since the discard."""
    if not worktree.exists and (pack := read_bytes(worktree.vault.path("commits.pack"))):
        worktree.git.raw("unpack-objects", "-q", data=pack)


def restore_checkout(worktree: Worktree) -> None:
    """Check the saved work out again, at the same path, so that its sessions can go on."""
    work, state, git = measure(worktree), worktree.state, worktree.git
    remove_checkout(worktree)
    if work.fork and not git.commit(work.fork):  # history was rewritten, so it rests on today's
        state.head = work.tip = Git(worktree.root).commit()
        state.committed = worktree.users_files().as_committed(state.head, work.start)
        state.start = work.start
    else:
        bring_back_commits(worktree)
    attach(worktree, commit := git.commit(work.tip) or git.commit(work.fork))
    fill(worktree, commit)
    agents = worktree.agents_files()
    if work.branch and git.commit(f"refs/heads/{work.branch}") == work.tip:
        agents.attempt("switch", "-q", "--", work.branch)  # unless it is checked out elsewhere
    write_work(worktree, work.files, work.permissions)
    state.watched, state.reset_at = sorted(work.files), work.reset_at
    state.prepared, state.in_command, state.before_command, state.by_products = False, False, {}, []
    finish_checkout(worktree)


def remove_unused_worktrees() -> None:
    """Delete those that were being made when their maker died. No agent has seen them."""
    with store_lock():
        for name in list_folder(state_path("worktrees")):
            record = parse_object(read_bytes(state_path("worktrees", name, "unused")))
            if record and not is_locked(state_path("worktrees", name, "lock")):
                with suppress(Error):  # its git may still be writing
                    delete_worktree(Worktree(record))


def migrate_worktree(worktree: Worktree) -> None:
    """Format 1 kept two commits in the user's repository: the start, and the last apply."""
    ref = f"refs/ai-cli/{worktree.id}"
    if not (reached := worktree.git.commit(ref)):
        return
    if not os.path.exists(worktree.vault.path("state.json")):
        worktree.vault.create()
        worktree.state = state = WorktreeState(worktree.record)  # its head and git_dir
        agents, start, applied = worktree.agents_files(), worktree.record["start"], Applied()
        state.start = agents.as_committed(start, agents.paths_between(state.head, start))
        state.committed = agents.as_committed(state.head, state.start)
        applied.after = agents.as_committed(reached, agents.paths_between(start, reached))
        applied.before = applied.start = agents.as_committed(start, applied.after)
        applied.reached = applied.after
        applied.reset_at = last_reset(state)
        state.applies = [applied.dump()]
        for run in filter(None, map(Run.load, run_folders())):
            if run.record.worktree.get("id") == worktree.id:
                worktree.note_run(run)
        recover_format_1_apply(worktree)
        worktree.vault.flush()
        worktree.save()
    if not worktree.occupant():  # its supervisor would need the ref
        worktree.git("update-ref", "-d", ref)


def recover_format_1_apply(worktree: Worktree) -> None:
    """One that was killed had moved the user's files aside. Those not yet replaced come back."""
    import shutil

    if os.path.isdir(scratch := os.path.join(worktree.root, ".ai-cli-apply")):
        users = worktree.users_files()
        for old in list(users.files_in(".ai-cli-apply/old")):
            path = old.removeprefix(".ai-cli-apply/old/")
            is_blocked = any(map(users.holds, folders_above(path)))
            if not is_blocked and not os.path.lexists(users.full(path)):
                move_file(users.full(old), users.full(path))
        shutil.move(scratch, worktree.vault.path("cut-short"))


# === 14. Planning a run ==========================================================================
# From a caller's arguments to a job for a supervisor.

LONGEST_PROMPT = 16 * MB
DIGEST_CHARS = 24_000
REVIEW_DIFF_BYTES = 200_000
AFTER_CHARS = 100_000  # for all the answers together
CHECK_BYTES = 4000  # of a failed command's output
LAST = "last"  # in the shell, the newest run
HANDOFF_PROMPT = """\
You are taking over work from an earlier session, whose own history you cannot see. This is a \
digest of it, oldest first. The files are as that session left them unless it worked elsewhere.

{digest}

The new request follows.

{prompt}"""
REVIEW_PROMPT = """\
Review the work that another agent did on the task below. Change nothing. Read the files as you \
need, and report real problems first, each with its file and line.

<task>
{task}
</task>

<diff>
{diff}
</diff>

{prompt}"""
AFTER_PROMPT = """\
These are the answers of the runs that had to come before yours.

{answers}

The new request follows.

{prompt}"""
VERIFY_PROMPT = """\
The check `{command}` failed with exit code {code}. Its output ended like this:

<output>
{output}
</output>

Fix the cause, so that the check passes."""
MISMATCH_PROMPT = "Your answer was refused: {complaint}. Give the whole answer again."
SCHEMA_PROMPT = """

Your final answer must be one JSON value that meets this JSON Schema, and nothing else:
{schema}"""
WORKTREE_NOTE = """

Note: you are working in your own copy of {root}, which is at {path}. Read and change the files \
there, and none under {root}."""


def sources_of(record: RunRecord) -> list[str]:
    """The addresses of the runs that a run takes something from."""
    return list(filter(None, [*record.after, record.follows, record.reviews]))


def lineage(address: str) -> list[Run]:
    """A run and, if it ended before it began, those that it would have followed.

    The last is the one whose session and agent a follow-up takes.
    """
    runs = list(filter(None, [Run.at(address)]))
    while runs and runs[-1].id and settle(runs[-1]) and not runs[-1].has("child-pid"):
        if not (earlier := runs[-1].previous()):
            break
        runs.append(earlier)
    return runs


def turn_with(run: Run, session_id: str) -> Turn:
    """A session that a run had before it fell back is another agent's than its last."""
    return next(
        (step for step in run.steps if session_id and step.session_id == session_id), run.record
    )


def chain_of(last: Run) -> list[Run]:
    """A run and those that it follows, oldest first."""
    chain = [last]
    while len(chain) < 1000 and (earlier := chain[-1].previous()):
        chain.append(earlier)
    return chain[::-1]


def digest(last: Run) -> str:
    """Retell a chain of runs within a fixed size. The first is always kept: it set the task."""
    chain = chain_of(last)
    kept = chain if len(chain) <= 20 else [chain[0], *chain[-19:]]
    turns = [retell(run, DIGEST_CHARS // len(kept)) for run in kept]
    if kept is not chain:
        turns.insert(1, f"({len(chain) - len(kept)} turns are left out here.)")
    if chain[0].record.follows:
        turns.insert(0, "(Earlier turns have been deleted.)")
    return "\n\n".join(turns)


def retell(run: Run, room: int) -> str:
    """One run's part of a digest, in about `room` characters."""
    summarise(run)
    ending = run.outcome or Outcome(run.steps[-1].dump())  # a run retells itself to its fallback
    calls = (event for event, _ in run.events() if event.get("phase") == "completed")
    steps: dict[str, None] = {}
    for call in calls:
        paths = " ".join(pick(path, str) for path in pick(call, list, "paths"))
        steps[f"{call.get('tool')} {paths}" if paths else f"ran {call.get('summary')}"] = None
        if len(steps) > 500:
            break
    changes = pick(run.read("changes.json"), list, "changes")
    changed = [f"{pick(c, str, 'status')} {pick(c, str, 'path')}" for c in changes]
    parts = {
        "prompt": abridge(run.prompt(), room * 2 // 5),
        "files_and_commands": shorten("\n".join([*changed, *steps]), room // 6),
        "answer": abridge(run.answer(0, MB), room // 3),
        "error": shorten(ending.message, room // 20),
    }
    body = "".join(f"<{tag}>\n{text}\n</{tag}>\n" for tag, text in parts.items() if text)
    return f'<turn agent="{run.record.agent}" status="{ending.status}">\n{body}</turn>'


def abridge(text: str, limit: int) -> str:
    """Keep both ends, since a request or a conclusion is as often last as first."""
    return text if len(text) <= limit else f"{text[: limit // 2]}\n[cut]\n{text[-limit // 2 :]}"


def diff_for_review(run: Run) -> str:
    if worktree := Worktree.of(run):
        if not worktree.has_work:
            return "(There is none, because its worktree was deleted.)"
        pending = find_pending(worktree, measure(worktree), whole=True)
        patch = worktree.vault.compare(pending.before, pending.after, "-p")
    elif find_program("git", program_folders()) and (root := Git(run.record.work_folder).root()):
        patch = patch_since(root, chain_of(run)[0].record.start_time)
    else:
        return "(There is none, because the folder is not in a git repository.)"
    if len(patch) > REVIEW_DIFF_BYTES:
        patch = small_first(patch)[:REVIEW_DIFF_BYTES]
        patch += b"\n(The diff is cut here; read the files.)"
    note = "(Everything since the last commit before the task, whoever changed it.)\n"
    return ("" if worktree else note) + patch.decode(errors="replace")


def patch_since(root: str, began: str) -> bytes:
    """What differs from the last commit before a time. Older untracked files may be secrets."""
    vault = Vault(state_path("worktrees", f"review-{new_id()}"))
    try:
        vault.create()
        checkout = Checkout(root, vault)
        commit = checkout.answer("rev-list", "-1", f"--before={began}", "HEAD")
        paths = checkout.changed_since(commit, checkout.commit())
        for path in paths & {entry[3:] for entry in checkout.status if entry[0] == "?"}:
            written = os.lstat(checkout.full(path)).st_mtime + 0.01  # the disk's clock is coarse
            if timestamp(max(written, 0)) < began:
                paths.remove(path)
        return vault.compare(checkout.as_committed(commit, paths), checkout.on_disk(paths), "-p")
    finally:
        remove_folder(vault.folder)


def names_folder(text: str, folder: str) -> bool:
    spellings = "|".join(map(re.escape, {folder, tilde(folder), folder.replace(os.sep, "/")}))
    return bool(re.search(rf"(?:{spellings})(?![\w-]|\.\w)", text))


def enclosing_run() -> Marker:
    """The marker of the run that we are inside, if any, with the strictest limits around us."""
    around = enclosing_markers(lambda: [run.marker for run in ticket_holders()])
    markers = [m for m in (Marker(os.environ.get(MARKER_VARIABLE, "")), *around) if m.ids]
    if not markers:
        return Marker("")
    innermost = max(markers, key=lambda marker: len(marker.ids))
    innermost.access = min((marker.access for marker in markers), key=ACCESS_LEVELS.index)
    innermost.max_depth = min(marker.max_depth for marker in markers)
    return innermost


class Job(Record):
    """What a launcher hands to a supervisor. It may hold secrets, and is never stored."""

    record: Json = {}
    prompt = ""
    config_path = ""
    config: Json = {}
    session_id = ""  # one that was asked for by name
    schema = ""  # as JSON text
    agent_args: list[str] = []  # for the model that was asked for, and no fallback
    keeps_model = False  # none was given, so it is that of the source's last agent
    source_was_going = False
    interrupt = False


def check_access(backend: Backend, access: str) -> None:
    if access not in backend.agent.levels:
        able = ", ".join(name for name, agent in AGENTS.items() if access in agent.levels)
        raise Error(f"{backend.name} cannot be held to {access} access; use {able}.")


class Plan:
    """Checks a caller's arguments, and decides one thing after another. It changes nothing."""

    def __init__(self, arguments: Json, remote: bool) -> None:
        self.given = arguments
        self.remote = remote  # an MCP client, whose folder and streams are not ours
        self.config, self.record = Config(), RunRecord()
        self.source = self.find_source()
        self.reviewing = "review" in arguments
        # A bare session brings its agent, access and worktree; the rest comes only with a pid.
        by_pid = self.source and "session_id" not in arguments
        self.carried = self.source.record if self.source and by_pid else RunRecord()
        self.model = arguments.get("model", "" if self.source else self.config.default_model)
        self.folder = self.find_folder()
        self.prompt = self.read_prompt()
        self.choose_access()
        self.record.adopt(self.choose_model())
        self.choose_worktree()
        self.choose_commands()
        self.choose_fallback()
        self.choose_name()

    def find_source(self) -> Run | None:
        """The stored run that this one continues or reviews."""
        links = [name for name in ("session_id", "follow_up", "review") if name in self.given]
        if len(links) > 1:
            raise UsageError(f"Give either {links[0]} or {links[1]}, not both.")
        if self.given.get("interrupt") and links != ["follow_up"]:
            raise UsageError("interrupt stops the run that is followed up; give follow_up too.")
        if links == ["session_id"]:
            session_id = self.given["session_id"]
            if not re.fullmatch(r"[^\s-].{0,198}", session_id) or not session_id.isprintable():
                raise UsageError(f"{quote(session_id)} is not a session id; copy it from a result.")
            return session_owner(session_id)
        source = find_run(self.given[links[0]]) if links else None
        if source and self.given.get("interrupt") and not source.id and not settle(source):
            raise Error(f"Run {source.pid} belongs to the npm tool; stop it with that tool's kill.")
        return source

    def find_folder(self) -> str:
        folder = self.given.get("workFolder") or self.carried.work_folder
        if not folder:
            raise UsageError("workFolder is missing; give the folder in which the agent works.")
        if self.remote and not os.path.isabs(os.path.expanduser(folder)):
            raise UsageError(f"workFolder is {quote(folder)}; give its full path.")
        if not os.path.isdir(folder := absolute(folder)):
            raise Error(
                f"The work folder {quote(folder)} does not exist; create it or fix the path."
            )
        return folder

    def read_prompt(self) -> str:
        prompt, path = self.given.get("prompt", ""), self.given.get("prompt_file")
        if prompt and path:
            raise UsageError("Give either prompt or prompt_file, not both.")
        if path:
            path = os.path.join(self.folder, os.path.expanduser(path))
            is_stream = not os.path.isfile(path) or path.startswith(("/dev/std", "/dev/fd/"))
            if self.remote and is_stream and os.path.exists(path):  # it would hang the server
                raise UsageError(
                    f"The prompt file {path} is not a plain file; give one, or use prompt."
                )
            prompt = read_text(path, "prompt file", LONGEST_PROMPT)
        elif not prompt and not self.reviewing:
            raise UsageError(
                "The prompt is missing or blank; give its text, or a file that holds it."
            )
        try:
            size = len(prompt.encode())
        except UnicodeEncodeError as error:
            raise Error(
                f"The prompt is not valid Unicode at character {error.start}; fix it."
            ) from None
        if size > LONGEST_PROMPT:
            raise Error(f"The prompt is over the limit of {LONGEST_PROMPT // MB} MB; shorten it.")
        return str(prompt)

    def choose_access(self) -> None:
        """Also the marker, which passes the access and the nesting limit on."""
        access = self.given.get("access") or (self.source.marker.access if self.source else "full")
        if self.reviewing:
            if self.given.get("access", "read-only") != "read-only":
                raise UsageError(f"A review is read-only; omit the access {quote(access)}.")
            access = "read-only"
        parent = enclosing_run()
        access = min(access, parent.access, key=ACCESS_LEVELS.index)
        deepest = whole_number_setting("AI_CLI_MAX_DEPTH", parent.max_depth or 3)
        deepest = min(deepest, parent.max_depth or deepest)
        if len(parent.ids) >= deepest:
            raise Error(
                f"Runs may nest only {deepest} deep (AI_CLI_MAX_DEPTH), and this one would be "
                f"number {len(parent.ids) + 1}; do the work without another agent."
            )
        self.record.access = access
        self.record.marker = f"{access}:{deepest}:{'.'.join([*parent.ids, new_id()])}"

    def choose_model(self) -> Choice:
        """The one asked for, or else that of the run before. Its effort stays, if it can."""
        config, requested = self.config, self.model
        if self.source and not requested:  # as it was resolved then, whatever the alias means today
            choice = Choice(turn_with(self.source, self.given.get("session_id", "")).dump())
            if not choice.resolved_model:
                choice.resolved_model = config.choose(choice.model).resolved_model
            choice.effort = self.carried.effort
        else:
            choice = config.choose(requested)
            efforts = config.backend(choice.agent).agent.efforts(choice.resolved_model)
            if self.carried.agent == choice.agent and self.carried.effort in efforts:
                choice.effort = choice.effort or self.carried.effort
        if effort := self.given.get("reasoning_effort"):
            choice.effort = config.check_effort(choice.resolved_model or choice.agent, effort)
        self.record.agent_max_parallel = self.check_agent(choice).max_parallel
        return choice

    def check_agent(self, choice: Choice) -> Backend:
        backend = self.config.backend(choice.agent)
        check_access(backend, self.record.access)
        backend.program()
        return backend

    def choose_worktree(self) -> None:
        """Stay in the worktree of the run before, or name a new one; and find the folder in it."""
        base, worktree = self.given.get("base", ""), None
        wanted = base or self.given.get("worktree")
        # Forks of one session may each ask for a worktree of their own, and work side by side.
        if self.source and (old := Worktree.of(self.source)) and (self.carried.agent or not wanted):
            if (old.has_work or old.is_awaited()) and self.stays_in(old):
                worktree = old
            # If nothing is left of it, work that was kept from the user's files stays so.
            wanted = wanted or bool(self.carried.agent and not self.reviewing)
        if wanted and not worktree:
            worktree = plan_worktree(self.folder, base)
        self.record.cwd = self.folder
        if worktree:
            if self.record.access != "read-only":
                worktree.refuse_if_open()
            at_top = self.folder == worktree.root
            below = "" if at_top else Git(self.folder)("rev-parse", "--show-prefix")
            self.record.cwd = os.path.normpath(os.path.join(worktree.path, below))
            self.record.worktree = worktree.record

    def stays_in(self, worktree: Worktree) -> bool:
        """Only a bare session may move to another repository. A follow-up or review may not."""
        if "base" in self.given:
            raise UsageError("That run has its worktree already; omit base, or start a new run.")
        inside, home = os.path.realpath(self.folder), os.path.realpath(worktree.path)
        if is_within(inside, home):
            self.folder = os.path.normpath(worktree.root + inside.removeprefix(home))
        stays = Git(self.folder).root() == worktree.root
        if self.carried.agent and not stays:
            raise Error(
                f"That run works in a worktree of {worktree.root}, which {self.folder} is not in; "
                "omit the folder, or start a new run."
            )
        return stays

    def choose_commands(self) -> None:
        """They run with the user's rights, on files that the agent wrote, so need full access."""
        record, full = self.record, self.record.access == "full"
        record.setup = self.given.get("setup", "")
        record.verify = self.given.get("verify", self.carried.verify if full else "")
        record.verify = "" if record.verify.strip() == "true" else record.verify
        for name, command in (("setup", record.setup), ("verify", record.verify)):
            if command and not full:
                raise UsageError(
                    f"{name} runs with your own rights, which {record.access} access does not "
                    "allow; omit it, or use full access."
                )
            if len(compact(command)) > 100_000:
                raise UsageError(f"{name} is too long for a command; put it in a script.")
        if record.setup and not record.worktree:
            raise UsageError("setup prepares a worktree; ask for one too, or omit setup.")
        if record.setup:  # for any later checkout of it
            record.worktree = {**record.worktree, "setup": record.setup}
        if record.worktree and full:
            self.config.setup_for(record.worktree["root"])  # refuses a bad entry now
        record.attempts = self.given.get("attempts") or self.carried.attempts or 3

    def choose_fallback(self) -> None:
        names = self.given.get("fallback") or self.config.fallback_of(self.model)
        choices = [self.config.choose(name) for name in re.findall(r"[^\s,]+", ",".join(names))]
        for choice in choices:
            self.check_agent(choice)
        if not choices and not self.reviewing:
            for choice in map(Choice, self.carried.fallback):
                with suppress(Error):  # one that can no longer serve is not carried over
                    self.check_agent(choice)
                    choices.append(choice)
        self.record.fallback = [choice.dump() for choice in choices]

    def choose_name(self) -> None:
        name = self.given.get("name", "" if self.reviewing else self.carried.name).strip()
        if name == LAST or is_number(name):
            raise UsageError(f"The name {quote(name)} would be taken for a run; choose a word.")
        if name.startswith("-") or not name.isprintable() or len(name) > 100:
            raise UsageError(f"{quote(name)} cannot be a name; use a short line with no - first.")
        self.record.name = name

    def refuse_deadlock(self) -> None:
        record, enclosing = self.record, Marker(self.record.marker).ids
        if self.given.get("interrupt") and record.follows in record.after:
            raise UsageError("An interrupted run fails, so nothing can start after it; omit after.")
        if not self.given.get("wait") or "session_id" in self.given:
            return
        for run in filter(None, map(Run.at, sources_of(record))):
            if run.id in enclosing and run.alive():
                raise UsageError(
                    f"Run {run.pid} is the caller's own, and cannot end first; omit wait."
                )

    def job(self) -> Job:
        """Fill in the rest of the record, and pack it with what is too large or secret to store."""
        record, job, source = self.record, Job(), self.source
        record.format, record.work_folder = STORE_FORMAT, self.folder
        record.key = file_key(os.path.realpath(self.folder))
        record.max_seconds = self.given.get("max_seconds", 0.0)
        record.idle_seconds = self.given.get("idle_seconds", 0.0)
        record.max_parallel = whole_number_setting("AI_CLI_MAX_PARALLEL", 16)
        if source and self.reviewing:
            record.reviews, record.review_of = source.address, source.pid
        elif source:
            record.follows = source.address
        record.title = one_line(self.prompt, 60) or f"Review run {record.review_of}"
        record.after = [find_run(pid).address for pid in dict.fromkeys(self.given.get("after", []))]
        self.refuse_deadlock()
        if "output_schema" in self.given:
            job.schema = compact(Schema(self.given["output_schema"]).root).decode()
            record.has_schema = True
        job.agent_args = self.given.get("agent_arg", [])
        if job.agent_args and record.access != "full":
            raise UsageError(
                f"--agent-arg could undo {record.access} access; omit it, or use full access."
            )
        job.record, job.prompt = record.dump(), self.prompt
        job.keeps_model = "model" not in self.given
        job.interrupt = self.given.get("interrupt", False)
        if source and "session_id" not in self.given:
            job.source_was_going = not settle(source)
        job.config_path, job.config = self.config.path, self.config.data
        job.session_id = self.given.get("session_id", "")
        return job


class ReadyStep:
    """A step that is ready to start."""

    def __init__(
        self, step: Step, launch: Launch, argv: list[str], agent: Agent | None = None
    ) -> None:
        self.step, self.launch, self.argv, self.agent = step, launch, safe_command(argv), agent


class Planner:
    """Makes a job's steps, one at a time, in its supervisor."""

    def __init__(self, job: Job, record: RunRecord) -> None:
        self.job, self.record = job, record
        self.config = Config(job.config_path, job.config)
        self.worktree = Worktree(record.worktree) if record.worktree else None
        self.schema = Schema(parse_json(job.schema)) if job.schema else None
        self.spares = [Choice(stored) for stored in record.fallback]  # the fallbacks not yet used
        self.asked_for = Choice(record.dump())
        self.correction = ""  # what the last retry was told
        self.scratch = state_path("settings", Marker(record.marker).ids[-1])
        self.request, self.composed = job.prompt, False  # the run's whole input

    @contextmanager
    def holding_worktree(self) -> Iterator[None]:
        """Have the worktree checked out, and not applied or discarded, until the run holds it."""
        if not self.worktree:
            yield
            return
        self.worktree = Worktree(self.record.worktree)  # afresh, since others may have had it
        with checked_out(self.worktree):
            make_folder(self.record.cwd)  # git leaves out empty folders
            if self.record.access != "read-only" and self.worktree.state.in_command:
                close_command(self.worktree, alone=False)  # that of a run that was lost
            self.record.empty_submodules = empty_submodules(self.worktree)
            yield

    def first_turn(self) -> ReadyStep:
        """Put the run's input together from the runs that it reviews, follows or comes after."""
        record, job = self.record, self.job
        reviewed, followed = Run.at(record.reviews), [None, *lineage(record.follows)][-1]
        source = reviewed or followed
        may_have_changed = job.keeps_model and job.source_was_going
        if source and may_have_changed and not same_model(source.record, record):
            record.adopt(Choice(source.record.dump()))  # it fell back after we were planned
        self.spares = [choice for choice in self.spares if not same_model(choice, record)]
        self.request = review_text(reviewed, job.prompt) if reviewed else job.prompt
        if record.after:
            self.request = after_text(list(filter(None, map(Run.at, record.after))), self.request)
        self.composed = bool(reviewed or record.after)
        return self.turn(record, self.request, self.composed, followed, job.session_id)

    def retry(self, run: Run, correction: str) -> ReadyStep:
        """A follow-up of the run itself, in the same session."""
        self.correction = correction
        return self.turn(self.record, correction, True, run, cause="retry")

    def fallback(self, run: Run) -> ReadyStep:
        """A handoff from the run itself."""
        return self.turn(self.spares.pop(0), self.correction, True, run, cause="fallback")

    def unsaved_source(self, failed: Step) -> Run | None:
        """The run whose session a first turn could not open, if that run was itself cut short.

        Some CLIs name a session at once, but save it only when the model has replied.
        """
        if failed.cause or not failed.resumes or self.job.session_id:
            return None
        source = next(reversed(lineage(self.record.follows)), None)
        return source if source and (ended := settle(source)) and ended.failed else None

    def handoff(self, source: Run) -> ReadyStep:
        self.record.handoff_from = source.pid
        return self.turn(self.record, "", True, source, cause="handoff")

    def setup_command(self) -> str:
        """The one that was given or, for a checkout that has not been prepared, the usual one."""
        if not (worktree := self.worktree) or self.record.access != "full":
            return ""
        usual = pick(worktree.record, str, "setup") or self.config.setup_for(worktree.root)
        return self.record.setup or ("" if worktree.state.prepared else usual)

    def command(self, kind: str, command: str) -> ReadyStep:
        step, worktree = Step({"kind": kind, "command": command}), self.worktree
        cwd = worktree.path if worktree and kind == "setup" else self.record.cwd
        path = os.pathsep.join(dict.fromkeys(filter(os.path.isdir, program_folders())))
        source = worktree.root if worktree else self.record.work_folder
        env = {**os.environ, "PATH": path, "PWD": cwd, "AI_CLI_SOURCE": source}
        launch = Launch("", git_environment(env) if worktree else env, cwd)
        launch.scratch = self.scratch
        return ReadyStep(step, launch, shell_argv(command, launch.settings_file))

    def turn(
        self,
        choice: Choice,
        text: str,
        composed: bool,
        source: Run | None,
        asked: str = "",
        cause: str = "",
    ) -> ReadyStep:
        """Continue the session of `source`, or the one `asked` for, or else hand over."""
        backend, step = self.config.backend(choice.agent), Step(Choice(choice.dump()).dump())
        launch, agent = backend.launch(self.record.cwd), backend.agent
        step.kind, step.output, step.cause = "agent", backend.format, cause
        launch.session = asked or (usable_session(source) if source else "")
        launch.fork = not cause and (agent.always_forks or (agent.can_fork and not asked))
        problem = session_problem(agent, launch, source)
        is_other = source and turn_with(source, asked).agent != choice.agent
        if source and (is_other or cause in ("fallback", "handoff") or (problem and not asked)):
            text = f"{self.request}\n\n{text}".strip() if cause else text  # a digest abridges it
            text, composed = HANDOFF_PROMPT.format(digest=digest(source), prompt=text), True
            launch.session = ""
            self.record.handoff_from = self.record.handoff_from if cause else source.pid
        elif problem and asked:
            raise Error(f"{backend.name} cannot continue the session {asked}: {problem}.")
        elif launch.session:
            step.resumes, step.in_place = launch.session, not launch.fork
            if latest := session_owner(launch.session):
                step.session_usage = summarise(latest).session_usage
        launch.fork = launch.fork and bool(launch.session)
        if same_model(choice, self.asked_for):
            launch.extra = [*launch.extra, *self.job.agent_args]
        launch.model, launch.effort = agent.model_flag(choice.resolved_model), choice.effort
        text += SCHEMA_PROMPT.format(schema=self.job.schema) if self.schema else ""
        launch.text, launch.composed = text + self.note_for(text), composed
        return self.with_argv(backend, step, launch)

    def with_argv(self, backend: Backend, step: Step, launch: Launch) -> ReadyStep:
        agent, launch.access, launch.scratch = backend.agent, self.record.access, self.scratch
        check_access(backend, launch.access)
        # Old releases take every flag, and yet do not hold the level.
        version = "" if launch.access == "full" else agent.installed_version(launch.program)
        if too_old := agent.too_old(version):
            raise Error(too_old)
        if self.worktree:
            launch.env = git_environment(launch.env)
        argv = [launch.program, *agent.arguments(launch)]
        launch.env[MARKER_VARIABLE] = self.record.marker  # whatever the config's `env` says
        step.new_session = launch.new_session
        step.has_slash = launch.text.lstrip().startswith("/")
        return ReadyStep(step, launch, argv, agent)

    def note_for(self, text: str) -> str:
        """A prompt that names the user's checkout would send the agent out of its worktree."""
        if not (worktree := self.worktree):
            return ""
        named = any(names_folder(text, name) for name in (worktree.root, self.record.work_folder))
        return WORKTREE_NOTE.format(root=worktree.root, path=worktree.path) if named else ""


def session_problem(agent: Agent, launch: Launch, source: Run | None) -> str:
    if not launch.session or not agent.has_sessions:
        return "it has no sessions; use follow_up"
    if not source:
        return agent.session_problem(launch)
    is_bound = agent.folder_bound and not (agent.fork_moves and launch.fork)
    if is_bound and os.path.realpath(source.cwd) != os.path.realpath(launch.cwd):
        return f"it works only in {source.cwd}; run there, or use follow_up {source.pid}"
    return ""


def same_model(one: Choice, other: Choice) -> bool:
    return (one.agent, one.resolved_model) == (other.agent, other.resolved_model)


def after_text(runs: list[Run], prompt: str) -> str:
    def answer(run: Run) -> str:
        summarise(run)
        text = abridge(run.answer(0, LONGEST_PROMPT), AFTER_CHARS // len(runs))
        return f'<answer run="{run.pid}" agent="{run.record.agent}">\n{text}\n</answer>'

    return AFTER_PROMPT.format(answers="\n\n".join(map(answer, runs)), prompt=prompt).rstrip()


def review_text(run: Run, prompt: str) -> str:
    task = abridge(run.prompt(), DIGEST_CHARS)
    if earlier := run.previous():
        task = f"{digest(earlier)}\n\n{task}"
    return REVIEW_PROMPT.format(task=task, diff=diff_for_review(run), prompt=prompt).rstrip()


# === 15. The queue ===============================================================================
# Every run that has not ended holds a numbered ticket. It has the file `queued` until it starts.
# While it needs other runs to end first it also has `waiting`, and is in no one's way for a slot.

LONGEST_QUEUE = 200


def refuse_clash(job: Job, record: RunRecord, active: list[Run]) -> None:
    """With the store locked: turn away a run that cannot go beside those that are going."""
    if sum(run.has("queued") for run in active) >= LONGEST_QUEUE:
        raise Error(f"The queue is full, at {LONGEST_QUEUE} runs; wait for some, or kill some.")
    if job.session_id and record.in_place and (other := session_occupant(job.session_id)):
        raise Error(
            f"The session {job.session_id} is busy in run {other.pid}; follow_up can wait for it."
        )


def session_occupant(session_id: str) -> Run | None:
    return next(filter(Run.alive, session_runs(session_id)), None)


def awaited(job: Job, record: RunRecord) -> list[tuple[str, Run | None]]:
    """The runs that a run cannot start without, by address. One that was deleted is None."""
    named = record.after if job.session_id else sources_of(record)
    further = [] if job.session_id else lineage(record.follows)[1:]
    return [(address, Run.at(address)) for address in named] + [(r.address, r) for r in further]


def obstacles(job: Job, record: RunRecord, earlier: Iterable[Run]) -> list[Run]:
    """The runs that must end first. All are older, so no two can wait for each other."""
    found = [run for _, run in awaited(job, record) if run and not settle(run)]
    agent = Config(job.config_path, job.config).backend(record.agent).agent
    in_session = []  # a session that cannot fork takes one run at a time
    if (source := Run.at(record.follows)) and not (agent.can_fork or job.session_id):
        session = usable_session(source) if agent.has_sessions else ""
        in_session = [run.id for run in session_runs(session)]
    for other in earlier:
        is_sibling = (other.record.follows, other.record.agent) == (record.follows, record.agent)
        shares_session = other.id in in_session or (in_session and is_sibling)
        if (shares_session or share_worktree(record, other.record)) and other.alive():
            found.append(other)
    return found


def broken_dependency(job: Job, record: RunRecord) -> Outcome | None:
    """The outcome of a run that is not going to start, because of one that it waits for."""
    for address, run in awaited(job, record):
        pid = pid_in(address)
        if not run:
            return failure("dependency", f"Run {pid} was deleted, so this one did not start.", None)
        if (ended := settle(run)) and ended.failed:
            cancelled = ended.cancels and (address in record.after or job.source_was_going)
            if cancelled or address in record.after:
                message = f"Run {pid} failed ({ended.kind}), so this one did not start."
                outcome = failure("dependency", message, None)
                outcome.cancels = cancelled
                return outcome
    return None


def share_worktree(one: RunRecord, other: RunRecord) -> bool:
    """Whether both would write in one worktree."""
    same = one.worktree and one.worktree.get("id") == other.worktree.get("id")
    return bool(same) and "read-only" not in (one.access, other.access)


def lane(run: Run) -> tuple[int, str]:
    """Runs of one depth share the slots, and those of one agent also share its own limit."""
    return len(run.marker.ids), run.record.agent


def blocker(run: Run, active: list[Run]) -> Run | None:
    """The run that must start or end before a queued one may start."""
    peers = [other for other in active if lane(other)[0] == lane(run)[0]]
    peers = [other for other in peers if not other.has("waiting")]
    working = [other for other in peers if not other.has("queued")]

    def at_agent_limit(candidate: Run) -> bool:
        limit = candidate.record.agent_max_parallel
        return 0 < limit <= sum(lane(other) == lane(candidate) for other in working)

    earlier = list(itertools.takewhile(lambda other: other.id != run.id, peers))
    for other in reversed(earlier):
        if other not in working and (lane(other) == lane(run) or not at_agent_limit(other)):
            return other
    full = len(working) >= run.record.max_parallel or at_agent_limit(run)
    return working[0] if full else None


def wake_queue() -> None:
    """Ring those that wait, and the first in each lane. That rings the next when it starts."""
    queued = [run for run in reversed(ticket_holders()) if run.has("queued")]
    heads = {run.id if run.has("waiting") else lane(run): run for run in queued}
    for run in heads.values():
        ring(run.path("bell"))


# === 16. Supervisor ==============================================================================
# A fresh interpreter for each run, since forking a threaded server is not safe.
#
# The launcher starts it and waits for one line. The supervisor prepares the first step, publishes
# the run, starts the agent unless the queue is full, and answers. So a run that cannot start is an
# error for the caller, and leaves nothing. From then on the supervisor needs no one.

LINGER_SECONDS = 30  # how long an agent may stay silent after its final event
RETRY_SECONDS = 60  # how long it may go on retrying, if there is a fallback
SCHEMA_SECONDS = 10  # to check an answer, which is less than `kill` waits
FALLBACK_KINDS = ("quota", "auth", "network", "overloaded")
STOP_SIGNALS = {1: "SIGHUP", 2: "SIGINT", 15: "SIGTERM"}
BOOTSTRAP = (  # loading the module makes no garbage, so the collector is kept out of it
    "import gc, marshal, os, sys; tag, entry, *rest = sys.argv[1:]; "
    "tag == sys.implementation.cache_tag or sys.exit('Python was upgraded; restart the server.'); "
    "gc.disable(); parcel = sys.stdin.buffer; parcel.seek(0); names = {'__name__': 'ai_cli'}; "
    "exec(marshal.loads(marshal.load(parcel)), names); gc.freeze(); gc.enable(); "
    "names[entry](marshal.load(parcel), *rest); os._exit(0)"
)


@cache
def marshalled_module() -> bytes:
    """Wrapped as one bytes object, since `marshal.load` would read it in many small pieces."""
    return marshal.dumps(marshal.dumps(MODULE_CODE))


def interpreter(entry: Callable[..., None], *arguments: str) -> list[str]:
    """The command that calls a function of ours, with this module and a job on its stdin."""
    flags = ["-I", "-S", f"-Xutf8={sys.flags.utf8_mode}"]  # no module of the user's is imported
    tag = sys.implementation.cache_tag
    return [lasting_python(), *flags, "-c", BOOTSTRAP, tag, entry.__name__, *arguments]


def start_supervisor(job: Job) -> Run:
    """Hand a job to a new supervisor, and return the run once it is in the store."""
    import subprocess
    import tempfile

    if is_root() and is_foreign(os.path.realpath(state_path())):
        raise Error(
            f"The store {state_path()} is another user's, whom root's files would lock out; "
            "run as that user, or set AI_CLI_STATE_DIR."
        )
    root = make_folder(state_path())
    env = {**os.environ, "AI_CLI_STATE_DIR": root, MARKER_VARIABLE: RunRecord(job.record).marker}
    # A file with no name, rather than a pipe, so that the guard can read the code again.
    with tempfile.TemporaryFile(dir=root) as parcel:
        parcel.writelines([marshalled_module(), marshal.dumps(job.dump())])
        parcel.flush()
        streams = {"stdin": parcel, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        process = start_detached(interpreter(supervise), cwd=root, env=env, **streams)
    assert process.stdout
    with process.stdout:
        said = b""
        while (line := process.stdout.readline()) and not parse_object(line):
            said += line
    reap_detached(process)
    if "folder" in (reply := parse_object(line)):
        return Run(reply["folder"], RunRecord(reply["record"]))
    words = one_line(said.decode(errors="replace")[-500:], 500) or "it was killed"
    raise Error(reply.get("error") or f"The run's supervisor did not start: {words}")


def supervise(stored: Json) -> None:
    """The supervisor's main function. It answers the launcher with one line."""
    job, supervisor = Job(stored), None
    stored.clear()  # the prompt may be large
    try:
        supervisor = Supervisor(job)
        reply = {"folder": supervisor.run.folder, "record": supervisor.run.record.dump()}
    except (Error, OSError) as error:
        remove_settings(Marker(RunRecord(job.record).marker).ids[-1])
        reply = {"error": explain(error)}
    with suppress(OSError):  # the launcher may have died, which must not cost the run
        os.write(1, compact(reply) + b"\n")
    if supervisor:
        os.dup2(2, 1)
        supervisor.run_to_end()


def rescue(stored: Json, folder: str) -> None:
    """The guard's main function, reached only if the supervisor dies. It still holds the lock."""
    run, marker = Run.load(folder), RunRecord(Job(stored).record).marker
    if run and run.marker.text == marker and not run.recorded_outcome():
        alone = not nested_runs(run)
        bury(run, inside=True)
        if (worktree := Worktree.of(run)) and run.steps[-1].kind != "agent":
            with suppress(Error, OSError):
                close_command(worktree, alone)
        record_changes(run)


def killed(message: str, exit_code: int) -> Outcome:
    outcome = failure("killed", message, exit_code)
    outcome.cancels = True
    return outcome


class Runner:
    """Starts a run's steps, watches each to its end, and keeps the run's files up to date."""

    def __init__(self, run: Run, lock: int) -> None:
        self.run, self.fold = run, Fold(run)
        self.bell = Bell(run.path("bell"))
        self.tree = Tree(run.id, lock, interpreter(rescue, run.folder))
        self.steps: list[Step] = []
        self.current: ReadyStep | None = None  # the last to be started
        self.clock = 0.0  # seconds since the run got its slot...
        self.last_tick = 0.0  # ...and when that was so
        self.saved_session = ""
        self.saving = True
        self.talker: threading.Thread | None = None
        self.has_spare = False  # a fallback could take over

    def start(self, ready: ReadyStep) -> None:
        """Start a step's process, with files for its three streams, so that it needs no one."""
        run, launch, number = self.run, ready.launch, len(self.steps)
        names = ("stdin.txt", "stdout.log", "stderr.log")
        paths = [run.path(step_file(name, number)) for name in names]
        append_file(paths[0], launch.text.encode(errors="replace"))
        self.current, launch.text = ready, ""
        self.steps.append(ready.step)
        self.fold.begin(number, ready.step)
        if ready.step.kind == "agent":
            run.record.adopt(ready.step)
        else:
            paths[2] = paths[1]  # a command's two streams are read as one
        self.save_record()
        with ExitStack() as stack:
            modes = zip(paths, ("rb", "ab", "ab"), strict=True)
            files = [
                stack.enter_context(open(path, mode, opener=open_private)) for path, mode in modes
            ]
            self.talker = self.talk(launch, files, stack) if launch.dialogue else None
            try:
                pid = self.tree.start(
                    ready.argv, launch.env, launch.cwd, [f.fileno() for f in files]
                )
            except OSError as error:
                raise Error(
                    f"{ready.argv[0]} could not be started in {launch.cwd}: {error.strerror}; "
                    "check that both exist, and that the program runs by hand."
                ) from None
        with suppress(OSError):
            replace_file(run.path("child-pid"), b"%d\n" % pid)

    def talk(self, launch: Launch, files: list[IO[Any]], stack: ExitStack) -> threading.Thread:
        """Give the agent pipes in place of its first two files, with its dialogue at our end."""
        (stdin, told), (heard, stdout), log = os.pipe(), os.pipe(), os.dup(files[1].fileno())
        files[0] = stack.enter_context(os.fdopen(stdin, "rb"))
        files[1] = stack.enter_context(os.fdopen(stdout, "wb"))

        def hold() -> None:
            assert launch.dialogue
            with suppress(OSError), ExitStack() as ours:
                ends = open(heard, "rb"), open(told, "wb"), open(log, "ab", 0)  # noqa: SIM115
                launch.dialogue(*map(ours.enter_context, ends))

        return start_thread(hold)

    def complete_log(self) -> None:
        """Add what reaches the log through us, once the agent has ended."""
        if self.talker:
            self.talker.join(1)  # a child that it left may keep the pipe open
        if self.current and (report := parse_object(read_bytes(self.current.launch.report))):
            with suppress(OSError):
                append_file(
                    self.fold.stdout.path, b"\n" + compact({"type": REPORT, "data": report})
                )

    @property
    def is_plain(self) -> bool:
        return all(step.kind == "agent" and not step.cause for step in self.steps)

    def save_record(self, whole: bool = False) -> None:
        """A plain run's record is whole from the start, and is written only once."""
        record = self.run.record
        record.steps = [] if self.is_plain and not whole else [step.dump() for step in self.steps]
        if record.dump() != self.run.read("run.json"):
            replace_file(self.run.path("run.json"), record.encode())

    def finish(self) -> Outcome:
        """Follow the step that was started to its end, and say how that was."""
        ending = self.watch()
        self.complete_log()
        if isinstance(ending, Outcome):
            self.fold.skip_backlog()
        while self.catch_up(final=True):
            stopped = isinstance(ending, int) and self.stop_request()
            if stopped and self.fold.is_behind():
                self.stop_everything()
                self.fold.skip_backlog()
                ending = stopped
        self.fold.flush(final=True)
        step = self.steps[-1]
        judge = self.judge if step.kind == "agent" else self.judge_command
        outcome = judge(ending) if isinstance(ending, int) else ending
        self.conclude(outcome)
        return outcome

    def conclude(self, outcome: Outcome) -> None:
        step = self.steps[-1]
        step.status, step.error = outcome.status, outcome.error
        step.exit_code = outcome.exit_code or 0
        step.session_id = self.fold.facts.session_id if step.kind == "agent" else ""
        if not self.is_plain:
            step.size = file_size(self.fold.stdout.path)
            with suppress(OSError):  # a full disk must not cost the outcome
                self.save_record()
            self.fold.end()
            self.save()

    def judge_command(self, code: int) -> Outcome:
        if code == 0:
            return success()
        step, code = self.steps[-1], code if code > 0 else 128 - code
        output = self.run.tail(self.fold.stdout.path, 1000).strip()
        command = one_line(step.command, 200)
        message = f"The {step.kind} command `{command}` exited with code {code}."
        return failure(step.kind, f"{message}\n{output}".strip(), code)

    def watch(self) -> int | Outcome:
        """Return the step's exit code or, if it had to be stopped, the outcome."""
        last_output = self.clock
        last_busy = self.clock  # when it had last not printed its end marker
        last_served = self.clock  # when it was last not retrying
        size = 0  # of a command's output, which is measured and not read
        while True:
            self.tick(most=2)  # a longer gap means that we were suspended
            code, stopped = self.tree.exit_code(), self.stop_request()
            if code == 0 or (code and not stopped):  # a clean exit beats a late kill
                return code
            if (output := self.catch_up(final=False)) or size != self.fold.stdout.size:
                last_output, size = self.clock, self.fold.stdout.size
            elif self.clock - last_output > 1:
                self.fold.flush(final=False)
                if self.fold.events:
                    self.save()
            if output or not self.has_finished():
                last_busy = self.clock
            if not (reason := self.fold.facts.retrying) or not self.has_spare:
                last_served = self.clock
            elif self.clock - last_served > RETRY_SECONDS and not stopped:
                return self.give_up_retrying(reason)
            quiet = self.clock - last_output
            stopped = stopped or self.session_failure() or self.flood()
            limit = self.over_limit(quiet)
            lingering = limit or self.clock - last_busy > LINGER_SECONDS
            if lingering and self.has_finished() and not stopped:
                self.stop_agent()
                return 0
            if stopped := stopped or limit:
                self.stop_everything()
                return stopped
            if not output:
                time_left = (self.run.record.max_seconds or FOREVER) - self.clock
                self.bell.wait(min(0.02 + quiet / 4, 0.75, time_left))

    def give_up_retrying(self, reason: str) -> Outcome:
        self.stop_agent()
        kind = failure_kind(self.fold.facts.kind or leading_status_kind(reason), reason)
        message = f"The agent was stopped after {RETRY_SECONDS} s of retrying: {reason}"
        return failure(kind if kind in FALLBACK_KINDS else "overloaded", message, 143)

    def tick(self, most: float = FOREVER) -> None:
        now = time.monotonic()
        self.clock += min(now - (self.last_tick or now), most)
        self.last_tick = now

    def stop_between_steps(self) -> Outcome | None:
        self.tick()
        if stopped := self.stop_request() or self.over_limit(quiet=0):
            self.stop_everything()
        return stopped

    def stop_request(self) -> Outcome | None:
        if self.run.has("stop"):
            if follower := read_bytes(self.run.path("stop")).decode(errors="replace").split():
                return failure(
                    "killed", f"The run was interrupted by its follow-up, {follower[0]}.", 143
                )
            return killed("The run was killed on request.", 143)
        if number := self.bell.signal:
            return killed(f"The run was stopped by {STOP_SIGNALS[number]}.", 128 + number)
        return None

    def stop_agent(self) -> None:
        self.tree.stop_sparing_nested(bool(nested_runs(self.run)))

    def stop_everything(self) -> None:
        """Nested runs go first, so that each can record that it was killed."""
        nested, deadline = stop_nested(self.run), time.monotonic() + GRACE_SECONDS + 1
        while any(map(Run.alive, nested)) and time.monotonic() < deadline:
            time.sleep(0.01)
        self.tree.stop()

    def has_finished(self) -> bool:
        facts = self.fold.facts
        pending = facts.background_tasks or facts.wake_at > time.time()
        return facts.finished and not pending and self.steps[-1].kind == "agent"

    def session_failure(self) -> Outcome | None:
        message = f"The agent has no session {self.run.record.resumes}; check the id."
        return failure("session", message, 1) if self.fold.facts.wrong_session else None

    def over_limit(self, quiet: float) -> Outcome | None:
        record = self.run.record
        limits = {
            "max_seconds": (record.max_seconds, self.clock),
            "idle_seconds": (record.idle_seconds, quiet),
        }
        for name, (limit, spent) in limits.items():
            if 0 < limit < spent:
                message = f"The run was stopped at its {name} of {limit:g}."
                if reason := self.fold.facts.retrying:
                    message += f" The agent was retrying: {reason}"
                return failure("timeout", message, 143)
        return None

    def flood(self) -> Outcome | None:
        if file_size(self.fold.stdout.path) + file_size(self.fold.stderr.path) <= LONGEST_LOGS:
            return None
        message = f"The run was stopped when its logs passed {LONGEST_LOGS // MB} MB."
        return failure("agent", message, 143)

    def catch_up(self, final: bool) -> bool:
        if output := self.fold.advance(final):
            self.save()
        return output

    def save(self) -> None:
        """Write what has newly been folded. The summary goes last, since it seals the rest."""
        run, facts = self.run, self.fold.facts
        events, answer, restarted = self.fold.take(time.time())
        if not self.saving:
            return
        try:
            self.claim_session(facts.session_id)
            if events:
                append_file(run.path("events.jsonl"), events)
            if answer or restarted:
                (replace_file if restarted else append_file)(run.path("answer.txt"), answer)
            replace_file(run.path("summary.json"), facts.encode())
        except OSError:  # the disk is full: with no summary, readers will go to the logs
            self.saving = False
            remove_file(run.path("summary.json"))

    def claim_session(self, session_id: str) -> None:
        if session_id not in ("", self.saved_session):
            self.saved_session = session_id
            note_session(session_id, self.run)

    def judge(self, code: int) -> Outcome:
        """The outcome of an agent that exited by itself. Exit 0 is not enough for success."""
        facts, reader = self.fold.facts, self.fold.reader
        if wrong := self.session_failure():
            return wrong
        if code == 0 and not facts.skipped and (facts.succeeded or not reader.has_end_marker):
            return success()
        if -code in STOP_SIGNALS:
            self.stop_everything()
            return killed(f"The agent was stopped by {STOP_SIGNALS[-code]}.", 128 - code)
        if code < 0:
            self.stop_agent()
            return failure("agent", f"The agent died of signal {-code}.", 1)
        self.save()
        found = diagnose(self.run, facts, code)
        disk = "" if self.saving else " The disk may be full: the store could not be written."
        return failure(found.kind, (self.version_problem() or found.message) + disk, code)

    def version_problem(self) -> str:
        """If the CLI rejected one of our flags because it is old, what to tell the user."""
        if not self.current or not (agent := self.current.agent) or self.fold.stdout.size:
            return ""
        if agent.oldest and re.search(agent.rejection, self.run.tail(self.fold.stderr.path, 16384)):
            with suppress(Error, OSError):
                version = self.current.launch.ask("--version")[1]
                return agent.too_old(version.decode(errors="replace"))
        return ""


class Supervisor:
    """Owns one run, from its place in the queue to its outcome."""

    def __init__(self, job: Job) -> None:
        """All that happens before the launcher has its answer. An error here leaves no run."""
        self.job, self.record = job, RunRecord(job.record)
        self.planner = Planner(job, self.record)
        self.first: ReadyStep | None = None  # the agent's first turn, once it has been prepared
        self.ahead: list[Run] = []  # what it was last seen to be waiting for
        self.admitted = False
        c_library()  # loading it is slow, so not while the store is locked
        with ExitStack() as stack:
            is_linked = bool(sources_of(self.record))
            if not (is_linked and self.must_wait(ticket_holders())):
                stack.enter_context(self.planner.holding_worktree())
                self.prepare()
            self.join_queue()
        if job.interrupt and job.source_was_going and (source := Run.at(self.record.follows)):
            with suppress(OSError):
                if source.alive() and not broken_dependency(job, self.record):
                    request_stop(source, b"%d " % self.run.pid)

    def must_wait(self, earlier: list[Run]) -> bool:
        return bool(
            obstacles(self.job, self.record, earlier) or broken_dependency(self.job, self.record)
        )

    def prepare(self) -> None:
        self.first = self.planner.first_turn()
        self.record.adopt(self.first.step)

    def join_queue(self) -> None:
        """Get a pid and publish the run. One lock covers both, so tickets are in true order."""
        with store_lock():
            active = active_runs()
            refuse_clash(self.job, self.record, active)
            if sources_of(self.record) and self.must_wait(active):  # one may have come meanwhile
                self.first = None
            self.record.pid = detach(taken=lambda pid: any(pid_folders(pid)))
            self.record.start_time = timestamp(time.time())
            self.run = Run(state_path("cwds", self.record.key, str(self.record.pid)), self.record)
            self.record.bound = len(self.run.marker.ids) == 1 and dies_with_client()
            try:
                self.publish()
                if self.first:
                    self.take_slot([*active, self.run])
            except (Error, OSError):
                remove_folder(self.run.folder)
                raise

    def publish(self) -> None:
        """Lock the run and fill its folder. Readers see it from run.json on."""
        run = self.run
        make_folder(run.folder)
        self.lock = open_private(run.path("lock"), os.O_RDWR | os.O_CREAT)
        lock_file(self.lock, shared=False, block=True)
        for name in ("queued", "stdout.log", "stderr.log", "unread"):
            append_file(run.path(name))
        if not self.first:
            append_file(run.path("waiting"))
        append_file(run.path("summary.json"), compact({"final": False}))
        append_file(run.path("exit-status.tmp"), b" " * OUTCOME_BYTES)
        if self.planner.worktree:
            self.planner.worktree.note_run(run)
        self.write_meta()
        replace_file(run.path("run.json"), run.record.encode())
        index_run(run)
        with open(run.path("stderr.log"), "ab") as errors:
            os.dup2(errors.fileno(), 2)
        self.runner = Runner(run, self.lock)
        self.ticket = issue_ticket(run)
        if self.first and self.record.in_place:
            self.runner.claim_session(self.record.resumes)

    def write_meta(self) -> None:
        run, planner = self.run, self.planner
        logs = {"stdoutPath": run.path("stdout.log"), "stderrPath": run.path("stderr.log")}
        prompt = planner.request if run.record.reviews else planner.job.prompt
        meta = {**run.record.dump(), **logs, "prompt": prompt, "status": "running"}
        replace_file(run.path("meta.json"), compact(meta))

    def take_slot(self, active: list[Run]) -> None:
        """With the store locked: take a slot, unless another run is in the way.

        An agent that is ready starts here and now, so that runs start in order.
        """
        self.ahead = list(filter(None, [blocker(self.run, active)]))
        if not self.ahead:
            self.runner.fold.facts.began = time.time()
            self.runner.tick()
            if self.first and not self.planner.setup_command():
                self.runner.start(self.first)
            self.admitted = True
            remove_file(self.run.path("queued"))

    def wait_for_others(self) -> Outcome | None:
        """Return when nothing is left to wait for, or with the outcome if it is not to start."""
        while self.run.has("waiting"):
            if stopped := self.runner.stop_request():
                return stopped
            if self.ahead and all(map(Run.alive, self.ahead)):
                self.runner.bell.wait(1)  # a run that dies rings no one
                continue
            earlier = itertools.takewhile(lambda other: other.id != self.run.id, ticket_holders())
            self.ahead = obstacles(self.job, self.record, earlier)
            if broken := broken_dependency(self.job, self.record):
                return broken
            if not self.ahead:
                remove_file(self.run.path("waiting"))
                ring(self.run.path("bell"))
        return None

    def wait_for_slot(self) -> Outcome | None:
        """Return when the run has its slot, or with the outcome if it is killed first."""
        while not self.admitted:
            rung = self.runner.bell.wait(1)
            if stopped := self.runner.stop_request():
                return stopped
            if rung or not any(run.has("queued") and run.alive() for run in self.ahead):
                with store_lock():
                    self.take_slot(active_runs())
                if self.admitted:
                    wake_queue()
        return None

    def take_steps(self) -> Outcome:
        """Setup; then the agent, its fallbacks and its checks, until one ends the run."""
        planner, attempt = self.planner, 1
        if not self.first:  # it has waited, and takes its session, diff and worktree now
            with planner.holding_worktree():
                self.prepare()
            self.write_meta()
        assert self.first
        ready = self.first
        if not self.runner.steps and (outcome := self.set_up()).failed:
            return outcome
        while True:
            outcome = self.perform(ready)
            if outcome.kind in FALLBACK_KINDS and planner.spares:
                ready = planner.fallback(self.as_stored())
                continue
            if outcome.kind == "session" and (source := planner.unsaved_source(ready.step)):
                ready = planner.handoff(source)
                continue
            if outcome.failed:
                return outcome
            outcome, correction = self.check()
            if not correction or attempt >= self.record.attempts:
                return outcome
            attempt += 1
            ready = planner.retry(self.as_stored(), correction)

    def as_stored(self) -> Run:
        """The run as a follow-up would find it."""
        self.runner.save_record(whole=True)
        self.runner.save()
        return Run(self.run.folder, RunRecord(self.record.dump()))

    def perform(self, ready: ReadyStep) -> Outcome:
        """Take one step to its end. The first may have been started already, by `take_slot`."""
        runner, worktree = self.runner, self.planner.worktree
        is_command = ready.step.kind != "agent"
        runner.has_spare = bool(self.planner.spares) and not is_command
        if runner.current is not ready:
            if worktree and is_command:
                open_command(worktree)
            if stopped := runner.stop_between_steps():
                return stopped
            runner.start(ready)
            runner.save()
        return runner.finish()

    def run_command(self, kind: str, command: str) -> Outcome:
        alone = not nested_runs(self.run)
        try:
            return self.perform(self.planner.command(kind, command))
        finally:
            if worktree := self.planner.worktree:
                if kind == "setup":
                    put_back_work(worktree)
                close_command(worktree, alone)

    def set_up(self) -> Outcome:
        worktree, command = self.planner.worktree, self.planner.setup_command()
        if not worktree or not command:
            return success()
        worktree.state.prepared = False
        outcome = self.run_command("setup", command)
        worktree.state.prepared = not outcome.failed
        worktree.save()
        self.record.empty_submodules = empty_submodules(worktree)
        return outcome

    def check(self) -> tuple[Outcome, str]:
        """Judge the agent's work. If another attempt could mend it, also say what to tell it."""
        command = self.record.verify
        if command and (outcome := self.run_command("verify", command)).failed:
            if outcome.kind != "verify" or (code := outcome.exit_code) in (126, 127):
                return outcome, ""  # it was stopped, or could not be run
            output = self.run.command_output(len(self.runner.steps) - 1, CHECK_BYTES).strip()
            return outcome, VERIFY_PROMPT.format(command=command, code=code, output=output)
        return self.check_answer(self.planner.schema) if self.planner.schema else (success(), "")

    def check_answer(self, schema: Schema) -> tuple[Outcome, str]:
        run = self.as_stored()
        answer = final_answer(run, summarise(run))
        try:
            with time_limit(SCHEMA_SECONDS):  # a pattern can take for ever, and we would be deaf
                complaint = schema.complaint(answer)
        except TimeoutError:
            message = (
                f"Checking the answer took over {SCHEMA_SECONDS} s; simplify the schema's patterns."
            )
            return self.runner.stop_between_steps() or failure("schema", message, 1), ""
        if not complaint:
            return success(), ""
        outcome = failure("schema", f"The answer does not meet the schema: {complaint}.", 1)
        turn = self.runner.steps[run.last_turn]
        turn.status, turn.error = outcome.status, outcome.error
        return outcome, MISMATCH_PROMPT.format(complaint=complaint)

    def run_to_end(self) -> None:
        """The rest of the supervisor's life. The outcome is on disk before the lock is let go."""
        runner = self.runner
        try:
            outcome = self.wait_for_others() or self.wait_for_slot() or self.take_steps()
        except (Error, OSError) as error:
            outcome = failure("agent", explain(error), 1)
        if not runner.is_plain:
            with suppress(OSError):
                runner.save_record()
        runner.fold.facts.final = True
        runner.save()
        record_changes(self.run)
        outcome.duration_sec = round(runner.clock, 2) if self.admitted else None
        record_outcome(self.run, outcome)
        remove_file(self.ticket)
        unlock_file(self.lock)
        os.close(self.lock)
        runner.tree.release()
        wake_queue()


# #################################################################################################
# PART 4. INTERFACES
#
# An `Operation` is a function with a declaration of its arguments. The MCP tool, the command, its
# help and its completion are all made from that declaration, and `Param.check` converts every
# value, and checks its type and range. So the three ways in cannot drift apart.
#
# A handler gets the checked arguments and a `Call`, which stands for whoever is asking: how long
# they will wait, how to show them progress, and how many bytes they can take. It returns plain
# JSON. A result counts as read only once the caller has had it, which is when `Call.delivered` is
# called.
#
# `Server` speaks JSON-RPC and MCP on two streams, with a thread for each request. `AgentServer`
# gives it the operations as tools. The Qodalis proxy, in the next part, is its other subclass.
# #################################################################################################


# === 17. Calls ===================================================================================
# A request in progress, whoever made it: how it waits, and how its reply is made to fit.

WATCHERS: dict[str, set[Call]] = {}  # by run address: the calls that wait for its end


class Call:
    """One request in progress, and what its caller can bear. This one is the library's."""

    room: int | None = None  # bytes for the reply
    tick = 2.0  # seconds between two reports

    def __init__(self, own_runs: dict[int, str] | None = None) -> None:
        import queue

        self.own_runs = own_runs  # a server's: the address of each run that it started
        self.read: list[Run] = []  # those whose whole result is in the reply
        self.cancelled = False  # no reply is wanted
        self.hurried = False  # the reply is wanted now
        self.wake_up: queue.SimpleQueue[None] = queue.SimpleQueue()  # safe in a signal handler

    def started(self, run: Run) -> None:
        if self.own_runs is not None:
            self.own_runs[run.pid] = run.address

    def patience(self, otherwise: float) -> float:
        """Seconds to wait if no timeout is given."""
        return otherwise

    def delivered(self) -> None:
        """The reply has reached the caller, so cleanup may now take the runs in it."""
        for run in self.read:
            remove_file(run.path("unread"))

    def report(self, runs: list[Run]) -> None:
        """Show that a long call is still going."""

    def interrupt(self, cancel: bool) -> None:
        self.cancelled, self.hurried = self.cancelled or cancel, True
        self.wake_up.put(None)

    def ticks(self, runs: list[Run], seconds: float, step: float = FOREVER) -> Iterator[None]:
        """Yield now, then when a run ends or `step` has passed, until the time is up."""
        import queue

        began = time.monotonic()
        deadline, next_report = began + seconds, began + self.tick
        yield
        watched = [watch(run, self) for run in runs if run.id and not run.outcome]
        if not all(run.id for run in runs):  # the npm tool's runs hold no lock to wait on
            step = min(step, 0.1)
        try:
            while not self.hurried and (now := time.monotonic()) < deadline:
                if now >= next_report:
                    self.report(runs)
                    next_report = now + self.tick
                with suppress(queue.Empty):
                    self.wake_up.get(timeout=min(deadline - now, next_report - now, step))
                yield
        finally:
            for waiters in watched:
                waiters.discard(self)

    def fit(self, build: Callable[[int], T], most: int) -> T:
        """Build the reply with the greatest n, from 0 to `most`, that there is room for."""
        reply = build(most)
        if self.fits(reply):
            return reply
        low, high = 0, most - 1
        while low < high:
            middle = (low + high + 1) // 2
            low, high = (middle, high) if self.fits(build(middle)) else (low, middle - 1)
        return build(low)

    def fits(self, reply: Any) -> bool:
        return self.room is None or len(compact(reply)) <= self.room


def watch(run: Run, call: Call) -> set[Call]:
    """Wake `call` when the run ends. Waiters share one thread, which a timeout cannot leak."""

    def wait_for_end() -> None:
        with suppress(OSError):
            is_locked(run.path("lock"), block=True)
        for waiter in list(WATCHERS.pop(run.address)):
            waiter.wake_up.put(None)

    fresh = {call}
    waiters = WATCHERS.setdefault(run.address, fresh)
    if waiters is fresh:
        start_thread(wait_for_end)
    else:
        waiters.add(call)
        if WATCHERS.get(run.address) is not waiters:  # its thread ended before it saw us
            call.wake_up.put(None)
    return waiters


def wait_for(
    call: Call, runs: list[Run], seconds: float, enough: Callable[..., bool] = all
) -> bool:
    return any(enough([settle(run) for run in runs]) for _ in call.ticks(runs, seconds))


# === 18. Declarations ============================================================================
# An operation is declared once. Its MCP tool, its command and their checks come from that.


class Param:
    """One argument. `flags` are its command-line spellings; a capitalised one is positional."""

    KINDS: Json = {  # the JSON Schema, the words for what is expected, and its name in --help
        "text": ({"type": "string"}, "text", "TEXT"),
        "prose": ({"type": "string"}, "text", "TEXT"),  # in no argv, so it may hold a NUL
        "texts": ({"type": "array", "items": {"type": "string"}}, "a list of texts", "TEXT"),
        "json": ({"type": "object"}, "a JSON object", "FILE"),
        "flag": ({"type": "boolean"}, "true or false", ""),
        "number": ({"type": "number"}, "a number", "N"),
        "whole": ({"type": "number"}, "a whole number", "N"),
        "pid": ({"type": "number"}, "the pid of a run", "RUN"),
        "pids": ({"type": "array", "items": {"type": "number"}}, "a list of pids", "RUN"),
    }

    def __init__(
        self,
        name: str,
        kind: str,
        about: str = "",
        flags: str = "",
        *,
        required: bool = False,
        choices: Sequence[str] = (),
        within: tuple[float, float] = (0, 2**53),
        only: str = "",  # "mcp" or "shell"
        shell_about: str = "",  # where what a model is told would mislead a person
        never_empty: bool = False,  # in the shell, where an empty value otherwise counts as none
        zero_counts: bool = False,  # elsewhere, where 0 is otherwise a client's way to leave it out
    ) -> None:
        self.zero_counts = zero_counts
        self.name, self.kind, self.about, self.required = name, kind, about, required
        self.choices, self.within, self.only = choices, within, only
        self.shell_about, self.never_empty = shell_about or about, never_empty or bool(choices)
        self.flags = (flags or f"--{name.replace('_', '-')}").split()
        self.flags += [f"--{name}"] if "_" in name else []

    def schema(self) -> Json:
        return {**self.KINDS[self.kind][0], **present(enum=self.choices, description=self.about)}

    @property
    def item(self) -> Param | None:
        """If it takes a list, what each item is."""
        return Param(self.name, self.kind[:-1]) if self.kind.endswith("s") else None

    def from_text(self, text: str) -> Any:
        """The shell has only text, and some clients send all so. `check` refuses the rest."""
        if self.kind in ("text", "prose"):
            return text
        with suppress(ValueError):
            value = parse_json(text.strip().lower() if self.kind == "flag" else text.strip())
            # `null` is what jq prints for a missing key, so it must not pass for "none given".
            if isinstance(value, list) or (value is not None and self.kind != "texts"):
                return value
        if self.kind == "pids":
            return re.split(r"[\s,]+", text.strip("[] ")) if text.strip() else None
        return float(text) if re.fullmatch(r"[0-9]*\.[0-9]{1,9}", text) and not self.item else text

    def check(self, value: Any, label: str, lenient: bool) -> Any:
        """Return the value as handlers get it, or None if it counts as not given.

        Clients that must fill in every argument send 0 and empty values, which is to be `lenient`.
        """
        given = value
        if isinstance(value, str):
            value = self.from_text(value) if value.strip() else None
        zero = type(value) in (int, float) and self.zero_counts
        if value is None or (lenient and not value and not zero):
            return None
        if self.item:
            items = value if isinstance(value, (list, tuple)) else [value]
            checked = [self.item.check(item, f"Each of {label}", False) for item in items]
            if None in checked and self.kind == "pids":  # leaving it out could mean all the runs
                raise UsageError(f"{label} has an empty item in {quote(given)}; give pids alone.")
            return [item for item in checked if item is not None] or None
        if self.choices and value not in self.choices:
            hint = suggestion(str(value)[:50], self.choices, f"use {', '.join(self.choices)}.")
            raise UsageError(f"{label} cannot be {quote(value)}; {hint}")
        if self.kind in ("text", "prose") and isinstance(value, str):
            if "\0" in value and self.kind == "text":
                raise UsageError(f"{label} has a NUL character in {quote(value)}; remove it.")
            return value
        if self.kind == "json" and isinstance(value, dict):
            return value
        if self.kind == "flag" and value in (True, False):
            return bool(value)
        return self.check_number(value, f"{label} must be {self.wanted()}, not {quote(given)}.")

    def check_number(self, value: Any, complaint: str) -> float:
        low, high = (1, 2**53) if self.kind == "pid" else self.within
        numeric = self.kind in ("number", "whole", "pid") and type(value) in (int, float)
        if numeric and low <= value <= high and (self.kind == "number" or value == int(value)):
            return float(value) if self.kind == "number" else int(value)
        raise UsageError(complaint)

    def wanted(self) -> str:
        (low, high), words = self.within, str(self.KINDS[self.kind][1])
        if self.kind not in ("number", "whole"):
            return f"one of {', '.join(self.choices)}" if self.choices else words
        return f"{words} from {low:g} " + (f"to {high:g}" if high < 2**53 else "up")


def checked(params: Iterable[Param], given: Json, side: str) -> Json:
    """The arguments that were given, as a handler gets them. `side` is "mcp" or "shell"."""
    arguments = {}
    for param in params:
        label = param.flags[0] if side == "shell" else param.name
        value = param.check(given.get(param.name), label, lenient=side != "shell")
        if value is not None:
            arguments[param.name] = value
        elif param.required:
            raise UsageError(f"{label} is missing; give {param.wanted()}.")
    return arguments


class Operation:
    """Decorates a handler. It is an MCP tool if it names a `tool`, and a command likewise."""

    def __init__(
        self,
        tool: str,
        command: str,
        about: str,
        *params: Param,
        shell_about: str = "",
        strict: bool = False,
        **hints: bool,
    ) -> None:
        self.tool, self.command, self.about, self.params = tool, command, about, params
        self.shell_about, self.strict = shell_about or about, strict
        self.hints = {f"{name}Hint": value for name, value in hints.items()}

    def __call__(self, handler: Callable[[Call, Json], Any]) -> Operation:
        self.handler = handler
        OPERATIONS.append(self)
        return self

    def params_for(self, side: str) -> list[Param]:
        return [param for param in self.params if param.only in ("", side)]

    def perform(self, call: Call, given: Json, side: str = "mcp") -> Any:
        params = {param.name: param for param in self.params_for(side)}
        for name in given:
            # To ignore a shell's option here could widen the call.
            if name not in params and (self.strict or any(p.name == name for p in self.params)):
                flag = f"--{name.replace('_', '-')}"
                meant = next((p.name for p in params.values() if flag in p.flags), name[:50])
                hint = suggestion(meant, params, "leave it out.")
                raise UsageError(f"{self.tool} has no argument {quote(name)}; {hint}")
        return self.handler(call, checked(params.values(), given, side))


OPERATIONS: list[Operation] = []
PID = Param("pid", "pid", flags="RUN", required=True, never_empty=True)
PIDS = Param("pids", "pids", flags="RUN...", required=True)
VERBOSE = Param("verbose", "flag", "Add the prompt and tool calls.")
ANY = Param("any", "flag", "Return as soon as one has ended.")


# === 19. Results =================================================================================
# What a caller is told of a run. Over MCP it must fit a reply, so every long part can be cut.

BOUND_WARNING = "This client keeps its processes in a Windows job, so the run may end with it."
LOG_TAIL, VERBOSE_LOG_TAIL = 500, MB  # characters of each raw log


class Result:
    """A run's result object, which can be rendered at any size."""

    def __init__(self, run: Run, room: int | None, verbose: bool = False, offset: int = 0) -> None:
        """Read the run once. `render` may then be tried at many sizes."""
        self.run, self.verbose, self.offset = run, verbose, offset
        self.facts, self.steps = summarise(run), run.steps
        self.message = run.answer(offset, None if room is None else room + 1)
        self.tools, self.all_tools = tool_calls(run, room) if verbose else ([], True)
        self.answered = bool(self.message or (offset and run.answer(0, 1)))
        self.has_output = self.answered or bool(self.tools or present(**self.facts.extra))
        self.log_tail = min(VERBOSE_LOG_TAIL if verbose else LOG_TAIL, room or sys.maxsize)
        self.logs: dict[str, tuple[str, str]] = {}  # for each stream: its file, and its end
        wants_logs = run.status == "failed" and reader_of(run.record).logs_on_failure
        for name in ("stdout", "stderr") if wants_logs or not self.has_output else ():
            file = step_file(f"{name}.log", run.last_turn)
            self.logs[name] = file, run.tail(file, self.log_tail * 4 + 4)
        self.prompt = run.prompt() if verbose else ""
        self.output: Json = {}
        if run.record.has_schema and run.status == "completed" and not offset:
            with suppress(ValueError):
                self.output = {"output": answer_value(final_answer(run, self.facts))}
        self.changes = run.read("changes.json") if run.outcome else {}
        self.rest = (self.ending(run.outcome) if run.outcome else self.progress()) | self.details()
        run.check_stored()

    def ending(self, outcome: Outcome) -> Json:
        ending = {} if outcome.duration_sec is None else {"duration_sec": outcome.duration_sec}
        if not outcome.failed:
            return ending
        error = outcome.error or diagnose(self.run, self.facts, outcome.exit_code).error
        return {"error": error, **ending}

    def progress(self) -> Json:
        facts, now = self.facts, time.time()
        return present(
            queued=self.run.has("queued"),
            warning=self.run.record.bound and BOUND_WARNING,
            doing=facts.doing,
            retrying=facts.retrying,
            background_tasks=facts.background_tasks,
            wakes_at=now < facts.wake_at < 2**33 and timestamp(facts.wake_at),
            duration_sec=facts.began and round(now - facts.began, 2),
        )

    def details(self) -> Json:
        run, facts, numbers = self.run, self.facts, range(len(self.steps))
        return present(
            name=run.record.name,
            verify=self.verdict(),
            steps=len(numbers) > 1 and list(map(self.describe_step, numbers[-50:])),
            usage=total_usage(facts),
            api_key_source=facts.api_key,
            access=run.marker.access != "full" and run.marker.access,
            denied_tools=facts.denied,
            handoff_from=run.record.handoff_from,
            review_of=run.record.review_of,
            **self.worktree_details(),
        )

    def verdict(self) -> Json:
        """The last check that ran to its end."""
        for number, step in reversed(list(enumerate(self.steps))):
            if step.kind == "verify" and step.status:
                passed = step.status == "completed"
                if passed and number < self.run.last_turn:  # the agent has worked since
                    return {}
                size = LOG_TAIL if passed and not self.verbose else CHECK_BYTES
                output = self.run.command_output(number, size)
                return {"passed": passed, "exit_code": step.exit_code, "output": output}
        return {}

    def describe_step(self, number: int) -> Json:
        step, is_last_turn = self.steps[number], number == self.run.last_turn
        usage = self.facts.usage if is_last_turn else self.facts.earlier_usage.get(str(number))
        return present(
            kind=step.kind,
            model=step.model or step.agent,
            status=step.status or ("failed" if self.run.outcome else "running"),
            error_kind=step.error.get("kind"),
            usage=usage,
        )

    def worktree_details(self) -> Json:
        if not (worktree := Worktree.of(self.run)):
            return {}
        about = {"path": worktree.path, "exists": worktree.exists}
        about |= present(empty_submodules=self.run.record.empty_submodules)
        details = {
            key: self.changes.get(key) for key in ("changes_error", "kept", "left_out", "not_work")
        }
        if self.run.outcome and not self.changes:
            details["changes_error"] = "Its changes were never measured; see them with diff."
        return {"worktree": about, **details}

    def render(self, cap: int) -> Json:
        """The object with each long part cut to about `cap` characters, and marked if it was."""
        run, cut = self.run, {}

        def mark(key: str, file: str, was_cut: bool) -> None:
            if was_cut:
                cut[key] = run.path(file)

        result: Json = {"pid": run.pid, "agent": run.record.agent, "status": run.status}
        result.update(
            exitCode=run.outcome and run.outcome.exit_code, model=run.record.model or None
        )
        if self.verbose:
            result.update(startTime=run.record.start_time, workFolder=run.record.work_folder)
            result["prompt"] = self.prompt[:cap]
            mark("prompt", "meta.json", len(self.prompt) > cap)
        result.update(present(session_id=self.facts.session_id))
        if self.has_output:
            tools = leading(self.tools, cap)
            result["agentOutput"] = self.agent_output(self.message[:cap], tools)
            mark("tools", "stdout.log", tools is not self.tools or not self.all_tools)
        if self.output:  # a value cannot be cut, so it is whole or absent
            fits = len(compact(self.output)) <= max(cap, 100)
            result.update(self.output if fits else {})
            mark("output", "answer.txt", not fits)
        result.update(self.rest)
        if len(printed := pick(result, str, "verify", "output")) > cap:
            result["verify"] = {**result["verify"], "output": printed[len(printed) - cap :]}
        if "error" in result:
            message = pick(result, str, "error", "message")
            result["error"] = {**result["error"], "message": shorten(message, max(cap, 100))}
        for name, (file, text) in self.logs.items():
            result[name] = text[max(len(text) - min(cap, self.log_tail), 0) :]
            mark(name, file, result[name] != text)
        if isinstance(changes := self.changes.get("changes"), list):
            result["changes"] = leading(changes, cap)
            mark("changes", "changes.json", result["changes"] is not changes)
        if len(self.message) > cap:
            result["next_offset"] = self.offset + cap
        return {**result, **present(truncated=cut)}

    def agent_output(self, message: str, tools: list[Json]) -> Json:
        output = {
            "message": message if self.answered else None,
            "session_id": self.facts.session_id or None,
            **self.facts.extra,
            **present(tools=tools),
        }
        return output if self.verbose else {k: v for k, v in output.items() if v is not None}

    def outline(self) -> Json:
        """The least that a result may be, when very many share one reply."""
        return {"pid": self.run.pid, "status": self.run.status, "truncated": True}


def total_usage(facts: Facts) -> Json:
    """A cost that only some of the steps know would be too low, so it is left out."""
    parts = [part for part in (*facts.earlier_usage.values(), facts.usage) if part]
    keys = [key for key in (parts[0] if parts else ()) if all(key in part for part in parts)]
    return {key: round(sum(part[key] for part in parts), 8) for key in keys}


def leading(items: list[Json], cap: int) -> list[Json]:
    """The list itself if it fits in `cap` bytes, or else its first items with long texts cut."""
    if cap == sys.maxsize or (len(items) * 10 <= cap and len(compact(items)) <= cap + 2):
        return items
    kept = []
    for item in items:
        item = clip(item, min(cap // 4, 2000))
        if (cap := cap - len(compact(item))) < 0:
            break
        kept.append(item)
    return kept


def render_results(call: Call, results: list[Result], timed_out: bool = False) -> list[Json]:
    """Render results within the call's room, and note which have now been read whole."""

    def flag(rendered: Iterable[Json]) -> list[Json]:
        late = {"timed_out": True} if timed_out else {}
        return [{**one, **late} if one["status"] == "running" else one for one in rendered]

    reply = call.fit(lambda cap: flag(r.render(cap) for r in results), call.room or sys.maxsize)
    if not call.fits(reply):
        reply = flag(result.outline() for result in results)
    for result, rendered in zip(results, reply, strict=True):
        whole = "agent" in rendered and "next_offset" not in rendered
        if result.run.outcome and whole:
            call.read.append(result.run)
    return reply


# === 20. Operations ==============================================================================
# All that a caller can ask for. Each names its MCP tool and then its command; either may be none.

# --- Starting, listing and waiting ---


@Operation(
    "run",
    "run",
    "Start a coding agent in the background; returns its pid. It sees only the prompt, and "
    "outlives this client. For parallel work start several, each with a worktree if they edit, "
    "then wait for all. Give verify whenever a command can check the work. Start a pipeline's "
    "runs at once: after, follow_up and review wait for runs that are still going.",
    Param("prompt", "prose", "The whole task.", "PROMPT... --prompt"),
    Param("prompt_file", "text", "A file that holds the prompt."),
    Param(
        "workFolder",
        "text",
        "Full path. Required, except with follow_up or review.",
        "--cwd --workFolder --work-folder",
        shell_about="Where the agent works; default: the current folder.",
    ),
    Param(
        "model",
        "text",
        "Picks the agent too.",
        "--model -m",
        shell_about="A model or alias from `ai-cli models`. It picks the agent too. "
        "Default: the config's default_model, or else Claude.",
    ),
    Param("reasoning_effort", "text", "low, medium, high, xhigh, max..."),
    Param("session_id", "text", "Continue this session."),
    Param(
        "name",
        "text",
        "A label.",
        shell_about="A label for the run and its follow-ups, which goes wherever a pid does.",
    ),
    Param(
        "wait",
        "flag",
        "Wait for the answer.",
        shell_about="Wait, and print the answer.",
    ),
    Param(
        "follow_up",
        "pid",
        "Run to continue, with its settings; any model may take over.",
        never_empty=True,
    ),
    Param("review", "pid", "Run whose diff a new read-only agent reviews.", never_empty=True),
    Param(
        "access",
        "text",
        "Default full: no approvals. Below that, most agents run no commands.",
        choices=ACCESS_LEVELS,
    ),
    Param("worktree", "flag", "Work in a private copy; apply it later."),
    Param("base", "text", "Start the worktree clean, at this commit.", never_empty=True),
    Param("interrupt", "flag", "With follow_up: stop that run now, to steer it."),
    Param("after", "pids", "Start when these runs complete, and get their answers."),
    Param(
        "setup",
        "text",
        "Command that prepares the worktree: npm ci.",
        never_empty=True,
    ),
    Param(
        "verify",
        "text",
        "Command that must pass, such as the tests; the agent fixes failures.",
        never_empty=True,
    ),
    Param(
        "attempts",
        "whole",
        "For verify and output_schema; default 3.",
        within=(1, 100),
        never_empty=True,
    ),
    Param(
        "output_schema",
        "json",
        "JSON Schema for the answer, returned as output.",
        shell_about="A file with a JSON Schema that the answer must meet.",
        never_empty=True,
    ),
    Param("fallback", "texts", "Models that take over after a quota error or outage."),
    Param("max_seconds", "number", "Stop after this long.", within=(0.001, 2**53)),
    Param("idle_seconds", "number", "Stop after this long silent.", within=(0.001, 2**53)),
    Param(
        "agent_arg",
        "texts",
        "One more word for the agent's command line.",
        only="shell",
    ),
    Param("quiet", "flag", "Print just the pid.", "--quiet -q", only="shell"),
    shell_about="Start an agent in the background. The prompt is read from stdin if none is given, "
    "or where - is among its words. "
    "Under --wait, Ctrl-C kills the run.",
    strict=True,  # a misspelt `access` must not mean full access
    destructive=True,
)
def start_run(call: Call, arguments: Json) -> Json:
    run = start_supervisor(Plan(arguments, remote=call.own_runs is not None).job())
    call.started(run)
    if arguments.get("wait"):
        ended = wait_for(call, [run], call.patience(FOREVER))
        return render_results(call, [Result(run, call.room)], timed_out=not ended)[0]
    message = f"{run.record.agent} is working in the background; wait for pid {run.pid}."
    started = {"pid": run.pid, "status": "started", "agent": run.record.agent, "message": message}
    return started | present(
        queued=run.has("queued"),
        access=run.marker.access != "full" and run.marker.access,
        handoff_from=run.record.handoff_from,
        warning=run.record.bound and BOUND_WARNING,
    )


@Operation(
    "list_processes",
    "ps",
    "List runs, oldest first.",
    Param("all", "flag", "From every folder.", only="mcp"),
    Param("here", "flag", "Only the runs under this folder.", only="shell"),
    Param(
        "status",
        "text",
        "A queued run counts as running too.",
        choices=("running", "queued", "completed", "failed"),
        only="shell",
    ),
    Param("quiet", "flag", "Print just the pids.", "--quiet -q", only="shell"),
    shell_about="List runs, with their cost and the work that is waiting to be applied.",
    readOnly=True,
)
def list_runs(call: Call, arguments: Json) -> list[Json]:
    runs = []
    for run in runs_to_list(call, arguments):
        with suppress(UnknownRun):
            settle(run)
            runs.append(run)
    keepers = set() if arguments.get("quiet") else keepers_of_work(runs)
    if status := arguments.get("status"):
        runs = [run for run in runs if status in (run.status, is_queued(run) and "queued")]
    runs.reverse()
    runs.sort(key=lambda run: bool(run.outcome))  # those that are going are the last to be left out
    most = len(runs) if call.room is None else call.room // 100
    rows = [list_row(run) | (work_row(run) if run in keepers else {}) for run in runs[:most]]

    def newest(count: int) -> list[Json]:
        kept = sorted(rows[:count], key=lambda row: (row["startTime"], row["pid"]))
        omitted = present(older_runs_omitted=len(runs) - count)
        return [{**row, **omitted} for row in kept[:1]] + kept[1:]

    return call.fit(newest, len(rows))


def runs_to_list(call: Call, arguments: Json) -> list[Run]:
    if arguments.get("here"):
        return runs_here()
    if call.own_runs is None or arguments.get("all"):
        return oldest_first(map(Run.load, run_folders()))
    found = own_runs(call)
    with suppress(Error):  # the server's folder may have been deleted
        found += runs_here()
    return oldest_first({run.folder: run for run in found}.values())


def own_runs(call: Call) -> list[Run]:
    return oldest_first(map(Run.at, list((call.own_runs or {}).values())))


def is_queued(run: Run) -> bool:
    return not run.outcome and run.has("queued")


def keepers_of_work(runs: list[Run]) -> set[Run]:
    """A worktree's work is listed once: with its newest run that is no review, once that ends."""
    in_worktrees = [run for run in runs if run.record.worktree]
    in_worktrees.sort(key=lambda run: not run.record.reviews)
    newest = {pick(run.record.worktree, str, "id"): run for run in in_worktrees}
    return {run for run in newest.values() if run.outcome}


def list_row(run: Run) -> Json:
    record = run.record
    return {
        "pid": run.pid,
        "agent": record.agent,
        "status": run.status,
        "model": record.model or None,
        "workFolder": record.work_folder,
        "startTime": record.start_time,
        "prompt": record.title or one_line(record.prompt, 60),
    } | present(
        queued=is_queued(run),
        error_kind=run.outcome and run.outcome.kind,
        name=record.name,
        follows=record.follows and pid_in(record.follows),
        review_of=record.review_of,
        after=[pid_in(address) for address in record.after],
        cost_usd=total_usage(Facts(run.read("summary.json"))).get("cost_usd"),
    )


def work_row(run: Run) -> Json:
    try:
        tally = find_tally(worktree := Worktree(run.record.worktree))
    except (Error, OSError):  # `diff` says why
        return {"work": "unknown"}
    discarded = bool(tally.files) and not worktree.exists
    return present(work=tally.state, unapplied_files=tally.files, discarded=discarded)


@Operation(
    "get_result",
    "result",
    "Get a run's status and answer so far, without waiting.",
    PID,
    VERBOSE,
    Param("offset", "whole", "The next_offset of a message that was cut."),
    shell_about="Print a run's status and its answer so far.",
    readOnly=True,
)
def get_result(call: Call, arguments: Json) -> Json:
    run, offset = find_run(arguments["pid"]), arguments.get("offset", 0)
    found = Result(run, call.room, arguments.get("verbose", False), offset)
    return render_results(call, [found])[0]


@Operation(
    "wait",
    "wait",
    "Wait for runs and return their results. If some have timed_out, they go on: wait again.",
    Param("pids", "pids", required=True, only="mcp"),
    Param("pids", "pids", flags="RUN...", only="shell"),
    Param(
        "timeout",
        "number",
        "Seconds; 0 for no limit. Best left out.",
        shell_about="Seconds; default 180, 0 for no limit.",
        zero_counts=True,
    ),
    ANY,
    VERBOSE,
    Param("check", "flag", "Exit with 1 if a run has failed.", only="shell"),
    shell_about="Wait for runs and print their answers. With none named, it is all that are going "
    "under this folder. Exits with 124 at the timeout; the runs go on then, and after Ctrl-C.",
    readOnly=True,
)
def wait_for_runs(call: Call, arguments: Json) -> list[Json]:
    pids, verbose = arguments.get("pids", []), arguments.get("verbose", False)
    if call.room and len(pids) > 400:  # more would not fit in a reply
        raise UsageError(f"pids has {len(pids)} entries; wait for at most 400 at a time.")
    runs = {pid: find_run(pid) for pid in pids}
    seconds = (arguments["timeout"] or FOREVER) if "timeout" in arguments else call.patience(180)
    enough = any if arguments.get("any") and runs else all
    ended = wait_for(call, list(runs.values()), seconds, enough)
    results = {pid: Result(run, call.room, verbose) for pid, run in runs.items()}
    return render_results(call, [results[pid] for pid in pids], timed_out=not ended)


# --- Looking on ---

PEEK_EVENTS = 50


class Window:
    """The events of one run that a peek has gathered."""

    SHOWN = (
        *("kind", "ts", "text", "phase", "tool", "summary", "id", "server", "summary_truncated"),
        *("status", "exit_code", "duration_ms"),
    )

    def __init__(self, pid: int, position: int | None, with_tools: bool) -> None:
        """Begin at a cursor's `position` in the events or, with none, at this moment."""
        self.pid, self.with_tools = pid, with_tools
        self.found: list[tuple[Json, int]] = []  # each with the position after it
        self.run: Run | None = None
        self.error: str | None = None
        self.start = self.position = 0
        self.old_output = (0, 0)  # a step, and a place in its log
        try:
            self.run = find_run(pid)
        except Error as error:
            self.error = "process not found" if isinstance(error, UnknownRun) else str(error)
            return
        stored = pick(summarise(self.run).events_seal, int, "size")
        if position is None:  # what the agent wrote before now is old, even if not yet folded
            position, last = stored, len(self.run.steps) - 1
            self.old_output = last, file_size(self.run.path(step_file("stdout.log", last)))
        with self.run.open("events.jsonl") as file:
            file.seek(max(position - 1, 0))
            if position and file.read(1) != b"\n":
                raise UsageError(f'The cursor does not fit run {pid}; begin again with "start".')
        self.start = self.position = position

    def gather(self) -> bool:
        """Read what is new, and say whether more can come."""
        if not self.run:
            return False
        ring(self.run.path("bell"))  # a supervisor that is idle reads the log only now and then
        summarise(self.run)
        for event, after in self.run.events(self.position):
            if self.full:
                break
            self.position = after
            wanted = event["kind"] == "message" or self.with_tools or event.get("at") == sys.maxsize
            if wanted and (pick(event, int, "step"), pick(event, int, "at")) > self.old_output:
                self.found.append(({k: v for k, v in event.items() if k in self.SHOWN}, after))
        return not self.run.outcome

    @property
    def full(self) -> bool:
        return len(self.found) > PEEK_EVENTS

    def cursor(self, count: int) -> str:
        if count >= len(self.found):
            return f"{self.pid}:{self.position}"
        return f"{self.pid}:{self.found[count - 1][1] if count else self.start}"

    def render(self, count: int, cap: int) -> Json:
        run, events = self.run, [event for event, _ in self.found[:count]]
        for index, event in enumerate(events):
            if run and len(text := pick(event, str, "text")) > cap:
                events[index] = {**event, "text": text[:cap], "full_text": run.path("events.jsonl")}
        status = run.status if run else "not_found"
        return {
            "pid": self.pid,
            "agent": run.record.agent if run else None,
            "status": status,
            "events": events,
            "truncated": len(self.found) > count,
            "error": self.error,
            **present(queued=status == "running" and run and run.has("queued")),
        }


def parse_cursor(cursor: str) -> dict[int, int]:
    if cursor == "start":
        return {}
    if not re.fullmatch(r"([0-9]{1,16}:[0-9]{1,15}(,(?=.)|\Z))+", cursor):
        raise UsageError(f'{quote(cursor)} is not a cursor; pass back a peek\'s, or "start".')
    return {int(pid): int(position) for pid, position in re.findall(r"(\d+):(\d+)", cursor)}


@Operation(
    "peek",
    "peek",
    "Watch runs for a few seconds and return what they say meanwhile.",
    PIDS,
    Param(
        "peek_time_sec",
        "whole",
        "Seconds, 1 to 60; default 10.",
        "--time",
        within=(1, 60),
        never_empty=True,
    ),
    Param("include_tool_calls", "flag", "Show tool calls too."),
    Param("cursor", "text", 'The last reply\'s cursor, to miss nothing, or "start".'),
    readOnly=True,
)
def peek(call: Call, arguments: Json) -> Json:
    pids, began = list(dict.fromkeys(arguments["pids"])), time.time()
    if len(pids) > 32:
        raise UsageError(f"pids has {len(pids)} different entries; peek at 32 at most.")
    cursor = parse_cursor(arguments["cursor"]) if "cursor" in arguments else None
    tools = arguments.get("include_tool_calls", False)
    windows = [Window(pid, None if cursor is None else cursor.get(pid, 0), tools) for pid in pids]
    runs = [window.run for window in windows if window.run]
    for _ in call.ticks(runs, arguments.get("peek_time_sec", 10), step=0.1):
        going = [window.gather() for window in windows]
        if not any(going) or (cursor is not None and any(window.full for window in windows)):
            break
    elapsed = round(time.time() - began, 2)
    others = [f"{pid}:{at}" for pid, at in (cursor or {}).items() if pid not in pids][:64]

    def reply(count: int, cap: int = sys.maxsize) -> Json:
        return {
            "peek_started_at": timestamp(began),
            "observed_duration_sec": elapsed,
            "processes": [window.render(count, cap) for window in windows],
            "cursor": ",".join([window.cursor(count) for window in windows] + others),
        }

    # Fewer events first, since the cursor brings the rest; one each is cut only if it must be.
    shown = call.fit(lambda more: reply(1 + more), PEEK_EVENTS - 1)
    return shown if call.fits(shown) else call.fit(lambda cap: reply(1, cap), call.room or 0)


@Operation(
    "",
    "logs",
    "Print a run's conversation from the start.",
    PID,
    Param("follow", "flag", "Keep printing until the run ends.", "--follow -f"),
)
def read_logs(call: Call, arguments: Json) -> Iterator[Json]:
    run, position = find_run(arguments["pid"]), 0
    yield {"kind": "prompt", "ts": run.record.start_time, "text": run.prompt()}
    for _ in call.ticks([run], FOREVER if arguments.get("follow") else 0, step=0.1):
        ring(run.path("bell"))
        summarise(run)
        for event, after in run.events(position):
            position = after
            yield {key: value for key, value in event.items() if key != "at"}
        if run.outcome:
            break
    yield {
        "kind": "status",
        "pid": run.pid,
        "status": "running",
        **(run.outcome.dump() if run.outcome else {}),
    }


# --- Stopping and tidying ---


@Operation(
    "kill_process",
    "",
    "Stop a run and every process that it started.",
    PID,
    destructive=True,
)
def kill_run(call: Call, arguments: Json) -> Json:
    return stop_runs([find_run(arguments["pid"])])[0]


@Operation("", "kill", "Stop runs, and every process that they started.", PIDS)
def kill_runs(call: Call, arguments: Json) -> Json | list[Json]:
    replies = stop_runs([find_run(pid) for pid in dict.fromkeys(arguments["pids"])])
    return replies if len(arguments["pids"]) > 1 else replies[0]


def stop_runs(runs: list[Run]) -> list[Json]:
    """Ask each run's supervisor to stop it, and wait. No signal is sent from here."""
    going = oldest_first(run for run in runs if not settle(run))
    for run in going:
        if not run.id:
            raise Error(f"Run {run.pid} belongs to the npm tool; stop it with that tool's kill.")
    for run in reversed(going):  # newest first, or a queued one would take a slot that we freed
        with suppress(FileNotFoundError):
            request_stop(run)
    wait_for(Call(), going, 5 * GRACE_SECONDS)  # even if the caller is in a hurry
    return [describe_stop(run, was_going=run in going) for run in runs]


def describe_stop(run: Run, was_going: bool) -> Json:
    """For a run that had ended, this first stops what it left running."""
    if not run.outcome:
        message = "The run has been told to stop but has not yet; its supervisor may be paused."
        return {"pid": run.pid, "status": "running", "message": message}
    earlier = run.previous()  # a name stands for the follow-up, though its source may be at work
    note = f"Run {earlier.pid}, which it follows, goes on. " if earlier and earlier.alive() else ""
    if was_going and (run.outcome.kind == "killed" or run.outcome.cancels):
        message = f"The run was stopped. {note}{KILL_LIMIT}"
        return {"pid": run.pid, "status": "terminated", "message": message.strip()}
    more = ", and what it left running was stopped" if stop_leftovers_of([run]) else ""
    message = f"The run had already ended{more}. {note}{ENDED_KILL_LIMIT}"
    return {"pid": run.pid, "status": run.status, "message": message.strip()}


@Operation(
    "cleanup_processes",
    "cleanup",
    "Delete this server's ended runs whose results were read.",
    Param("pids", "pids", "Delete these, read or not.", "RUN..."),
    Param("force", "flag", "Unread ones too."),
    Param(
        "older_than",
        "text",
        "Only those that ended this long ago: 30m, 12h, 7d.",
        only="shell",
        never_empty=True,
    ),
    shell_about="Delete ended runs: all, or those named. One whose result was never delivered "
    "stays, unless it is named or --force is given.",
    strict=True,  # a misspelt `pids` must not mean all
    destructive=True,
)
def clean_up(call: Call, arguments: Json) -> Json:
    cutoff = timestamp(max(time.time() - parse_age(arguments.get("older_than", "0s")), 0))
    if "pids" in arguments:
        runs = [find_run(pid) for pid in dict.fromkeys(arguments["pids"])]
    elif call.own_runs is None:
        runs = oldest_first(map(Run.load, run_folders()))
    else:
        runs = own_runs(call)
    spare_unread = "pids" not in arguments and not arguments.get("force")
    removed, kept, waiting = [], [], [run for run in ticket_holders() if run.alive()]
    for run in runs:
        with suppress(UnknownRun):
            reason = reason_to_keep(run, spare_unread, waiting)
            if "older_than" in arguments and end_time(run) > cutoff:
                continue
            if reason:
                kept.append({"pid": run.pid, "reason": reason})
            elif remove_with_work(run):
                removed.append(run.pid)
    remove_debris()
    remove_unused_worktrees()
    message = f"Removed {counted(len(removed), 'run')} and kept {len(kept)}."

    def reply(count: int) -> Json:
        listed = {"removed": len(removed), "removedPids": removed[:count], "message": message}
        return listed | present(kept=kept[:count], truncated=count < max(len(removed), len(kept)))

    return call.fit(reply, len(runs))


def remove_with_work(run: Run) -> bool:
    """A discarded worktree's saved work goes with the last run of its chain."""
    if not (worktree := Worktree.of(run)):
        return remove_run(run)
    with holding(worktree):
        if worktree.exists:  # a follow-up has just checked it out again
            return False
        if all(other.id == run.id for other in worktree.runs()):
            delete_worktree(worktree)
        return remove_run(run)


def parse_age(text: str) -> float:
    units = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 7 * 86400}
    if not (match := re.fullmatch(r"([0-9]{1,9}(?:\.[0-9]+)?) ?([smhdw])", text.strip())):
        raise UsageError(f"{quote(text)} is not an age; write it like 30m, 12h or 7d.")
    return float(match[1]) * units[match[2]]


def end_time(run: Run) -> str:
    return (run.outcome and run.outcome.end_time) or run.record.start_time


def reason_to_keep(run: Run, spare_unread: bool, waiting: list[Run]) -> str:
    if not settle(run):
        return "it is still running"
    if waiter := next((w for w in waiting if run.address in sources_of(w.record)), None):
        return f"run {waiter.pid} needs it"
    if (worktree := Worktree.of(run)) and worktree.exists:
        return "its worktree is still there; discard it first"
    if spare_unread and run.has("unread"):
        return "its result has not been read; read it, or use force"
    return ""


# --- Agents, models and aliases ---


def in_parallel(action: Callable[[Backend], T], backends: Iterable[Backend]) -> list[T]:
    from concurrent.futures import ThreadPoolExecutor

    with ThreadPoolExecutor(16) as pool:
        return list(pool.map(action, backends))


@Operation(
    "doctor",
    "doctor",
    "Report which agent CLIs are installed.",
    Param("deep", "flag", "Also run each for its version and login state.", only="shell"),
    readOnly=True,
)
def doctor(call: Call, arguments: Json) -> Json:
    deep = arguments.get("deep", False)
    checks = {"binaryAvailability": True, "pathResolution": True, "loginState": deep}
    report: Json = {"checks": {**checks, "termsAcceptance": False}}
    backends, errors = {name: Backend(name, {}) for name in AGENTS}, []
    try:
        config = Config()
        errors += config.list_aliases().get("errors", [])
        for name in config.agents:
            try:
                backends[name] = config.backend(name)
            except Error as error:
                errors.append(str(error))
    except Error as error:
        errors.append(str(error))
    every = backends.values()
    findings = in_parallel(examine, every) if deep else map(Backend.locate, every)
    return report | dict(zip(backends, findings, strict=True)) | present(errors=errors)


def examine(backend: Backend) -> Json:
    """Ask a CLI about itself. What it prints of its login is never shown: it may hold a key."""
    found, agent = backend.locate(), backend.agent
    if not found["available"]:
        install = f"Install it: {agent.install()}" if backend.built_in else "Install its program."
        if found["lookup"] == "env":
            install = f"Fix or unset {backend.variable}, which names no program."
        return {**found, "nextStep": found.get("error") or install}
    ready = f"Try it: ai-cli run --wait --model {backend.name} 'Say hello'"
    if not backend.built_in:  # we know no flag that would not be taken for a prompt
        return {**found, "nextStep": ready}
    try:
        launch = backend.launch(os.path.expanduser("~"))
        code, output, _ = launch.ask("--version")
        version = re.search(r"\d+(\.\d+)+", output.decode(errors="replace"))
        if code or not version:
            return {**found, "nextStep": f"It fails to start. Install it again: {agent.install()}"}
        logged_in = agent.logged_in(launch)
    except (Error, OSError) as error:
        return {**found, "nextStep": explain(error)}
    step = f"Log in: {agent.login}" if logged_in is False else agent.obstacle(launch) or ready
    step = agent.too_old(version[0]) or step
    return {**found, "version": version[0], "loggedIn": logged_in, "nextStep": step}


def ask_for_models(backend: Backend) -> tuple[list[str], str]:
    """The models that a CLI offers, or why it named none."""
    try:
        launch = backend.launch(os.path.expanduser("~"))
        models = list(filter(None, backend.agent.live_models(launch)))
    except (Error, OSError) as error:
        return [], explain(error)
    return models, "" if models else "It listed none: it has no such command, or needs a login."


@Operation(
    "models",
    "models",
    "List model names and aliases.",
    Param("live", "flag", "Ask the CLIs; slow."),
    readOnly=True,
)
def list_models(call: Call, arguments: Json) -> Json:
    config = Config()
    lists = config.list_aliases() | {name: list(agent.models) for name, agent in AGENTS.items()}
    rest: Json = present(customAgents=config.custom_agents) | {"dynamicModelBackends": {}}
    for agent in (agent for agent in config.routable if agent.pattern):
        about = {"explicitPrefix": agent.prefix, "explicitPattern": agent.pattern}
        about |= present(discoveryCommand=agent.discovery)
        rest["dynamicModelBackends"][agent.name] = {**about, "modelsAreDynamic": True}
    if arguments.get("live"):
        names, rest["live"] = [name for name in config.installed() if name in lists], {}
        answers = in_parallel(ask_for_models, map(config.backend, names))
        for name, (models, problem) in zip(names, answers, strict=True):
            lists[name], rest["live"][name] = models or lists[name], problem or True
    longest = max(map(len, lists.values()))

    def reply(count: int) -> Json:
        cut = present(truncated=count < longest and "Run `ai-cli models` for the whole lists.")
        return {key: items[:count] for key, items in lists.items()} | rest | cut

    return call.fit(reply, longest)


ALIAS_NAME = Param("name", "text", flags="NAME", required=True)


@Operation("", "alias list", "List the built-in aliases and your own.")
def list_aliases(call: Call, arguments: Json) -> Json:
    config = Config()
    return {"configPath": config.path, **config.list_aliases()}


@Operation(
    "",
    "alias add",
    "Give a model, and optionally an effort, a short name.",
    ALIAS_NAME,
    Param("model", "text", flags="MODEL", required=True),
    Param("fallback", "texts", "A model that takes over after a quota error or an outage."),
    Param(
        "effort",
        "text",
        "Its default effort.",
        "--effort --reasoning-effort --reasoning_effort",
        never_empty=True,
    ),
)
def add_alias(call: Call, arguments: Json) -> Json:
    name, effort = arguments["name"], arguments.get("effort", "").strip().lower()
    with Config.editing(must_exist=False) as config:
        status = "updated" if name in config.user_aliases else "added"
        entry = {
            "model": arguments["model"],
            **present(reasoning_effort=effort, fallback=arguments.get("fallback")),
        }
        config.user_aliases[name] = entry
        alias = config.check_alias(name, entry)
        for other, target in config.aliases.items():
            if dig(target, "model") == name:
                raise Error(f"The alias {other} has {name} as its model; choose another name.")
    return {"status": status, "configPath": config.path, "alias": alias}


@Operation("", "alias rm", "Remove one of your aliases.", ALIAS_NAME)
def remove_alias(call: Call, arguments: Json) -> Json:
    name = arguments["name"]
    with Config.editing(must_exist=True) as config:
        if name not in config.user_aliases:
            hint = suggestion(name, config.user_aliases, "`alias list` shows them.")
            raise Error(f"You have no alias {quote(name)}; {hint}")
        del config.user_aliases[name]
    restored = config.alias(name) if name in BUILT_IN_ALIASES else None
    removed = {"status": "removed", "name": name, "configPath": config.path}
    return removed | present(restoredDefault=restored)


# --- Worktrees ---


MARKERS = Param("markers", "flag", "On a conflict, write git's conflict markers.")


@contextmanager
def held_worktree(pid: int, idle: bool = True, with_work: bool = True) -> Iterator[Worktree]:
    run = find_run(pid)
    if not (worktree := Worktree.of(run)):
        raise Error(f"Run {pid} has no worktree; its changes are in {run.record.work_folder}.")
    with holding(worktree):
        if with_work and not worktree.has_work:
            remedy = "wait until it has started" if worktree.is_awaited() else "start a new run"
            raise Error(f"Run {pid} has no checkout and no saved work; {remedy}.")
        if idle and (other := worktree.occupant()):
            raise Error(f"Run {other.pid} is using that worktree; wait for it, or kill it.")
        yield worktree


def fit_lists(call: Call, reply: Json, **lists: Sequence[Any]) -> Json:
    """Add as much of each list as there is room for. Only `changes` is there when empty."""
    longest = max(map(len, lists.values()))

    def build(count: int) -> Json:
        shown = {key: items[:count] for key, items in lists.items() if items or key == "changes"}
        return reply | shown | present(truncated=count < longest)

    return call.fit(build, longest)


def pathspecs(worktree: Worktree, paths: list[str]) -> Iterator[str]:
    """Paths from the root as `changes` has them, and also from here, as git takes them."""
    for path in paths:
        full = os.path.realpath(absolute(path))
        tops = [
            top for top in (os.path.realpath(worktree.path), worktree.root) if is_within(full, top)
        ]
        plain = not os.path.isabs(path) and ".." not in path.split("/")
        if not tops and not plain:
            raise UsageError(f"{quote(path)} is outside {worktree.root}; give a path inside it.")
        yield from (os.path.relpath(full, top) for top in tops[:1])
        if plain and not (tops and os.path.lexists(path)):
            yield path


@Operation(
    "",
    "diff",
    "Print the work in a run's worktree that is not applied yet, as a patch.",
    PID,
    Param("paths", "texts", "Only these files or folders.", "PATH... --paths"),
    Param("stat", "flag", "Only list the files, with the lines added and removed."),
)
def diff_worktree(call: Call, arguments: Json) -> Json:
    with held_worktree(arguments["pid"], idle=False) as worktree:
        busy, pending = bool(worktree.occupant()), find_pending(worktree, measure(worktree))
        only = list(pathspecs(worktree, arguments.get("paths", [])))
        changes = worktree.vault.changes(pending.before, pending.after, only)
        if not only:
            note_tally(worktree, pending, changes, busy)
        reply = {"pid": arguments["pid"]}
        reply |= present(kept=pending.kept[:20], left_out=pending.work.left_out[:20])
        if arguments.get("stat"):
            return fit_lists(call, reply, changes=changes)
        options = ["-p", *([] if call.room else ["--binary"]), "--", *only]
        patch = worktree.vault.compare(pending.before, pending.after, *options)
        text = patch[: call.room].decode(errors="replace" if call.room else "surrogateescape")
        whole = {**reply, "changes": changes, "diff": text}
        if call.room is None or (len(patch) <= call.room and call.fits(whole)):
            return whole
        replace_file(path := worktree.vault.path("diff.patch"), patch)
    text = small_first(patch)[: call.room].decode(errors="replace")
    changes.sort(key=lambda change: change.get("added", 0) + change.get("removed", 0))

    def part(cap: int) -> Json:
        cut = {"changes": leading(changes, cap // 3), "diff": text[:cap]}
        return {**whole, **cut, "truncated": {"diff": path}}

    return call.fit(part, call.room)


@Operation(
    "",
    "apply",
    "Merge the work in a run's worktree into your files, all or nothing.",
    PID,
    Param("force", "flag", "Also remove your uncommitted work where the agent dropped it."),
    MARKERS,
    Param(
        "branch", "text", "Put the work on this new branch, and touch no file.", never_empty=True
    ),
)
def apply_worktree(call: Call, arguments: Json) -> Json:
    pid = arguments["pid"]
    force, markers = arguments.get("force", False), arguments.get("markers", False)
    if "branch" in arguments:
        if force or markers:
            raise UsageError("A branch is made without force or markers; leave them out.")
        return apply_to_branch(call, pid, arguments["branch"])
    with held_worktree(pid) as worktree:
        pending = find_pending(worktree, measure(worktree), force)
        merge = apply_work(worktree, pending, markers)
        if not merge.conflicts:
            note_tally(worktree, pending, changes=[])
        changes = worktree.vault.changes(merge.ours, merge.writes)
    message = f"Applied {counted(len(changes), 'change')} to {worktree.root}"
    message += "; undo takes that back." if changes else "."
    message += failure_note(worktree)
    if pending.kept:
        message += " Your uncommitted work that the agent dropped was kept; force would remove it."
    if merge.conflicts:
        message += f" Settle the conflicts in {counted(len(merge.conflicts), 'file')} by hand."
    reply = {"pid": pid, "status": "applied", "message": message}
    lists = {"conflicts": merge.conflicts, "kept": pending.kept, "left_out": pending.work.left_out}
    return fit_lists(call, reply, changes=changes, **lists)


def failure_note(worktree: Worktree) -> str:
    """Unfinished or unchecked work may be wanted, but should not pass for the other kind."""
    last = next((run for run in reversed(worktree.runs()) if not run.record.reviews), None)
    ended = last and last.recorded_outcome()
    if last and ended and ended.failed:
        return f" Its last run, {last.pid}, had failed ({ended.kind})."
    return ""


def apply_to_branch(call: Call, pid: int, branch: str) -> Json:
    with held_worktree(pid) as worktree:
        first = next(iter(worktree.runs()), find_run(pid))
        pending = make_branch(worktree, branch, first.record.title + "\n")
        changes = worktree.vault.changes(pending.before, pending.after)
    count = counted(len(changes), "change")
    message = f"Made the branch {branch} with {count}; no file was touched.{failure_note(worktree)}"
    reply = {"pid": pid, "status": "applied", "branch": branch, "message": message}
    return fit_lists(call, reply, changes=changes, left_out=pending.work.left_out)


@Operation("", "undo", "Take back a worktree's last apply. Your later edits stay.", PID, MARKERS)
def undo_worktree(call: Call, arguments: Json) -> Json:
    with held_worktree(arguments["pid"]) as worktree:
        merge = undo_apply(worktree, arguments.get("markers", False))
        changes = worktree.vault.changes(merge.ours, merge.writes)
    message = f"Took back {counted(len(changes), 'change')} in {worktree.root}."
    reply = {"pid": arguments["pid"], "status": "undone", "message": message}
    return fit_lists(call, reply, changes=changes, conflicts=merge.conflicts)


@Operation(
    "",
    "discard",
    "Free the worktrees of runs. Their work is saved for diff, apply and follow-ups until cleanup.",
    Param("pids", "pids", flags="RUN..."),
    Param("landed", "flag", "All of this repository's that have nothing left to apply."),
    Param("force", "flag", "Even if some files cannot be saved."),
)
def discard_worktrees(call: Call, arguments: Json) -> Json:
    force, pids = arguments.get("force", False), list(dict.fromkeys(arguments.get("pids", [])))
    if bool(pids) == arguments.get("landed", False):
        raise UsageError("Give either the pids of the runs to discard, or landed.")
    for pid in pids[1:]:  # so that none is discarded if one is refused
        with held_worktree(pid, with_work=False) as worktree:
            work_to_save(worktree, force)
    discarded, saved = [], True
    for pid in pids or landed_runs():
        with held_worktree(pid, with_work=False) as worktree:
            work = work_to_save(worktree, force)
            if stop_leftovers_of(worktree.runs()):  # they may have written as they ended
                work = work_to_save(worktree, force)
            saved = saved and bool(work and not work.left_out and not worktree.is_rebasing)
            discard_checkout(worktree, work)
            discarded.append(pid)
    message = f"Discarded {counted(len(discarded), 'worktree')}."
    if discarded:
        message += (
            " The work is saved until cleanup." if saved else " Not all of the work was saved."
        )
    reply = {**present(pid=len(pids) == 1 and pids[0]), "status": "discarded", "message": message}
    return {"pids": []} | fit_lists(call, reply, pids=discarded)


def work_to_save(worktree: Worktree, force: bool) -> Work | None:
    """Measure a worktree that is about to go, and refuse if something in it would be lost."""
    worktree.refuse_if_open()
    if worktree.is_rebasing and not force:
        raise Error(
            f"A rebase is unfinished in {worktree.path}, so some commits would not be saved; "
            "finish or abort it there, or discard with force."
        )
    try:
        work = measure(worktree) if worktree.has_work else None
    except (Error, OSError) as error:
        if not force:
            raise Error(
                f"The work cannot be saved, so only force discards it: {explain(error)}"
            ) from None
        return None
    if work and work.left_out and worktree.exists and not force:
        raise Error(
            f"{shorten(', '.join(work.left_out), 1000)} in {worktree.path} cannot be saved, being "
            "a nested repository or a name that git forbids; copy it out, or discard with force."
        )
    return work


def landed_runs() -> list[int]:
    """The newest run of each idle worktree of this repository that has nothing left to apply."""
    if not (root := Git(absolute(".")).root()):
        raise Error(f"{absolute('.')} is not in a git repository; go to one, or give pids.")
    runs = oldest_first(map(Run.load, run_folders(spell(root)[:KEY_STEM])))
    newest = {w.id: (run.pid, w) for run in runs if (w := Worktree.of(run)) and w.root == root}
    return [pid for pid, worktree in newest.values() if worktree.exists and has_landed(worktree)]


def has_landed(worktree: Worktree) -> bool:
    with suppress(Error), holding(worktree):
        if not worktree.occupant() and (work := work_to_save(worktree, force=False)):
            pending = find_pending(worktree, work)
            merge = plan_swap(worktree, pending.before, pending.after).merge
            return not merge.writes and not merge.conflicts
    return False


WORKTREE_ACTIONS = {
    operation.command: operation
    for operation in (diff_worktree, apply_worktree, undo_worktree, discard_worktrees)
}


@Operation(
    "worktree",
    "",
    "diff shows a run's work; apply merges it into the user's files, all or nothing; undo takes "
    "that back; discard frees the checkout and saves the work.",
    Param("action", "text", required=True, choices=tuple(WORKTREE_ACTIONS)),
    Param("pid", "pid"),
    Param("paths", "texts"),
    Param("stat", "flag", "diff: no patch."),
    Param("markers", "flag", "apply: write conflict markers."),
    Param("branch", "text", "apply: to this new branch."),
    Param(
        "force",
        "flag",
        "apply: also remove user edits listed as kept. discard: lose files listed as left_out.",
    ),
    Param("pids", "pids"),
    Param("landed", "flag", "discard: all with nothing to apply."),
    strict=True,  # a misspelt `branch` must not mean the user's files
    destructive=True,
)
def act_on_worktree(call: Call, arguments: Json) -> Any:
    action = WORKTREE_ACTIONS[arguments.pop("action")]
    given = present(**arguments)
    if action is discard_worktrees and "pid" in given:
        given["pids"] = [given.pop("pid"), *given.get("pids", [])]
    if misplaced := given.keys() - {param.name for param in action.params}:
        raise UsageError(f"{action.command} does not take {min(misplaced)}; leave it out.")
    return action.perform(call, given)


# === 21. JSON-RPC and MCP ========================================================================
# A tools server on two byte streams, for both eras of the protocol.

MODERN = "2026-07-28"  # stateless: each request names its revision
LEGACY = ("2025-11-25", "2025-06-18", "2025-03-26", "2024-11-05")  # opened by `initialize`
META = "io.modelcontextprotocol/"
LONGEST_MESSAGE = 64 * MB
MOST_REQUESTS = 256  # in flight
CLOSING_SECONDS = 2.5  # for the requests that are under way when the input ends


class RpcError(Exception):
    """A failure of the protocol, as opposed to one of a tool."""

    def __init__(self, code: int, message: str, data: Any = None) -> None:
        super().__init__(message)
        self.code, self.data = code, data


def tool_result(text: str, failed: bool = False) -> Json:
    return {"content": [{"type": "text", "text": text}], **present(isError=failed)}


class Request:
    """A client's request, from its arrival to its one answer."""

    def __init__(
        self, server: Server, message: Json, deliver: Callable[[Json | None], None]
    ) -> None:
        self.server, self.deliver = server, deliver
        self.id, self.method = message["id"], message["method"]
        self.params = {} if message.get("params") is None else message["params"]
        self.meta = pick(self.params, dict, "_meta")
        token = self.meta.get("progressToken")
        self.token = token if is_id(token) else None
        self.revision = ""
        self.open, self.reached = True, -FOREVER
        self.interruption: bool | None = None  # True: cancelled. False: asked to hurry.
        self.listener: Callable[[bool], None] | None = None
        self.on_sent: Callable[[], None] | None = None  # called once a result has been written

    @property
    def client(self) -> str:
        return pick(self.meta, str, f"{META}clientInfo", "name") or self.server.client_name

    def interrupt(self, cancel: bool) -> None:
        self.interruption = self.interruption or cancel
        if listener := self.listener:
            listener(cancel)

    def listen(self, listener: Callable[[bool], None] | None) -> None:
        """Have `listener` told of an interruption, even of one that has already come."""
        self.listener = listener
        if listener and self.interruption is not None:
            listener(self.interruption)

    def progress(self, fields: Json) -> None:
        with self.server.lock:
            reached = fields.get("progress")
            rising = type(reached) in (int, float) and fields["progress"] > self.reached
            if self.open and self.token is not None and rising:
                self.reached = fields["progress"]
                self.server.notify(
                    "notifications/progress", {**fields, "progressToken": self.token}
                )

    def close(self, answer: Json | None) -> None:
        """Send the answer, or nothing if it is None. Only the first call counts."""
        with self.server.lock:
            if self.open:
                self.open = False
                self.server.requests.discard(self)
                self.deliver(answer and {"jsonrpc": "2.0", "id": self.id, **answer})
                if self.on_sent and self.server.output and "result" in (answer or {}):
                    self.on_sent()
                self.server.lock.notify_all()


class Server:
    """Subclasses give `info`, `instructions`, `list_tools` and `call_tool`."""

    info: Json
    announces_changes = False

    def __init__(self) -> None:
        import threading

        self.lock = threading.Condition()  # over the output and `requests`
        self.requests: set[Request] = set()
        self.subscriptions: set[Request] = set()
        self.legacy_revision = self.client_name = ""
        self.extensions: Json = {}  # in the modern revision, with the methods that they bring
        self.more_methods: dict[str, Callable[[Request], Json]] = {}
        self.output: IO[bytes] | None = None
        self.closing = False
        self.on_hang_up: Callable[[], None] | None = None  # no one reads our output any more

    def instructions(self) -> str:
        raise NotImplementedError

    def list_tools(self, request: Request) -> Json:
        raise NotImplementedError

    def call_tool(self, request: Request, name: str, arguments: Json) -> Json:
        raise NotImplementedError

    def serve(self, source: IO[bytes], output: IO[bytes]) -> None:
        """Answer what comes from `source` until it ends or KeyboardInterrupt is raised."""
        self.output = output
        with suppress(KeyboardInterrupt, ConnectionError):
            while self.output and (line := source.readline(LONGEST_MESSAGE + 1)):
                if len(line) > LONGEST_MESSAGE and not line.endswith(b"\n"):
                    self.refuse(
                        INVALID_REQUEST, f"A message is limited to {LONGEST_MESSAGE // MB} MB."
                    )
                    while line and not line.endswith(b"\n"):
                        line = source.readline(MB)
                elif line.strip():
                    self.receive(line)
        self.closing = True
        # Winding up blocks for good if the client has stopped reading.
        start_thread(self.wind_up).join(CLOSING_SECONDS + 0.3)

    def wind_up(self) -> None:
        for request in list(self.subscriptions):
            self.finish(request, {"_meta": {f"{META}subscriptionId": request.id}})
            self.notify("notifications/cancelled", {"requestId": request.id})
        for request in list(self.requests):
            request.interrupt(cancel=False)
        with self.lock:
            self.lock.wait_for(lambda: not self.requests, CLOSING_SECONDS)
            late = rpc_error(
                INTERNAL, "The server shut down first; the call may have taken effect."
            )
            for request in list(self.requests):
                request.close(late)
            self.output = None

    def send(self, message: Any) -> None:
        line = encode_message(message, "result") + b"\n"
        with self.lock:
            try:
                if message and self.output:
                    self.output.write(line)
                    self.output.flush()
            except (OSError, ValueError):
                self.output = None
                if self.on_hang_up and not self.closing:
                    self.on_hang_up()

    def notify(self, method: str, params: Json) -> None:
        self.send({"jsonrpc": "2.0", "method": method, **present(params=params)})

    def refuse(self, code: int, message: str) -> None:
        self.send({"jsonrpc": "2.0", **rpc_error(code, message)})

    def receive(self, line: bytes) -> None:
        """Act on one line, which holds a message or, in one old revision, a batch of them."""
        try:
            message = parse_message(line.decode("utf-8-sig"), "params", "arguments")
        except ValueError as error:
            return self.refuse(
                PARSE_ERROR, f"A line is not JSON in UTF-8: {shorten(str(error), 200)}."
            )
        if not isinstance(message, list):
            return self.accept(message, self.send)
        if not message or self.legacy_revision != "2025-03-26":
            return self.refuse(INVALID_REQUEST, "Only 2025-03-26 has batches, and none is empty.")
        answers: list[Json | None] = []

        def collect(answer: Json | None) -> None:
            with self.lock:
                answers.append(answer)
                if len(answers) == len(message):
                    self.send(list(filter(None, answers)))

        for item in message:
            self.accept(item, collect, in_batch=True)
        return None

    def accept(
        self, message: Any, deliver: Callable[[Json | None], None], in_batch: bool = False
    ) -> None:
        """Act on one message. `deliver` is called exactly once, with None if there is no answer."""
        method, given = dig(message, "method"), set(pick(message, dict))
        if "method" in given and "id" not in given:
            if method == "notifications/cancelled":
                self.cancel(dig(message, "params", "requestId"))
            return deliver(None)
        if is_answer(message):
            return deliver(None)
        named = {"id": message["id"]} if is_id(dig(message, "id")) else {}
        sound = named and isinstance(method, str) and message.get("jsonrpc") == "2.0"
        if not sound or (in_batch and method == "initialize"):
            error = rpc_error(INVALID_REQUEST, 'A request needs jsonrpc "2.0", an id and a method.')
            return deliver({"jsonrpc": "2.0", **named, **error})
        request = Request(self, message, deliver)
        with self.lock:
            self.requests.add(request)
        return self.guarded(request, self.dispatch)

    def cancel(self, request_id: Any) -> None:
        for request in list(self.requests):
            if is_id(request_id) and request.id == request_id:
                self.subscriptions.discard(request)
                request.close(None)
                request.interrupt(cancel=True)

    def guarded(self, request: Request, step: Callable[[Request], Json | None]) -> None:
        """The one place where a failure becomes an answer."""
        try:
            if (answer := step(request)) is not None:
                self.finish(request, answer)
        except RpcError as error:
            request.close(rpc_error(error.code, str(error), error.data))
        except (Error, OSError) as error:
            if request.method == "tools/call":
                self.finish(request, tool_result(shorten(explain(error), 5000), failed=True))
            else:
                request.close(rpc_error(INTERNAL, explain(error)))
        except Exception as error:  # a bug must cost one request, not the server
            log(f"{request.method} failed with {type(error).__name__}")
            request.close(rpc_error(INTERNAL, f"ai-cli failed: {type(error).__name__}."))

    def finish(self, request: Request, answer: Json) -> None:
        if request.revision == MODERN:
            meta = {**pick(answer, dict, "_meta"), f"{META}serverInfo": self.info}
            answer = {"resultType": "complete", **answer, "_meta": meta}
            if request.method in ("server/discover", "tools/list"):
                answer.update(ttlMs=0, cacheScope="private")
        request.close({"result": answer})

    def revision_of(self, request: Request) -> str:
        named = request.meta.get(f"{META}protocolVersion")
        if named is None:
            return self.legacy_revision  # or none: the npm tools need no `initialize` either
        if named != MODERN and named not in LEGACY:
            data = {"supported": [MODERN, *LEGACY], "requested": clip(named, 100, 1)}
            raise RpcError(BAD_VERSION, f"The revision {quote(named)} is not supported.", data)
        if not isinstance(request.meta.get(f"{META}clientCapabilities"), dict):
            raise RpcError(BAD_PARAMS, f"_meta needs the object {META}clientCapabilities.")
        return str(named)

    def dispatch(self, request: Request) -> Json | None:
        """Answer at once, or return None and leave the answer to a thread."""
        if not isinstance(request.params, dict):
            raise RpcError(BAD_PARAMS, "params must be an object.")
        if request.method == "initialize":
            asked = request.params.get("protocolVersion")
            self.legacy_revision = asked if asked in LEGACY else LEGACY[0]
            self.client_name = pick(request.params, str, "clientInfo", "name")
            return {
                "protocolVersion": self.legacy_revision,
                "serverInfo": self.info,
                **self.offer({}),
            }
        request.revision = self.revision_of(request)
        modern = request.revision == MODERN
        if len(self.requests) > MOST_REQUESTS and request.method != "ping":
            raise RpcError(
                INTERNAL, f"{MOST_REQUESTS} requests are in flight; wait for their answers."
            )
        if request.method == "ping" and not modern:
            return {}
        if request.method == "server/discover" and f"{META}protocolVersion" in request.meta:
            request.revision = MODERN  # its result has no other form
            return {"supportedVersions": [MODERN, *LEGACY], **self.offer(self.extensions)}
        if request.method == "subscriptions/listen" and modern:
            self.subscribe(request)
        elif request.method in ("tools/list", "tools/call"):
            start_thread(self.guarded, request, self.use_tools)
        elif request.method in self.more_methods and modern:
            start_thread(self.guarded, request, self.more_methods[request.method])
        else:
            raise RpcError(NO_METHOD, f"There is no method {quote(request.method)}.")
        return None

    def offer(self, extensions: Json) -> Json:
        tools = present(listChanged=self.announces_changes)
        return {
            "capabilities": {"tools": tools, **present(extensions=extensions)},
            "instructions": self.instructions(),
        }

    def use_tools(self, request: Request) -> Json:
        name, arguments = request.params.get("name"), request.params.get("arguments")
        if request.method == "tools/list":
            if request.params.get("cursor") is not None:
                raise RpcError(BAD_PARAMS, "The list has one page; send no cursor.")
            return self.list_tools(request)
        if not isinstance(name, str) or not isinstance(arguments, (dict, type(None))):
            raise RpcError(BAD_PARAMS, "tools/call needs a name, and arguments as an object.")
        result = self.call_tool(request, name, arguments or {})
        # Gemini makes up structuredContent from any text that is JSON, then rejects the result
        # unless that is an object. Given one, it leaves the text alone and shows that to its model.
        first = next(iter(pick(result, list, "content")), None)
        if request.client.startswith("gemini-cli") and pick(first, str, "text")[:1] != "{":
            return {"structuredContent": {}, **result}
        return result

    def wants_changes(self, request: Request) -> bool:
        asked = dig(request.params, "notifications", "toolsListChanged") is True
        return asked and self.announces_changes

    def subscribe(self, request: Request) -> None:
        honoured = present(toolsListChanged=self.wants_changes(request))
        params = {"notifications": honoured, "_meta": {f"{META}subscriptionId": request.id}}
        self.notify("notifications/subscriptions/acknowledged", params)
        self.subscriptions.add(request)

    def announce_tools_changed(self) -> None:
        if self.legacy_revision:
            self.notify("notifications/tools/list_changed", {})
        for request in filter(self.wants_changes, list(self.subscriptions)):
            meta = {f"{META}subscriptionId": request.id}
            self.notify("notifications/tools/list_changed", {"_meta": meta})


# === 22. Agent server ============================================================================
# The operations as MCP tools, and the tasks that spare a client from polling.

REPLY_BYTES = 32_000
SHORT_WAIT_SECONDS = 50
TASK_SECONDS = 5  # after which a wait becomes a task, for a client that takes them
TASKS = f"{META}tasks"
PATIENT_CLIENTS = ("claude-code", "codex-mcp-client", "gemini-cli-mcp-client")
TOOL_LIST_BYTES = 7000  # every conversation pays for it


def declares_tasks(request: Request) -> bool:
    """Per request: Claude Code may declare them in its discovery, and then not in a call."""
    extensions = pick(request.meta, dict, f"{META}clientCapabilities", "extensions")
    return request.revision == MODERN and TASKS in extensions


class Task(Record):
    """A wait that the client polls, and wakes its model for. It is a file, so any server has it."""

    id = ""
    runs: list[str] = []  # by address
    arguments: Json = {}  # the other ones of the `wait`
    is_single = False  # it began as a `run`, whose reply is no list
    status = ""
    created = ""
    updated = ""
    result: Json = {}

    @classmethod
    def begin(cls, tool: str, arguments: Json, results: list[Json]) -> Task:
        task = cls()
        task.id, task.status, task.created = new_id() + new_id(), "working", timestamp(time.time())
        task.runs = [find_run(result["pid"]).address for result in results]
        task.is_single = tool == start_run.tool
        task.arguments = {name: arguments.get(name) for name in ("any", "verbose")}
        task.save()
        return task

    @classmethod
    def find(cls, task_id: str) -> Task:
        known = re.fullmatch(r"[0-9a-f]{32}", task_id)
        task = cls(parse_object(read_bytes(state_path("tasks", task_id))) if known else None)
        if not task.id:
            raise RpcError(
                BAD_PARAMS, f"There is no task {quote(task_id)}; wait for its pids instead."
            )
        return task

    def save(self) -> None:
        self.updated = timestamp(time.time())
        replace_file(os.path.join(make_folder(state_path("tasks")), self.id), self.encode())

    def is_over(self) -> bool:
        is_any = ANY.check(self.arguments.get("any"), "any", lenient=True)
        return (any if is_any else all)(not run or settle(run) for run in map(Run.at, self.runs))

    def poll(self, call: Call) -> Json:
        if self.status == "working" and self.is_over():
            given = {**self.arguments, "pids": list(map(pid_in, self.runs))}
            try:
                reply = wait_for_runs.perform(call, {**given, "timeout": 0.001})
                self.result = tool_result(compact(reply[0] if self.is_single else reply).decode())
            except Error as error:
                self.result = tool_result(str(error), failed=True)
            self.status = "completed"
            self.save()
        return self.describe()

    def describe(self) -> Json:
        pids = ", ".join(str(pid_in(address)) for address in self.runs[:20])
        times = {"createdAt": self.created, "lastUpdatedAt": self.updated, "ttlMs": None}
        task = {"taskId": self.id, "status": self.status, **times, "pollIntervalMs": 1000}
        if self.result:
            return {**task, "result": {"resultType": "complete", **self.result}}
        return {**task, "statusMessage": f"Runs: {pids}"}


class ToolCall(Call):
    """A call from an MCP client. Its reply must fit, and come before the client gives up."""

    room = REPLY_BYTES

    def __init__(self, request: Request, own_runs: dict[int, str]) -> None:
        super().__init__(own_runs)
        self.request, self.reports = request, 0
        self.began = time.monotonic()
        self.is_task = False  # it is to become one, if its wait is not over soon
        request.listen(self.interrupt)

    def patience(self, otherwise: float) -> float:
        """Most clients give up after 60 s, progress or not, and would never learn the pid."""
        client, self.is_task = self.request.client, declares_tasks(self.request)
        restarts = client == "opencode" and self.request.token is not None  # its clock, on progress
        seconds = 180 if client in PATIENT_CLIENTS or restarts else SHORT_WAIT_SECONDS
        seconds = TASK_SECONDS if self.is_task else seconds
        return max(seconds - (time.monotonic() - self.began), 0.001)

    def report(self, runs: list[Run]) -> None:
        self.reports += 1
        going = [str(run.pid) for run in runs if not run.outcome]
        message = f"Running: {', '.join(going[:20])}"
        self.request.progress({"progress": self.reports, "message": message})


class AgentServer(Server):
    """What `ai-cli mcp` serves. It keeps nothing but the list of the runs that it started."""

    info = {"name": "ai_cli_mcp", "version": __version__}

    def __init__(self) -> None:
        super().__init__()
        self.own_runs: dict[int, str] = {}
        self.tools = {operation.tool: operation for operation in OPERATIONS if operation.tool}
        self.extensions = {TASKS: {}}
        self.more_methods = dict.fromkeys(
            ("tasks/get", "tasks/update", "tasks/cancel"), self.use_task
        )

    def use_task(self, request: Request) -> Json:
        if not declares_tasks(request):
            needed = {"requiredCapabilities": {"extensions": self.extensions}}
            raise RpcError(UNDECLARED, f"{request.method} needs the extension {TASKS}.", needed)
        task = Task.find(pick(request.params, str, "taskId"))
        if request.method == "tasks/get":
            call = ToolCall(request, self.own_runs)
            answer = task.poll(call)
            request.on_sent = call.delivered
            return answer
        if request.method == "tasks/cancel" and not task.result and not task.is_over():
            task.status = "cancelled"
            task.save()
        return {}

    def instructions(self) -> str:
        return (
            "Hands work to other coding agents. Start one with run; wait returns its answer in "
            "agentOutput.message. An agent may claim success wrongly, so give run a verify command "
            "where you can. A failed run has error.kind."
        )

    def list_tools(self, request: Request) -> Json:
        tools = {name: describe_tool(operation) for name, operation in self.tools.items()}
        model = tools[start_run.tool]["inputSchema"]["properties"]["model"]
        spare = TOOL_LIST_BYTES - len(compact(tools)) - 250  # the rest is for the envelope
        model["description"] += shorten(describe_models(), spare)
        return {"tools": list(tools.values())}

    def call_tool(self, request: Request, name: str, arguments: Json) -> Json:
        if name not in self.tools:
            hint = suggestion(name[:50], self.tools, "tools/list names them.")
            raise RpcError(BAD_PARAMS, f"There is no tool {quote(name)}; {hint}")
        if os.environ.get("MCP_CLAUDE_DEBUG") == "true":  # no values: a prompt may hold secrets
            log(f"{name} called with {quote(list(arguments))}")
        reply = self.tools[name].perform(call := ToolCall(request, self.own_runs), arguments)
        going = call.is_task and any(result.get("timed_out") for result in as_list(reply))
        if going and not call.hurried:
            return {"resultType": "task", **Task.begin(name, arguments, as_list(reply)).describe()}
        request.on_sent = call.delivered
        return tool_result(compact(reply).decode())


def describe_models() -> str:
    """The names that would work here, so that a model does not pick an agent that is absent."""
    try:
        config = Config()
    except Error:  # the tools that need it report it
        config = Config(data={})
    installed = config.installed()
    if not installed:
        return " No agent is installed; see doctor."
    names: list[str] = []
    for name in installed:
        agent = config.backend(name).agent
        names += filter(None, [*(agent.models or [name]), agent.pattern])
    aliases = []
    for name, entry in config.aliases.items():
        with suppress(Error):  # checking the built-in ones too would slow every start
            alias = config.alias(name) if name in config.user_aliases else {}
            if (alias.get("agent") or config.route(entry["model"])) in installed:
                aliases.append(name)
    text = f" Default: {config.default_model or Claude.name}. Such as: {' '.join(names)}."
    return text + (f" Aliases: {' '.join(aliases)}" if aliases else "")


def describe_tool(operation: Operation) -> Json:
    params = operation.params_for("mcp")
    schema = {"type": "object", "properties": {param.name: param.schema() for param in params}}
    required = present(required=[param.name for param in params if param.required])
    described = {"name": operation.tool, "description": operation.about}
    return {**described, "inputSchema": {**schema, **required}, "annotations": operation.hints}


# #################################################################################################
# PART 5. QODALIS
#
# A Qodalis CLI server is a web back end that offers its commands as MCP tools over HTTP. This part
# lets a client that speaks only stdio use one. It has nothing to do with agents or runs.
#
# From the client down: `ProxyServer` hides the tools that the settings rule out. `RemoteServer`
# keeps the list of tools. `Channel` makes MCP requests, and mends the session when it breaks.
# `Account` signs in. `Exchange` is one HTTP request, on a connection from the `Pool`.
#
# Three rules explain most of the code. A call that may have changed something is never sent twice.
# A wrong password is never tried often enough to lock the account. And no secret goes to another
# host, into a log or into an error.
# #################################################################################################


# === 23. Qodalis settings ========================================================================
# The QCLI_ variables, from the environment or a file.

MCP_PATH = "/api/qcli/mcp"
SESSIONS_PATH = "/api/v1/qcli/sessions"
PROXY_SETTINGS = {  # each is QCLI_NAME, or QODALIS_CLI_NAME
    "URL": "The server's base URL. Required.",
    "TOKEN": "An API token, or the server's static token.",
    "USER": "A user name to sign in with, in place of a token.",
    "PASSWORD": "That user's password.",
    "READ_ONLY": "true offers only the tools that are marked read-only.",
    "TOOLS": "Offer only these tools, separated by commas. A final * matches a prefix.",
    "EXCLUDE": "Never offer these tools.",
    "CONNECTION_TIMEOUT": "Milliseconds to connect; default 8000.",
    "REQUEST_TIMEOUT": "Milliseconds for one request; default 60000.",
    "TRUST_CERT": "true turns off the check of the server's certificate.",
    "ENV_FILE": "A file of KEY=value lines, as with --env-file.",
}
PLACEHOLDER = r"\{env:\w+\}|\$\{[\w.]+(:.*)?\}|\$[A-Z]+(_[A-Z]+)+|%[A-Z_]+%"
SETTING_PREFIXES = ("QCLI_", "QODALIS_CLI_")


def with_env_file(env: Mapping[str, str], path: str | None) -> dict[str, str]:
    """Add an env file's values. The environment wins, under either of a setting's names."""
    path = path or next(
        (v for p in SETTING_PREFIXES if (v := env.get(f"{p}ENV_FILE", "").strip())), ""
    )
    text = read_text(os.path.expanduser(path), "env file", MB) if path else ""
    check_env_file(text, path)
    values, env = parse_env_file(text), dict(env)
    for name in PROXY_SETTINGS:
        hidden = values if any(env.get(p + name, "").strip() for p in SETTING_PREFIXES) else env
        for prefix in SETTING_PREFIXES:
            hidden.pop(prefix + name, None)
    return {**values, **{name: value for name, value in env.items() if value or name not in values}}


def check_env_file(text: str, path: str) -> None:
    """A line that we skipped or cut could be the one that sets a limit."""
    setting = rf"(?i)[^#=]*?\b(({'|'.join(SETTING_PREFIXES)})({'|'.join(PROXY_SETTINGS)}))\b"
    for number, line in enumerate(text.split("\n"), 1):
        if named := re.match(setting, line):
            name, _, whole = parse_env_line(line) or ("", "", False)
            if name != named[1].upper() or not whole:
                raise Error(
                    f"Line {number} of {path} cannot be read; "
                    f"write {named[1].upper()}=value, with one pair of quotes at most."
                )


def normalize_url(given: str, variable: str) -> str:
    """The server's base URL, with no MCP path, default port or credentials in it."""
    from urllib.parse import quote as percent_encode
    from urllib.parse import urlsplit

    try:
        parts = urlsplit(given)
        host, port = (parts.hostname or "").encode("idna").decode(), parts.port
        if parts.scheme not in ("http", "https") or not re.fullmatch(r"[\w.:-]+", host):
            raise ValueError(given)
        if re.search("[^/]@", parts.path) or ("@" in parts.path and ":" in parts.netloc):
            raise ValueError(given)  # a password with a / in it, read as a host and a path
        path = percent_encode(parts.path, safe="/%!$&'()*+,;=:@[]")
    except ValueError:
        shown = quote(re.sub(r"(?s)[?#].*", "", re.sub(r"(?s)^(\w+://)?.*@", r"\1...@", given)))
        raise Error(f"{variable} is {shown}; write it like https://host:8047.") from None
    path = re.sub(f"(?i){MCP_PATH}$", "", path.rstrip("/"))
    suffix = "" if port in (None, 443 if parts.scheme == "https" else 80) else f":{port}"
    return f"{parts.scheme}://{f'[{host}]' if ':' in host else host}{suffix}{path.rstrip('/')}"


def matches_pattern(name: str, patterns: Sequence[str]) -> bool:
    return any(name.startswith(p[:-1]) if p.endswith("*") else name == p for p in patterns)


class ProxyConfig:
    """The proxy's settings, checked. Time limits are in milliseconds."""

    def __init__(self, env: Mapping[str, str]) -> None:
        self.env = env
        variable, url = self.setting("URL")
        if not url:
            raise Error("QCLI_URL (or QODALIS_CLI_URL) is not set; give the server's base URL.")
        self.url = normalize_url(url, variable)
        self.token, self.user = self.setting("TOKEN")[1], self.setting("USER")[1]
        self.password = self.setting("PASSWORD")[1]
        self.check_credentials()
        self.auth = "token" if self.token else "password" if self.user else "none"
        self.read_only, self.trust_cert = self.boolean("READ_ONLY"), self.boolean("TRUST_CERT")
        self.tools, self.exclude = self.patterns("TOOLS"), self.patterns("EXCLUDE")
        self.connection_timeout = self.milliseconds("CONNECTION_TIMEOUT", 8000)
        self.request_timeout = self.milliseconds("REQUEST_TIMEOUT", 60_000)

    def setting(self, name: str) -> tuple[str, str]:
        """The variable that gives a setting, and its value."""
        for variable in (prefix + name for prefix in SETTING_PREFIXES):
            if value := self.env.get(variable, "").strip():
                if re.fullmatch(PLACEHOLDER, value):
                    raise Error(
                        f"{variable} holds a placeholder that the client did not expand; "
                        "set that variable where the client starts, or use --env-file."
                    )
                return variable, self.env[variable] if name == "PASSWORD" else value
        return f"QCLI_{name}", ""

    def check_credentials(self) -> None:
        if self.token and (self.user or self.password):
            raise Error(
                "QCLI_TOKEN is set beside QCLI_USER or QCLI_PASSWORD; use one way to sign in."
            )
        if bool(self.user) != bool(self.password):
            raise Error(
                "Only one of QCLI_USER and QCLI_PASSWORD is set; set both, or use QCLI_TOKEN."
            )
        if not (self.token.isascii() and self.token.isprintable()):
            raise Error("QCLI_TOKEN has a line break or another odd character; copy it again.")

    def boolean(self, name: str) -> bool:
        variable, value = self.setting(name)
        if value.lower() not in ("", "0", "false", "no", "off", "1", "true", "yes", "on"):
            raise Error(f"{variable} is {quote(value)}; set it to true or false.")
        return value.lower() in ("1", "true", "yes", "on")

    def patterns(self, name: str) -> list[str]:
        return re.findall(r"""[^\s,;"'\[\]]+""", self.setting(name)[1])  # no name has any of these

    def milliseconds(self, name: str, default: int) -> int:
        variable, value = self.setting(name)
        with suppress(ValueError):
            number = finite(value or str(default))
            if number >= 1 and number == int(number) and "_" not in value and value.isascii():
                return min(int(number), 2**31 - 1)  # the most that every socket layer takes
        raise Error(
            f"{variable} is {quote(value)}; set it to whole milliseconds, such as {default}."
        )

    def hidden_by(self, tool: Json) -> str:
        """The settings that keep a tool from being listed or called, if any do."""
        if self.read_only and dig(tool, "annotations", "readOnlyHint") is not True:
            return "QCLI_READ_ONLY"
        allowed = not self.tools or matches_pattern(tool["name"], self.tools)
        if not allowed or matches_pattern(tool["name"], self.exclude):
            return "QCLI_TOOLS and QCLI_EXCLUDE"
        return ""

    def describe(self) -> str:
        """One line for the log, with no secret in it."""
        filters = present(read_only=self.read_only, tools=self.tools, exclude=self.exclude)
        return f"{self.url} {compact(present(auth=self.auth, user=self.user) | filters).decode()}"

    def warnings(self) -> Iterator[str]:
        if self.trust_cert:
            yield "QCLI_TRUST_CERT is on, so the server's certificate is not checked."
        for name, patterns in (("QCLI_TOOLS", self.tools), ("QCLI_EXCLUDE", self.exclude)):
            for pattern in patterns:
                if not re.fullmatch(r"[a-z0-9_-]*\*?", pattern):
                    yield (
                        f"{quote(pattern)} in {name} will match nothing: tool names are lower "
                        "case, and only a final * is a wildcard."
                    )
        known = [prefix + name for prefix in SETTING_PREFIXES for name in PROXY_SETTINGS]
        for name in self.env:
            if name.startswith(SETTING_PREFIXES) and name not in known:
                yield f"{quote(name)} is not a setting; {suggestion(name, known, 'see --help.')}"
        if (path := self.env.get("SSL_CERT_FILE")) and not os.path.isfile(absolute(path)):
            yield f"SSL_CERT_FILE is {quote(path)}, which does not exist; fix the path."


def load_proxy_config(
    env: Mapping[str, str] | None = None, env_file: str | None = None
) -> ProxyConfig:
    """Read the QCLI_ settings from `env`, by default the process's own. Raises Error."""
    return ProxyConfig(with_env_file(os.environ if env is None else env, env_file))


# === 24. Qodalis client ==========================================================================
# From the bottom up: HTTP, event streams, signing in, MCP requests and the list of tools.

TOOLS_TTL_SECONDS = 60
IDLE_SECONDS = 30  # after which a connection is not used again
IDLE_SECONDS_FOR_WRITES = 0.8  # a server that closed it just as we sent would leave us in doubt
MOST_PAGES = 1000
SYSTEM_ROOTS = "/etc/ssl/cert.pem"
MOST_REJECTIONS = 4  # for an account, over all starts; the fifth would lock it
UNKNOWN_OUTCOME = "The call may have run and was not sent again; check before you repeat it."


class RemoteError(Error):
    """`kind` is auth, forbidden, not-enabled, http, unreachable, certificate, timeout, login,
    unknown-outcome or cancelled."""

    def __init__(self, kind: str, message: str) -> None:
        super().__init__(message)
        self.kind = kind


class Dropped(RemoteError):
    """The connection failed. If the request was not `sent` whole, the server cannot have run it."""

    def __init__(self, url: str, reason: str, sent: bool) -> None:
        remedy = "check QCLI_URL, that the server is up, and the VPN."
        super().__init__("unreachable", f"Cannot reach {url} ({reason}); {remedy}")
        self.reason, self.sent = reason, sent


class Refused(Exception):
    """An HTTP status that is not a success, with the token and session that it answers."""

    def __init__(self, status: int, detail: str, session: Json) -> None:
        self.status, self.detail, self.session = status, detail, session


class TimedReader(io.RawIOBase):
    """Stands in for a socket while a reply is read, so that all reads share one deadline."""

    def __init__(self, connection: socket.socket, deadline: float) -> None:
        self.connection, self.deadline = connection, deadline
        self.raw = connection.makefile("rb", buffering=0)

    def makefile(self, mode: str) -> IO[bytes]:
        return io.BufferedReader(self, 65536)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int | None:
        if (left := self.deadline - time.monotonic()) <= 0:
            raise TimeoutError
        self.connection.settimeout(left)
        return self.raw.readinto(buffer)

    def close(self) -> None:
        self.raw.close()
        super().close()


class Pool:
    """Kept-alive connections to the server, and the urllib opener that leads to them."""

    def __init__(self, config: ProxyConfig) -> None:
        import threading

        self.config, self.lock = config, threading.Lock()
        self.idle: list[tuple[http.client.HTTPConnection, float]] = []
        self.tls: ssl.SSLContext | None = None
        self.host = config.url.split("/")[2]

    @cached_property
    def opener(self) -> urllib.request.OpenerDirector:
        """It picks the HTTPS proxy, then hands the request back to its exchange. urllib's own
        handlers would close each connection, and would carry the token along a redirect."""
        import urllib.request

        class KeptAlive(urllib.request.BaseHandler):
            def http_open(self, request: Any) -> Any:
                return request.exchange.open(request)

            https_open = http_open

        opener = urllib.request.OpenerDirector()
        opener.add_handler(KeptAlive())
        # Only TLS goes through a proxy, which could read the token in a plain request.
        local = re.fullmatch(r"((.+\.)?localhost\.?|127(\.\d+){3}|\[::1\])(:\d+)?", self.host)
        if self.config.url.startswith("https") and not local:
            proxies = present(https=urllib.request.getproxies().get("https"))
            if not re.fullmatch(r"(https?://)?([^/]*@)?[\w.:\[\]-]+/?", proxies.get("https", "-")):
                raise Error("HTTPS_PROXY is not the URL of an HTTP proxy; write http://host:port.")
            opener.add_handler(urllib.request.ProxyHandler(proxies))
        return opener

    def take(self, newer_than: float) -> http.client.HTTPConnection | None:
        with self.lock:
            while self.idle:
                connection, since = self.idle.pop()
                with suppress(OSError, ValueError):  # one that the server has closed is readable
                    if since > newer_than and not select.select([connection.sock], [], [], 0)[0]:
                        return connection
                connection.close()
        return None

    def give_back(self, connection: http.client.HTTPConnection) -> None:
        with self.lock:
            self.idle.append((connection, time.monotonic()))
            if len(self.idle) > 16:
                self.idle.pop(0)[0].close()

    def empty(self) -> None:
        with self.lock:
            while self.idle:
                self.idle.pop()[0].close()

    def new(self, request: urllib.request.Request, seconds: float) -> http.client.HTTPConnection:
        import http.client
        import ssl

        if request.type == "http":
            return http.client.HTTPConnection(request.host, timeout=seconds)
        with self.lock:
            if not self.tls:  # loading the system's certificates takes longer than all of start-up
                self.tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
                self.tls.check_hostname = not self.config.trust_cert
                if self.config.trust_cert:
                    self.tls.verify_mode = ssl.CERT_NONE
                else:
                    self.tls.load_default_certs()
                    paths = ssl.get_default_verify_paths()
                    # python.org's macOS build has no roots until its installer step is run.
                    if not (paths.cafile or paths.capath) and os.path.isfile(SYSTEM_ROOTS):
                        self.tls.load_verify_locations(SYSTEM_ROOTS)
        connection = http.client.HTTPSConnection(request.host, timeout=seconds, context=self.tls)
        if request.host != self.host:
            login = request.get_header("Proxy-authorization")
            connection.set_tunnel(self.host, headers=present(**{"Proxy-Authorization": login}))
        return connection


class Exchange:
    """One HTTP request and its reply, within one deadline. Another thread may abort it."""

    def __init__(
        self, pool: Pool, repeatable: bool = True, opening: bool = False, deadline: float = 0
    ) -> None:
        config = pool.config
        self.pool, self.url, self.repeatable = pool, config.url, repeatable
        self.setting = "QCLI_CONNECTION_TIMEOUT" if opening else "QCLI_REQUEST_TIMEOUT"
        self.limit = config.connection_timeout if opening else config.request_timeout
        self.deadline = deadline or time.monotonic() + self.limit / 1000
        self.connection: http.client.HTTPConnection | None = None
        self.response: http.client.HTTPResponse | None = None
        self.socket: socket.socket | None = None
        self.sent = self.aborted = self.proxied = False

    def __enter__(self) -> Exchange:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        import http.client

        self.release()
        if self.aborted and error:
            raise RemoteError("cancelled", "The call was cancelled.") from None
        if isinstance(error, (OSError, http.client.HTTPException)):
            raise self.classify(error) from None

    def classify(self, error: Exception) -> RemoteError:
        """Turn a failure of the socket or of TLS into an error that names the setting to check."""
        import http.client
        import ssl

        if isinstance(error, ssl.SSLCertVerificationError):
            remedy = (
                "set SSL_CERT_FILE to its CA's file, or QCLI_TRUST_CERT=true to skip the check."
            )
            paths, tls = ssl.get_default_verify_paths(), self.pool.tls
            if tls and not (paths.cafile or paths.capath or tls.get_ca_certs()):
                remedy = "this Python has no CA roots; run its Install Certificates.command."
            if "mismatch" in error.verify_message:
                remedy = "put the name that is on it in QCLI_URL, or set QCLI_TRUST_CERT=true."
            problem = f"The certificate of {self.url} is not trusted ({error.verify_message})"
            return RemoteError("certificate", f"{problem}; {remedy}")
        if isinstance(error, TimeoutError) and not self.socket:
            limit = self.pool.config.connection_timeout
            reason = f"no connection within {min(limit, self.limit)} ms, "
            reason += "QCLI_CONNECTION_TIMEOUT" if limit <= self.limit else self.setting
            # Worded as a dropped connection, but never tried again.
            return RemoteError("unreachable", str(Dropped(self.url, reason, False)))
        if isinstance(error, TimeoutError):
            message = f"{self.url} did not answer within {self.limit} ms; raise {self.setting}"
            return RemoteError("timeout", f"{message} if it needs longer.")
        garbled = isinstance(error, http.client.HTTPException) and not isinstance(error, OSError)
        garbled = garbled and not isinstance(error, http.client.IncompleteRead)
        if garbled or (isinstance(error, ssl.SSLError) and error.reason == "WRONG_VERSION_NUMBER"):
            remedy = "check the port, and http or https, in QCLI_URL."
            return RemoteError("http", f"{self.url} did not answer in its protocol; {remedy}")
        number = 0 if isinstance(error, ssl.SSLError) else getattr(error, "errno", 0)
        reason = errno.errorcode.get(number) or one_line(str(error), 200)
        return Dropped(self.url, reason + (", via HTTPS_PROXY" if self.proxied else ""), self.sent)

    def request(self, method: str, url: str, headers: Json, body: bytes | None) -> int:
        """Send a request, following redirects that keep its body and stay on the server."""
        import urllib.parse
        import urllib.request

        for _ in range(5):
            request: Any = urllib.request.Request(url, body, headers, method=method)
            request.exchange = self
            response: http.client.HTTPResponse = self.pool.opener.open(request)
            if not 300 <= response.status < 400:
                return response.status
            self.release()
            with suppress(ValueError):
                target = urllib.parse.urljoin(url, response.getheader("Location", ""))
                home = "/".join(self.url.split("/")[:3]) + "/"
                stays = re.fullmatch(re.escape(home) + "[!-~]*", target)
                if stays and response.status in (307, 308):
                    url = target
                    continue
            break
        raise RemoteError(
            "http",
            f"{self.url} answered {response.status}, a redirect that is not safe to follow; "
            "set QCLI_URL to the server's final address.",
        )

    def open(self, request: urllib.request.Request) -> http.client.HTTPResponse:
        """urllib calls this to send the request, on a kept connection if there is a fresh one."""
        import http.client
        import ssl

        self.proxied = request.host != self.pool.host
        now, self.sent = time.monotonic(), False
        oldest = IDLE_SECONDS if self.repeatable else IDLE_SECONDS_FOR_WRITES
        self.connection = connection = self.pool.take(now - oldest)
        if not connection:
            seconds = min(self.pool.config.connection_timeout / 1000, self.deadline - now)
            self.connection = connection = self.pool.new(request, max(seconds, 0.001))
            connection.connect()
        self.socket = sock = connection.sock
        if self.aborted:
            raise ConnectionAbortedError
        sock.settimeout(max(self.deadline - time.monotonic(), 0.001))
        headers = {k: v for k, v in request.header_items() if k != "Proxy-authorization"}
        with suppress(ConnectionError, ssl.SSLError):  # it may have refused early, and said why
            connection.request(request.get_method(), request.selector, request.data, headers)
            self.sent = True
        reader: Any = TimedReader(sock, self.deadline)
        factory: Any = lambda _, **named: http.client.HTTPResponse(reader, **named)  # noqa: E731
        connection.response_class = factory  # the one way to have it read through `reader`
        self.response = connection.getresponse()
        del connection.response_class
        return self.response

    def header(self, name: str) -> str:
        return self.response.getheader(name, "") if self.response else ""

    def chunks(self) -> Iterator[bytes]:
        assert self.response
        total = 0
        while chunk := self.response.read1(MB):
            if (total := total + len(chunk)) > LONGEST_MESSAGE:
                limit = f"{LONGEST_MESSAGE // MB} MB"
                raise RemoteError("http", f"A reply from {self.url} is over {limit}; ask for less.")
            yield chunk
        if self.response.length:
            raise ConnectionError("the reply was cut short")
        self.response.read()  # marks it as finished, so that the connection can be used again

    def read(self) -> bytes:
        return b"".join(self.chunks())

    def abort(self) -> None:
        import socket

        with self.pool.lock, suppress(OSError):  # closing would block behind the reader
            self.aborted = True
            if self.socket and self.connection:
                socket.socket.shutdown(self.socket, socket.SHUT_RDWR)

    def release(self) -> None:
        with self.pool.lock:
            connection, response = self.connection, self.response
            self.connection = self.response = None
        finished = response and response.isclosed() and self.sent and not self.aborted
        if response:
            response.close()
        if connection and finished and connection.sock:
            self.pool.give_back(connection)
        elif connection:
            connection.close()


def sse_lines(chunks: Iterable[bytes]) -> Iterator[bytes]:
    pending: list[bytes] = []
    after_return = False
    for chunk in chunks:
        rest = chunk.removeprefix(b"\n") if after_return else chunk
        after_return = chunk.endswith(b"\r")
        for piece in rest.splitlines(keepends=True):
            pending.append(piece)
            if piece.endswith((b"\n", b"\r")):
                yield b"".join(pending).rstrip(b"\r\n")
                pending = []


def sse_events(chunks: Iterable[bytes], resume: dict[bytes, bytes]) -> Iterator[bytes]:
    """Yield each event's data, keeping the last `id` and `retry` in `resume`."""
    data: list[bytes] = []
    fields = {}
    for line in sse_lines(chunks):
        name, _, value = line.removeprefix(b"\xef\xbb\xbf").partition(b":")
        if name == b"data":
            data.append(value.removeprefix(b" "))
        elif name in (b"id", b"retry"):
            fields[name] = value.removeprefix(b" ")
        elif not line:
            resume.update(fields)
            if any(data):
                yield b"\n".join(data)
            data = []


class SharedAttempt:
    """Callers that arrive while an attempt is under way get its outcome, and make no other."""

    def __init__(self) -> None:
        import threading

        self.lock = threading.Lock()
        self.last: tuple[Any, Exception | None] = (None, None)

    def __call__(self, attempt: Callable[[], T]) -> T:
        before = self.last
        with self.lock:
            if self.last is before:
                try:
                    self.last = (attempt(), None)
                except Exception as error:
                    self.last = (None, error)
            value: T = self.last[0]
            if self.last[1]:
                raise self.last[1]
            return value


class Rejections:
    """Counts an account's wrong passwords across starts, since the server never forgets them."""

    def __init__(self, config: ProxyConfig) -> None:
        self.config, self.account = config, f"{config.user}@{config.url}"
        self.insist = False  # try even a password that is known to be wrong

    @cached_property
    def path(self) -> str:
        """In the store or, if that cannot be written, in the user's temporary files."""
        import tempfile

        spare = os.path.join(tempfile.gettempdir(), file_key(f"ai-cli rejections {own_home()}"))
        for folder in (state_path("rejections"), spare):
            with suppress(OSError):
                if not is_foreign(make_folder(folder)):
                    replace_file(probe := os.path.join(folder, new_id()), b"?")
                    remove_file(probe)
                    return os.path.join(folder, file_key(self.account))
        raise RemoteError(
            "login",
            f"{state_path()} cannot be written, so wrong passwords could lock the account unseen; "
            "set AI_CLI_STATE_DIR, or use QCLI_TOKEN.",
        )

    def fingerprint(self) -> bytes:
        import hashlib

        secret, salt = compact(self.config.password), compact(self.account)
        return hashlib.pbkdf2_hmac("sha256", secret, salt, 200_000)[:4].hex().encode()

    @contextmanager
    def attempt(self, exchange: Exchange) -> Iterator[None]:
        """Allow one sign-in at a time, if it cannot lock the account, and note how it went.

        It is noted before it is sent, since the server counts it even if its reply is lost.
        """
        with locked(os.path.join(os.path.dirname(self.path), file_key(f"{self.account} lock"))):
            self.check((before := read_bytes(self.path)).split())
            replace_file(self.path, before + b"?\n")
            try:
                yield
            except (Refused, RemoteError) as error:
                status = error.status if isinstance(error, Refused) else 0
                if status == 401:
                    replace_file(self.path, before + self.fingerprint() + b"\n")
                elif not exchange.sent or (0 < status < 500):
                    replace_file(self.path, before)
                raise
            remove_file(self.path)

    def check(self, noted: list[bytes]) -> None:
        if len(noted) >= MOST_REJECTIONS:
            remedy = f"sign in elsewhere to reset the server's count, then delete {self.path}"
        elif noted and not self.insist and noted.count(self.fingerprint()) >= 2:
            remedy = "if the password is right after all, run `ai-cli proxy --check`"
        else:
            return
        raise RemoteError(
            "login",
            f"{self.config.url} has rejected the sign-in of {quote(self.config.user)}, or left it "
            f"unanswered, {len(noted)} times (401), and five lock the account; "
            f"fix QCLI_USER and QCLI_PASSWORD, and {remedy}.",
        )


class Account:
    """Signing in: the token, the requests that carry it, and the secrets to keep out of replies."""

    def __init__(self, config: ProxyConfig, log: Callable[[str], None]) -> None:
        self.config, self.log = config, log
        self.token = config.token
        self.secrets = {config.token, config.password, config.password.strip()}
        self.sign_in_refusal: tuple[RemoteError, float] | None = None  # and until when it holds
        self.pool, self.rejections = Pool(config), Rejections(config)

    def sign_in(self) -> str:
        """Get a session token. A refusal is remembered, so that it is not provoked again."""
        config = self.config
        if self.sign_in_refusal and time.monotonic() < self.sign_in_refusal[1]:
            raise self.sign_in_refusal[0]
        login = json.dumps({"username": config.user, "password": config.password}).encode()
        try:
            exchange = Exchange(self.pool)
            with self.rejections.attempt(exchange), exchange:
                self.send(exchange, "POST", SESSIONS_PATH, {}, login)
                token = pick(parse_object(exchange.read()), str, "token")
        except Refused as refusal:
            error = self.explain_sign_in(refusal)
            if refusal.status in (400, 401, 403, 429):
                pause = 60 if refusal.status == 429 else FOREVER
                self.sign_in_refusal = (error, time.monotonic() + pause)
            raise error from None
        if not re.fullmatch(r"[!-~]+", token):
            problem = f"{config.url} sent no session token at sign-in"
            raise RemoteError("login", f"{problem}; check QCLI_URL, or use QCLI_TOKEN.")
        self.secrets.add(token)
        self.log(f"signed in as {config.user}")
        return token

    def send(
        self, exchange: Exchange, method: str, path: str, session: Json, body: bytes | None = None
    ) -> None:
        """Send a request with the session's headers. An HTTP error is raised as Refused."""
        headers = {
            "Accept": "application/json, text/event-stream",
            "User-Agent": f"ai-cli/{__version__}",
            "Content-Type": body and "application/json",
            "Authorization": session.get("token") and f"Bearer {session['token']}",
            "Mcp-Session-Id": session.get("id"),
            "MCP-Protocol-Version": session.get("revision"),
            "Last-Event-ID": session.get("last_event"),
        }
        status = exchange.request(method, self.config.url + path, present(**headers), body)
        if status >= 400:
            said: Json = {}
            with suppress(OSError):
                said = parse_object(exchange.read())
            details = [pick(said, str, key) for key in ("error", "detail", "message")]
            detail = next(filter(None, details), pick(said, str, "error", "message"))
            raise Refused(status, one_line(self.redact(detail), 300), session)

    def redact(self, value: Any) -> Any:
        """Hide our secrets in what the server says of a failure, in case it quotes them."""
        if isinstance(value, dict):
            # MCP's own short keys and block types stay, even if the password is "text".
            return {
                self.redact(k) if len(k) > 12 else k: v if k == "type" else self.redact(v)
                for k, v in value.items()
            }
        if isinstance(value, list):
            return [self.redact(item) for item in value]
        if isinstance(value, str):
            for secret in sorted(self.secrets - {""}, key=len, reverse=True):
                value = value.replace(secret, "[hidden]")
                value = value.replace(json.dumps(secret)[1:-1], "[hidden]")
        return value

    def explain_sign_in(self, refusal: Refused) -> RemoteError:
        url, user, status = self.config.url, quote(self.config.user), refusal.status
        if status in (400, 401, 403) and "password change" not in refusal.detail.lower():
            problem = f"{url} rejected the sign-in of {user} ({status} {refusal.detail[:200]})"
            return RemoteError(
                "login", f"{problem}; check QCLI_USER, QCLI_PASSWORD and QCLI_URL, and restart."
            )
        if status == 404:
            problem = f"{url} has no {SESSIONS_PATH} (404), so its users plugin is absent"
            return RemoteError("login", f"{problem}; use QCLI_TOKEN instead.")
        if status == 429:
            problem = f"{url} has had too many sign-ins for {user} (429)"
            return RemoteError("login", f"{problem}; wait a few minutes and try again.")
        return self.explain_refusal(refusal)

    def explain_refusal(self, refusal: Refused) -> RemoteError:
        url, status = self.config.url, refusal.status
        said = f"{url} answered {status}" + (f" ({refusal.detail})" if refusal.detail else "")
        if status == 401:
            remedy = {
                "token": "QCLI_TOKEN may be mistyped, expired or revoked, so make a new one with "
                "`token create`",
                "password": "signing in again did not help, so the account may be disabled",
                "none": "set QCLI_TOKEN, or QCLI_USER with QCLI_PASSWORD",
            }
            return RemoteError("auth", f"{said}; {remedy[self.config.auth]}.")
        if status == 403 and "password" in refusal.detail.lower():
            return RemoteError("forbidden", f"{said}; change the password in the server's web CLI.")
        if status == 403:
            remedy_403 = "check for the commands:execute permission, and the server's origin check"
            return RemoteError("forbidden", f"{said}; {remedy_403}.")
        if status in (404, 405):
            problem = f"{said}, so there is no MCP at {url}{MCP_PATH}"
            return RemoteError(
                "not-enabled", f"{problem}; check QCLI_URL, and the server's `mcp` option."
            )
        return RemoteError("http", f"{said}; see the server's log.")


class Channel:
    """MCP requests to the server, on a session that is opened, and mended, as they need it."""

    def __init__(self, account: Account, on_tools_changed: Callable[[], None]) -> None:
        self.account, self.on_tools_changed = account, on_tools_changed
        self.config, self.log, self.pool = account.config, account.log, account.pool
        self.closed = False
        self.session: Json | None = None  # token, id and revision
        self.instructions = ""
        self.ids = itertools.count(1)
        self.connecting = SharedAttempt()

    def ask(
        self,
        method: str,
        params: Json,
        repeatable: bool = True,
        request: Request | None = None,
        deadline: float = 0,
    ) -> Json:
        """Make a request, mending each of three things at most once: the connection, the sign-in
        and the session. It is sent again only if it cannot have run, or may safely run twice."""
        mended = set()
        while not self.closed:
            try:
                session = self.session or self.connecting(self.connect)
                return self.rpc(session, method, params, repeatable, request, deadline)
            except Dropped as error:
                self.session, fault = None, "connection"
                self.pool.empty()
                if fault in mended:
                    raise
                self.log(f"retrying after {error.reason}")
            except Refused as error:
                expired = error.status == 404 and error.session.get("id")
                fault = "sign-in" if error.status == 401 and self.config.user else ""
                fault = "session" if expired else fault
                if not fault or fault in mended:
                    raise self.account.explain_refusal(error) from None
                self.forget(error.session, with_token=fault == "sign-in")
            mended.add(fault)
        raise RemoteError("cancelled", "The client was closed; make a new one.")

    def forget(self, session: Json, with_token: bool) -> None:
        """Drop what has expired, unless another thread has already replaced it."""
        with self.connecting.lock:
            if with_token and self.account.token == session.get("token"):
                self.account.token, self.session = "", None
            elif self.session is session:
                self.session = None

    def connect(self) -> Json:
        """Sign in if need be, and open an MCP session."""
        if self.session:
            return self.session
        if self.config.user and not self.account.token:
            self.account.token = self.account.sign_in()
        session: Json = {"token": self.account.token}
        client = {"name": "ai-cli", "version": __version__}
        params = {"protocolVersion": LEGACY[0], "capabilities": {}, "clientInfo": client}
        opened = self.rpc(session, "initialize", params)
        if (revision := opened.get("protocolVersion")) not in LEGACY:
            problem = f"{self.config.url} speaks MCP {quote(self.account.redact(revision))}"
            raise RemoteError("http", f"{problem}, which this proxy does not; update ai_cli.py.")
        session["revision"] = revision
        self.tell(session, {"method": "notifications/initialized"})
        self.instructions, self.session = pick(opened, str, "instructions"), session
        self.log(f"connected to {self.config.url}")
        return session

    def say_goodbye(self) -> None:
        session, token = self.session or {}, self.account.token
        self.session, self.account.token = None, self.config.token
        endings = {MCP_PATH: session} if session.get("id") else {}
        if self.config.user and token:
            endings[f"{SESSIONS_PATH}/current"] = {"token": token}
        for path, credentials in endings.items():
            with suppress(RemoteError, Refused), Exchange(self.pool) as exchange:
                self.account.send(exchange, "DELETE", path, credentials)
        self.pool.empty()

    def tell(self, session: Json, message: Json) -> None:
        """Send a message that has no answer."""
        with Exchange(self.pool) as exchange:
            self.account.send(
                exchange, "POST", MCP_PATH, session, compact({"jsonrpc": "2.0", **message})
            )
            exchange.read()

    def rpc(
        self,
        session: Json,
        method: str,
        params: Json,
        repeatable: bool = True,
        request: Request | None = None,
        deadline: float = 0,
    ) -> Json:
        """One request and its answer. A write that fails after it was sent is `in_doubt`."""
        number = next(self.ids)
        message = {"jsonrpc": "2.0", "id": number, "method": method, "params": params}
        is_verbatim = isinstance(params.get("arguments"), Verbatim)
        body = encode_message(message, "params", "arguments") if is_verbatim else compact(message)
        if len(body) > 65536:  # a 401 for a large body arrives as a reset, which tells nothing
            with suppress(RpcError):
                self.rpc(session, "ping", {})
        exchange = Exchange(self.pool, repeatable, method == "initialize", deadline)
        try:
            if request:
                request.listen(
                    lambda cancel: self.cancel(exchange, session, number) if cancel else None
                )
            with exchange:
                self.account.send(exchange, "POST", MCP_PATH, session, body)
                given = exchange.header("Mcp-Session-Id")
                if method == "initialize" and re.fullmatch(r"[!-~]+", given):
                    session["id"] = given
                reply = self.await_reply(exchange, session, number, request)
            return self.unwrap(reply)
        except (RemoteError, Refused) as error:
            turned_away = isinstance(error, Refused) and error.status < 500
            if repeatable or turned_away or not exchange.sent:
                raise
            raise self.in_doubt(error) from None

    def in_doubt(self, error: RemoteError | Refused) -> RemoteError:
        """The failure of a write that reached the server. Nothing will send this one again."""
        if isinstance(error, Dropped):
            problem = f"The connection to {self.config.url} broke mid-call ({error.reason})."
            return RemoteError("unknown-outcome", f"{problem} {UNKNOWN_OUTCOME}")
        cause = self.account.explain_refusal(error) if isinstance(error, Refused) else error
        return RemoteError(cause.kind, f"{cause} {UNKNOWN_OUTCOME}")

    def cancel(self, exchange: Exchange, session: Json, number: int) -> None:
        """Some servers stop when the connection closes, and others when they are told."""

        def tell() -> None:
            with suppress(RemoteError, Refused):
                params = {"requestId": number}
                self.tell(session, {"method": "notifications/cancelled", "params": params})

        exchange.abort()
        start_thread(tell)

    def unwrap(self, reply: Json) -> Json:
        if isinstance(answer := reply.get("result"), dict):
            return answer
        if error := self.account.redact(clip(pick(reply, dict, "error"))):
            code = pick(error, int, "code") or INTERNAL
            raise RpcError(code, pick(error, str, "message"), error.get("data"))
        raise RemoteError("http", f"{self.config.url} sent no MCP answer; check QCLI_URL.")

    def await_reply(
        self, exchange: Exchange, session: Json, number: int, request: Request | None
    ) -> Json:
        for data in self.payloads(exchange, session):
            try:
                parsed = parse_message(data.decode("utf-8-sig", "replace"), "result")
            except ValueError:
                continue
            for message in parsed if isinstance(parsed, list) else [parsed]:
                if pick(message, str, "method"):
                    self.heed(message, session, request)
                elif is_answer(message) and message.get("id") in (number, None):
                    return dict(message)
        return {}

    def payloads(self, exchange: Exchange, session: Json) -> Iterator[bytes]:
        """The body of a JSON reply, or the events of a stream, resumed if it breaks off."""
        import http.client

        if not exchange.header("Content-Type").lower().startswith("text/event-stream"):
            yield exchange.read()
            return
        resume: dict[bytes, bytes] = {}
        while True:
            with suppress(ConnectionError, http.client.IncompleteRead):
                yield from sse_events(exchange.chunks(), resume)
            last, retry = resume.get(b"id", b""), resume.get(b"retry", b"")
            if exchange.aborted or not re.fullmatch(rb"[ -~]+", last):
                raise ConnectionError("the stream ended with no answer")
            exchange.release()
            pause = max(int(retry), 10) / 1000 if re.fullmatch(rb"\d{1,9}", retry) else 1
            if time.monotonic() + pause > exchange.deadline:
                raise TimeoutError
            time.sleep(pause)
            try:
                self.account.send(
                    exchange, "GET", MCP_PATH, {**session, "last_event": last.decode()}
                )
            except Refused as refusal:  # to be mended by asking again only if that is safe
                raise ConnectionError(f"resuming the stream got {refusal.status}") from None
            finally:
                exchange.sent = True  # the call was, whatever became of this request

    def heed(self, message: Json, session: Json, request: Request | None) -> None:
        """Act on what the server sends ahead of its answer."""
        if "id" in message:
            refusal = rpc_error(NO_METHOD, "The proxy has no such method.")
            answer = {"result": {}} if message["method"] == "ping" else refusal
            with suppress(RemoteError, Refused):
                self.tell(session, {"id": message["id"], **answer})
        elif message["method"] == "notifications/progress" and request:
            if dig(message, "params", "progressToken") == request.token:
                request.progress(pick(message, dict, "params"))
        elif message["method"] == "notifications/tools/list_changed":
            self.on_tools_changed()


class RemoteServer:
    """A Qodalis server's tools. It connects on first use, and threads may share it.

    Its methods raise RemoteError, or RpcError for a JSON-RPC error from the server.
    """

    def __init__(self, config: ProxyConfig, log: Callable[[str], None] = log) -> None:
        self.config, self.log = config, log
        self.account = Account(config, log)
        self.channel = Channel(self.account, self.expire_tools)
        self.tools: list[Json] | None = None
        self.tools_expire = 0.0
        self.on_tools_changed: Callable[[list[Json] | None], None] | None = None  # None: unread
        self.listing = SharedAttempt()

    def expire_tools(self) -> None:
        self.tools_expire = 0
        if self.on_tools_changed:
            self.on_tools_changed(None)

    def list_tools(self, refresh: bool = False) -> list[dict[str, Any]]:
        if refresh or self.tools is None or time.monotonic() > self.tools_expire:
            return self.listing(self.fetch_tools)
        return self.tools

    def fetch_tools(self) -> list[Json]:
        tools: list[Json] = []
        cursors: list[str] = []
        deadline = time.monotonic() + self.config.request_timeout / 1000  # for all the pages
        while len(cursors) < MOST_PAGES:
            page = self.channel.ask(
                "tools/list",
                {"cursor": cursors[-1]} if cursors else {},
                deadline=deadline if cursors else 0,
            )
            tools += [tool for tool in pick(page, list, "tools") if pick(tool, str, "name")]
            if not isinstance(cursor := page.get("nextCursor"), str) or cursor in cursors:
                break
            cursors.append(cursor)
        tools = list({tool["name"]: tool for tool in tools}.values())  # a looping list repeats
        self.tools = tools
        self.tools_expire = time.monotonic() + TOOLS_TTL_SECONDS
        if self.on_tools_changed:
            self.on_tools_changed(tools)
        return tools

    def find_tool(self, name: str, refresh: bool = False) -> dict[str, Any] | None:
        self.list_tools(refresh or not self.cached_tool(name))
        return self.cached_tool(name)

    def cached_tool(self, name: str) -> Json | None:
        return next((tool for tool in self.tools or [] if tool["name"] == name), None)

    def call_tool(
        self, name: str, arguments: dict[str, Any] | None = None, request: Request | None = None
    ) -> dict[str, Any]:
        """Call a tool. `request` is a client's, whose progress and cancellation are passed on."""
        hints = dig(self.cached_tool(name), "annotations")
        repeatable = dig(hints, "readOnlyHint") is True or dig(hints, "idempotentHint") is True
        meta = {k: v for k, v in request.meta.items() if not k.startswith(META)} if request else {}
        params = {"name": name, "arguments": arguments or {}, **present(_meta=meta)}
        try:
            result = self.channel.ask("tools/call", params, repeatable, request)
        except RpcError as error:
            if re.search(r"(?i)unknown tool|tool .*not found", str(error)):
                self.tools_expire = 0
            raise
        return dict(self.account.redact(result)) if result.get("isError") else result

    def close(self) -> None:
        """End the session and sign out, taking 2 s at most."""
        self.channel.closed = True
        start_thread(self.channel.say_goodbye).join(2)


# === 25. Qodalis proxy ===========================================================================
# The Qodalis server's tools, served on stdio.


class ProxyServer(Server):
    """Offers a Qodalis server's tools, less those that the settings hide. Start it with `serve`."""

    info = {
        "name": "@qodalis/mcp-cli",
        "version": __version__,
        "websiteUrl": "https://cli.qodalis.com",
    }
    announces_changes = True

    def __init__(self, remote: RemoteServer) -> None:
        super().__init__()
        self.remote, self.config = remote, remote.config
        self.listed: list[Json] | None = None  # what the client would have, if it has asked
        remote.on_tools_changed = self.compare_tools

    def offered(self, tools: list[Json]) -> list[Json]:
        return [tool for tool in tools if not self.config.hidden_by(tool)]

    def compare_tools(self, tools: list[Json] | None) -> None:
        before, self.listed = self.listed, None if tools is None else self.offered(tools)
        if tools is None or before not in (None, self.listed):
            self.announce_tools_changed()

    def instructions(self) -> str:
        return (
            f"These tools run on the Qodalis CLI server at {self.config.url}. Call server_info "
            f"first. Read-only mode is {'on' if self.config.read_only else 'off'}. After an outage "
            "a call can be repeated, unless its error says that it may have run.\n\n"
            f"{self.remote.channel.instructions}"
        ).strip()

    def list_tools(self, request: Request) -> Json:
        try:
            tools = self.offered(self.remote.list_tools())
        except (Error, RpcError):
            self.listed = []  # so that the client hears when there are some
            raise
        # The client had our instructions before we connected and learned the server's.
        meta = present(instructions=self.remote.channel.instructions)
        return {"tools": tools, **present(_meta=meta)}

    def call_tool(self, request: Request, name: str, arguments: Json) -> Json:
        # In read-only mode an annotation is a permission, so it must be today's.
        tool = self.remote.find_tool(name, refresh=self.config.read_only)
        if not tool:
            raise RpcError(BAD_PARAMS, f"Unknown tool: {quote(name)}; tools/list names the others.")
        if setting := self.config.hidden_by(tool):
            raise RpcError(BAD_PARAMS, f"The tool {quote(name)} is turned off; see {setting}.")
        result = self.remote.call_tool(name, arguments, request)
        if "resultType" in result:
            return {key: value for key, value in result.items() if key != "resultType"}
        return result

    def serve(self, source: IO[bytes], output: IO[bytes]) -> None:
        super().serve(source, output)
        self.remote.close()
        self.remote.log("stopped")


# #################################################################################################
# PART 6. SHELL
#
# `main` looks the first word up in COMMANDS, where a row joins an operation to its view and its
# exit code. `parse_words` sorts the other words by the operation's own declaration. The reply is
# printed as JSON for a program, or by the view for a person.
#
# Whatever an agent, a file name or a prompt contains goes through `harmless` on its way to a
# terminal. In a view, answers go to stdout and notes to stderr, so an answer can be piped alone.
# #################################################################################################


# === 26. Terminal output =========================================================================
# How each command's reply looks to a person.

COLOURS = {
    "completed": "32",
    "failed": "31",
    "running": "33",
    "queued": "36",
    "dim": "2",
    "bold": "1",
}
STATUS_COLUMN = 1  # of a table; it is never cut
CONTROLS = r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]"  # and text direction


def harmless(text: str) -> str:
    """Make others' text safe to print: colours are dropped, and other controls spelled out."""
    text = re.sub(r"\x1b\[[0-9;]*m|\r(?=\n)", "", text)
    return re.sub(CONTROLS, lambda match: ascii(match[0])[1:-1], text)


def cells(text: str) -> int:
    if text.isascii():
        return len(text)
    from unicodedata import combining, east_asian_width

    return sum(0 if combining(c) else 2 if east_asian_width(c) in "WF" else 1 for c in text)


def fit_cells(text: str, width: int) -> str:
    """Cut or pad to exactly `width` columns."""
    if cells(text) > width:
        text = text[:width]
        while text and cells(text) > width - 1:
            text = text[:-1]
        text += "…"
    return text + " " * (width - cells(text))


def brief_duration(seconds: float) -> str:
    for size, unit in ((86400, "d"), (3600, "h"), (60, "m")):
        if seconds >= size * 2:
            return f"{seconds // size:.0f}{unit}"
    return f"{seconds:.1f}s" if seconds < 10 else f"{seconds:.0f}s"


def seconds_since(stamp: str) -> float:
    from datetime import datetime

    with suppress(ValueError, OverflowError):
        then = datetime.fromisoformat(stamp.replace("Z", "+00:00"))
        return max(time.time() - then.timestamp(), 0)
    return 0


def dollars(amount: float) -> str:
    places = 2 if amount >= 0.095 else 3 if amount >= 0.001 else 4
    return f"${amount:.{places}f}" if amount else ""


def without_empty_columns(heads: str, rows: list[list[str]]) -> list[list[str]]:
    """The heads, and then the rows."""
    columns = [column for column in zip(heads.split(), *rows, strict=True) if any(column[1:])]
    return [list(row) for row in zip(*columns, strict=True)]


class Screen:
    """One output stream. Only `write` passes control characters on to a terminal."""

    def __init__(self, stream: IO[str]) -> None:
        self.stream, self.is_terminal = stream, stream.isatty()
        self.is_capable = self.is_terminal and os.environ.get("TERM") != "dumb"
        self.is_capable = self.is_capable and understands_escapes(stream.fileno())
        self.has_colour = self.is_capable and not os.environ.get("NO_COLOR")

    def size(self) -> tuple[int, int]:
        with suppress(OSError):
            if (size := os.get_terminal_size(self.stream.fileno())).columns:
                return size.columns, size.lines
        return (80, 24) if self.is_terminal else (10_000, 10_000)

    def paint(self, text: str, colour: str) -> str:
        code = COLOURS.get(colour) if self.has_colour else None
        return f"\x1b[{code}m{harmless(text)}\x1b[0m" if code else harmless(text)

    def write(self, text: str) -> None:
        self.stream.write(text)
        self.stream.flush()

    def line(self, text: str, colour: str = "") -> None:
        self.write(self.paint(text, colour) + "\n")

    def wrapped(self, head: str, text: str, colour: str = "") -> None:
        import textwrap

        width, indent = max(self.size()[0] - 1, len(head) + 20), " " * len(head)
        options: Json = {"break_on_hyphens": False, "break_long_words": False}
        lines = textwrap.wrap(text, width, initial_indent=head, subsequent_indent=indent, **options)
        self.line("\n".join(lines) or head.rstrip(), colour)

    def measure(self, rows: list[list[str]]) -> tuple[list[int], str]:
        """The columns' widths, and the gap between them.

        The last column gives way first, to a third of the screen. Then the widest others do.
        """
        widths = [max(map(cells, column)) for column in zip(*rows, strict=True)]
        room, gaps = self.size()[0] - 1, len(widths) - 1
        if sum(widths) + 2 * gaps <= room:
            return widths, "  "
        *others, last = widths
        while sum(others) + gaps + min(last, room // 3) > room:
            wide = [n for n, width in enumerate(others) if width > 8 and n != STATUS_COLUMN]
            if not wide:
                break
            others[max(wide, key=others.__getitem__)] -= 1
        return [*others, max(min(last, room - sum(others) - gaps), 4)], " "

    def layout(self, rows: list[list[str]]) -> list[str]:
        """Align rows, and colour their statuses."""
        rows = [[harmless(" ".join(cell.split())) for cell in row] for row in rows]
        widths, gap = self.measure(rows)

        def draw(index: int, cell: str) -> str:
            colour = cell.partition(" ")[0] if index == STATUS_COLUMN else ""
            return self.paint(fit_cells(cell, widths[index]), colour)

        return [gap.join(itertools.starmap(draw, enumerate(row))).rstrip() for row in rows]

    def table(self, heads: str, rows: list[list[str]]) -> None:
        head, *lines = self.layout(without_empty_columns(heads, rows))
        self.line(head, "dim")
        self.write("".join(f"{line}\n" for line in lines))

    def json(self, value: Any, indent: int | None = 2) -> None:
        text = json.dumps(value, indent=indent, ensure_ascii=False)
        if self.is_terminal:
            text = re.sub(CONTROLS, lambda match: f"\\u{ord(match[0]):04x}", text)
        self.write(text + "\n")


# --- Results ---


def status_of(result: Json) -> str:
    kind = result.get("error_kind") or dig(result, "error", "kind")
    if result.get("queued"):
        return "queued"
    return str(result["status"]) + (f" ({kind})" if kind and kind != result.get("kind") else "")


def model_of(result: Json) -> str:
    return str(result.get("model") or result["agent"])


def time_of(result: Json) -> str:
    return brief_duration(pick(result, float, "duration_sec")) if "duration_sec" in result else ""


def headline(result: Json) -> str:
    usage = pick(result, dict, "usage")
    parts = [
        f"{result['pid']} {model_of(result)} {status_of(result)}",
        result.get("name", ""),
        time_of(result),
        f"{usage.get('input_tokens')} tokens in, {usage.get('output_tokens')} out" if usage else "",
        f"${pick(usage, float, 'cost_usd'):.4f}" if "cost_usd" in usage else "",
        "still going at the timeout" if result.get("timed_out") else "",
        {True: "verified", False: "not verified"}.get(dig(result, "verify", "passed"), ""),
        f"retrying: {result['retrying']}" if "retrying" in result else result.get("doing", ""),
        "has background work" if "background_tasks" in result or "wakes_at" in result else "",
    ]
    return " · ".join(filter(None, parts))


def show_result(out: Screen, notes: Screen, result: Json) -> None:
    """The answer goes to `out` and all else to `notes`, so that the answer can be piped alone."""
    if "prompt" in result:
        place = f"In {result['workFolder']} at {result['startTime']}"
        notes.line(f"{place}:\n> {result['prompt']}", "dim")
    for tool in pick(result, list, "agentOutput", "tools"):
        notes.line(f"{tool['tool']} {one_line(compact(tool['input']).decode(), 200)}", "dim")
    if message := pick(result, str, "agentOutput", "message"):
        out.line(message.removesuffix("\n"))
    if "error" in result:
        notes.line(pick(result, str, "error", "message"), "failed")
    if "steps" in result:
        steps = (f"{step.get('model', step['kind'])} {status_of(step)}" for step in result["steps"])
        notes.wrapped("Steps: ", ", ".join(steps))
    if "denied_tools" in result:
        notes.line(f"Denied: {', '.join(map(str, result['denied_tools']))}", "running")
    if "worktree" in result and result["status"] != "running" and "review_of" not in result:
        show_worktree(notes, result)


def show_worktree(notes: Screen, result: Json) -> None:
    changes = result.get("changes", [])
    show_changes(notes, {**result, "changes": changes[:20]})
    if len(changes) > 20:
        notes.line(f"  and {len(changes) - 20} more", "dim")
    if "not_work" in result:
        names = shorten(", ".join(result["not_work"]), 200)
        notes.wrapped("  ", f"Not the agent's work: {names}", "dim")
    if "changes_error" in result:
        notes.wrapped("", result["changes_error"])
    elif not changes:
        notes.line("Its worktree had no changes.", "dim")
    if "changes" in result and not result["worktree"]["exists"]:
        notes.line("The worktree has been discarded.", "dim")


def awaits_apply(row: Json) -> bool:
    return "unapplied_files" in row and "discarded" not in row


def has_unapplied_work(pid: int) -> bool:
    """A result's `changes` are as they were when the run ended, and may have been applied since."""
    try:
        return awaits_apply(work_row(find_run(pid)))
    except UnknownRun:
        return False


def show_notes(err: Screen, results: list[Json]) -> None:
    """What many results may have in common is said once, after them all."""
    notes = []
    for result in results:
        worktree = pick(result, dict, "worktree")
        notes.append(result.get("warning", ""))
        if "api_key_source" in result:
            notes.append(f"Claude was paid by {result['api_key_source']}, not by a subscription.")
        if empty := worktree.get("empty_submodules"):
            notes.append(f"These submodules were empty in the worktree: {', '.join(empty)}")
        if dig(result, "error", "kind") == "auth" or "root/sudo" in result.get("stderr", ""):
            notes.append("For what to do: ai-cli doctor --deep")
        if result.get("changes") and has_unapplied_work(result["pid"]):
            which = result["pid"] if len(results) == 1 else "RUN"
            notes.append(f"Next: ai-cli diff {which}, then apply or discard.")
    for note in dict.fromkeys(filter(None, notes)):
        err.wrapped("", note, "dim")


def show_changes(screen: Screen, reply: Json) -> None:
    for change in reply.get("changes", []):
        origin = f"{change['old_path']} -> " if "old_path" in change else ""
        lines = f" (+{change['added']} -{change['removed']})" if "added" in change else ""
        screen.line(f"  {change['status']:<9}{origin}{change['path']}{lines}")
    for key, line, colour in (
        ("kept", "  kept     {}, your version: the agent dropped your edits", "running"),
        ("conflicts", "  conflict {}", "failed"),
        ("left_out", "  left out {}, which git cannot save: copy it by hand", "failed"),
    ):
        for path in reply.get(key, []):
            screen.line(line.format(path), colour)


def view_result(out: Screen, err: Screen, result: Json) -> None:
    pid = result["pid"]
    if result["status"] == "started":
        verb = "Queued" if result.get("queued") else "Started"
        out.line(f"{verb} {result['agent']} as run {pid}.")
        err.line(f"Follow it: ai-cli logs -f {pid}, or ai-cli wait {pid}", "dim")
    else:
        show_result(out, err, result)
        err.wrapped("", headline(result), "dim")
    show_notes(err, [result])


def view_results(out: Screen, err: Screen, results: list[Json]) -> None:
    if not results:
        return err.line("No run is going under this folder; `ai-cli ps` lists them all.")
    if len(results) == 1:
        return view_result(out, err, results[0])
    for result in results:
        out.wrapped("── ", headline(result), result["status"])
        show_result(out, out, result)
        out.line("")
    show_comparison(out, results)
    return show_notes(err, results)


def show_comparison(out: Screen, results: list[Json]) -> None:
    runs = [{"pid": result["pid"], "prompt": ""} for result in results]
    with suppress(UnknownRun):  # cleanup has just taken one
        runs = [list_row(find_run(result["pid"])) for result in results]
    rows = list(map(comparison, results))
    head, *lines = with_tasks(out, "PID STATUS MODEL VERIFY LINES TIME COST", rows, runs)
    out.line(head, "dim")
    out.write("".join(f"{line}\n" for line in lines))


def comparison(result: Json) -> list[str]:
    changes = result.get("changes", [])
    added, removed = (sum(one.get(key, 0) for one in changes) for key in ("added", "removed"))
    return [
        *(str(result["pid"]), status_of(result), model_of(result)),
        {True: "passed", False: "failed"}.get(dig(result, "verify", "passed"), "-"),
        f"+{added} -{removed}" if "changes" in result and "review_of" not in result else "-",
        time_of(result) or "-",
        dollars(pick(result, float, "usage", "cost_usd")) or "-",
    ]


# --- Tables of runs ---


def view_runs(out: Screen, err: Screen, runs: list[Json]) -> None:
    """A folder is a heading and not a column, which leaves room for the task at 80 columns."""
    if not runs:
        return err.line('No runs to list. Start one: ai-cli run --wait "Say hello"')
    rows = list(map(run_cells, runs))
    head, *lines = with_tasks(out, "PID STATUS MODEL AGE COST WORK", rows, runs)
    by_folder: dict[str, str] = {}
    for run, line in zip(runs, lines, strict=True):  # the folder of the newest run comes last
        by_folder[run["workFolder"]] = by_folder.pop(run["workFolder"], "") + f"{line}\n"
    out.line(head, "dim")
    for folder, text in by_folder.items():
        heading = harmless(" ".join(tilde(folder).split()))
        width = min(cells(heading), out.size()[0] - 1)
        out.line(fit_cells(heading[::-1], width)[::-1], "bold")  # its end tells the most
        out.write(text)
    return out.wrapped("", total_of(runs))


def run_cells(run: Json) -> list[str]:
    work = counted(files, "file") if (files := run.get("unapplied_files")) else run.get("work", "")
    return [
        *(str(run["pid"]), status_of(run), model_of(run)),
        brief_duration(round(seconds_since(run["startTime"]))).replace(".0", ""),
        dollars(run.get("cost_usd", 0)),
        f"({work})" if "discarded" in run else work,
    ]


def with_tasks(out: Screen, heads: str, rows: list[list[str]], runs: list[Json]) -> list[str]:
    """The lines of a table, with a last column that says which task each run had."""
    tasks = [task_lead(run) + (run["prompt"] or "-") for run in runs]
    rows = [[*row, task] for row, task in zip(rows, tasks, strict=True)]
    table = without_empty_columns(f"{heads} TASK", rows)
    prompts = told_apart(runs, out.measure(table)[0][-1])
    for row, run, prompt in zip(table[1:], runs, prompts, strict=True):
        row[-1] = task_lead(run) + prompt
    return out.layout(table)


def task_lead(run: Json) -> str:
    """What a run follows, reviews or comes after; and its name."""
    sources = filter(None, [run.get("follows"), run.get("review_of"), *run.get("after", [])])
    arrows = "".join(f"↳{pid} " for pid in dict.fromkeys(sources))
    return arrows + (f"{run['name']}: " if "name" in run else "")


def told_apart(runs: list[Json], width: int) -> list[str]:
    """Each run's prompt. Those that would look alike in `width` lose the words that they share."""
    shown = [str(run["prompt"]) for run in runs]
    texts = dict(enumerate(shown))
    groups = look_alikes({n: task_lead(runs[n]) + text for n, text in texts.items()}, width)
    for n in itertools.chain(*groups):
        if shown[n].endswith("..."):  # a row has only the start of its prompt
            with suppress(Error):
                texts[n] = one_line(find_run(runs[n]["pid"]).prompt(), 20_000)
    while groups:
        group = groups.pop()
        first, last = min(texts[n] for n in group), max(texts[n] for n in group)
        shared = next((at for at, c in enumerate(first) if c != last[at]), len(first))
        cut = max(first.rfind(" ", 0, shared) + 1, shared - width // 3)
        if first != last and cut > 0:
            longest = max(len(task_lead(runs[n])) + len(texts[n]) - cut for n in group)
            for n in group:
                start = fit_cells(runs[n]["prompt"], max(width // 3, min(width - longest, cut)))
                texts[n] = texts[n][cut:]
                shown[n] = f"{start.rstrip(' …')}…{texts[n][:60]}"
            groups += look_alikes({n: task_lead(runs[n]) + shown[n] for n in group}, width)
    return shown


def look_alikes(texts: dict[int, str], width: int) -> list[list[int]]:
    groups: dict[str, list[int]] = {}
    for number, text in texts.items():
        groups.setdefault(fit_cells(text, min(width, 200)), []).append(number)
    return [group for group in groups.values() if len(group) > 1]


def total_of(runs: list[Json]) -> str:
    counts = {
        "going": sum(run["status"] == "running" for run in runs),
        "failed": sum(run["status"] == "failed" for run in runs),
        "with work to apply": sum(map(awaits_apply, runs)),
    }
    parts = [counted(len(runs), "run"), *(f"{n} {what}" for what, n in counts.items() if n)]
    if costs := [run["cost_usd"] for run in runs if "cost_usd" in run]:
        unknown = f" ({len(runs) - len(costs)} unknown)" if len(costs) < len(runs) else ""
        parts.append(dollars(sum(costs)) + unknown)
    return " · ".join(parts)


# --- The other commands ---


def show_events(out: Screen, events: Iterable[Json]) -> None:
    """A conversation, with each tool call shown once, whether or not its start was seen."""
    begun = set()
    for event in events:
        if event["kind"] == "prompt":
            out.line("> " + event["text"].strip().replace("\n", "\n> ") + "\n", "bold")
        elif event["kind"] == "status":
            reason = pick(event, str, "error", "message")
            out.line(
                f"\n{event['pid']} {status_of(event)}{reason and ': '}{reason}", event["status"]
            )
        elif event["kind"] == "message":
            out.line(describe_event(event))
        elif event.get("phase") == "started":
            begun.add(pick(event, str, "id"))
            out.line(describe_event(event), "queued")
        else:
            if pick(event, str, "id") not in begun:
                out.line(describe_event(event), "queued")
            for line in pick(event, str, "preview").splitlines()[:4]:
                out.line(f"  {line}", "dim")
            if event.get("status") == "failed":
                code = f" with code {event['exit_code']}" if "exit_code" in event else ""
                out.line(f"  failed{code}", "failed")


def view_events(out: Screen, err: Screen, events: Iterable[Json]) -> None:
    show_events(out, events)


def view_peek(out: Screen, err: Screen, peeked: Json) -> None:
    for one in peeked["processes"]:
        out.line(f"── {one['pid']} {one['agent'] or '?'} {status_of(one)}", one["status"])
        show_events(out, one["events"])
        if one["error"] or one["truncated"] or not one["events"]:
            out.line(one["error"] or ("(more)" if one["truncated"] else "(nothing new)"), "dim")
    if any(one["agent"] for one in peeked["processes"]):
        err.line(f"Go on from here: --cursor {peeked['cursor']}", "dim")


def view_diff(out: Screen, err: Screen, diff: Json) -> None:
    colours = {"+": "completed", "-": "failed", "@": "queued", "d": "bold"}
    show_changes(err, {**diff, "changes": []})
    if "diff" not in diff:
        show_changes(out, {"changes": diff["changes"]})
    elif not out.is_terminal:  # a patch must keep its every byte
        sys.stdout.buffer.write(diff["diff"].encode(errors="surrogateescape"))
        sys.stdout.buffer.flush()
    elif not diff["diff"]:
        err.line("No changes.")
    else:
        for line in diff["diff"].split("\n")[:-1]:
            out.line(line, colours.get(line[:1], ""))


def view_message(out: Screen, err: Screen, reply: Json) -> None:
    show_changes(out, reply)
    out.wrapped("", reply["message"])


def view_kill(out: Screen, err: Screen, reply: Json | list[Json]) -> None:
    for one in as_list(reply):
        out.wrapped(f"{one['pid']}: ", one["message"])


def view_cleanup(out: Screen, err: Screen, reply: Json) -> None:
    out.line(reply["message"])
    for kept in reply.get("kept", []):
        out.line(f"  {kept['pid']}: {kept['reason']}", "dim")


def view_doctor(out: Screen, err: Screen, report: Json) -> None:
    agents = {name: found for name, found in report.items() if "lookup" in pick(found, dict)}
    width = max(map(len, agents)) + 2
    for name, found in agents.items():
        login = {True: "logged in", False: "not logged in", None: "login unknown"}
        facts = [found["version"], login[found["loggedIn"]]] if "version" in found else []
        place = tilde(found["resolvedPath"]) if found["available"] else "not found"
        out.line(
            f"{name:<{width}}{', '.join([*facts, place])}", "" if found["available"] else "dim"
        )
        if step := found.get("nextStep") or found.get("error"):
            out.wrapped(" " * width, step)
    for error in report.get("errors", []):
        err.line(error, "failed")
    if not report["checks"]["loginState"]:
        err.line("For versions, logins and what to do next: ai-cli doctor --deep", "dim")


def view_aliases(out: Screen, err: Screen, reply: Json) -> None:
    keys = ("name", "resolvesTo", "agent", "defaultReasoningEffort")
    aliases = reply.get("aliases") or [reply.get("alias") or reply.get("restoredDefault")]
    if "status" in reply:
        name = reply.get("name") or reply["alias"]["name"]
        out.line(f"{reply['status'].capitalize()} {name} in {tilde(reply['configPath'])}.")
    if any(aliases):
        out.table("ALIAS MODEL AGENT EFFORT", [[a.get(key, "") for key in keys] for a in aliases])
    for error in reply.get("errors", []):
        err.line(error, "failed")


def view_models(out: Screen, err: Screen, reply: Json) -> None:
    for name, agent in AGENTS.items():
        out.wrapped(f"{name:<10}", "  ".join([*reply[name], agent.pattern]))
        if isinstance(problem := dig(reply, "live", name), str):
            out.wrapped(" " * 10, f"(Not live. {problem})")
    if "customAgents" in reply:
        out.wrapped(f"{'yours':<10}", "  ".join(reply["customAgents"]))
    out.line("")
    view_aliases(out, err, reply)


# --- While a command waits ---


def mention_unread_input() -> None:
    """With a prompt we never read stdin, because a loop or a git hook may own it."""
    with suppress(OSError, ValueError):
        if sys.stdin and not sys.stdin.isatty() and bytes_waiting(sys.stdin.fileno()):
            log("stdin was not read; to send it too, add - to the prompt's words.")


class ShellCall(Call):
    """Keeps a status line for each run at the foot of a terminal while a command waits."""

    tick = 0.25

    def __init__(self, out: Screen, err: Screen) -> None:
        super().__init__()
        self.out, self.err = out, err
        self.screen: Screen | None = None  # for the status lines
        self.drawn = 0
        self.is_quiet = False  # only pids are printed
        self.new_runs: list[Run] = []
        self.signal = 0  # one that came
        self.on_signal: Callable[[], str] = str  # acts on it, and says what it did

    def wait_visibly(self, on_signal: Callable[[], str], *names: str) -> None:
        """A signal does not raise an exception: one in mid-launch would leave a run unkilled."""

        def note(number: int, _: object) -> None:
            self.signal = number
            self.interrupt(cancel=True)

        self.screen, self.on_signal = self.err if self.err.is_capable else None, on_signal
        for number in {signal.SIGINT, *fatal_signals()}:
            if signal.Signals(number).name in names:
                signal.signal(number, note)

    def started(self, run: Run) -> None:
        self.new_runs.append(run)
        if self.is_quiet:
            self.out.line(str(run.pid))
        mention_unread_input()

    def report(self, runs: list[Run]) -> None:
        if self.screen:
            room = max(self.screen.size()[1] - 3, 1)
            shown = sorted(runs, key=lambda run: bool(run.outcome))[:room]
            more = [f"... and {len(runs) - room} more"] if len(runs) > room else []
            self.draw(self.screen.layout([self.row(run) for run in shown]) + more)

    def row(self, run: Run) -> list[str]:
        ring(run.path("bell"))
        facts, row = Facts(run.read("summary.json")), list_row(run)
        doing = f"retrying: {facts.retrying}" if facts.retrying and not run.outcome else facts.doing
        spent = (run.outcome.duration_sec or 0) if run.outcome else seconds_since(row["startTime"])
        task = task_lead(row) + (doing or row["prompt"])
        return [str(run.pid), status_of(row), model_of(row), brief_duration(spent), task]

    def draw(self, lines: list[str]) -> None:
        if self.screen and (self.drawn or lines):
            back = f"\r\x1b[{self.drawn}A" if self.drawn else ""
            with suppress(OSError):  # the terminal has been closed, and HUP is on its way
                self.screen.write(back + "".join(f"{line}\x1b[K\n" for line in lines) + "\x1b[J")
            self.drawn = len(lines)


# === 27. Installing ==============================================================================
# Python compiles a script at every start, but keeps the bytecode of a module. So an install is a
# copy of this file, compiled, and tiny programs that import it.

PROGRAM_MODES = {"ai-cli": "", "ai-cli-mcp": "mcp", "mcp-cli": "proxy"}  # the npm tools' names
START_SCRIPT = """\
#!{python} -IS
# {mark}
import gc, sys
sys.path.append({library!a})
gc.disable()  # importing makes no garbage
import ai_cli
gc.freeze()
gc.enable()
sys.exit(ai_cli.main())
"""
COMPILER = """\
import importlib.util, py_compile, sys
py_compile.compile(sys.argv[1], importlib.util.cache_from_source(sys.argv[1]), optimize=2)
"""
PREFIX = Param("prefix", "text", "The folder above bin; default ~/.local.", never_empty=True)


class Installation:
    """Where the parts go. An installed copy's default is the place that it is in."""

    def __init__(self, prefix: str) -> None:
        self.source = os.path.abspath(MODULE_CODE.co_filename)
        own = re.fullmatch(r"(?s)(.*)[/\\]lib[/\\]ai-cli", os.path.dirname(self.source))
        prefix = absolute(prefix or (own[1] if own else os.path.join(own_home(), ".local")))
        self.bin, self.library = os.path.join(prefix, "bin"), os.path.join(prefix, "lib", "ai-cli")
        self.module = os.path.join(self.library, "ai_cli.py")
        self.cache = os.path.join(self.library, "__pycache__")
        self.starter = os.path.join(self.library, "start.py")  # ours, whoever has the names in bin
        self.python = lasting_python()
        # A first line cannot hold a space, and older kernels cut a long one.
        self.is_direct = HAS_SHEBANG and bool(re.fullmatch(r"[!-~]{1,120}", self.python))

    def start_script(self) -> bytes:
        python = self.python if self.is_direct else "python3"
        return START_SCRIPT.format(python=python, mark=INSTALL_MARK, library=self.library).encode()

    def programs(self) -> Iterator[tuple[str, bytes]]:
        """The path and text of each."""
        for name, mode in PROGRAM_MODES.items():
            argv = [self.python, "-IS", self.starter, *mode.split()]
            name, text = (name, self.start_script()) if self.is_direct else command_file(name, argv)
            yield os.path.join(self.bin, name), text

    def copy_module(self) -> None:
        if not os.path.isfile(self.source) or not (text := read_bytes(self.source)):
            raise Error("A piped script cannot copy itself; save ai_cli.py, and install from that.")
        os.makedirs(self.library, exist_ok=True)
        replace_file(self.module, text, 0o644)
        # Without docstrings or a traceback's column numbers, which would only cost memory.
        argv = [self.python, "-IS", "-Xno_debug_ranges", "-c", COMPILER, self.module]
        if complaint := capture(argv)[2].strip():
            raise Error(f"{self.module} could not be compiled: {one_line(complaint, 300)}")
        replace_file(self.starter, self.start_script(), 0o644)


def is_another_tools(path: str) -> bool:
    """Release 1.0's programs have no mark, and are known by their lines."""
    if not os.path.lexists(path):
        return False
    is_small_file = os.path.isfile(path) and not os.path.islink(path) and file_size(path) < 10_000
    text = read_bytes(path) if is_small_file else b""
    return INSTALL_MARK.encode() not in text and b"garbage\nimport ai_cli\n" not in text


@Operation(
    "",
    "install",
    "Install this file as ai-cli, ai-cli-mcp and mcp-cli, for a fast start. "
    "Run it again from a newer file to upgrade.",
    PREFIX,
)
def install(call: Call, arguments: Json) -> Json:
    place = Installation(arguments.get("prefix", ""))
    programs = dict(place.programs())
    skipped = list(filter(is_another_tools, programs))
    place.copy_module()
    os.makedirs(place.bin, exist_ok=True)
    for path in programs.keys() - skipped:
        replace_file(path, programs[path], 0o755)
    program = next(iter(programs))
    is_usable = HAS_SHEBANG and program not in skipped  # a client cannot start a batch file
    command, *words = [program] if is_usable else [place.python, place.starter]
    folders = [os.path.realpath(folder) for folder in os.get_exec_path() if os.path.isabs(folder)]
    first, own = find_program("ai-cli", folders), os.path.realpath(place.bin)
    return {
        "version": __version__,
        "bin": place.bin,
        "installed": [path for path in programs if path not in skipped],
        "skipped": skipped,
        "on_path": os.path.normcase(own) in map(os.path.normcase, folders),
        **present(hidden_by=first and not os.path.samefile(os.path.dirname(first), own) and first),
        "mcpServers": {"ai-cli": {"command": command, "args": [*words, "mcp"]}},
    }


@Operation("", "uninstall", "Remove what install made. Your runs and config stay.", PREFIX)
def uninstall(call: Call, arguments: Json) -> Json:
    place = Installation(arguments.get("prefix", ""))
    programs = [path for path, _ in place.programs()]
    skipped = list(filter(is_another_tools, programs))
    compiled = [name for name in list_folder(place.cache) if name.startswith("ai_cli.")]
    ours = [*programs, place.module, place.starter]
    ours += [os.path.join(place.cache, name) for name in compiled]
    removed = [path for path in ours if os.path.lexists(path) and path not in skipped]
    for path in removed:
        os.unlink(path)
    for folder in (place.cache, place.library):
        with suppress(OSError):  # anything else in there is not ours to delete
            os.rmdir(folder)
    return {"bin": place.bin, "removed": removed, "skipped": skipped}


def show_skipped(out: Screen, reply: Json) -> None:
    for path in reply["skipped"]:
        out.wrapped("", f"Left {path} alone: it is not ours.", "running")


def view_install(out: Screen, err: Screen, reply: Json) -> None:
    names = ", ".join(map(os.path.basename, reply["installed"])) or "no program"
    out.wrapped("", f"Installed {names} ({reply['version']}) in {reply['bin']}.")
    show_skipped(out, reply)
    if not reply["on_path"]:
        out.wrapped("", f"{reply['bin']} is not on your PATH; add it there.", "running")
    elif "hidden_by" in reply:
        out.wrapped("", f"{reply['hidden_by']} comes first on your PATH; remove it.", "running")
    entry = reply["mcpServers"]["ai-cli"]
    out.line("\nThe entry for an MCP client:")
    out.line(f'  {{"mcpServers": {{"ai-cli": {json.dumps(entry, ensure_ascii=False)}}}}}')
    out.line("\nTo register it with an agent's own CLI:")
    for agent in AGENTS.values():
        if agent.register:
            out.line(f"  {agent.register} {shell_line([entry['command'], *entry['args']])}")


def view_uninstall(out: Screen, err: Screen, reply: Json) -> None:
    if reply["removed"]:
        out.wrapped("", f"Removed ai-cli from {reply['bin']}. Your runs and config stay.")
    else:
        out.wrapped("", f"Nothing of ours is in {reply['bin']}; --prefix names another place.")
    show_skipped(out, reply)


# === 28. Command line ============================================================================
# From the words in argv to a command, and from its reply to an exit code.

OUTPUT_FLAGS = (
    Param("json", "flag", "Print JSON, as when the output is piped."),
    Param("text", "flag", "Print for a person, as on a terminal."),
)
HELP = Param("help", "flag", "Print this help.", "--help -h")
PROXY_FLAGS = (
    Param(
        "env_file", "text", "Read settings from this file; the environment wins.", never_empty=True
    ),
    Param("check", "flag", "Connect, sign in, list the tools and exit."),
    Param("version", "flag", "Print the version.", "--version -v"),
    *OUTPUT_FLAGS,
)
EXIT_FAILED, EXIT_USAGE, EXIT_TIMED_OUT, EXIT_INTERRUPTED = 1, 2, 124, 130


def parse_words(command: str, params: Sequence[Param], words: list[str]) -> Json:
    """Sort words by argument, as text or lists of it. Declarations convert and check them."""
    found, loose = split_words(command, params, words)
    given: Json = {}
    for param in params:
        values = found.get(param, [])
        if loose and param.flags[0].isupper() and (param.item or not values):
            taken = len(loose) if param.flags[0].endswith("...") else 1
            values += loose[:taken] if param.item else [join_words(param, loose[:taken])]
            del loose[:taken]
        if len(values) > 1 and not param.item:
            flag = next(flag for flag in param.flags if flag.startswith("-"))
            raise UsageError(f"{flag} is given twice; keep one.")
        needs_value = param.never_empty or param.item or param.kind == "flag"
        if needs_value and not all(map(str.strip, values)):
            raise UsageError(f"{param.flags[0]} is empty; give it a value, or leave it out.")
        if values and param.kind == "flag":
            given[param.name] = param.check(values[0], param.flags[0], lenient=False)
        elif values:
            given[param.name] = values if param.item else values[0]
    if loose:
        extra = quote(re.sub(r"(?s)=.*", "=...", loose[0]))  # it may be a misplaced secret
        raise UsageError(f"{command} does not expect {extra}; see `ai-cli {command} -h`.")
    return given


def split_words(
    command: str, params: Sequence[Param], words: list[str]
) -> tuple[dict[Param, list[str]], list[str]]:
    """Unlike argparse, this takes a value that begins with a dash, as prompts often do."""
    known = {flag: param for param in params for flag in param.flags if flag.startswith("-")}
    found: dict[Param, list[str]] = {}
    loose: list[str] = []
    remaining = iter(words)
    for word in remaining:
        flag, equals, value = word.partition("=")
        if word == "--":
            loose += remaining
        elif word.partition(" ")[0] in known and len(word.split()) == 2:  # zsh's unsplit $FLAGS
            raise UsageError(f"{quote(word)} is one word; split it, or put -- before a prompt.")
        elif not re.fullmatch(r"--?[A-Za-z][\w-]*", flag):
            loose.append(word)
        elif flag not in known:
            usual = (name for name in known if "_" not in name)
            hint = suggestion(flag, usual, f"see `ai-cli {command} --help`.")
            raise UsageError(f"{command} has no option {flag}; {hint}")
        else:
            if not equals:
                value = "true" if known[flag].kind == "flag" else next(remaining, "--")
                if value.partition("=")[0] in (*known, "--"):
                    raise UsageError(f"{flag} needs a value; write {flag} VALUE or {flag}=VALUE.")
            found.setdefault(known[flag], []).append(join_words(known[flag], [value]))
    return found, loose


def join_words(param: Param, words: list[str]) -> str:
    """Among a prompt's words, a dash stands for what comes on stdin."""
    if param.kind != "prose" or "-" not in words:
        return " ".join(words)
    before, after = words[: words.index("-")], words[words.index("-") + 1 :]
    return "\n\n".join(filter(None, [" ".join(before), read_stdin(), " ".join(after)]))


def read_stdin() -> str:
    data = sys.stdin.buffer.read(LONGEST_PROMPT + 4) if sys.stdin else b""
    return data.decode("utf-8-sig", "surrogateescape")  # the plan refuses bad bytes, and too many


def not_around_us(runs: Iterable[Run]) -> list[Run]:
    """An agent that says `last`, or waits for everything, does not mean itself."""
    enclosing = enclosing_run().ids
    return [run for run in runs if run.id not in enclosing]


def pid_named(word: str) -> str:
    """The pid of the newest run under this folder that has this name or, for `last`, any."""
    if is_number(word):
        return word
    name, runs = word.strip(), not_around_us(runs_here())
    for run in reversed(runs):
        if name in (LAST, run.record.name):
            return str(run.pid)
    for run in reversed(oldest_first(map(Run.load, run_folders()))):
        if run.record.name == name and not is_here(run):
            place = f"it is in {tilde(run.record.work_folder)}; go there, or give its pid"
            raise UsageError(f"The run {quote(name)} is not under this folder: {place}, {run.pid}.")
    known = {LAST, *(run.record.name for run in runs)} if runs else ()
    hint = suggestion(name[:100], known, "give a pid from `ai-cli ps`.")
    raise UsageError(f"There is no run {quote(name)} under this folder; {hint}")


def with_pids(params: Sequence[Param], given: Json) -> Json:
    """In the shell a name, or `last`, goes wherever a pid does."""
    for param in params:
        if param.kind in ("pid", "pids") and (value := given.get(param.name)):
            given[param.name] = list(map(pid_named, value)) if param.item else pid_named(value)
    return given


def wants_json(given: Json, text_by_default: bool) -> bool:
    return bool(given.get("json") or not (given.get("text") or text_by_default))


class Command:
    """A row of COMMANDS: something that the shell can ask for. `main` returns its exit code."""

    def __init__(
        self,
        name: str,
        about: str,
        params: Sequence[Param],
        main: Callable[[Json, Screen, Screen], int],
        settings: Mapping[str, str] = {},
    ) -> None:
        self.name, self.about, self.params = name, about, [*params, HELP]
        self.main, self.settings = main, settings

    def print_help(self, out: Screen) -> None:
        loose = [param for param in self.params if param.flags[0].isupper()]
        places = (p.flags[0] if p.required else f"[{p.flags[0]}]" for p in loose)
        out.line(f"Usage: ai-cli {' '.join([self.name, *places])} [OPTIONS]\n")
        out.wrapped("", self.about)
        out.line("")
        for param in self.params:
            if flags := [flag for flag in param.flags if flag.startswith("-")]:
                names = ", ".join([*(flag for flag in flags if len(flag) == 2), flags[0]])
                choices = f"One of {', '.join(param.choices)}. " if param.choices else ""
                repeats = " Repeatable." if param.item else ""
                head = f"{names} {Param.KINDS[param.kind][2]}"
                out.wrapped(f"  {head:<24} ", choices + param.shell_about + repeats)
        if self.settings:
            out.line("\nSettings (QODALIS_CLI_ may stand for QCLI_):")
        for name, about in self.settings.items():
            out.wrapped(f"  QCLI_{name:<20}", about)


class OperationCommand(Command):
    """An operation at the shell.

    `prepare` may add to its arguments and set up signals. `exit_code` judges its reply. It prints
    text when piped if `is_text`, and its reply is a stream of lines if `is_stream`.
    """

    def __init__(
        self,
        operation: Operation,
        view: Callable[[Screen, Screen, Any], None],
        prepare: Callable[[ShellCall, Json], None] | None = None,
        exit_code: Callable[[Json, Any], int] | None = None,
        is_text: bool = False,
        is_stream: bool = False,
    ) -> None:
        params = [*operation.params_for("shell"), *OUTPUT_FLAGS]
        super().__init__(operation.command, operation.shell_about, params, self.run_operation)
        self.operation, self.view = operation, view
        self.prepare, self.exit_code = prepare, exit_code
        self.is_text, self.is_stream = is_text, is_stream

    def run_operation(self, given: Json, out: Screen, err: Screen) -> int:
        """A result counts as read only after it has been printed without an error."""
        as_json, call = wants_json(given, out.is_terminal or self.is_text), ShellCall(out, err)
        given = {name: value for name, value in given.items() if name not in ("json", "text")}
        call.is_quiet = given.get("quiet", False)
        if self.prepare:
            self.prepare(call, given)
        try:
            reply = self.operation.perform(call, given, "shell")
        finally:
            call.draw([])
        if call.signal:
            done = call.on_signal()
            with suppress(OSError):
                err.line(done, "dim")
            return 128 + call.signal
        if not call.is_quiet:
            self.show(reply, as_json, out, err)
            call.delivered()
        elif not call.new_runs:  # a new run's pid was printed as it started
            out.write("".join(f"{row['pid']}\n" for row in reply))
        return self.exit_code(given, reply) if self.exit_code else 0

    def show(self, reply: Any, as_json: bool, out: Screen, err: Screen) -> None:
        if not as_json:
            return self.view(out, err, reply)
        for value in reply if self.is_stream else [reply]:
            out.json(value, indent=None if self.is_stream else 2)
        return None


def prepare_run(call: ShellCall, given: Json) -> None:
    """Add what only a shell has: the current folder, stdin, a schema's file, and signals."""

    def kill_it() -> str:
        return "".join(f"{one['pid']}: {one['message']}" for one in stop_runs(call.new_runs))

    if not given.get("workFolder") and not given.keys() & {"follow_up", "review"}:
        given["workFolder"] = "."
    if not given.get("workFolder") and given.get("prompt_file"):  # not the followed run's folder
        given["prompt_file"] = absolute(given["prompt_file"])
    if not given.keys() & {"prompt", "prompt_file", "review"}:
        if not sys.stdin or sys.stdin.isatty():
            raise UsageError('The prompt is missing; write ai-cli run "the task", or pipe it in.')
        given["prompt"] = read_stdin()
    if path := given.get("output_schema"):
        text = read_text(absolute(path), "schema file", MB)
        try:
            given["output_schema"] = parse_json(text)
        except ValueError as error:
            raise UsageError(f"The schema file {path} {json_fault(text, error)}.") from None
    if given.get("wait"):
        call.wait_visibly(kill_it, "SIGINT", "SIGTERM", "SIGHUP")


def prepare_wait(call: ShellCall, given: Json) -> None:
    if "pids" not in given:
        runs = not_around_us(filter(is_here, ticket_holders()))
        given["pids"] = [run.pid for run in runs if run.alive()]
    call.wait_visibly(lambda: "Stopped waiting; the runs go on.", "SIGINT")


def judge_results(given: Json, results: list[Json]) -> int:
    if any(result.get("timed_out") for result in results):
        return EXIT_TIMED_OUT
    failed = any(result["status"] == "failed" for result in results)
    return EXIT_FAILED if failed and given.get("check") else 0


def judge_kill(given: Json, reply: Json | list[Json]) -> int:
    return EXIT_FAILED if any(one["status"] == "running" for one in as_list(reply)) else 0


def open_run(given: Json, out: Screen, err: Screen) -> int:
    """Hand the terminal to the agent's CLI, or with --path only say where it worked."""
    run = find_run(checked([PID], given, "shell")["pid"])
    run = [run, *lineage(run.address)][-1]
    reopening = None if given.get("path") else reopen_command(run)
    if (worktree := Worktree.of(run)) and not worktree.exists:
        if not worktree.has_work:
            raise Error(f"Run {run.pid} has no checkout and no saved work; see `ai-cli ps`.")
        with checked_out(worktree):
            make_folder(run.cwd)
    if not os.path.isdir(run.cwd):
        raise Error(f"The folder of run {run.pid}, {run.cwd}, is gone; put it back.")
    if worktree:
        append_file(worktree.vault.path("opened"))  # see `find_tally`
    if not reopening:
        (out.line if out.is_terminal else print)(run.cwd)
        return 0
    if run.marker.access != "full":
        err.wrapped("", f"Your own settings apply here, not {run.marker.access} access.", "running")
    with ExitStack() as stack:
        if worktree:
            worktree.refuse_if_open()
            stack.enter_context(locked(worktree.vault.path("opened")))
        return hand_over_terminal(*reopening, run.cwd)


def reopen_command(run: Run) -> tuple[list[str], dict[str, str]]:
    """Its argv and environment. It has none of our flags, since a person gives the approvals."""
    backend, session = Config().backend(run.record.agent), usable_session(run)
    worktree = Worktree.of(run)
    other = session_occupant(session) or (worktree.occupant() if worktree else None)
    if busy := other if settle(run) else run:
        raise Error(f"Run {busy.pid} is still going; wait for it, kill it, or see `open --path`.")
    if not backend.agent.reopen or not re.fullmatch(r"\w[\w.:-]*", session):
        raise Error(f"Run {run.pid} has no session that can be opened; use `run --follow-up`.")
    launch = backend.launch(run.cwd)
    env = git_environment(launch.env) if run.record.worktree else launch.env
    return [launch.program, backend.agent.reopen, session], env


def serve_stdio(server: Server) -> NoReturn:
    def stop(*_: object) -> None:
        if not server.closing:  # clients follow the end of input with a signal
            raise KeyboardInterrupt

    for number in {signal.SIGINT, signal.SIGTERM, *fatal_signals()}:
        signal.signal(number, stop)
    server.on_hang_up = lambda: os.kill(os.getpid(), signal.SIGTERM)  # to end the blocked read
    release_compiler_memory()
    with open(0, "rb", 65536, closefd=False) as source:  # a pipe's worth at each read
        server.serve(source, sys.stdout.buffer)
    while UNINTERRUPTED:
        time.sleep(0.01)
    os._exit(0)  # without waiting on threads that still hold a stream


def run_proxy(given: Json, out: Screen, err: Screen) -> int:
    if given.get("version"):
        out.line(__version__)
        return 0
    env = with_env_file(os.environ, given.get("env_file"))
    # urllib and ssl read these from the process's own environment.
    os.environ.update({k: v for k, v in env.items() if re.search(r"(?i)_proxy$|^SSL_CERT_", k)})
    for name in os.environ.keys() & {"SSL_CERT_FILE", "SSL_CERT_DIR"}:
        os.environ[name] = os.path.expanduser(os.environ[name])
    config = ProxyConfig(env)
    log(f"proxy {__version__} for {config.describe()}")
    for warning in config.warnings():
        log(f"warning: {warning}")
    proxy = ProxyServer(RemoteServer(config))
    if not given.get("check"):
        reuse_large_blocks()
        serve_stdio(proxy)
    check_proxy(proxy, out, wants_json(given, out.is_terminal))
    return 0


def check_proxy(proxy: ProxyServer, out: Screen, as_json: bool) -> None:
    config = proxy.config
    proxy.remote.account.rejections.insist = True
    try:
        names = [tool["name"] for tool in proxy.offered(proxy.remote.list_tools())]
    except RpcError as error:
        raise Error(f"{config.url} would not list its tools ({error}); see its log.") from None
    finally:
        proxy.remote.close()
    if as_json:
        out.json({"url": config.url, "auth": config.auth, "tools": names})
    else:
        out.wrapped("", f"{config.url} offers {counted(len(names), 'tool')}: {', '.join(names)}")


# --- Completion ---
# All three shells can match COMMAND:PREVIOUS:WORD against patterns, so they share one list of
# rules. A rule gives the words to offer; RUNS stands for the runs here, and no words for files.

COMPLETERS = {  # the form of one rule, and the script around them
    "bash": (
        "        {pattern}) offer='{words}' ;;",
        """\
_ai_cli() {
    local word=${COMP_WORDS[COMP_CWORD]} command= offer=
    ((COMP_CWORD > 1)) && command=${COMP_WORDS[1]}
    [[ $command = alias ]] && ((COMP_CWORD > 2)) && command+=-${COMP_WORDS[2]}
    case $command:${COMP_WORDS[COMP_CWORD - 1]}:$word in
RULES
    esac
    [[ $offer = RUNS ]] && offer=$(ai-cli completion runs 2>/dev/null)
    COMPREPLY=($(compgen -W "$offer" -- "$word"))
}
complete -o default -F _ai_cli ai-cli
""",
    ),
    "zsh": (
        "        {pattern}) offer='{words}' ;;",
        """\
#compdef ai-cli
_ai-cli() {
    local command= offer=
    ((CURRENT > 2)) && command=$words[2]
    [[ $command = alias ]] && ((CURRENT > 3)) && command+=-$words[3]
    case ${command}:${words[CURRENT - 1]}:${words[CURRENT]} in
RULES
    esac
    [[ $offer = RUNS ]] && offer=$(ai-cli completion runs 2>/dev/null)
    compadd -- ${=offer} || _files
}
if [[ $funcstack[1] = _ai-cli ]]; then _ai-cli; else compdef _ai-cli ai-cli; fi
""",
    ),
    "fish": (
        "        case '{pattern}'\n            set offer {words}",
        """\
function __ai_cli
    set -l before (commandline -opc)
    set -l word (commandline -ct)
    set -l command "$before[2]"
    set -l offer
    test "$command" = alias -a -n "$before[3]"; and set command alias-$before[3]
    switch "$command:$before[-1]:$word"
RULES
    end
    test "$offer" = RUNS; and set offer (ai-cli completion runs 2>/dev/null)
    set -q offer[1]; or set offer (__fish_complete_path "$word")
    printf '%s\\n' $offer
end
complete -c ai-cli -f -k -a '(__ai_cli)'
""",
    ),
}
SHELL = Param("shell", "text", flags="SHELL", required=True, choices=(*COMPLETERS, "runs"))


def values_for(param: Param) -> Sequence[str]:
    if param.kind in ("pid", "pids"):
        return ["RUNS"]
    if param.name in ("model", "fallback"):
        names = dict.fromkeys([*AGENTS, *catalogue(), *BUILT_IN_ALIASES])
        return [name for name in names if re.fullmatch(r"[\w.-]+", name)]
    return param.choices


def completion_rules(commands: Mapping[str, Command]) -> Iterator[tuple[str, Iterable[str]]]:
    yield ":*", dict.fromkeys(name.split()[0] for name in commands)
    yield "alias:*", [name.split()[1] for name in commands if " " in name]
    for command in commands.values():
        name, offered = command.name.replace(" ", "-"), []
        for param in command.params:
            flags = [flag for flag in param.flags if flag.startswith("-") and "_" not in flag]
            offered += flags[:1]
            if param.kind != "flag":
                yield from ((f"{name}:{flag}:*", values_for(param)) for flag in flags)
        yield f"{name}:*:-*", offered
        if command.params[0].flags[0].isupper():
            yield f"{name}:*", values_for(command.params[0])


def print_completion(commands: Mapping[str, Command], given: Json, out: Screen) -> int:
    if (shell := checked([SHELL], given, "shell")["shell"]) == "runs":
        runs = runs_here()[::-1]
        # A shell would expand any other name as it completed it.
        names = (run.record.name for run in runs if re.fullmatch(r"[\w./-]+", run.record.name))
        out.line("\n".join(dict.fromkeys([LAST, *names, *(str(run.pid) for run in runs)])))
        return 0
    form, script = COMPLETERS[shell]
    rules = completion_rules(commands)
    lines = (form.format(pattern=pattern, words=" ".join(words)) for pattern, words in rules)
    out.write(script.replace("RULES", "\n".join(lines)))
    return 0


# --- The commands ---

COMMANDS: dict[str, Command] = {
    command.name: command
    for command in (
        OperationCommand(
            start_run,
            view_result,
            prepare_run,
            lambda given, result: judge_results({"check": True}, [result]),
        ),
        OperationCommand(list_runs, view_runs),
        OperationCommand(get_result, view_result),
        OperationCommand(wait_for_runs, view_results, prepare_wait, judge_results),
        OperationCommand(peek, view_peek),
        OperationCommand(read_logs, view_events, is_text=True, is_stream=True),
        OperationCommand(kill_runs, view_kill, exit_code=judge_kill),
        Command(
            "open",
            "Continue a run's session in the agent's own interface. "
            "A worktree that was discarded is checked out again.",
            [PID, Param("path", "flag", "Only print the folder in which the agent worked.")],
            open_run,
        ),
        OperationCommand(diff_worktree, view_diff, is_text=True),
        OperationCommand(apply_worktree, view_message),
        OperationCommand(undo_worktree, view_message),
        OperationCommand(discard_worktrees, view_message),
        OperationCommand(clean_up, view_cleanup),
        OperationCommand(doctor, view_doctor),
        OperationCommand(list_models, view_models),
        OperationCommand(list_aliases, view_aliases),
        OperationCommand(add_alias, view_aliases),
        OperationCommand(remove_alias, view_aliases),
        Command(
            "mcp",
            "Serve these commands as MCP tools on stdio.",
            [],
            lambda *_: serve_stdio(AgentServer()),
        ),
        Command(
            "proxy",
            "Serve a Qodalis CLI server's tools on stdio.",
            PROXY_FLAGS,
            run_proxy,
            PROXY_SETTINGS,
        ),
        OperationCommand(install, view_install, is_text=True),
        OperationCommand(uninstall, view_uninstall, is_text=True),
        Command(
            "completion",
            "Print a script that completes words in bash, zsh or fish. "
            "The scripts call `completion runs` for the names and pids here.",
            [SHELL],
            lambda given, out, _: print_completion(COMMANDS, given, out),
        ),
    )
}


def print_overview(out: Screen, prefix: str) -> None:
    out.wrapped(
        "", f"Run coding agents in the background: {', '.join(a.title for a in AGENTS.values())}."
    )
    out.line("\nUsage: ai-cli COMMAND [OPTIONS]\n")
    for name, command in COMMANDS.items():
        if name.startswith(prefix):
            out.wrapped(f"  {name:<12}", re.split(r"(?<=\.) ", command.about)[0])
    out.line('\nExample: ai-cli run --wait --model sonnet "Explain this repository"')
    out.line("A RUN is a pid, or else a name or `last` among the runs under this folder.")
    out.line("Each command takes --help. Agents have approvals off, unless given --access.")


def dispatch_command(words: list[str], out: Screen, err: Screen) -> int:
    """Find the command that the words name, and run it or print its help."""
    if words[:1] == ["help"] and words[1:]:
        words = [*words[1:], "--help"]
    if words[:1] == ["alias"] and words[1:] and not words[1].startswith("-"):
        words = [f"alias {words[1]}", *words[2:]]
    name, *words = words or ["help"]
    if name in ("help", "--help", "-h", "alias"):
        print_overview(out, "alias" if name == "alias" else "")
    elif name in ("--version", "-v"):
        out.line(__version__)
    elif not (command := COMMANDS.get(name)):
        meant = {"ls": "ps", "list": "ps", "status": "ps", "stop": "kill"}.get(name, name)
        hint = suggestion(meant, [*COMMANDS, "--version"], "see `ai-cli --help`.")
        raise UsageError(f"There is no command {quote(name)}; {hint}")
    elif (given := parse_words(name, command.params, words)).pop("help", False):
        command.print_help(out)
    else:
        return command.main(with_pids(command.params, given), out, err)
    return 0


def leave_throwaway_environment() -> None:
    """`uv run` and `pipx run` put an empty virtual environment, named by a hash, first on PATH.
    Agents and checks would get its Python in place of the project's."""
    first, *rest = os.get_exec_path()
    is_hashed = re.fullmatch(r"(.*-)?[0-9a-f]{15,16}", os.path.basename(sys.prefix))
    if is_hashed and sys.prefix != sys.base_prefix and os.path.dirname(first) == sys.prefix:
        os.environ["PATH"] = os.pathsep.join(rest)
        os.environ.pop("VIRTUAL_ENV", None)
        for folder in map(os.path.dirname, reversed(rest)):  # the one that it had replaced, if any
            if os.path.isabs(folder) and os.path.isfile(os.path.join(folder, "pyvenv.cfg")):
                os.environ["VIRTUAL_ENV"] = folder


def command_words() -> list[str]:
    mode = PROGRAM_MODES.get(os.path.basename(sys.argv[0]).removesuffix(".py"))
    return [mode, *sys.argv[1:]] if mode else sys.argv[1:]


def main() -> int:
    """The command line's edge: an expected failure becomes one sentence and an exit code."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")
    out, err = Screen(sys.stdout or io.StringIO()), Screen(sys.stderr or io.StringIO())
    leave_throwaway_environment()
    try:
        return dispatch_command(command_words(), out, err)
    except KeyboardInterrupt:
        return EXIT_INTERRUPTED
    except (Error, OSError) as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # or Python would try again to flush it
        if isinstance(error, BrokenPipeError):  # the reader has had enough, as `head` does
            return 0
        if err.is_terminal:
            err.wrapped("ai-cli: ", harmless(explain(error)))
        else:
            err.line(f"ai-cli: {explain(error)}")
        return EXIT_USAGE if isinstance(error, UsageError) else EXIT_FAILED


def serve_after_the_script(*_: object) -> None:
    """Python keeps a script's syntax tree, 20 MB of it here, until its last line has run. So a
    server ends the script with an exception, and does its work from the hook that comes next."""
    try:
        sys.exit(main())
    except Exception as error:  # or Python would print the script's exception after this one
        sys.__excepthook__(type(error), error, error.__traceback__)
        sys.exit(EXIT_FAILED)


# === 29. Library =================================================================================
# It comes last, so that no `run`, `result` or `wait` above can mean one of these functions.


def called(operation: Operation, given: Json) -> Any:
    reply = operation.perform(call := Call(), given)
    call.delivered()
    return reply


def run(
    prompt: str | None = None,
    *,
    prompt_file: str | None = None,
    cwd: str | os.PathLike[str] | None = None,
    model: str | None = None,
    name: str | None = None,
    reasoning_effort: str | None = None,
    session_id: str | None = None,
    follow_up: int | None = None,
    review: int | None = None,
    access: str | None = None,
    worktree: bool | None = None,
    base: str | None = None,
    max_seconds: float | None = None,
    idle_seconds: float | None = None,
    interrupt: bool = False,
    after: Sequence[int] = (),
    setup: str | None = None,
    verify: str | None = None,
    attempts: int | None = None,
    output_schema: dict[str, Any] | None = None,
    fallback: Sequence[str] = (),
    wait: bool = False,
) -> dict[str, Any]:
    """Start a run as the MCP tool does, in the current folder by default. Raises Error."""
    given = dict(locals())
    folder = given.pop("cwd") or (None if follow_up or review else ".")
    return dict(called(start_run, {**given, "workFolder": folder and os.fspath(folder)}))


def wait(
    pids: Sequence[int], *, timeout: float = 180, any: bool = False, verbose: bool = False
) -> list[dict[str, Any]]:
    """Wait for runs and return their results. A timeout of 0 is no limit."""
    given = {"pids": pids, "timeout": timeout, "any": any, "verbose": verbose}
    return list(called(wait_for_runs, given))


def result(pid: int, *, verbose: bool = False) -> dict[str, Any]:
    """Return a run's result as it stands."""
    return dict(called(get_result, {"pid": pid, "verbose": verbose}))


def kill(pid: int) -> dict[str, Any]:
    """Stop a run, and return when its processes are gone."""
    return dict(called(kill_run, {"pid": pid}))


def diff(pid: int, *, paths: Sequence[str] = (), stat: bool = False) -> dict[str, Any]:
    """Return the work in a run's worktree that is not applied yet."""
    return dict(called(diff_worktree, dict(locals())))


def apply(
    pid: int, *, force: bool = False, markers: bool = False, branch: str | None = None
) -> dict[str, Any]:
    """Merge the work in a run's worktree into the user's files, all or nothing."""
    return dict(called(apply_worktree, dict(locals())))


def undo(pid: int, *, markers: bool = False) -> dict[str, Any]:
    """Take back a worktree's last apply."""
    return dict(called(undo_worktree, dict(locals())))


def discard(
    pids: int | Sequence[int] | None = None, *, force: bool = False, landed: bool = False
) -> dict[str, Any]:
    """Free worktrees, and save their work until cleanup."""
    given = {"pids": [pids] if isinstance(pids, int) else pids, "force": force, "landed": landed}
    return dict(called(discard_worktrees, given))


if __name__ == "__main__":
    is_whole_program = sys._getframe().f_back is None and not sys.flags.inspect
    if is_whole_program and command_words()[:1] in (["mcp"], ["proxy"]):
        sys.excepthook = serve_after_the_script
        raise Error("This ends the script, and starts the server.")
    sys.exit(main())
