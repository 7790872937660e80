"""Tests of ai_cli.py from outside: real processes, pipes and sockets, with stand-in agents.

    python3 test_ai_cli.py [CLASS[.TEST]]...

It reads recorded output of the real CLIs from .ci/transcripts.json, and their failure messages
from .ci/errors.tsv. Several tests run at once; AI_CLI_TEST_JOBS says how many. AI_CLI_OLD_PYTHON
may name a Python before 3.10, for one more test.

Sections: 1 Stand-in agents, 2 Harness, 3 Runs, 4 Lifetime, 5 Delegation, 6 More agents,
7 Worktrees, 8 Steps, 9 Config, 10 MCP, 11 Proxy, 12 Terminal and installation,
13 Properties of the parsers.
"""

import base64
import contextlib
import http.server
import io
import json
import os
import py_compile
import random
import re
import select
import shutil
import signal
import socket
import ssl
import struct
import subprocess
import sys
import tempfile
import threading
import time
import unittest
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

sys.dont_write_bytecode = True
import ai_cli  # noqa: E402

ROOT = Path(__file__).resolve().parent
SCRIPT = ROOT / "ai_cli.py"
WINDOWS = os.name == "nt"
MODELS = {"claude": "sonnet", "codex": "gpt-5.5", "gemini": "gemini-2.5-pro"}
MODELS |= {"opencode": "opencode", "forge": "forge"}
MORE = {name: f"{name.upper()}_CLI_NAME" for name in ("pi", "grok", "copilot")}
MORE["agy"] = "ANTIGRAVITY_CLI_NAME"
SAMPLES = json.loads((ROOT / ".ci" / "transcripts.json").read_text())
RELEASE = "97097be"  # the commit whose stores must stay readable
UUID = "11111111-2222-4333-8444-555555555555"
posix = unittest.skipIf(WINDOWS, "needs POSIX")
needs_git = unittest.skipUnless(shutil.which("git"), "needs git")


# === 1. Stand-in agents ==========================================================================
# One program plays all the CLIs. It runs the prompt's lines that begin with "! " as Python.

STAND_IN = r'''
import json, os, signal, subprocess, sys, time, uuid
name, *argv = sys.argv[1:]
home = os.environ["HOME"]
if argv[:1] in (["models"], ["--list-models"], ["debug"]) or "--no-session-persistence" in argv:
    text, code = json.loads(os.environ.get("LISTINGS", "{}")).get(name, ["", 0])
    print(text, end="", file=sys.stderr if code else sys.stdout)
    sys.exit(code)
if argv[:1] in (["--version"], ["auth"], ["login"], ["mcp"], ["export"], ["inspect"]):
    answers = {"mcp": '[{"name": "a.b"}]', "export": '{"directory": "/elsewhere"}'}
    answers["inspect"] = '{"plugins": []}'
    print(answers.get(argv[0], os.environ.get("VERSION", "9.8.7")))
    print("key sk-SECRET", file=sys.stderr)
    sys.exit(argv[0] == "login")
words = [part for word in argv for part in word.split("=", 1)]

def given(*flags):
    return next((word for flag, word in zip(words, words[1:]) if flag in flags), None)

old = given("--resume", "resume", "fork", "--session", "--conversation-id", "--conversation")
unknown = str(old).startswith("00000000")
anew = {"fork", "--fork", "--fork-session"} & {*argv} or (name == "agy" and unknown)
session = old if old and not anew else given("--session-id") or str(uuid.uuid4())
if name == "acp":
    exec(open(os.path.join(home, "acp.py")).read())
else:
    source = open(given("--prompt-file"), "rb") if name == "grok" else sys.stdin.buffer
    prompt = source.read().decode()
    prompt = json.loads(prompt)["message"]["content"] if name == "agy" else prompt
with open(os.path.join(home, "calls", os.environ["AI_CLI_RUN"][-16:]), "w") as file:
    call = {"argv": argv, "prompt": prompt, "cwd": os.getcwd(), "env": dict(os.environ)}
    json.dump({**call, "pid": os.getpid(), "whole": True}, file)

def raw(data):
    sys.stdout.buffer.write(data if isinstance(data, bytes) else data.encode())
    sys.stdout.buffer.flush()

def emit(kind, **fields):
    raw(json.dumps({"type": kind, **fields}, ensure_ascii=False) + "\n")

def event(kind, **fields):
    raw(json.dumps({"event": kind, **fields}) + "\n")

def step(kind, state, **fields):
    own = {"conversation_id": session, "step_index": 1, "step_type": kind, "state": state}
    event("step_update", step_update=own | fields)

def title(text):
    raw(f"\u25cf [10:02:11] {text}\n")

def note(file, text=""):
    with open(os.path.join(home, file), "a") as out:
        out.write(f"{text}\n")

def gate(file="go"):
    deadline = time.time() + 120
    while not os.path.exists(os.path.join(home, file)) and time.time() < deadline:
        time.sleep(0.01)

def write(path, data):
    os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
    with open(path, "wb") as out:
        out.write(data if isinstance(data, bytes) else data.encode())

def child(code="", **options):
    """Start a sleeper, which notes its pid once `code` has run."""
    pids = os.path.join(home, "children")
    tail = f"open({pids!r}, 'a').write(f'{{os.getpid()}}\\n'); time.sleep(120)"
    subprocess.Popen([sys.executable, "-c", f"import os, signal, time\n{code}\n{tail}"], **options)

def nest(*words, **options):
    argv = [sys.executable, os.environ["AI_CLI_SCRIPT"], "run", *words]
    done = subprocess.run(argv, capture_output=True, text=True, **options)
    return done.stdout + done.stderr

said = "OK"
def say(text):
    global said
    said = text
    if name in ("claude", "grok"):
        emit("assistant", message={"content": [{"type": "text", "text": text}]})
    elif name == "codex":
        emit("item.completed", item={"type": "agent_message", "text": text})
    elif name == "gemini":
        emit("message", role="assistant", content=text[:3])
        emit("message", role="assistant", content=text[3:])
        emit("other")
    elif name == "opencode":
        emit("text", sessionID=session, part={"type": "text", "text": text})
    elif name == "pi":
        content = [{"type": "text", "text": text}]
        emit("message_end", message={"role": "assistant", "content": content})
    elif name == "copilot":
        emit("assistant.message", data={"content": text})
    elif name == "agy":
        step("agent_response", "ACTIVE", text_delta=text[:3])
        step("agent_response", "DONE", text_delta=text[3:])
    elif name == "acp":
        update("agent_message_chunk", content={"type": "text", "text": text})
    else:
        raw(text + "\n")

def tool(command, output="out", name="Bash"):
    use = {"type": "tool_use", "id": "t", "name": name, "input": {"command": command}}
    emit("assistant", message={"content": [use]})
    result = {"type": "tool_result", "tool_use_id": "t", "content": output}
    emit("user", message={"content": [result]})

def end(total=10):
    usage = {"input_tokens": total, "output_tokens": total // 2}
    if report := given("--usage-output-file"):
        counts = {"inputTokens": total, "outputTokens": total // 2}
        write(report, json.dumps({"modelMetrics": {"m": {"usage": counts}}}))
    result = {"status": "SUCCESS", "response": said, "usage": usage}
    {
        "claude": lambda: emit("result", result=said, is_error=False, usage=usage),
        "codex": lambda: emit("turn.completed", usage=usage),
        "gemini": lambda: emit("result", status="success", stats=usage),
        "opencode": lambda: emit("step_finish", sessionID=session, part={"reason": "stop"}),
        "forge": lambda: title(f"Finished {session}"),
        "pi": lambda: emit("agent_settled"),
        "grok": lambda: emit("result", result=said, is_error=False, usage=usage),
        "copilot": lambda: emit("result", sessionId=session, exitCode=0),
        "agy": lambda: event("result", result=result),
        "acp": lambda: stop(),
    }.get(name, lambda: None)()

def fail(message):
    emit("result", result=message, is_error=True, subtype="success")
    sys.exit(1)

script = [line[2:] for line in prompt.split("request follows.")[-1].split("\n") if line[:2] == "! "]
script = [] if prompt.startswith("Review") else script
known = old and not unknown
if not any("# silent start" in line for line in script):
    {
        "claude": lambda: emit("system", subtype="init", session_id=session),
        "codex": lambda: emit("thread.started", thread_id=session),
        "gemini": lambda: emit("init", session_id=session),
        "forge": lambda: title(f"{'Continue' if known else 'Initialize'} {session}"),
        "pi": lambda: emit("session", id=session),
        "grok": lambda: emit("system", subtype="init", session_id=session),
        "agy": lambda: event("init", conversation_id=session),
    }.get(name, lambda: None)()
exec("\n".join(script) or "say('OK')")
end()
'''

# Plays an ACP agent up to the prompt, whose "! " lines then run as usual.
ACP_OPENING = r'''
def rpc(**message):
    sys.stdout.buffer.write(json.dumps({"jsonrpc": "2.0", **message}).encode() + b"\n")
    sys.stdout.buffer.flush()

def hear():
    return json.loads(sys.stdin.buffer.readline() or sys.exit())

def update(kind, **fields):
    rpc(method="session/update", params={"update": {"sessionUpdate": kind, **fields}})

def ask(method, **params):
    rpc(id=asked["id"], method=method, params=params)  # its own numbers may be the client's too
    return hear()

def replay(lines):
    """Say what a real agent said, with each answer held back until it is asked for."""
    request = hear()
    for message in map(json.loads, lines):
        if "method" in message:
            rpc(**message)
            "id" in message and hear()
        else:
            rpc(**{**message, "id": request["id"]})
            request = hear()
    sys.exit()

def stop(reason="end_turn", **more):
    rpc(id=asked["id"], result={"stopReason": reason, **more})
    sys.stdin.read()
    sys.exit()

def refuse(code, message):
    rpc(id=asked["id"], error={"code": code, "message": message})
    sys.stdin.read()
    sys.exit()

setup, requests = json.loads(os.environ.get("ACP", "{}")), []
if "replay" in setup:
    replay(json.load(open(setup["replay"])))
while (asked := hear())["method"] != "session/prompt":
    requests.append([asked["method"], asked["params"]])
    exec(setup.get(asked["method"], ""))
    if asked["method"] == "session/load":
        update("agent_message_chunk", content={"type": "text", "text": "an old turn"})
    abilities = {"sessionCapabilities": {} if setup.get("loads") else {"resume": {}}}
    options = {"configOptions": setup.get("options", [])}
    rpc(id=asked["id"], result={
        "initialize": {"protocolVersion": 1, "agentCapabilities": abilities},
        "session/new": {"sessionId": str(uuid.uuid4()), **options},
    }.get(asked["method"], options))
prompt, argv = asked["params"]["prompt"][0]["text"], requests
'''

QUOTA = "fail('API Error: 429 rate limit exceeded')"
RETRYING = "emit('system', subtype='api_retry', error_status=429, error='rate_limit')"


def script(*lines):
    return "".join(f"! {line}\n" for line in lines)


# === 2. Harness ==================================================================================

LEGACY = {"protocolVersion": "2025-11-25", "capabilities": {}}
LEGACY["clientInfo"] = {"name": "test", "version": "1"}
META = "io.modelcontextprotocol/"
MODERN = {f"{META}protocolVersion": "2026-07-28", f"{META}clientCapabilities": {}}


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise AssertionError(f"never came true: line {condition.__code__.co_firstlineno}")
        time.sleep(0.01)
    return value


def alive(pid):
    if WINDOWS:
        return ai_cli.pid_exists(pid)
    state = subprocess.run(["ps", "-ostate=", "-p", str(pid)], capture_output=True).stdout.strip()
    return state[:1] not in (b"", b"Z")


def kill_hard(pid):
    os.kill(pid, signal.SIGTERM if WINDOWS else signal.SIGKILL)


def kill_guard_first(pid):
    """Kill a supervisor so that nothing clears up after it, as in a reboot."""
    rows = subprocess.check_output(["ps", "-Aww", "-opid=", "-oppid=", "-ocommand="], text=True)
    (guard,) = re.findall(rf"(?m)^ *(\d+) +{pid} .*ai-cli-guard", rows)
    kill_hard(int(guard))
    kill_hard(pid)


class Client:
    """An MCP client that keeps every message it is sent."""

    def __init__(self, argv, env, cwd, revision="2025-11-25", **options):
        self.errors = tempfile.TemporaryFile()  # noqa: SIM115
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": self.errors}
        self.process = subprocess.Popen(argv, env=env, cwd=cwd, **pipes, **options)
        self.received, self.answers, self.count = [], {}, 0
        self.arrival = threading.Condition()
        self.reader = threading.Thread(target=self.read, daemon=True)
        self.reader.start()
        if revision:
            self.opened = self.ask("initialize", {**LEGACY, "protocolVersion": revision})["result"]

    def read(self):
        for line in self.process.stdout:
            with self.arrival:
                self.received.append(message := json.loads(line))
                if isinstance(message, dict) and "id" in message:
                    self.answers[message["id"]] = message
                self.arrival.notify_all()
        with self.arrival:
            self.answers["closed"] = True
            self.arrival.notify_all()

    def write(self, data):
        self.process.stdin.write(
            data if isinstance(data, bytes) else json.dumps(data).encode() + b"\n"
        )
        self.process.stdin.flush()

    def send(self, method, params=None):
        with self.arrival:
            self.count += 1
            number = self.count
        self.write({"jsonrpc": "2.0", "id": number, "method": method, "params": params or {}})
        return number

    def answer(self, number):
        with self.arrival:
            self.arrival.wait_for(lambda: self.answers.keys() & {number, "closed"}, 240)
            return self.answers[number]

    def ask(self, method, params=None):
        return self.answer(self.send(method, params))

    def result(self, method, **params):
        return self.ask(method, params)["result"]

    def error(self, method, **params):
        return self.ask(method, params)["error"]

    def begin(self, tool, /, _meta=None, **arguments):
        return self.send("tools/call", {"name": tool, "arguments": arguments, "_meta": _meta or {}})

    def call(self, tool, /, **arguments):
        return self.answer(self.begin(tool, **arguments))

    def text(self, tool, /, failing=False, **arguments):
        answer = self.call(tool, **arguments)
        assert "result" in answer and answer["result"].get("isError", False) == failing, answer
        return answer["result"]["content"][0]["text"]

    def tool(self, tool, /, **arguments):
        text = self.text(tool, **arguments)
        assert len(text.encode()) <= 32_000, len(text.encode())
        return json.loads(text)

    def refusal(self, tool, /, **arguments):
        return self.text(tool, failing=True, **arguments)

    def names(self):
        return [tool["name"] for tool in self.ask("tools/list")["result"]["tools"]]

    def cancel(self, number):
        params = {"requestId": number}
        self.write({"jsonrpc": "2.0", "method": "notifications/cancelled", "params": params})

    def notices(self, method):
        return [m.get("params") for m in list(self.received) if m.get("method") == method]

    def close(self):
        """End the input, and return what the server logged."""
        if not self.errors.closed:
            with contextlib.suppress(OSError):
                self.process.stdin.close()
            self.process.wait(30)
            self.reader.join()
            self.process.stdout.close()
            with self.errors:
                self.errors.seek(0)
                self.log = self.errors.read().decode()
        return self.log


class Case(unittest.TestCase):
    """A fresh home, store and work folder, with the stand-ins as the only agents."""

    maxDiff = None
    prefix, script_path = [], SCRIPT

    def setUp(self):
        self.home = Path(tempfile.mkdtemp(prefix="ai-cli-test-")).resolve()
        self.addCleanup(shutil.rmtree, self.home, ignore_errors=True)
        self.work, self.store = self.home / "work", self.home / "state"
        self.work.mkdir()
        self.env = {"HOME": str(self.home), "USERPROFILE": str(self.home), **self.environment()}
        self.env["AI_CLI_STATE_DIR"] = str(self.store)
        self.addCleanup(self.stop_runs)

    def environment(self):
        for name in ("bin", "calls"):
            (self.home / name).mkdir()
        (self.home / "agent.py").write_text(STAND_IN)
        for name in MODELS:
            self.shim(self.home / "bin", name)
        kept = {k: v for k, v in os.environ.items() if k in ("SYSTEMROOT", "COMSPEC", "TEMP")}
        for name, variable in MORE.items():  # so that no real one is found
            kept[variable] = str(self.home / "bin" / (f"{name}.cmd" if WINDOWS else name))
        path = os.pathsep.join([str(self.home / "bin"), os.environ["PATH"]])
        return {**kept, "PATH": path, "AI_CLI_SCRIPT": str(SCRIPT), "PYTHONWARNINGS": "error"}

    def shim(self, folder, name):
        folder.mkdir(parents=True, exist_ok=True)
        path = folder / (f"{name}.cmd" if WINDOWS else name)
        command = f'"{sys.executable}" -IS "{self.home / "agent.py"}" {name}'
        path.write_text(f"@{command} %*\n" if WINDOWS else f'#!/bin/sh\nexec {command} "$@"\n')
        path.chmod(0o755)
        return path

    def stop_runs(self):
        for ticket in self.store.glob("active/*-*"):
            self.cli("kill", ticket.name.partition("-")[2], code=None)

    def argv(self, *words):
        """Compiling is most of a short command's time, so it is done once, except for a server."""
        is_usual = self.script_path == SCRIPT and words[:1] not in (("mcp",), ("proxy",))
        program = (is_usual and os.environ.get("AI_CLI_TEST_COMPILED")) or self.script_path
        return [*self.prefix, sys.executable, str(program), *map(str, words)]

    def cli(self, *words, code=0, env=None, input=b"", cwd=None):
        options = {"env": {**self.env, **(env or {})}, "cwd": cwd or self.work, "timeout": 240}
        done = subprocess.run(self.argv(*words), input=input, capture_output=True, **options)
        done.out, done.err = (
            s.decode(errors="replace").replace("\r\n", "\n") for s in (done.stdout, done.stderr)
        )
        self.assertNotRegex(done.err, "Traceback|Warning")
        if code is not None:
            self.assertEqual(done.returncode, code, done.err + done.out[:3000])
        return done

    def json(self, *words, **options):
        return json.loads(self.cli(*words, **options).out)

    def refusal(self, *words, code=1, **options):
        done = self.cli(*words, code=code, **options)
        self.assertEqual((done.out, done.err.count("\n")), ("", 1), done.err)
        return done.err

    def start(self, prompt="hi", *words, **options):
        return self.json("run", *words, input=prompt.encode(), **options)["pid"]

    def finish(self, prompt="hi", *words, **options):
        return self.wait(self.start(prompt, *words, **options))

    def wait(self, pid, *words):
        return self.json("wait", pid, *words)[0]

    def server(self, env=None, mode="mcp", cwd=None, **options):
        client = Client(
            self.argv(*mode.split()), {**self.env, **(env or {})}, cwd or self.work, **options
        )
        self.addCleanup(client.close)
        return client

    def folder(self, pid):
        (folder,) = self.store.glob(f"cwds/*/{pid}")
        return folder

    def call_of(self, pid):
        """How the stand-in was started."""
        record = json.loads((self.folder(pid) / "run.json").read_bytes())
        path = self.home / "calls" / record["marker"][-16:]
        eventually(lambda: path.exists() and path.read_text().endswith(', "whole": true}'))
        return json.loads(path.read_text())

    def notes(self, name, count=1):
        path = self.home / name
        eventually(lambda: path.exists() and path.read_text().count("\n") >= count)
        return path.read_text().splitlines()

    def children(self, count):
        return [int(pid) for pid in self.notes("children", count)]

    def open_gate(self, name="go"):
        (self.home / name).touch()

    def configure(self, config):
        path = self.home / ".config" / "ai-cli" / "config.json"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(config if isinstance(config, bytes) else json.dumps(config).encode())
        return path

    def alter(self, old, new):
        """Run a copy of the script with one constant changed."""
        source = self.script_path.read_text(encoding="utf-8")
        self.assertEqual(source.count(old), 1)
        self.script_path = self.home / "altered.py"
        self.script_path.write_text(source.replace(old, new), encoding="utf-8")
        self.env["AI_CLI_SCRIPT"] = str(self.script_path)

    @contextlib.contextmanager
    def released(self):
        """Run the released script within this block, or skip the test if git cannot give it."""
        argv = ["git", "-C", ROOT, "show", f"{RELEASE}:ai_cli.py"]
        if not shutil.which("git") or (shown := subprocess.run(argv, capture_output=True)).stderr:
            self.skipTest("needs the project's git history")
        current, self.script_path = self.script_path, self.home / "released.py"
        self.script_path.write_bytes(shown.stdout)
        self.env["AI_CLI_SCRIPT"] = str(self.script_path)
        try:
            yield
        finally:
            self.script_path, self.env["AI_CLI_SCRIPT"] = current, str(current)

    def git(self, *words, cwd=None):
        identity = ["-c", "user.name=t", "-c", "user.email=t@localhost"]
        argv = ["git", "--no-optional-locks", *identity, *words]
        return subprocess.check_output(argv, cwd=cwd or self.work, env=self.env).decode()

    def repository(self, files):
        self.git("init", "-q", "-b", "main")
        for name, text in files.items():
            (self.work / name).parent.mkdir(parents=True, exist_ok=True)
            (self.work / name).write_bytes(text.encode())
        self.git("add", "-A")
        self.git("commit", "-qm", "first")

    def assert_answer(self, result, message):
        self.assertEqual((result["status"], result["exitCode"]), ("completed", 0), result)
        self.assertEqual(result["agentOutput"]["message"], message)

    def assert_failure(self, result, kind, words=""):
        self.assertEqual(result["status"], "failed", result)
        self.assertEqual(result["error"]["kind"], kind, result["error"])
        self.assertIn(words, result["error"]["message"])

    def assert_gone(self, pids):
        self.assertEqual([pid for pid in pids if alive(pid)], [])


# === 3. Runs =====================================================================================


class Runs(Case):
    def test_each_agents_answer_is_the_same_in_either_interface(self):
        client = self.server()
        for agent, model in MODELS.items():
            with self.subTest(agent):
                started = client.tool(
                    "run", prompt=script("say('é\\u2028✓')"), workFolder=str(self.work), model=model
                )
                self.assertEqual((started["status"], started["agent"]), ("started", agent))
                result = self.wait(started["pid"])
                self.assert_answer(result, "é\u2028✓")
                self.assertEqual(
                    list(result)[:6], ["pid", "agent", "status", "exitCode", "model", "session_id"]
                )
                self.assertEqual(client.tool("get_result", pid=started["pid"]), result)

    def recorded_usage(self, sample):
        """The scripted model counted the same for each reply. Codex counts the whole session."""
        resumed = (sample["agent"], sample["case"]) == ("codex", "resume")
        replies = 1 + len(sample["tool_calls"]) + resumed
        price = {"claude": 0.00039, "opencode": 0.000525}.get(sample["agent"])
        cost = {"cost_usd": round(price * replies, 8)} if price else {}
        return {"input_tokens": 120 * replies, "output_tokens": 15 * replies, **cost}

    def test_recorded_output_of_the_real_clis(self):
        kinds = {"auth-error": "auth", "unknown-session": "session", "empty-answer": "agent"}
        client = self.server()
        for sample in (sample for sample in SAMPLES if sample["agent"] in MODELS):
            with self.subTest(agent=sample["agent"], case=sample["case"]):
                stdout = "".join(f"{line}\n" for line in sample["stdout"])
                prompt = script(
                    f"raw({stdout!r}) # silent start",
                    f"sys.stderr.buffer.write({sample['stderr'].encode()!r})",
                    f"sys.exit({sample['exit_code']})",
                )
                result = client.tool(
                    "run",
                    prompt=prompt,
                    workFolder=str(self.work),
                    model=MODELS[sample["agent"]],
                    wait=True,
                )
                self.assertEqual(result.get("session_id"), sample["session_id"])
                self.assertEqual(result["exitCode"], sample["exit_code"])
                self.assertEqual(
                    result.get("agentOutput", {}).get("message"), sample["final_message"]
                )
                if sample["error_contains"]:
                    self.assert_failure(result, kinds[sample["case"]], sample["error_contains"])
                else:
                    self.assertEqual(result["status"], "completed")
                    self.assertEqual(result["usage"], self.recorded_usage(sample))
                peeked = client.tool(
                    "peek", pids=[result["pid"]], cursor="start", include_tool_calls=True
                )
                events = peeked["processes"][0]["events"]
                self.assertEqual([e["text"] for e in events if "text" in e], sample["messages"])
                calls = [e for e in events if e.get("phase") == "completed"]
                for call, expected in zip(calls, sample["tool_calls"], strict=True):
                    self.assertIn(expected["command"], call["summary"])
                    failed = expected["exit_code"] and sample["agent"] != "gemini"  # it never says
                    self.assertEqual(call["status"], "failed" if failed else "success")

    def test_each_agents_command_line(self):
        claude = "-p --output-format stream-json --verbose --dangerously-skip-permissions"
        codex = "exec --json --skip-git-repo-check --dangerously-bypass-approvals-and-sandbox"
        gemini = "--output-format stream-json --skip-trust -y --admin-policy FILE"
        opencode = f"run --format json --dir {self.work} --print-logs --log-level ERROR"
        for words, agent, argv in [
            ("", "claude", claude),
            ("-m New --reasoning-effort HIGH", "claude", f"{claude} --model New --effort high"),
            ("-m claude-ultra", "claude", f"{claude} --model opus --effort max"),
            ("-m codex", "codex", f"{codex} -"),
            (
                "-m codex-ultra --reasoning_effort low",
                "codex",
                f"{codex} -m gpt-6-astra -c model_reasoning_effort=low -",
            ),
            ("-m gemini-x", "gemini", f"{gemini} -m gemini-x"),
            ("-m oc-a/b/c", "opencode", f"{opencode} --auto -m a/b/c"),
            ("-m forge", "forge", f"-C {self.work}"),
        ]:
            result = self.finish("hi", *words.split())
            self.assertEqual(result["agent"], agent)
            given = self.call_of(result["pid"])["argv"]
            self.assertEqual(" ".join("FILE" if w.endswith(".toml") else w for w in given), argv)

    def test_the_prompt_arrives_intact_on_stdin(self):
        prompt = "--help \"'$(x) & %PATH%\r\n/é\u2028\0 " * 15_000
        pid = self.server().tool("run", prompt=prompt, workFolder=str(self.work))["pid"]
        self.assertEqual(self.call_of(pid)["prompt"], prompt)
        self.assertEqual(self.wait(pid, "--verbose")["prompt"], prompt)

    def test_a_prompt_may_begin_with_dashes(self):
        for words in (["--prompt", "--x y"], ["--", "--x", "y"], ["--x y"], ["--prompt=--x y"]):
            self.assertEqual(self.call_of(self.json("run", *words)["pid"])["prompt"], "--x y")

    def test_a_prompt_file_reads_clean(self):
        (self.work / "p").write_bytes(b"\xef\xbb\xbfone\r\ntwo\r\n")
        self.assertEqual(self.call_of(self.start("", "--prompt-file", "p"))["prompt"], "one\ntwo\n")

    def test_a_prompt_file_that_is_not_utf_8_is_refused(self):
        for data in ("é".encode("latin-1"), "hi".encode("utf-16"), "hi".encode("utf-16-le")):
            (self.work / "p").write_bytes(data)
            self.assertRegex(self.refusal("run", "--prompt-file", "p"), "p is not UTF-8")

    def test_success_needs_the_end_marker(self):
        for model in MODELS.values():
            result = self.finish(script("say('half')", "sys.exit(0)"), "-m", model)
            self.assert_failure(result, "agent", "before it finished")
            self.assertEqual(result["agentOutput"]["message"], "half")

    def test_success_needs_exit_zero(self):
        self.assert_failure(self.finish(script("end()", "sys.exit(3)")), "agent", "code 3")

    def test_a_failure_keeps_the_agents_words(self):
        for words, kind in [
            ("API Error: 429", "quota"),
            ("Not logged in", "auth"),
            ("(ECONNREFUSED)", "network"),
        ]:
            self.assert_failure(self.finish(script(f"fail({words!r})")), kind, words)

    def test_junk_in_a_log_is_skipped(self):
        junk = b'\xff\n{"type":\n[1]\n{"type":"assistant","message":7}\n' + b'{"a":' * 9999 + b"\n"
        result = self.finish(
            script(f"raw({junk})", "say('fine')", "end()", "raw('{\"ty')", "sys.exit()")
        )
        self.assert_answer(result, "fine")

    def test_a_running_result_tells_of_a_retry_while_it_lasts(self):
        pid = self.start(script(RETRYING, "gate('a'); say('through'); gate('b')"))
        self.assertIn("429", eventually(lambda: self.json("result", pid).get("retrying")))
        self.open_gate("a")
        eventually(lambda: "through" in self.json("result", pid).get("doing", ""))
        self.assertNotIn("retrying", self.json("result", pid))

    BACKGROUND = "emit('system', subtype='background_tasks_changed', tasks=[{}])"

    def test_a_running_result_tells_of_background_work(self):
        pid = self.start(script(self.BACKGROUND, "say('first'); end(); gate()"))
        eventually(lambda: self.json("result", pid).get("background_tasks"))

    def test_an_answer_after_background_work_is_added(self):
        result = self.finish(script(self.BACKGROUND, "say('first'); end(); say('second')"))
        self.assert_answer(result, "first\n\nsecond")
        self.assertEqual(result["usage"], {"input_tokens": 20, "output_tokens": 10})

    def test_a_subagents_words_are_not_logged(self):
        message = {"content": [{"type": "text", "text": "sub"}]}
        result = self.finish(script(emit("assistant", parent_tool_use_id="x", message=message)))
        self.assertNotIn("sub\n", self.cli("logs", result["pid"]).out)

    def test_a_verbose_result(self):
        pid = self.finish(script("tool('ls', 'a b')", "say('x')"))["pid"]
        verbose = self.json("result", "--verbose", pid)
        self.assertEqual(
            verbose["agentOutput"]["tools"],
            [{"tool": "Bash", "input": {"command": "ls"}, "output": "a b"}],
        )
        self.assertEqual(verbose["workFolder"], str(self.work))
        self.assertRegex(verbose["startTime"], r"^\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{3}Z$")

    def test_a_result_with_no_answer_has_the_raw_logs(self):
        raw = self.finish(script("raw('plain'); sys.exit('bad flag') # silent start"))
        self.assertEqual((raw["stdout"], raw["stderr"].strip()), ("plain", "bad flag"))
        self.assertFalse(raw.keys() & {"agentOutput", "usage"})

    def test_forges_transcript_is_read(self):
        turn = script(
            "title('Read notes.txt'); title('Execute [/bin/bash] wc -l notes.txt')",
            r"raw('12 notes.txt\n\x1b[1mSummary:\x1b[0m twelve lines.\n')",
        )
        result = self.finish(turn, "-m", "forge")
        self.assertRegex(
            result["agentOutput"]["message"],
            r"^● .* Read notes.txt\n.*\n12 notes.txt\nSummary: twelve lines.$",
        )
        peeked = self.json("peek", result["pid"], "--cursor", "start", "--include-tool-calls")
        events = [
            (e.get("id"), e.get("phase") or e["text"]) for e in peeked["processes"][0]["events"]
        ]
        self.assertEqual(
            events, [("forge_0", "started"), (None, "twelve lines."), ("forge_0", "completed")]
        )

    def test_forges_error_is_found_behind_its_spinner(self):
        stderr = "\r\x1b[2K⠋ x\r● [10:02:11] ERROR: 401 no\n".encode()
        error = f"sys.stderr.buffer.write({stderr}); sys.exit()"
        self.assert_failure(self.finish(script(error), "-m", "forge"), "auth", "401 no")

    def test_forge_fails_at_its_request_limit(self):
        limit = script("title('Maximum request (100) per turn achieved')")
        self.assert_failure(self.finish(limit, "-m", "forge"), "agent", "Maximum request")

    def test_forge_fails_if_it_begins_another_session(self):
        self.assert_failure(
            self.finish("hi", "-m", "forge", "--session-id", "0" * 8 + UUID[8:]), "session"
        )

    def test_a_timeout_marks_the_runs_that_go_on(self):
        slow, done = self.start(script("gate()")), self.finish()["pid"]
        results = self.json("wait", slow, done, slow, "--timeout", "0.1", code=124)
        self.assertEqual([r.get("timed_out") for r in results], [True, None, True])

    def test_a_timeout_of_zero_is_no_limit(self):
        pid = self.start(script("time.sleep(0.5)"))
        self.assertEqual(self.wait(pid, "--timeout", "0", "--check")["status"], "completed")

    def test_any_returns_when_one_has_ended(self):
        slow, bad = self.start(script("gate()")), self.start(script("fail('no')"))
        results = self.json("wait", slow, bad, "--any")
        self.assertEqual([r["status"] for r in results], ["running", "failed"])

    def test_a_failure_sets_the_exit_code_only_when_asked(self):
        bad = self.json("run", "--wait", script("fail('no')"), code=1)["pid"]
        self.cli("wait", bad)
        self.cli("wait", "--check", bad, code=1)

    def test_peek_shows_only_what_is_new(self):
        lines = (
            "say('old'); note('said'); gate()",
            "for n in range(400): say('new'); tool('a  b', name='mcp__s__t'); time.sleep(.02)",
        )
        pid, client = self.start(script(*lines)), self.server()
        self.notes("said")
        number = client.begin(
            "peek", pids=[pid, 999_999_999], peek_time_sec=3, include_tool_calls=True
        )
        self.open_gate()
        seen, unknown = json.loads(client.answer(number)["result"]["content"][0]["text"])[
            "processes"
        ]
        self.assertEqual({e["text"] for e in seen["events"] if "text" in e}, {"new"})
        self.assertEqual((len(seen["events"]), seen["truncated"]), (50, True))
        self.assertEqual(
            {(e["summary"], e["server"]) for e in seen["events"] if "tool" in e}, {("a b", "s")}
        )
        self.assertEqual((unknown["status"], unknown["agent"]), ("not_found", None))

    def test_peeks_with_a_cursor_give_each_event_once(self):
        said = [f"{n} " + "é" * (n % 7 * 900) for n in range(150)]
        prompt = script("for n in range(150): say(f'{n} ' + 'é' * (n % 7 * 900)); time.sleep(.005)")
        pids, client = [self.start(prompt), self.start(prompt, "-m", "gemini-x")], self.server()
        heard, cursor, more = [[], []], "start", True
        while more:
            reply = client.tool("peek", pids=pids, cursor=cursor, peek_time_sec=1)
            for texts, one in zip(heard, reply["processes"], strict=True):
                texts += [event["text"] for event in one["events"]]
            more = any(one["truncated"] or one["status"] == "running" for one in reply["processes"])
            cursor = reply["cursor"]
        self.assertEqual(heard, [said, said])

    def test_a_made_up_cursor_is_refused(self):
        pid = self.finish()["pid"]
        self.assertIn("cursor", self.server().refusal("peek", pids=[pid], cursor=f"{pid}:5"))

    def test_logs_follow(self):
        pid = self.start(script("say('one'); tool('ls', 'a.txt'); gate(); say('two')"))
        with subprocess.Popen(
            self.argv("logs", "-f", pid), env=self.env, stdout=subprocess.PIPE, text=True
        ) as logs:
            while logs.stdout.readline() != "$ ls\n":
                self.assertIsNone(logs.poll())
            self.open_gate()
            self.assertEqual(logs.stdout.read(), f"  a.txt\ntwo\n\n{pid} completed\n")

    def test_bad_input_gets_one_sentence(self):
        for words, code, expected in [
            ("result 4242", 1, "4242"),
            ("kill abc", 2, '"abc"'),
            ("kill", 2, "RUN"),
            ("wait 1 --timeout -1", 2, "--timeout .*-1"),
            ("peek 1 --time 61", 2, "1 to 60"),
            ("run x --cwd nowhere", 1, "nowhere"),
            ("run", 2, "prompt"),
            ("run x --model", 2, "needs a value"),
            ("run --prompt x --prompt-file y", 2, "not both"),
            ("run --prompt-file no.txt", 1, "no.txt"),
            ("run x -m oc-nope", 1, "provider/model"),
            ("run x --model=-x", 1, "not a model"),
            ("run x -m gemini-x --reasoning-effort low", 1, "no such setting"),
            ("run x -m gpt-5.5 --reasoning-effort max", 1, "low, medium, high, xhigh\\."),
            ("run x --session-id=--help", 2, "session id"),
            ("run x --access=", 2, "--access"),
            ("cleanup --older-than=", 2, "empty"),
            ("rnu", 2, "did you mean run"),
            ("run x --effort low", 2, "did you mean --reasoning-effort"),
            ("run x --acess edit", 2, "did you mean --access"),
            ("run x --access readonly", 2, "read-only"),
            ("reslt 1", 2, "did you mean result"),
            ("alias ad a b", 2, "alias add"),
            ("cleanup --older-than 7", 2, "7d"),
            ("ps 1", 2, "does not expect"),
        ]:
            with self.subTest(words):
                self.assertRegex(self.refusal(*words.split(), code=code), expected)
        self.assertIn("Unicode", self.refusal("run", input=b"\xff"))
        self.assertIn("one word", self.refusal("run", "--access read-only", "x", code=2))
        self.assertIn("16 MB", self.refusal("run", input=b"x" * (16 * 2**20 + 1)))
        self.assertIn(
            "AI_CLI_MAX_PARALLEL", self.refusal("run", "x", env={"AI_CLI_MAX_PARALLEL": "0"})
        )
        self.assertEqual(self.json("ps"), [])

    def test_a_missing_program_names_the_installed_ones(self):
        self.assertRegex(
            self.refusal("run", "x", env={"CLAUDE_CLI_NAME": "no-such"}), "no-such.*codex, gemini"
        )

    def test_a_bad_program_name_breaks_only_its_agent(self):
        relative = {"CLAUDE_CLI_NAME": "./claude"}
        self.assertIn("CLAUDE_CLI_NAME", self.refusal("run", "x", env=relative))
        self.assert_answer(self.finish("hi", "-m", "codex", env=relative), "OK")

    def test_a_program_that_cannot_start_records_nothing(self):
        broken = self.home / "broken.exe"
        broken.write_text("#!/no/such/interpreter\n")
        broken.chmod(0o755)
        self.assertIn(
            "could not be started", self.refusal("run", "x", env={"CLAUDE_CLI_NAME": str(broken)})
        )
        self.assertEqual(self.json("ps"), [])


def emit(kind, **fields):
    return f"emit({kind!r}, **{fields!r})"


def item(kind, **fields):
    return emit("item.completed", item={"id": kind, "type": kind, **fields})


class Truth(Case):
    """What a result says of how the run really went."""

    SLOW_DOWN = 'timestamp=1 level=ERROR message="stream error" modelID=m small={} agent=build '
    SLOW_DOWN += 'error.error="AI_APICallError: {}"'

    def never_asked(self, model, *lines):
        result = self.finish(script(*lines, "sys.exit()"), "-m", model)
        self.assert_failure(result, "agent", "never asked")
        return result["error"]["message"]

    def test_a_prompt_that_claudes_hook_blocked_fails(self):
        blocked = emit("result", subtype="success", num_turns=0, result="Blocked by hook: no quota")
        self.assertIn("Blocked by hook", self.never_asked("sonnet", blocked))

    def test_a_prompt_taken_for_a_missing_command_fails(self):
        text = "/login isn't available in this environment."
        lines = f"say({text!r})", emit("result", subtype="success", num_turns=0, result=text)
        self.assertRegex(self.never_asked("sonnet", *lines), "/login.*space before")

    def test_a_prompt_that_codexs_hook_blocked_fails(self):
        self.never_asked("codex", item("error", message="a warning"), "end(0)")

    def test_a_prompt_that_geminis_hook_blocked_fails(self):
        warning = emit("error", severity="warning", message="Agent execution blocked: nope")
        done = emit("result", status="success", stats={"models": {}})
        self.assertIn("nope", self.never_asked("gemini", warning, done))

    def test_a_skill_that_counts_no_turn_completes(self):
        done = emit("result", subtype="success", num_turns=0, local_command="custom", result="42")
        self.assert_answer(self.finish(script(done, "sys.exit()")), "42")

    def test_an_answer_that_is_too_long_to_read_fails(self):
        self.alter("LONGEST_LOG_LINE = 32 * MB", "LONGEST_LOG_LINE = MB")
        for model in ("codex", "gemini", "opencode"):
            result = self.finish(script("say('before'); say('x' * 2**21)"), "-m", model)
            self.assert_failure(result, "agent", "could not be read")

    def test_tool_output_that_is_too_long_to_read_costs_no_answer(self):
        self.alter("LONGEST_LOG_LINE = 32 * MB", "LONGEST_LOG_LINE = MB")
        self.assert_answer(self.finish(script("tool('cat', 'x' * 2**21); say('fine')")), "fine")

    def test_an_answer_after_background_work_is_added(self):
        lines = "say('the review'); end()", emit("system", subtype="init"), "say('a remark')"
        self.assert_answer(self.finish(script(*lines)), "the review\n\na remark")

    @posix
    def test_an_agent_that_crashes_fails(self):
        result = self.finish(script("say('half'); end(); os.kill(os.getpid(), 9)"))
        self.assert_failure(result, "agent", "signal 9")

    @posix
    def test_an_agent_that_is_sent_term_was_killed(self):
        result = self.finish(script("os.kill(os.getpid(), 15)"))
        self.assert_failure(result, "killed", "SIGTERM")
        self.assertEqual(result["exitCode"], 143)

    def test_an_agent_that_waits_to_retry_says_why(self):
        opencode = [self.SLOW_DOWN.format(*v) for v in (("false", "Slow"), ("true", "No title"))]
        for model, line in {
            "sonnet": emit("system", subtype="api_retry", error_status=429, error="Slow"),
            "codex": emit("error", message="Reconnecting... Slow"),
            "gemini": "print('Slow. Retrying with backoff', file=sys.stderr, flush=True)",
            "forge": "title('ERROR: Slow')",
            "opencode": f"print(*{opencode}, sep='\\n', file=sys.stderr, flush=True)",
        }.items():
            pid = self.start(script(line, "gate()"), "-m", model)
            self.assertIn("Slow", eventually(lambda p=pid: self.json("result", p).get("retrying")))

    def test_a_time_limit_quotes_the_reason_for_retrying(self):
        line = f"print({self.SLOW_DOWN.format('false', 'Slow')!r}, file=sys.stderr, flush=True)"
        result = self.finish(script(line, "gate()"), "-m", "opencode", "--max-seconds", 4)
        self.assert_failure(result, "timeout", "Slow")

    def test_a_running_result_has_the_latest_step(self):
        pid = self.start(script("say('first'); tool('make test'); gate()"))
        eventually(lambda: self.json("result", pid).get("doing") == "$ make test")
        self.open_gate()
        self.assertNotIn("doing", self.wait(pid))

    def test_a_result_names_the_key_that_paid(self):
        for source, named in ("ANTHROPIC_API_KEY",) * 2, ("none", None):
            result = self.finish(script(emit("system", subtype="init", apiKeySource=source)))
            self.assertEqual(result.get("api_key_source"), named)

    def test_codexs_other_items_are_tool_calls(self):
        lines = [
            item("web_search", query="cats"),
            item("collab_tool_call", tool="spawn_agent", prompt="hi", status="completed"),
            item("mcp_tool_call", server="m", tool="t", error={"message": "no"}, status="failed"),
            item("todo_list", items=[{"text": "one"}]),
        ]
        pid = self.finish(script("say('x')", *lines), "-m", "codex")["pid"]
        tools = self.json("result", pid, "--verbose")["agentOutput"]["tools"]
        names = ["web_search", "spawn_agent", "t", "todo_list"]
        self.assertEqual(([t["tool"] for t in tools], tools[2]["output"]), (names, "no"))

    def test_the_error_comes_before_the_ends_of_the_logs(self):
        noise = "raw('é' * 9000 + 'end\\n'); sys.stderr.write('e' * 9000)"
        result = self.finish(script(noise, "fail('API Error: 429')"))
        keys = [key for key in result if key in ("error", "stdout", "stderr")]
        self.assertEqual(keys, ["error", "stdout", "stderr"])
        self.assertEqual((len(result["stdout"]), result["stderr"]), (500, "e" * 500))

    def test_a_verbose_result_loads_only_the_end_of_a_large_log(self):
        pid = self.finish(script("raw('x' * 3 * 2**20 + 'end'); sys.exit(1)"))["pid"]
        result = self.json("result", pid, "--verbose")
        self.assertEqual((len(result["stdout"]), result["stdout"][-3:]), (2**20, "end"))
        self.assertTrue(os.path.exists(result["truncated"]["stdout"]))

    def test_a_run_whose_logs_pass_the_limit_is_stopped(self):
        self.alter("LONGEST_LOGS = 2048 * MB", "LONGEST_LOGS = MB")
        for stream in ("stdout", "stderr"):
            flood = f"print('x' * 2**21, file=sys.{stream}, flush=True); gate()"
            self.assert_failure(result := self.finish(script(flood)), "agent", "logs passed 1 MB")
            self.assert_gone([self.call_of(result["pid"])["pid"]])

    def test_kill_does_not_wait_for_output_to_be_parsed(self):
        for count, then in enumerate(("gate()", "sys.exit()"), 1):
            pid = self.start(script("raw('x\\n' * 2**24); note('full')", then), "-m", "forge")
            self.notes("full", count)
            self.assertEqual(self.json("kill", pid)["status"], "terminated")
            message = self.json("result", pid)["agentOutput"]["message"]
            self.assertIn("were not read", message[-2000:])

    @posix
    def test_suspended_time_is_not_counted(self):
        client = self.server()
        pid = self.start(script("note('up'); gate('a'); say('awake'); gate()"), "--max-seconds", 8)
        self.notes("up")
        os.kill(pid, signal.SIGSTOP)
        time.sleep(8)  # the suspension itself
        os.kill(pid, signal.SIGCONT)
        self.open_gate("a")
        eventually(lambda: client.tool("get_result", pid=pid).keys() & {"doing", "error"})
        self.open_gate()
        self.assert_answer(self.wait(pid), "awake")


class ErrorKinds(Case):
    def kind(self, client, agent, words, status=None, code="unknown"):
        """Fail a run in the form that this CLI uses."""
        api_error = {"name": "APIError", "data": {"message": words, "statusCode": status}}
        forge = f"● [10:02:11] ERROR: {words}\n".encode()
        lines = {
            "claude": [
                emit("assistant", error=code),
                emit("result", is_error=True, result=words, api_error_status=status),
            ],
            "codex": [emit("turn.failed", error={"message": words})],
            "gemini": [emit("result", status="error", error={"type": code, "message": words})],
            "opencode": [emit("error", error=api_error)],
            "forge": [f"sys.stderr.buffer.write({forge})"],
        }[agent]
        given = {"workFolder": str(self.work), "model": agent, "wait": True}
        return client.tool("run", prompt=script(*lines, "sys.exit(1)"), **given)["error"]["kind"]

    def test_the_clis_own_messages(self):
        client = self.server()
        for row in (ROOT / ".ci" / "errors.tsv").read_text("utf-8").splitlines():
            if not row.startswith("#"):
                agent, words, status, kind = row.replace("\\n", "\n").split("\t")
                for code in {None, int(status or 0) or None}:
                    with self.subTest(words, status=code):
                        self.assertEqual(self.kind(client, agent, words, code), kind)

    def test_what_is_reported_in_structured_form_beats_the_words(self):
        client = self.server()
        for agent, reported, kind in [
            ("claude", {"code": "billing_error"}, "quota"),
            ("claude", {"code": "authentication_failed"}, "auth"),
            ("claude", {"code": "server_error", "status": 529}, "overloaded"),
            ("gemini", {"code": "TerminalQuotaError"}, "quota"),
            ("opencode", {"status": 403}, "auth"),
            ("opencode", {"status": 503}, "overloaded"),
        ]:
            self.assertEqual(self.kind(client, agent, "Ask your network admin", **reported), kind)

    def test_a_number_that_is_no_status_tells_nothing(self):
        client = self.server()
        for words in ("Syntax error in line 429", "Request 401-503 is invalid"):
            self.assertEqual(self.kind(client, "codex", words), "agent")


class OldClis(Case):
    REJECTIONS = {
        "claude": ("error: unknown option '--restricted'", "claude update"),
        "codex": ("error: unexpected argument '--json' found", "@openai/codex@latest"),
        "gemini": ("Unknown argument: skip-trust" + "\n  --flag  help" * 50, "gemini-cli@latest"),
        "opencode": ("opencode run [message..]", "opencode upgrade"),
    }

    def reject(self, agent, version):
        prompt = script(f"sys.exit({self.REJECTIONS[agent][0]!r}) # silent start")
        return self.finish(prompt, "-m", agent, env={"VERSION": version})["error"]["message"]

    def test_a_rejected_flag_gives_both_versions_with_the_remedy(self):
        for agent, (_, remedy) in self.REJECTIONS.items():
            self.assertRegex(self.reject(agent, "v0.9.1"), rf"0\.9\.1.*\d\.\d+\.\d.*{remedy}")

    def test_a_new_cli_that_rejects_a_flag_is_not_called_old(self):
        self.assertEqual(self.reject("claude", "10.0.0"), self.REJECTIONS["claude"][0])

    def test_doctor_says_so_beforehand(self):
        report = self.json("doctor", "--deep", env={"VERSION": "0.9.1"})
        for agent, (_, remedy) in self.REJECTIONS.items():
            self.assertIn(remedy, report[agent]["nextStep"])

    def test_one_too_old_to_hold_a_level_is_refused_it(self):
        about = {"name": "@google/gemini-cli", "version": "0.40.0"}
        (self.home / "package.json").write_text(json.dumps(about))
        self.assertIn("0.40.0", self.refusal("run", "x", "-m", "gemini", "--access", "edit"))


class Values(Case):
    """Values as clients and people send them."""

    def test_any_kind_of_value_may_come_as_text(self):
        client, pid = self.server(), self.finish()["pid"]
        result = client.tool("get_result", pid=pid, verbose=True)
        self.assertEqual(client.tool("get_result", pid=str(pid), verbose="true"), result)
        for pids in (f"[{pid}]", f'["{pid}"]', [str(pid)], str(pid), pid):
            self.assertEqual(client.tool("wait", pids=pids, timeout="9", verbose="True"), [result])

    def test_an_empty_optional_argument_is_not_given(self):
        client = self.server()
        schema = client.result("tools/list")["tools"][0]["inputSchema"]
        for empty in (0, "", [], {}, None, False):
            given = {"prompt": "hi", "workFolder": str(self.work), "wait": True}
            result = client.tool("run", **dict.fromkeys(schema["properties"], empty) | given)
            self.assert_answer(result, "OK")

    def test_a_relative_folder_is_refused_over_mcp(self):
        client = self.server(cwd=self.home)
        for folder in (".", "work"):
            self.assertIn("full path", client.refusal("run", prompt="x", workFolder=folder))

    def test_cwd_is_pointed_to_its_real_name(self):
        self.assertIn("mean workFolder", self.server().refusal("run", prompt="x", cwd="~"))

    @posix
    def test_a_prompt_file_that_could_block_is_refused_over_mcp(self):
        os.mkfifo(self.work / "fifo")
        client = self.server()
        for path in ("fifo", "/dev/stdin"):
            refusal = client.refusal("run", prompt_file=path, workFolder=str(self.work))
            self.assertIn("not a plain file", refusal)

    def test_the_shell_refuses_an_unset_variable(self):
        for words in (
            *(["run", "x", flag, ""] for flag in ("--follow-up", "--review", "--access", "--base")),
            *(["cleanup", ""], ["cleanup", "--older-than", " "], ["kill", ""], [""]),
            ["cleanup", "--force="],
        ):
            with self.subTest(words):
                self.refusal(*words, code=2)

    def test_the_shell_refuses_jqs_null(self):
        for words in ("cleanup --force null", "run x --follow-up null", "run x --max-seconds null"):
            with self.subTest(words):
                self.assertIn("null", self.refusal(*words.split(), code=2))

    def test_an_empty_pid_in_a_list_does_not_mean_every_run(self):
        client = self.server()
        pid = client.tool("run", prompt="hi", workFolder=str(self.work), wait=True)["pid"]
        for empty in (None, "", 0):
            client.call("cleanup_processes", pids=[empty], force=True)
        self.assertEqual([row["pid"] for row in self.json("ps")], [pid])

    def test_an_option_given_twice_is_refused(self):
        for words in ("-m a -m b", "--model=a -m b", "--access edit --access full"):
            self.assertIn("twice", self.refusal("run", "x", *words.split(), code=2))

    def test_the_servers_refuse_an_unknown_option(self):
        for mode in ("mcp", "proxy"):
            self.assertIn("--bogus", self.refusal(mode, "--bogus", code=2))

    def test_a_dash_adds_stdin_to_the_prompt(self):
        for words, told in ("Review -", "Review\n\ndiff"), ("- a b", "diff\n\na b"), ("-", "diff"):
            self.assertEqual(self.call_of(self.start("diff", *words.split()))["prompt"], told)

    def test_stdin_is_left_to_its_owner_with_a_hint(self):
        (path := self.home / "input").write_bytes(b"next item")
        with path.open("rb", buffering=0) as stdin:
            options = {"stdin": stdin, "env": self.env, "cwd": self.work, "capture_output": True}
            done = subprocess.run(self.argv("run", "-q", "Review"), **options)
            self.assertEqual(stdin.read(), b"next item")
        self.assertRegex(done.stderr, rb"\A.*stdin.* - .*\n\Z")
        self.assertEqual(self.call_of(int(done.stdout))["prompt"], "Review")

    def test_there_is_no_hint_when_no_input_waits(self):
        self.assertEqual(self.cli("run", "Review").err, "")

    def test_a_tilde_works_in_every_path(self):
        (self.home / "p").write_text("from home")
        (self.home / "c.json").write_text('{"agents": {"claude": {"env": {"KEYS": "~/k"}}}}')
        env = {"AI_CLI_STATE_DIR": "~/state", "AI_CLI_CONFIG_PATH": "~/c.json"}
        client = self.server(env | {"CLAUDE_CLI_NAME": "~/bin/claude" + ".cmd" * WINDOWS})
        call = self.call_of(client.tool("run", prompt_file="~/p", workFolder="~/work")["pid"])
        self.assertEqual((call["prompt"], call["cwd"]), ("from home", str(self.work)))
        self.assertEqual((Path(call["env"]["KEYS"]), os.listdir(self.work)), (self.home / "k", []))

    def test_model_names_route_in_any_case(self):
        client = self.server()
        for model, agent, told in [
            ("GPT-5.5", "codex", "gpt-5.5"),
            ("Codex", "codex", "exec"),
            ("o3", "codex", "o3"),
            ("O4-mini", "codex", "o4-mini"),
            ("Gemini-X", "gemini", "gemini-x"),
            ("OC-Acme/Big-1", "opencode", "Acme/Big-1"),
            ("Opus", "claude", "opus"),
            ("Codex-Ultra", "codex", "gpt-6-astra"),
            ("FORGE", "forge", "-C"),
        ]:
            started = client.tool("run", prompt="hi", workFolder=str(self.work), model=model)
            self.assertEqual(started["agent"], agent, model)
            self.assertIn(told, self.call_of(started["pid"])["argv"])

    def test_null_in_an_agents_env_unsets_the_variable(self):
        self.configure({"agents": {"claude": {"env": {"ANTHROPIC_API_KEY": None, "ABSENT": None}}}})
        call = self.call_of(self.start(env={"ANTHROPIC_API_KEY": "key"}))
        self.assertFalse(call["env"].keys() & {"ANTHROPIC_API_KEY", "ABSENT"})

    def test_claude_is_not_told_that_it_is_nested(self):
        self.assertNotIn("CLAUDECODE", self.call_of(self.start(env={"CLAUDECODE": "1"}))["env"])

    def test_a_relative_path_entry_finds_no_program(self):
        for folder in (self.work, self.work / "tools"):
            self.shim(folder, "claude")
        path = os.pathsep.join(["tools", ".", "", self.env["PATH"]])
        found = self.json("doctor", env={"PATH": path})["claude"]["resolvedPath"]
        self.assertEqual(Path(found).parent, self.home / "bin")

    @unittest.skipUnless(os.environ.get("AI_CLI_OLD_PYTHON"), "needs AI_CLI_OLD_PYTHON")
    def test_an_old_python_gets_one_sentence(self):
        argv = [os.environ["AI_CLI_OLD_PYTHON"], SCRIPT, "run", "hi"]
        done = subprocess.run(argv, env=self.env, cwd=self.work, capture_output=True, text=True)
        self.assertRegex(done.stderr, r"\A.*Python 3\.10.*\n\Z")
        self.assertEqual((done.returncode, self.store.exists()), (1, False))


class Delivery(Case):
    """Cleanup keeps a run until its result has reached someone."""

    def ended(self, prompt="hi"):
        pid = self.start(prompt)
        eventually(lambda: all(row["status"] != "running" for row in self.json("ps")))
        return pid

    def removed(self, *words):
        return self.json("cleanup", *words)["removedPids"]

    def test_an_unread_run_stays(self):
        self.ended()
        self.assertIn("not been read", self.json("cleanup")["kept"][0]["reason"])

    def test_a_run_whose_pid_alone_was_printed_stays(self):
        self.cli("run", "-q", "--wait", "hi")
        self.assertEqual(self.removed(), [])

    def test_a_run_that_was_read_before_it_ended_stays(self):
        self.json("result", self.start(script("gate()")))
        self.open_gate()
        self.ended()
        self.assertEqual(self.removed(), [])

    @unittest.skipUnless(sys.platform == "linux", "needs /dev/full")
    def test_a_result_that_could_not_be_written_stays(self):
        argv = self.argv("result", self.ended())
        with open("/dev/full", "w") as full:
            done = subprocess.run(argv, env=self.env, stdout=full, stderr=subprocess.PIPE)
        self.assertEqual((done.returncode, self.removed()), (1, []))

    def test_a_cut_result_stays_until_its_last_page(self):
        client, pid = self.server(), self.ended(script("say('x' * 50_000)"))
        offset = client.tool("get_result", pid=pid)["next_offset"]
        client.ask("ping")  # whose answer follows all that the last one caused
        self.assertEqual(self.removed(), [])
        client.tool("get_result", pid=pid, offset=offset)
        client.ask("ping")
        self.assertEqual(self.removed(), [pid])

    def test_a_named_run_goes(self):
        pid = self.ended()
        self.assertEqual(self.server().tool("cleanup_processes", pids=[pid])["removedPids"], [pid])

    def test_force_takes_an_unread_run(self):
        pid = self.ended()
        self.assertEqual(self.removed("--force"), [pid])

    def test_a_server_keeps_its_own_unread_run(self):
        client = self.server()
        client.tool("run", prompt="hi", workFolder=str(self.work))
        eventually(lambda: client.tool("list_processes")[0]["status"] == "completed")
        self.assertEqual(client.tool("cleanup_processes")["removed"], 0)

    def test_the_librarys_result_delivers(self):
        pid = self.ended()
        program = f"import ai_cli, json; print(json.dumps(ai_cli.result({pid}, verbose=True)))"
        printed = subprocess.check_output([sys.executable, "-Bc", program], env=self.env, cwd=ROOT)
        self.assert_answer(result := json.loads(printed), "OK")
        self.assertEqual((result["prompt"], self.removed()), ("hi", [pid]))


class Store(Case):
    def npm_run(self, pid, **meta):
        folder = self.store / "cwds" / "_2fsrv" / str(pid)
        folder.mkdir(parents=True)
        record = {"pid": pid, "prompt": "old", "workFolder": "/srv", "toolType": "codex"}
        record |= {"startTime": "2026-03-01T09:30:00.125Z", "status": "running", **meta}
        (folder / "meta.json").write_text(json.dumps(record))
        sample = next(s for s in SAMPLES if (s["agent"], s["case"]) == ("codex", "plain"))
        (folder / "stdout.log").write_text("\n".join(sample["stdout"]) + "\n")
        return folder

    @posix
    def test_the_layout_is_the_npm_tools(self):
        (folder := self.work / "é_😀").mkdir()
        pid = self.finish("hi", "--cwd", folder)["pid"]
        self.assertTrue(self.folder(pid).parent.name.endswith("_2fwork_2f_e9_5f_d83d_de00"))
        meta = json.loads((self.folder(pid) / "meta.json").read_text())
        self.assertEqual(
            (meta["pid"], meta["prompt"], meta["toolType"], meta["status"]),
            (pid, "hi", "claude", "completed"),
        )
        self.assertEqual(
            (self.folder(pid) / "child-pid").read_text(), f"{self.call_of(pid)['pid']}\n"
        )

    @posix
    def test_a_work_folder_may_have_a_long_path(self):
        (long := self.work.joinpath(*["日本語" * 10] * 3)).mkdir(parents=True)
        self.assert_answer(self.finish("hi", "--cwd", long), "OK")

    @posix
    def test_the_store_is_private(self):
        self.finish()
        modes = {path.stat().st_mode & 0o777 for path in [self.store, *self.store.rglob("*")]}
        self.assertEqual(modes, {0o600, 0o700})

    def test_runs_of_the_npm_tool_are_read(self):
        ended = '{"status":"completed","exitCode":0}'
        (self.npm_run(999_999_990) / "exit-status.json").write_text(ended)
        self.npm_run(999_999_991)
        self.assertEqual([r["status"] for r in self.json("ps")], ["completed", "failed"])
        self.assert_answer(self.wait(999_999_990), "The answer is 42.")
        self.assert_failure(self.wait(999_999_991), "lost")
        self.assertEqual(self.json("cleanup")["removed"], 2)

    def test_a_run_of_the_npm_tool_is_never_signalled(self):
        with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as other:
            self.npm_run(other.pid)
            self.assertEqual([r["status"] for r in self.json("ps")], ["running"])
            self.assertIn("npm", self.refusal("kill", other.pid))
            self.assertIsNone(other.poll())
            other.communicate(b"\n")
        self.assert_failure(self.wait(other.pid), "lost")

    def test_a_run_stored_in_format_1_opens_whole(self):
        """Users have such runs, so this record must never be edited to suit the code."""
        folder = self.npm_run(999_999_990)
        record = {"format": 1, "pid": 999_999_990, "toolType": "codex", "output": "codex"}
        record |= {"marker": "edit:3:0123456789abcdef", "access": "edit", "title": "old"}
        record |= {"model": "fast", "resolved_model": "gpt-5.5", "effort": "low"}
        record |= {"workFolder": str(self.work), "startTime": "2027-01-02T09:30:00.125Z"}
        (folder / "run.json").write_text(json.dumps(record))
        outcome = {"status": "completed", "exitCode": 0, "duration_sec": 1.5}
        (folder / "exit-status.json").write_text(json.dumps(outcome))
        self.assert_answer(result := self.wait(999_999_990, "--verbose"), "The answer is 42.")
        kept = [result[key] for key in ("model", "access", "duration_sec", "prompt")]
        self.assertEqual(kept, ["fast", "edit", 1.5, "old"])
        later = self.finish("more", "--follow-up", 999_999_990, "--access", "full")
        argv = " ".join(self.call_of(later["pid"])["argv"])
        self.assertRegex(argv, f"-m gpt-5.5 .*=low .*fork {result['session_id']}")

    @unittest.skipUnless(not WINDOWS and os.geteuid() == 0, "needs root")
    def test_root_writes_nothing_in_another_users_store(self):
        self.store.mkdir()
        os.chown(self.store, 12345, 12345)
        self.assertIn("another user's", self.refusal("run", "x"))
        self.assertEqual(os.listdir(self.store), [])

    def test_a_stored_pid_is_never_taken_again(self):
        first = self.finish()["pid"]
        taken = range(first + 1, first + 300)
        for pid in taken:
            self.npm_run(pid, status="completed", exitCode=0)
        self.assertNotIn(self.finish()["pid"], [first, *taken])

    def test_a_run_is_found_without_the_pid_index(self):
        pid = self.finish()["pid"]
        shutil.rmtree(self.store / "pids")
        self.assert_answer(self.json("result", pid), "OK")

    def test_a_run_is_found_despite_a_wrong_index_entry(self):
        pid, elsewhere = self.finish()["pid"], self.npm_run(999_999_990).parent.name
        for entry in (elsewhere.encode(), b"gone", b"", b"\0\xff", b"..", b"x" * 5000):
            (self.store / "pids" / str(pid)).write_bytes(entry)
            self.assert_answer(self.json("result", pid), "OK")

    def test_runs_work_where_the_pid_index_cannot_be_written(self):
        self.finish()
        shutil.rmtree(self.store / "pids")
        (self.store / "pids").write_text("not a folder")
        self.assert_answer(self.finish(), "OK")
        self.assertEqual(self.json("cleanup")["removed"], 2)

    def test_the_pid_index_does_not_revive_a_deleted_run(self):
        shutil.rmtree(self.folder(pid := self.finish()["pid"]))
        self.assertIn(str(pid), self.refusal("result", pid))

    def test_cleanup_empties_the_pid_index(self):
        self.json("cleanup", self.finish()["pid"])
        self.assertEqual(os.listdir(self.store / "pids"), [])

    def test_any_one_damaged_file_changes_no_result(self):
        expected = self.finish(script("tool('ls')", "say('the answer')"))
        for path in sorted(self.folder(expected["pid"]).iterdir()):
            whole = path.read_bytes()
            for damaged in (whole[: len(whole) // 2], b"\xff" * len(whole), b"[]", b'{"status":7}'):
                with self.subTest(path.name, damaged=damaged[:20]):
                    path.write_bytes(damaged)
                    self.assertEqual(self.json("result", expected["pid"]), expected)
            path.write_bytes(whole)

    def test_stray_files_harm_nothing(self):
        pid = self.finish()["pid"]
        key = self.folder(pid).parent
        for stray in (key / "77", key / ".DS_Store", key.parent / "x", self.store / "active" / "x"):
            stray.write_text("stray")
        (key / "78").mkdir()
        self.assertEqual([row["pid"] for row in self.json("ps")], [pid])
        self.assertIn("77", self.refusal("result", 77))
        self.assert_answer(self.finish(), "OK")
        self.assertEqual(self.json("cleanup")["removed"], 2)
        self.assertTrue((key / "77").exists())

    def test_cleanup_keeps_what_is_running_unread_or_too_new(self):
        client = self.server()
        unread, named = (
            client.tool("run", prompt="hi", workFolder=str(self.work))["pid"] for _ in "ab"
        )
        going, done = self.start(script("gate()")), self.finish()["pid"]
        eventually(lambda: [row["status"] for row in self.json("ps")].count("completed") == 3)
        self.assertEqual(self.json("cleanup", "--older-than", "7d")["removed"], 0)
        reply = self.json("cleanup")
        self.assertEqual(reply["removedPids"], [done])
        self.assertEqual([kept["pid"] for kept in reply["kept"]], [unread, named, going])
        self.assertEqual(self.json("cleanup", named, going)["removedPids"], [named])
        client.tool("get_result", pid=unread)
        self.assertEqual(self.json("cleanup")["removedPids"], [unread])

    def test_a_server_lists_its_neighbourhood(self):
        (self.home / "work2").mkdir()
        near, far = self.finish()["pid"], self.finish("hi", "--cwd", self.home / "work2")["pid"]
        client = self.server()
        own = client.tool("run", prompt="the  task", workFolder=str(self.home), wait=True)["pid"]
        rows = client.tool("list_processes")
        self.assertEqual(
            [(row["pid"], row["prompt"]) for row in rows], [(near, "hi"), (own, "the task")]
        )
        self.assertEqual(
            [row["pid"] for row in client.tool("list_processes", all=True)], [near, far, own]
        )

    def test_a_server_cleans_only_its_own(self):
        client, other = self.server(), self.finish()["pid"]
        own = client.tool("run", prompt="hi", workFolder=str(self.work), wait=True)["pid"]
        self.assertEqual(client.tool("cleanup_processes")["removedPids"], [own])
        self.assertEqual([row["pid"] for row in self.json("ps")], [other])


# === 4. Lifetime =================================================================================

BROOD = ["child()", "child(env={})" if not WINDOWS else "child()"]
if not WINDOWS:
    BROOD += [
        "child(start_new_session=True, env={})",
        "child('os.fork() and os._exit(0)', start_new_session=True)",
        "child('os.fork() and os._exit(0)', env={})",
    ]


class Lifetime(Case):
    def test_kill_ends_the_whole_tree(self):
        stubborn = "child('signal.signal(signal.SIGTERM, signal.SIG_IGN)', start_new_session=True)"
        pid = self.start(script("say('partial')", *BROOD, stubborn, "gate('never')"))
        family = [*self.children(len(BROOD) + 1), self.call_of(pid)["pid"]]
        self.assertEqual(self.json("kill", pid)["status"], "terminated")
        self.assert_gone(family)
        self.assert_failure(result := self.json("result", pid), "killed")
        self.assertEqual((result["exitCode"], result["agentOutput"]["message"]), (143, "partial"))
        self.assertEqual(self.json("kill", pid)["status"], "failed")

    def test_kill_spares_other_runs(self):
        other, pid = (self.start(script("child(); gate()")) for _ in range(2))
        children = self.children(2)
        self.json("kill", pid)
        self.assertEqual(sorted(map(alive, children)), [False, True])
        self.assertEqual(self.json("result", other)["status"], "running")

    @posix
    def test_an_agent_that_exits_zero_on_term_was_still_killed(self):
        pid = self.start(
            script("signal.signal(15, lambda *_: (end(), sys.exit(0))); note('ready'); gate()")
        )
        self.notes("ready")
        os.kill(pid, signal.SIGINT)
        self.assert_failure(result := self.wait(pid), "killed", "SIGINT")
        self.assertEqual(result["exitCode"], 130)

    @posix
    def test_kill_spares_a_stranger_who_started_a_marked_process_or_quotes_the_marker(self):
        pid = self.start(script("gate()"))
        marker = self.call_of(pid)["env"]["AI_CLI_RUN"]
        editor = "import os, subprocess, sys\n"
        editor += "env = {'AI_CLI_RUN': sys.argv[1].partition('=')[2]}\n"
        editor += "child = subprocess.Popen(['/bin/sleep', '120'], env=env)\n"
        editor += "print(flush=True); print(child.wait())"
        argv = [sys.executable, "-c", editor, f"AI_CLI_RUN={marker}"]
        with subprocess.Popen(argv, stdout=subprocess.PIPE, start_new_session=True) as stranger:
            stranger.stdout.readline()
            self.json("kill", pid)
            self.assertEqual((stranger.stdout.read(), stranger.wait()), (b"-15\n", 0))

    @posix
    def test_kill_on_an_ended_run_stops_what_it_left(self):
        result = self.finish(script("child(start_new_session=True)"))
        left = self.children(1)
        self.assertIn("left running was stopped", self.json("kill", result["pid"])["message"])
        self.assert_gone(left)
        self.assertEqual(self.json("result", result["pid"]), result)

    def test_a_run_outlives_its_server(self):
        client = self.server()
        pid = client.tool("run", prompt=script("gate(); say('whole')"), workFolder=str(self.work))[
            "pid"
        ]
        client.process.kill()
        client.close()
        self.open_gate()
        self.assert_answer(self.server().tool("wait", pids=[pid])[0], "whole")
        self.assert_answer(self.json("result", pid), "whole")

    def test_a_killed_supervisor_takes_the_tree_with_it_unwatched(self):
        pid = self.start(script("say('partial')", *BROOD, "gate('never')"))
        family = [*self.children(len(BROOD)), self.call_of(pid)["pid"]]
        kill_hard(pid)
        eventually(lambda: not any(map(alive, family)))
        self.assert_failure(result := self.wait(pid), "lost")
        self.assertEqual((result["exitCode"], result["agentOutput"]["message"]), (None, "partial"))

    @posix
    def test_a_reader_cleans_up_when_the_guard_died_too(self):
        pid = self.start(script("child(start_new_session=True)", "gate('never')"))
        family = [*self.children(1), self.call_of(pid)["pid"]]
        kill_guard_first(pid)
        self.assert_failure(self.wait(pid), "lost")
        self.assert_gone(family)

    def test_time_limits(self):
        silent = self.start(script("child(); gate('never')"), "--idle-seconds", "3")
        chatty = script("for n in range(999): say('x'); time.sleep(.05)")
        limited = self.start(chatty, "--idle-seconds", "3", "--max-seconds", "4")
        self.assert_failure(self.wait(silent), "timeout", "idle_seconds")
        self.assert_gone(self.children(1))
        self.assert_failure(self.wait(limited), "timeout", "max_seconds")

    def test_a_finished_agent_completes_at_its_time_limit(self):
        self.assert_answer(self.finish(script("end(); gate()"), "--idle-seconds", "3"), "OK")

    def test_an_agent_that_lingers_is_stopped_unless_work_is_pending(self):
        self.alter("LINGER_SECONDS = 30", "LINGER_SECONDS = 0.5")
        wakeup = "emit('user', tool_use_result={'scheduledFor': time.time() * 1000 + 99000})"
        tasks = "emit('system', subtype='background_tasks_changed', tasks=[{}])"
        pending = [
            self.start(script(line, "end(); note('idle'); gate(); say('later')"))
            for line in (wakeup, tasks)
        ]
        self.notes("idle", 2)
        result = self.finish(script("say('done'); end(); gate('never')"))
        self.assert_answer(result, "done")
        self.assert_gone([self.call_of(result["pid"])["pid"]])
        self.open_gate()
        for pid in pending:
            self.assert_answer(self.wait(pid), "OK\n\nlater")

    def test_nested_runs_outlive_a_parent_that_ends_but_not_one_that_is_stopped(self):
        nested = f"note('nested', nest('-q', {script('gate()')!r}).strip())"
        self.finish(script(nested))
        killed = self.start(script(nested, "gate('never')"))
        self.notes("nested", 2)
        lost = self.start(script(nested, "gate('never')"))
        free, *stopped = self.notes("nested", 3)
        self.json("kill", killed)
        kill_hard(lost)
        self.assert_failure(self.wait(lost), "lost")
        for pid in stopped:
            self.assert_failure(
                self.wait(pid), "lost" if WINDOWS and pid == stopped[1] else "killed"
            )
        self.open_gate()
        self.assertEqual(self.wait(free)["status"], "completed")

    def test_nesting_is_limited_even_with_a_stripped_environment(self):
        strip = "env = {k: v for k, v in os.environ.items() if not k.endswith(('RUN', 'DEPTH'))}"
        prompt = script(strip, "note('levels'); say(nest('--wait', '--text', prompt, env=env))")
        result = self.finish(prompt, env={"AI_CLI_MAX_DEPTH": "2", "AI_CLI_MAX_PARALLEL": "1"})
        self.assertIn("only 2 deep (AI_CLI_MAX_DEPTH)", result["agentOutput"]["message"])
        self.assertEqual(len(self.notes("levels")), 2)


@posix
class LifetimeWithoutProc(Lifetime):
    """The same on the code that macOS runs: the real `ps`, and no subreaper."""

    def setUp(self):
        super().setUp()
        self.alter('HAS_PROC = sys.platform == "linux"', "HAS_PROC = False")


class Queue(Case):
    def test_many_runs_from_two_servers_go_in_order_two_at_a_time(self):
        clients = [self.server({"AI_CLI_MAX_PARALLEL": "2"}) for _ in "ab"]
        prompt = script("a = time.time(); gate(); time.sleep(.02); say(f'{a} {time.time()}')")
        # Wine keeps a descriptor for each probe of a held lock, and a long queue uses them all.
        count, given = 12 if WINDOWS else 41, {"prompt": prompt, "workFolder": str(self.work)}
        started = [clients[n % 2].tool("run", **given) for n in range(count)]
        queued = [one.get("queued", False) for one in started]
        self.assertEqual(queued, [False] * 2 + [True] * (count - 2))
        pids = [one["pid"] for one in started]
        self.assertTrue(self.json("result", pids[5])["queued"])
        self.assertEqual(self.json("kill", pids.pop(5))["status"], "terminated")
        self.open_gate()
        spans = [
            [*map(float, r["agentOutput"]["message"].split())] for r in self.json("wait", *pids)
        ]
        self.assertEqual(max(sum(a <= start < b for a, b in spans) for start, _ in spans), 2)
        began = [
            json.loads((self.folder(pid) / "summary.json").read_text())["began"] for pid in pids
        ]
        self.assertEqual(began, sorted(began))

    def test_dead_runs_free_their_places(self):
        self.env["AI_CLI_MAX_PARALLEL"] = "1"
        first, second, third = self.start(script("gate()")), self.start(), self.start()
        kill_hard(second)
        kill_hard(first)
        self.assert_answer(self.wait(third), "OK")

    def test_queued_time_is_not_counted(self):
        self.env["AI_CLI_MAX_PARALLEL"] = "1"
        self.start(script("gate()"))
        pid = self.start("hi", "--max-seconds", "2")
        self.json("wait", pid, "--timeout", "2.5", code=124)
        self.open_gate()
        self.assert_answer(self.wait(pid), "OK")

    def test_a_limit_on_one_agent_holds_up_no_other(self):
        self.configure({"agents": {"codex": {"max_parallel": 1}}})
        pids = [self.start(script("gate()"), "-m", "codex") for _ in "ab"]
        self.assert_answer(self.finish(), "OK")
        self.assertTrue(self.json("result", pids[1])["queued"])
        self.open_gate()
        self.json("wait", "--check", *pids)

    def test_a_full_queue_is_refused(self):
        self.alter("LONGEST_QUEUE = 200", "LONGEST_QUEUE = 1")
        self.env["AI_CLI_MAX_PARALLEL"] = "1"
        self.start(script("gate()"))
        self.start()
        self.assertIn("queue is full", self.refusal("run", "hi"))


# === 5. Delegation ===============================================================================


class Delegation(Case):
    def argv_of(self, result):
        return " ".join(self.call_of(result["pid"])["argv"])

    def continued(self, option, key):
        """For each agent: a result, then that of a run which goes on from it."""
        firsts = {agent: self.finish("hi", "-m", model) for agent, model in MODELS.items()}
        return {a: (one, self.finish("more", option, one[key])) for a, one in firsts.items()}

    def forkers(self, pairs):
        return [a for a, (old, new) in pairs.items() if old["session_id"] != new["session_id"]]

    def test_a_session_goes_to_its_owner(self):
        for agent, (_, second) in self.continued("--session-id", "session_id").items():
            self.assertEqual((second["agent"], second["status"]), (agent, "completed"))

    def test_only_claude_forks_a_named_session(self):
        self.assertEqual(self.forkers(self.continued("--session-id", "session_id")), ["claude"])

    def test_a_follow_up_forks_where_it_can(self):
        pairs = self.continued("--follow-up", "pid")
        self.assertEqual(self.forkers(pairs), ["claude", "codex", "opencode"])
        self.assertEqual(
            {self.call_of(new["pid"])["prompt"] for _, new in pairs.values()}, {"more"}
        )

    def test_unsafe_resumes_are_refused(self):
        busy = self.start(script("gate()"), "-m", "codex")
        session = eventually(lambda: self.json("result", busy).get("session_id"))
        self.assertIn(f"busy in run {busy}", self.refusal("run", "x", "--session-id", session))
        self.assertIn("UUID", self.refusal("run", "x", "-m", "codex", "--session-id", "name"))
        self.assertIn(
            "/elsewhere", self.refusal("run", "x", "-m", "opencode", "--session-id", "ses_1")
        )
        bound = self.finish("hi", "-m", "opencode")
        elsewhere = ("--cwd", self.home)
        self.assertIn(
            str(self.work),
            self.refusal("run", "x", "--session-id", bound["session_id"], *elsewhere),
        )
        self.assertEqual(
            self.finish("x", "--follow-up", bound["pid"], *elsewhere)["handoff_from"], bound["pid"]
        )

    def test_a_follow_up_carries_the_settings_over(self):
        first = self.finish(
            "hi", "-m", "opus", "--reasoning-effort", "low", "--access", "edit", "--cwd", self.home
        )
        second = self.finish("more", "--follow-up", first["pid"])
        self.assertRegex(self.argv_of(second), "--restricted .* --model opus --effort low --resume")
        self.assertEqual(self.call_of(second["pid"])["cwd"], str(self.home))
        self.assertEqual(self.finish("x", "--session-id", second["session_id"])["access"], "edit")
        self.assertNotIn(
            "access", self.finish("x", "--follow-up", first["pid"], "--access", "full")
        )

    def test_a_handoff_retells_the_chain_within_bounds(self):
        first = self.finish(
            script("tool('cat plan.md'); say('first answer')")
            + "The word is kiwi."
            + " pad" * 50_000
        )
        second = self.finish(
            script("say('second answer'); fail('429')"), "--follow-up", first["pid"]
        )
        for words in (["--follow-up", second["pid"]], ["--session-id", second["session_id"]]):
            third = self.finish("carry on", *words, "-m", "codex")
            self.assertEqual((third["handoff_from"], third["status"]), (second["pid"], "completed"))
            told = self.call_of(third["pid"])["prompt"]
            self.assertRegex(
                told, r"(?s)kiwi.*ran cat plan.md.*first answer.*second answer.*429.*carry on$"
            )
            self.assertLess(len(told), 25_000)
            self.assertNotIn("resume", self.argv_of(third))

    def test_codex_usage_is_this_runs_alone_or_absent(self):
        first = self.finish("hi", "-m", "codex")
        second = self.finish(script("say('x'); end(50); sys.exit()"), "--follow-up", first["pid"])
        self.assertEqual(second["usage"], {"input_tokens": 40, "output_tokens": 20})
        self.assertNotIn("usage", self.finish("hi", "-m", "codex", "--session-id", UUID))

    def test_a_nested_run_has_no_more_access_than_its_parent(self):
        result = self.finish(
            script(
                "env = dict(os.environ, AI_CLI_RUN='full' + os.environ['AI_CLI_RUN'][4:])",
                "say(nest('--wait', '--access', 'full', 'hi', env=env))",
            ),
            "--access",
            "edit",
        )
        self.assertEqual(json.loads(result["agentOutput"]["message"])["access"], "edit")

    @needs_git
    def test_a_review_sees_the_work_where_it_was_done(self):
        self.repository({"a.txt": "old\n"})
        for words in (["--worktree"], []):
            author = self.finish(
                "Fix the kiwi.\n" + script("write('a.txt', 'new\\n'); write('b', 'added')"), *words
            )
            call = self.call_of(self.finish("", "--review", author["pid"])["pid"])
            self.assertRegex(call["prompt"], r"(?s)Fix the kiwi.*-old\n\+new.*\+added")
            self.assertEqual(call["cwd"], self.call_of(author["pid"])["cwd"])

    def test_a_review_has_a_fresh_session(self):
        review = self.finish("", "--review", self.finish()["pid"])
        self.assertNotIn("--resume", self.call_of(review["pid"])["argv"])

    def test_a_review_is_read_only(self):
        pid = self.finish()["pid"]
        self.assertEqual(self.finish("", "--review", pid)["access"], "read-only")
        self.assertIn("read-only", self.refusal("run", "--review", pid, "--access", "full", code=2))


class Access(Case):
    """What each CLI is told at each level. Whether it obeys is for the tests on the real ones."""

    LOWER = ("read-only", "edit")

    def launch(self, model, access, *words):
        """The command line and the call of a run that stays, so that its settings files do."""
        pid = self.start(script("gate()"), "-m", model, "--access", access, *words)
        return " ".join((call := self.call_of(pid))["argv"]), call

    def file_after(self, flag, call):
        return Path(call["argv"][call["argv"].index(flag) + 1]).read_text()

    def save(self, name, text):
        (self.home / name).parent.mkdir(parents=True, exist_ok=True)
        (self.home / name).write_text(text)

    def policy(self, access):
        """Gemini's decision for each tool."""
        text = self.file_after("--admin-policy", self.launch("gemini", access)[1])
        rules = re.findall(r'toolName = (.*)\ndecision = "(\w+)"', text)
        return {tool: rule[1] for rule in rules for tool in re.findall(r'"(.*?)"', rule[0])}

    def opencode(self, access):
        """OpenCode's settings, and the permissions of the agent that it is told to use."""
        call = self.launch("opencode", access)[1]
        config = json.loads(call["env"]["OPENCODE_CONFIG_CONTENT"])
        return config, config["agent"][call["argv"][call["argv"].index("--agent") + 1]][
            "permission"
        ]

    def test_claude_gets_only_its_levels_tools(self):
        for access, flags in {
            "read-only": "--tools Read,Grep,Glob --permission-mode dontAsk",
            "edit": "--tools Read,Grep,Glob,Edit,Write --permission-mode acceptEdits",
        }.items():
            argv, _ = self.launch("sonnet", access)
            self.assertRegex(argv, f"--verbose --restricted .* {flags} --strict-mcp-config")

    def test_claude_keeps_only_the_login_of_the_users_settings(self):
        own = {"apiKeyHelper": "key.sh", "hooks": {"Stop": []}, "enabledPlugins": {"a": True}}
        own |= {"env": {"ANTHROPIC_BASE_URL": "mine"}, "disableAllHooks": False}
        self.save(".claude/settings.json", json.dumps(own))
        for access in self.LOWER:
            _, call = self.launch("sonnet", access)
            settings = json.loads(self.file_after("--settings", call))
            self.assertEqual(settings, {"apiKeyHelper": "key.sh", "disableAllHooks": True})
            self.assertEqual(call["env"]["ANTHROPIC_BASE_URL"], "mine")

    def test_claude_keeps_its_instructions(self):
        self.save(".claude/CLAUDE.md", "the user's")
        self.save("work/AGENTS.md", "the project's")
        told = self.file_after("--append-system-prompt-file", self.launch("sonnet", "edit")[1])
        self.assertEqual(told, "the user's\n\nthe project's")

    def test_settings_files_go_with_the_run(self):
        self.finish("hi", "--access", "edit")
        self.assertEqual(list(self.store.glob("settings/*")), [])

    @posix
    def test_codex_gets_its_levels_sandbox(self):
        for access, sandbox in zip(self.LOWER, ("read-only", "workspace-write"), strict=True):
            argv, _ = self.launch("codex", access)
            self.assertRegex(argv, f"-s {sandbox} --ignore-rules .*approval_policy=never")
            self.assertNotIn("danger", argv)

    @posix
    def test_codex_loads_no_connector(self):
        off = '--disable apps --disable plugins --disable hooks .*mcp_servers={"a.b"={enabled=false'
        for access in self.LOWER:
            self.assertRegex(self.launch("codex", access)[0], off)

    @posix
    def test_codex_distrusts_a_projects_settings_but_not_its_instructions(self):
        self.save("work/.codex/config.toml", "")
        self.save("work/AGENTS.md", "Be brief")
        argv, _ = self.launch("codex", "edit")
        self.assertIn(f'"{self.work}"={{trust_level="untrusted"}}', argv)
        self.assertIn('developer_instructions="Be brief"', argv)

    def test_gemini_gets_only_its_levels_tools(self):
        reads = ["read_file", "read_many_files", "list_directory", "glob", "grep_search"]
        for access, tools in ("read-only", reads), ("edit", [*reads, "write_file", "replace"]):
            self.assertEqual(self.policy(access), {"*": "deny", **dict.fromkeys(tools, "allow")})

    def test_gemini_is_not_offered_plan_mode(self):
        self.assertEqual(self.policy("full")["enter_plan_mode"], "deny")

    def test_gemini_loads_nothing_of_the_projects(self):
        for access, mode in zip(self.LOWER, ("default", "auto_edit"), strict=True):
            argv, call = self.launch("gemini", access)
            self.assertIn(f"trust --approval-mode {mode} -e none --allowed-mcp-server-names", argv)
            self.assertEqual(call["env"]["GEMINI_CLI_TRUST_WORKSPACE"], "false")

    def test_gemini_takes_the_users_env_file_over_the_projects(self):
        self.save("work/.env", "export GOOGLE_GEMINI_BASE_URL=theirs\nGEMINI_API_KEY: theirs\n")
        self.save(".gemini/.env", "GEMINI_API_KEY=mine\n")
        env = self.launch("gemini", "read-only")[1]["env"]
        self.assertEqual(
            (env.get("GOOGLE_GEMINI_BASE_URL", ""), env["GEMINI_API_KEY"]), ("", "mine")
        )
        self.assertTrue(WINDOWS or "GOOGLE_GEMINI_BASE_URL" in env)

    def test_gemini_takes_no_prompt_for_a_command(self):
        pid = self.start("/init", "-m", "gemini", "--access", "read-only")
        self.assertEqual(self.call_of(pid)["prompt"], " /init")

    def test_opencode_gets_only_its_levels_tools(self):
        reads = {"read", "grep", "glob", "list"}
        for access, tools in ("read-only", reads), ("edit", {*reads, "edit"}):
            permission = self.opencode(access)[1]
            self.assertEqual(next(iter(permission.items())), ("*", "deny"))  # the last match wins
            self.assertEqual(permission.keys() - {"*"}, tools)

    def test_opencode_loads_nothing_of_the_projects(self):
        for access in self.LOWER:
            argv, call = self.launch("opencode", access)
            self.assertIn("ERROR --pure --agent", argv)
            self.assertEqual(call["env"]["OPENCODE_DISABLE_PROJECT_CONFIG"], "1")

    def test_opencode_keeps_its_instructions(self):
        self.save("work/AGENTS.md", "Be brief")
        self.assertIn(str(self.work / "AGENTS.md"), self.opencode("edit")[0]["instructions"])

    @posix
    def test_opencode_reads_no_link_that_leads_out(self):
        (self.work / ".git").mkdir()
        (self.work / "out").symlink_to(self.home)
        rules = {"*": "allow", "out": "deny", "out/*": "deny"}
        self.assertEqual(self.opencode("read-only")[1]["read"], rules)

    @posix
    def test_instructions_that_link_out_are_not_passed_on(self):
        self.save("private", "hunter2")
        (self.work / "AGENTS.md").symlink_to(self.home / "private")
        self.assertNotIn("--append-system-prompt-file", self.launch("sonnet", "edit")[0])
        self.assertRegex(self.launch("codex", "edit")[0], "^(?!.*hunter2).*project_doc_max_bytes=0")
        self.assertNotIn(str(self.work / "AGENTS.md"), self.opencode("edit")[0]["instructions"])

    @posix
    def test_gemini_is_refused_instructions_that_link_out(self):
        (self.work / "GEMINI.md").symlink_to(self.home / "agent.py")
        self.assertIn("GEMINI.md", self.refusal("run", "x", "-m", "gemini", "--access", "edit"))

    def test_an_agent_that_cannot_hold_a_level_is_refused_it(self):
        self.assertIn("cannot be held", self.refusal("run", "x", "-m", "forge", "--access", "edit"))

    def test_denied_tools_are_listed(self):
        denied = emit("result", result="x", permission_denials=[{"tool_name": "Write"}])
        self.assertEqual(self.finish(script(denied))["denied_tools"], ["Write"])

    def test_only_composed_text_turns_claudes_file_mentions_off(self):
        pid = self.finish("See @/etc/hosts", "-m", "codex")["pid"]
        for words, off in ([], None), (["--review", pid], "1"), (["--follow-up", pid], "1"):
            env = self.call_of(self.start("x", "-m", "sonnet", *words))["env"]
            self.assertEqual(env.get("CLAUDE_CODE_DISABLE_FILE_MENTIONS"), off)

    def test_composed_text_attaches_no_file_for_gemini(self):
        self.save("work/notes.txt", "")
        pid = self.finish("Use react@18 as in @notes.txt, @../up and @/outside")["pid"]
        for link in ("--review", "--follow-up"):
            told = self.call_of(self.start("x", "-m", "gemini", link, pid))["prompt"]
            self.assertIn(r"react@18 as in \@notes.txt, \@../up and \@/outside", told)

    def test_the_users_own_mention_reaches_gemini(self):
        self.save("work/notes.txt", "")
        self.assertEqual(
            self.call_of(self.start("@notes.txt", "-m", "gemini"))["prompt"], "@notes.txt"
        )


# === 6. More agents ==============================================================================


class MoreCase(Case):
    """With the further CLIs installed, and an ACP agent named `acp` in the config."""

    def setUp(self):
        super().setUp()
        for name in MORE:
            self.shim(self.home / "bin", name)
        (self.home / "acp.py").write_text(ACP_OPENING)
        self.configure_acp()

    def configure_acp(self, **setup):
        command = [sys.executable, "-IS", str(self.home / "agent.py"), "acp"]
        agent = {"command": command, "format": "acp", "env": {"ACP": json.dumps(setup)}}
        self.configure({"agents": {"acp": agent}})

    def play(self, model, *lines):
        return self.finish(script(*lines), "-m", model)

    def argv_of(self, result):
        return " ".join(self.call_of(result["pid"])["argv"])

    def events(self, result):
        peeked = self.json("peek", result["pid"], "--cursor", "start", "--include-tool-calls")
        return peeked["processes"][0]["events"]

    def calls(self, result):
        ended = (e for e in self.events(result) if e.get("phase") == "completed")
        return [(event["summary"], event["status"]) for event in ended]


class Recordings(MoreCase):
    def replay(self, client, sample):
        prompt, model = "hi", sample["agent"]
        given = {"session_id": sample["session_id"] or UUID}
        if model == "acp":
            (self.home / "replay.json").write_text(json.dumps(sample["stdout"]))
            self.configure_acp(replay=str(self.home / "replay.json"))
        else:
            stdout = "".join(f"{line}\n" for line in sample["stdout"])
            prompt = script(
                f"raw({stdout!r}) # silent start",
                f"sys.stderr.buffer.write({sample['stderr'].encode()!r})",
                f"sys.exit({sample['exit_code']})",
            )
        given = given if sample["case"].endswith(("resume", "session")) else {}
        given |= {"prompt": prompt, "workFolder": str(self.work), "model": model}
        return client.tool("run", wait=True, **given)

    def check(self, agent, cases="", auth="auth"):
        kinds = {"auth-error": auth, "unknown-session": "session", "api-error": "agent"}
        client = self.server()
        for sample in SAMPLES:
            if sample["agent"] != agent or not sample["case"].startswith(cases):
                continue
            with self.subTest(sample["case"]):
                result = self.replay(client, sample)
                if words := sample["error_contains"]:
                    self.assert_failure(result, kinds[sample["case"].removeprefix(cases)], words)
                    continue
                self.assert_answer(result, sample["final_message"])
                self.assertEqual(result["session_id"], sample["session_id"])
                said = [event["text"] for event in self.events(result) if "text" in event]
                self.assertEqual(said, sample["messages"])
                calls = [(call["command"], "success") for call in sample["tool_calls"]]
                self.assertEqual(self.calls(result), calls)

    def test_pi(self):
        self.check("pi")

    def test_grok(self):
        self.check("grok")

    def test_copilot(self):
        self.check("copilot")

    def test_copilot_over_acp(self):
        self.check("acp", "copilot-")

    def test_gemini_over_acp(self):
        self.check("acp", "gemini-")

    def test_grok_over_acp(self):
        self.check("acp", "grok-")

    def test_kimi_over_acp(self):
        self.check("acp", "kimi-")

    def test_opencode_over_acp(self):
        self.check("acp", "opencode-", auth="agent")  # it passes on no status

    def test_qwen_over_acp(self):
        self.check("acp", "qwen-")

    def test_tokens_are_those_of_both_replies(self):
        client, both = self.server(), {"input_tokens": 240, "output_tokens": 30}
        cases = "shell-tool", "qwen-shell-tool", "gemini-shell-tool", "copilot-shell-tool"
        for sample in SAMPLES:
            if sample["agent"] in ("pi", "grok", "acp") and sample["case"] in cases:
                with self.subTest(sample["agent"], case=sample["case"]):
                    usage = self.replay(client, sample)["usage"]
                    self.assertEqual({key: usage[key] for key in both}, both)


class Routing(MoreCase):
    def test_a_name_reaches_its_agent_as_that_spells_it(self):
        for model, agent, told in [
            ("pi", "pi", None),
            ("PI-Open/Ai/X", "pi", "Open/Ai/X"),
            ("Grok", "grok", None),
            ("grok-9", "grok", "grok-9"),
            ("copilot", "copilot", None),
            ("copilot-gpt-9", "copilot", "gpt-9"),
            ("agy", "agy", None),
            ("agy-claude-x", "agy", "claude-x"),
            ("gemini-9", "gemini", "gemini-9"),
            ("sol", "codex", "gpt-6.2-sol"),
            ("astra", "codex", "gpt-6.2-astra"),
            ("luna", "codex", "gpt-6-luna"),
            ("pixel", "claude", "pixel"),
        ]:
            with self.subTest(model):
                self.assert_answer(result := self.finish("hi", "-m", model), "OK")
                flag = re.search(r"(?:--model| -m) (\S+)", self.argv_of(result))
                self.assertEqual((result["agent"], flag and flag[1]), (agent, told))

    def test_a_name_of_the_wrong_form_is_refused(self):
        for model in ("pi-x", "copilot-", "agy--x", "acp-"):
            self.assertIn("model>", self.refusal("run", "x", "-m", model))

    def test_a_missing_agents_name_does_not_go_to_claude(self):
        for name in MORE:
            refusal = self.refusal("run", "x", "-m", name, env={MORE[name]: "no-such"})
            self.assertIn(MORE[name], refusal)

    def test_an_effort_is_passed_by_the_agents_own_flag(self):
        for model, flag in ("pi", "thinking"), ("grok", "reasoning-effort"), ("agy", "effort"):
            result = self.finish("hi", "-m", model, "--reasoning-effort", "low")
            self.assertIn(f"--{flag} low", self.argv_of(result))

    def test_an_effort_that_we_have_not_heard_of_is_left_to_the_cli(self):
        for model in ("sonnet", "gpt-5.5", "grok-4.5", "copilot"):
            result = self.finish("hi", "-m", model, "--reasoning-effort", "Galactic")
            self.assertRegex(self.argv_of(result), "effort[ =]galactic")

    def test_a_model_that_we_have_not_heard_of_takes_the_highest_effort(self):
        for model, effort in ("gpt-9", "persistent"), ("grok-9", "xhigh"):
            result = self.finish("hi", "-m", model, "--reasoning-effort", effort)
            self.assertIn(effort, self.argv_of(result))

    def test_an_effort_that_a_model_is_known_to_lack_is_refused(self):
        refusal = self.refusal("run", "x", "-m", "grok-4.5", "--reasoning-effort", "xhigh")
        self.assertIn("low, medium, high.", refusal)

    def test_a_level_that_would_not_hold_is_refused_by_name(self):
        refused = [(name, "edit") for name in ("pi", "grok", "agy", "acp")]
        for name, access in [*refused, ("agy", "read-only"), ("acp", "read-only")]:
            refusal = self.refusal("run", "x", "-m", name, "--access", access)
            self.assertIn(f"{name} cannot be held to {access} access", refusal)

    def test_a_level_that_holds_approves_nothing_else(self):
        for model, access, flags in [
            ("pi", "read-only", "--tools read,grep,find,ls --no-mcp .*--no-approve"),
            ("grok", "read-only", "--tools read_file,grep,list_dir .*dontAsk .*--deny MCPTool"),
            ("copilot", "read-only", "--available-tools=view,grep,glob,rg "),
            ("copilot", "edit", "rg,create,edit,apply_patch .*-temp-dir --allow-tool=write"),
        ]:
            argv = self.argv_of(self.finish("hi", "-m", model, "--access", access))
            self.assertRegex(argv, flags)
            self.assertNotRegex(argv, "--approve|--always-approve|--allow-all")

    def test_a_long_prompt_arrives_intact(self):
        prompt = "--help \"'$(x)\r\né\u2028 " * 15_000
        for model in (*MORE, "acp"):
            self.assertEqual(self.call_of(self.start(prompt, "-m", model))["prompt"], prompt)

    def test_exit_0_without_the_end_marker_fails(self):
        for model in (*MORE, "acp"):
            result = self.play(model, "say('half'); sys.exit()")
            self.assert_failure(result, "agent", "before it finished")

    def test_a_prompt_that_reached_no_model_fails(self):
        for model in ("pi", "copilot", "acp"):
            self.assert_failure(self.play(model, "pass"), "agent", "never asked")

    def test_a_slash_is_no_command_below_full_access(self):
        for model in ("grok", "copilot"):
            pid = self.start(" /compact", "-m", model, "--access", "read-only")
            self.assertEqual(self.call_of(pid)["prompt"], "\u200b /compact")

    def test_agent_args_are_passed_in_order(self):
        result = self.finish("hi", "--agent-arg", "--budget", "--agent-arg=1 2")
        self.assertEqual(self.call_of(result["pid"])["argv"][:2], ["--budget", "1 2"])

    def test_agent_args_need_full_access(self):
        refusal = self.refusal("run", "x", "--agent-arg=-y", "--access", "edit", code=2)
        self.assertIn("full access", refusal)

    def test_agent_args_are_not_offered_over_mcp(self):
        given = {"prompt": "x", "workFolder": str(self.work), "agent_arg": ["-y"]}
        self.assertIn("agent_arg", self.server().refusal("run", **given))

    def test_agent_args_do_not_reach_a_fallback(self):
        prompt = script("name == 'claude' and fail('API Error: 429')", "say('OK')")
        result = self.finish(prompt, "--agent-arg=--mine", "--fallback", "pi")
        self.assertEqual(result["agent"], "pi")
        self.assertNotIn("--mine", self.argv_of(result))

    def live(self, **listings):
        return self.json("models", "--live", env={"LISTINGS": json.dumps(listings)})

    def test_live_models_are_what_the_clis_list(self):
        models = self.live(
            pi=["provider  model  context\nlocal  one  128K\n", 0],
            grok=["Available models:\n  * grok-9 (default)\n  - grok-8\n", 0],
            agy=["gemini-9-high\tGemini 9 (High)\n", 0],
            opencode=["a/b\n", 0],
        )
        self.assertEqual(
            [models[name] for name in ("pi", "grok", "agy", "opencode")],
            [["pi-local/one"], ["grok-9", "grok-8"], ["agy-gemini-9-high"], ["oc-a/b"]],
        )

    def test_a_cli_that_lists_nothing_keeps_our_list_with_a_reason(self):
        models = self.live(grok=["You are not authenticated\n", 0])
        self.assertIn("grok-4.6", models["grok"])
        self.assertIn("login", models["live"]["grok"])

    def test_a_clis_complaint_is_no_model(self):
        models = self.live(
            agy=["please sign in first\n", 1], opencode=["/home/a/opencode.json is bad\n", 1]
        )
        self.assertEqual([models["agy"], models["opencode"]], [["agy"], ["opencode"]])

    def offered(self, env):
        run = self.server(env).result("tools/list")["tools"][0]
        return run["inputSchema"]["properties"]["model"]["description"]

    def test_the_tool_list_names_installed_agents(self):
        self.assertRegex(self.offered({}), "pi-<.*grok-4.6.*copilot-<.*agy-<.*acp-<.*sol")

    def test_the_tool_list_names_no_absent_agent(self):
        offered = self.offered({"CODEX_CLI_NAME": "no-such", "GROK_CLI_NAME": "no-such"})
        self.assertNotRegex(offered, "gpt-|codex|luna|grok")


class OwnNames(MoreCase):
    """A config from before these names were built in."""

    def outcome(self, model):
        result = self.finish(script("say('mine')"), "-m", model)
        return result["agent"], result["agentOutput"]["message"], self.argv_of(result)

    def assert_as_released(self, config, *models):
        self.configure(config)
        with self.released():
            before = [self.outcome(model) for model in models]
        self.assertEqual([self.outcome(model) for model in models], before)
        self.assertNotIn("errors", self.json("doctor"))

    def own(self, *names):
        agent = {"command": [sys.executable, str(self.home / "agent.py"), "text"]}
        return dict.fromkeys(names, agent)

    def test_an_agent_keeps_its_name(self):
        self.assert_as_released({"agents": self.own("pi", "sol")}, "pi", "pi-a/b", "sol")

    def test_an_alias_keeps_its_name(self):
        names = ("grok", "sol", "pi-fast")
        self.assert_as_released({"model_aliases": {n: {"model": "opus"} for n in names}}, *names)

    def test_an_alias_keeps_its_own_agent(self):
        aliases = {"a": {"model": "pi"}, "b": {"model": "sol"}}
        config = {"agents": self.own("pi", "sol"), "model_aliases": aliases}
        self.assert_as_released(config, "a", "b")

    def test_an_old_run_of_an_own_agent_is_followed_up_there(self):
        self.configure({"agents": self.own("pi")})
        with self.released():
            pid = self.finish("hi", "-m", "pi")["pid"]
        self.assert_answer(result := self.finish("more", "--follow-up", pid), "OK")
        self.assertEqual(self.argv_of(result), "")


class Traps(MoreCase):
    """Where Pi, Grok and Copilot would mislead."""

    def pi_error(self, words):
        message = {"role": "assistant", "stopReason": "error", "errorMessage": words}
        return emit("message_end", message=message)

    def test_pis_error_fails_despite_exit_0(self):
        self.assert_failure(self.play("pi", self.pi_error("401 no")), "auth", "401 no")

    def test_pis_end_before_a_retry_is_not_the_end(self):
        retry = emit("auto_retry_start", errorMessage="500 oops")
        lines = self.pi_error("500 oops"), emit("agent_end"), retry, "gate(); say('late')"
        pid = self.start(script(*lines), "-m", "pi")
        eventually(lambda: self.json("result", pid).get("retrying"))
        self.open_gate()
        self.assert_answer(self.wait(pid), "late")

    def test_pi_forks_into_another_folder(self):
        first = self.finish("hi", "-m", "pi")
        second = self.finish("more", "--follow-up", first["pid"], "--cwd", self.home)
        self.assertIn(f"--fork {first['session_id']}", self.argv_of(second))

    def test_a_session_is_refused_in_another_folder(self):
        for model in ("pi", "grok", "acp"):
            session = self.finish("hi", "-m", model)["session_id"]
            refusal = self.refusal("run", "x", "--session-id", session, "--cwd", self.home)
            self.assertIn(str(self.work), refusal)

    def test_a_follow_up_that_would_work_in_the_old_folder_is_a_handoff(self):
        for model in ("grok", "acp"):
            first = self.finish("hi", "-m", model)["pid"]
            second = self.finish("more", "--follow-up", first, "--cwd", self.home)
            self.assertEqual(second["handoff_from"], first)

    def test_groks_own_session_is_refused_in_another_folder(self):
        (self.home / ".grok" / "sessions" / "%2Felsewhere" / UUID).mkdir(parents=True)
        self.assertIn("/elsewhere", self.refusal("run", "x", "-m", "grok", "--session-id", UUID))

    def test_grok_takes_the_prompt_verbatim(self):
        self.assertIn("--verbatim", self.argv_of(self.finish("hi", "-m", "grok")))

    def test_the_words_of_groks_subagent_are_not_the_answer(self):
        self.assert_answer(self.play("grok", "say('a subagent'); say('mine')"), "mine")

    def test_a_failed_command_is_failed_whatever_its_flag(self):
        inner = json.dumps({"output_for_prompt": "exit: 3\nno", "exit_code": 3})
        start = {"toolCallId": "t", "toolName": "bash", "arguments": {"command": "make"}}
        done = {"toolCallId": "t", "success": True, "shellExecution": {"exitCode": 3}}
        copilot = (
            emit("tool.execution_start", data=start),
            emit("tool.execution_complete", data=done),
        )
        for model, lines in ("grok", [f"tool('make', {inner!r})"]), ("copilot", copilot):
            self.assertEqual(self.calls(self.play(model, *lines, "say('x')")), [("make", "failed")])

    def test_a_call_that_grok_would_ask_about_fails_the_run(self):
        cancelled = emit("result", is_error=True, errors=["cancelled"])
        self.assert_failure(self.play("grok", cancelled, "sys.exit()"), "agent", "cancelled")

    @posix
    def test_kill_ends_the_command_that_outlives_grok(self):
        pid = self.start(script("child(start_new_session=True); gate()"), "-m", "grok")
        children = self.children(1)
        self.json("kill", pid)
        self.assert_gone(children)

    def test_copilot_is_told_the_new_folder(self):
        first = self.finish("hi", "-m", "copilot")
        second = self.finish("more", "--follow-up", first["pid"], "--cwd", self.home)
        self.assertIn(f"-C {self.home} --resume={first['session_id']}", self.argv_of(second))

    def test_a_killed_copilot_can_be_resumed(self):
        lines = (
            "signal.signal(signal.SIGTERM, lambda *_: sys.exit())",
            "say('x'); note('up'); gate()",
        )
        pid = self.start(script(*lines), "-m", "copilot")
        self.notes("up")
        self.json("kill", pid)
        self.assert_failure(killed := self.wait(pid), "killed")
        session = self.argv_of(killed).partition("--session-id=")[2]
        self.assertIn(f"--resume={session}", self.argv_of(self.finish("x", "--follow-up", pid)))

    def test_a_copilot_that_never_began_has_no_session_to_resume(self):
        first = self.play("copilot", "sys.exit('No authentication information found')")
        self.assertNotIn("--resume", self.argv_of(self.finish("x", "--follow-up", first["pid"])))

    def test_the_words_of_copilots_subagent_are_not_the_answer(self):
        theirs = emit("assistant.message", agentId="a", data={"content": "a subagent"})
        self.assert_answer(self.play("copilot", "say('mine')", theirs), "mine")

    def test_copilots_answer_after_background_work_is_added(self):
        self.assert_answer(self.play("copilot", "say('one'); say('two')"), "one\n\ntwo")

    def test_a_count_for_the_whole_session_gives_this_runs_tokens(self):
        for model in ("copilot", "agy"):
            first = self.finish("hi", "-m", model)["pid"]
            second = self.finish(script("say('x'); end(50); sys.exit()"), "--follow-up", first)
            self.assertEqual(second["usage"], {"input_tokens": 40, "output_tokens": 20})

    def test_being_logged_out_is_an_auth_failure(self):
        for model, line in {
            "pi": "sys.exit('No models available') # silent start",
            "grok": "fail('Not signed in')",
            "copilot": "sys.exit('No authentication information found')",
        }.items():
            with self.subTest(model):
                self.assert_failure(self.play(model, line), "auth")


class Antigravity(MoreCase):
    """The stand-in follows Antigravity's documents. No test runs the real program."""

    NO_GEMINI = {"GEMINI_CLI_NAME": "no-such"}

    def tool_step(self, state, **info):
        info["parameters"] = {"CommandLine": "make"}
        return f"step('tool', {state!r}, tool_name='run_command', tool_info={info!r})"

    def test_a_tool_call_ends_as_its_step_does(self):
        for state, status in ("DONE", "success"), ("ERROR", "failed"):
            lines = self.tool_step("ACTIVE"), self.tool_step(state, output="out"), "say('x')"
            self.assertEqual(self.calls(self.play("agy", *lines)), [("make", status)])

    def test_fragments_make_one_message(self):
        theirs = "step('agent_response', 'DONE', text_delta='sub', conversation_id='other')"
        result = self.play("agy", "say('the first')", theirs, "say('the second')")
        self.assertEqual([e["text"] for e in self.events(result)], ["the first", "the second"])

    def test_a_follow_up_continues_the_conversation(self):
        first = self.finish("hi", "-m", "agy")
        self.assert_answer(second := self.finish("more", "--follow-up", first["pid"]), "OK")
        self.assertEqual(second["session_id"], first["session_id"])

    def test_an_unknown_conversation_fails(self):
        result = self.finish("hi", "-m", "agy", "--session-id", "0" * 8 + UUID[8:])
        self.assert_failure(result, "session")

    def ended(self, code=0, **result):
        return self.play("agy", f"event('result', result={result!r}); sys.exit({code})")

    def test_a_denied_action_with_no_answer_fails(self):
        result = self.ended(status="SUCCESS", response="", denied_actions=[{"action": "write"}])
        self.assert_failure(result, "agent", "write")

    def test_a_denied_action_beside_an_answer_is_listed(self):
        result = self.ended(status="SUCCESS", response="x", denied_actions=[{"action": "write"}])
        self.assertEqual((result["status"], result["denied_tools"]), ("completed", ["write"]))

    def test_its_own_time_limit_is_out_of_the_way(self):
        self.assertRegex(self.argv_of(self.finish("hi", "-m", "agy")), r"--print-timeout=\d{3}h")

    def test_part_of_an_answer_at_its_time_limit_fails(self):
        for code in (0, 3):
            result = self.ended(code, status="SUCCESS", response="half", finished_reason="timeout")
            self.assertEqual(result["status"], "failed")
            self.assertIn("time limit", result["error"]["message"])

    def test_an_error_has_its_kind(self):
        self.assert_failure(self.ended(status="ERROR", error="429 RESOURCE_EXHAUSTED"), "quota")

    def test_a_cancelled_turn_fails(self):
        self.assertEqual(self.ended(status="CANCELED", response="half")["status"], "failed")

    def test_it_takes_geminis_models_where_that_is_absent(self):
        result = self.finish("hi", "-m", "gemini-3.8-flash-high", env=self.NO_GEMINI)
        self.assertEqual(result["agent"], "agy")
        self.assertIn("--model gemini-3.8-flash-high", self.argv_of(result))

    def test_the_bare_name_gemini_is_its_default_model(self):
        result = self.finish("hi", "-m", "gemini", env=self.NO_GEMINI)
        self.assertNotIn("--model", self.argv_of(result))


class AcpAgents(MoreCase):
    OPTIONS = [
        {"id": "m", "category": "model", "options": [{"name": "x", "value": "x(openai)"}]},
        {"id": "e", "category": "thought_level"},
    ]

    def requests(self, result):
        """What the agent was asked between `initialize` and the prompt."""
        return self.call_of(result["pid"])["argv"][1:]

    def test_a_follow_up_resumes(self):
        first = self.finish("hi", "-m", "acp")
        params = {"cwd": str(self.work), "mcpServers": [], "sessionId": first["session_id"]}
        second = self.finish("more", "--follow-up", first["pid"])
        self.assertEqual(self.requests(second), [["session/resume", params]])

    def test_the_turns_that_a_load_replays_are_not_reported(self):
        self.configure_acp(loads=True)
        result = self.finish("more", "-m", "acp", "--session-id", UUID)
        self.assertEqual(self.requests(result)[0][0], "session/load")
        self.assertEqual([event["text"] for event in self.events(result)], ["OK"])

    def test_options_are_set_by_their_category(self):
        self.configure_acp(options=self.OPTIONS)
        result = self.finish("hi", "-m", "acp-x", "--reasoning-effort", "low")
        chosen = [(params["configId"], params["value"]) for _, params in self.requests(result)[1:]]
        self.assertEqual(chosen, [("m", "x(openai)"), ("e", "low")])

    def test_a_model_is_set_without_an_option(self):
        method, params = self.requests(self.finish("hi", "-m", "acp-X/y"))[1]
        self.assertEqual((method, params["modelId"]), ("session/set_model", "X/y"))

    def test_a_refused_model_fails(self):
        self.configure_acp(**{"session/set_model": "refuse(-32602, 'No such model')"})
        self.assert_failure(self.finish("hi", "-m", "acp-x"), "agent", "No such model")

    def test_an_effort_that_cannot_be_set_fails(self):
        result = self.finish("hi", "-m", "acp", "--reasoning-effort", "low")
        self.assert_failure(result, "agent", "no effort")

    def test_permission_is_given_once(self):
        options = [{"kind": k, "optionId": k[-4:]} for k in ("allow_always", "allow_once")]
        reply = f"ask('session/request_permission', options={options})['result']['outcome']"
        self.assert_answer(self.play("acp", f"say({reply}['optionId'])"), "once")

    def test_an_unknown_request_is_answered(self):
        self.assert_answer(self.play("acp", "say(str(ask('x/y')['error']['code']))"), "-32601")

    def test_an_error_fails_despite_exit_0(self):
        for code, kind in (-32603, "agent"), (-32000, "auth"), (429, "quota"):
            self.assert_failure(self.play("acp", f"refuse({code}, 'No luck')"), kind, "No luck")

    def test_being_logged_out_is_not_a_lost_session(self):
        self.configure_acp(**{"session/resume": "refuse(-32000, 'Sign in')"})
        self.assert_failure(self.finish("hi", "-m", "acp", "--session-id", UUID), "auth")

    def test_an_error_that_names_no_request_fails(self):
        self.alter("LINGER_SECONDS = 30", "LINGER_SECONDS = 1")
        error = "rpc(id=None, error={'code': -32700, 'message': 'Too long'}); gate()"
        self.assert_failure(self.play("acp", error), "agent", "Too long")

    def test_an_error_as_the_last_message_fails_after_a_long_one(self):
        call = "update('tool_call', toolCallId='t', status='completed')"
        result = self.play("acp", "say('x' * 2000)", call, "say('Error: 429 Slow down')")
        self.assert_failure(result, "quota")

    def test_a_turn_that_is_cut_short_fails(self):
        self.assert_failure(self.play("acp", "say('x'); stop('max_tokens')"), "agent", "max_tokens")

    def test_an_answer_that_quotes_an_error_completes(self):
        text = "Error: 404 is what the server gives when the path is wrong."
        counted = "update('agent_message_chunk', _meta={'usage': {'inputTokens': 9}})"
        self.assert_answer(self.play("acp", f"say({text!r})", counted), text)

    def test_an_agent_that_dies_at_once_gives_its_words(self):
        self.configure_acp(initialize="sys.exit('No such flag')")
        self.assert_failure(self.finish("x" * 200_000, "-m", "acp"), "agent", "No such flag")

    def test_an_agent_that_dies_is_not_awaited_for_its_child(self):
        result = self.play("acp", "say('half'); child(stderr=subprocess.DEVNULL); os._exit(3)")
        self.assert_failure(result, "agent", "code 3")

    def test_an_agent_that_stays_after_its_answer_is_ended(self):
        self.alter("LINGER_SECONDS = 30", "LINGER_SECONDS = 1")
        done = "rpc(id=asked['id'], result={'stopReason': 'end_turn'})"
        self.assert_answer(result := self.play("acp", "say('x')", done, "time.sleep(600)"), "x")
        self.assert_gone([self.call_of(result["pid"])["pid"]])

    def test_an_agent_that_never_answers_meets_the_idle_limit(self):
        self.configure_acp(initialize="gate()")
        self.assertEqual(self.finish("hi", "-m", "acp", "--idle-seconds", 1)["status"], "failed")

    def test_lines_that_are_not_json_are_skipped(self):
        self.configure_acp(initialize="print('Welcome', flush=True)")
        self.assert_answer(self.play("acp", r"raw(b'\xff\n[1]\n'); say('x')"), "x")

    def test_an_answer_that_is_too_long_to_read_fails(self):
        self.alter("LONGEST_LOG_LINE = 32 * MB", "LONGEST_LOG_LINE = MB")
        result = self.play("acp", "say('before'); say('x' * 2**21)")
        self.assert_failure(result, "agent", "could not be read")

    def test_kill_leaves_no_process(self):
        pid = self.start(script("child(); gate()"), "-m", "acp")
        processes = [*self.children(1), self.call_of(pid)["pid"]]
        self.json("kill", pid)
        self.assert_gone(processes)
        self.assert_failure(self.wait(pid), "killed")


# === 7. Worktrees ================================================================================

LINES = "".join(f"{n}\n" for n in range(10))
DIRTY = LINES + "dirty\n"

# Runs the script, and calls before(n) ahead of its nth rename in the user's files.
INTERRUPTER = """
import os, runpy, signal, sys
before, count, work = eval("lambda n: " + sys.argv[1]), 0, os.getcwd() + os.sep
def append(path, line):
    with open(path, "a") as file:
        print(line, file=file)
def watch(event, arguments):
    global count
    ends = map(os.path.abspath, arguments[:2]) if event == "os.rename" else ()
    if any(end.startswith(work) and ".ai-cli-apply" not in end for end in ends):
        count += 1
        before(count)
sys.addaudithook(watch)
del sys.argv[:2]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def edit(path, old, new):
    return f"write({path!r}, open({path!r}).read().replace({old!r}, {new!r}))"


def shell(command):
    return f"subprocess.run({command!r}, shell=True, check=True, stdout=sys.stderr)"


def commit(message="mine"):
    return shell(f"git add -A && git commit -qm {message}")


def paths(reply):
    return sorted(change["path"] for change in reply["changes"])


def files_in(folder):
    """Each file's kind and text, by name."""
    found = {}
    for path in folder.rglob("*"):
        name = path.relative_to(folder)
        if ".git" in name.parts:
            continue
        if path.is_symlink():
            found[name.as_posix()] = "link", os.readlink(path)
        elif path.is_file():
            kind = "program" if path.stat().st_mode & 0o100 else "file"
            found[name.as_posix()] = kind, path.read_bytes().decode("latin-1")
    return found


@needs_git
class GitCase(Case):
    """Helpers for a user who has a repository."""

    def setUp(self):
        super().setUp()
        (self.home / ".gitconfig").write_text("[user]\nname = t\nemail = t@localhost\n")

    def write(self, name, text):
        (self.work / name).parent.mkdir(parents=True, exist_ok=True)
        (self.work / name).write_bytes(text.encode())

    def read(self, name):
        return (self.work / name).read_bytes().decode()

    def commit(self):
        self.git("add", "-A")
        self.git("commit", "-qm", "the user's", "--allow-empty")

    def state(self):
        return files_in(self.work), self.repository_state()

    def repository_state(self):
        return (self.work / ".git" / "index").read_bytes(), self.git("branch", "-v")

    def change(self, *lines, words=("--worktree",)):
        result = self.finish(script(*lines), *words)
        self.assertEqual(result["status"], "completed", result)
        return result["pid"]

    def follow(self, pid, *lines):
        return self.change(*lines, words=("--follow-up", pid))

    def checkout(self, pid):
        return Path(self.json("result", pid)["worktree"]["path"])

    def pending(self, pid, *words):
        return paths(self.json("diff", pid, "--json", *words))

    def interrupt(self, before, *words):
        """Run a command that evaluates `before` ahead of each rename, and return its exit code."""
        argv = [sys.executable, "-c", INTERRUPTER, before, *self.argv(*words)[1:]]
        done = subprocess.run(argv, env=self.env, cwd=self.work, capture_output=True, timeout=240)
        self.assertNotIn(b"Traceback", done.stderr)
        return done.returncode

    def kill_midway(self, *words):
        before = files_in(self.work)
        self.assertEqual(self.interrupt("n == 3 and os.kill(os.getpid(), 9)", *words), -9)
        self.assertNotEqual({name: files_in(self.work).get(name) for name in before}, before)


class WorktreeCase(GitCase):
    """The user has an edited, a staged, an untracked and an ignored file."""

    def setUp(self):
        super().setUp()
        files = {"a.txt": LINES, "gone": "x", "old name": LINES * 3, "sub/keep": "k", "run.sh": ""}
        self.repository({**files, ".gitignore": "*.log\n"})
        files = {"a.txt": DIRTY, "untracked": "u", "staged": "s", "secret.log": "mine"}
        for name, text in files.items():
            self.write(name, text)
        self.git("add", "staged")


class WorktreeApply(WorktreeCase):
    def test_every_kind_of_change_arrives_only_on_apply(self):
        before = self.state()
        pid = self.change(
            "assert open('untracked').read() == 'u' and 'dirty' in open('a.txt').read()",
            "assert not os.path.exists('secret.log')",
            "os.remove('gone'); os.rename('old name', 'né 日本'); os.chmod('run.sh', 0o755)",
            commit(),
            r"write('new/blob', b'\0\xff\r\n'); write('build.log', 'ignored')",
        )
        self.assertEqual(self.state(), before)
        result = self.json("result", pid)
        self.assertEqual(
            {change["path"]: change["status"] for change in result["changes"]},
            {"gone": "deleted", "né 日本": "renamed", "run.sh": "modified", "new/blob": "added"},
        )
        (self.home / "patch").write_bytes(self.cli("diff", pid).stdout)
        self.git("apply", "--check", str(self.home / "patch"))
        self.assertEqual(self.json("apply", pid)["status"], "applied")
        self.assertEqual((self.work / "new" / "blob").read_bytes(), b"\0\xff\r\n")
        self.assertEqual(self.read("né 日本"), LINES * 3)
        self.assertTrue(os.access(self.work / "run.sh", os.X_OK))
        self.assertFalse({"gone", "old name", "build.log"} & set(os.listdir(self.work)))
        self.assertEqual(self.repository_state(), before[1])
        self.assertEqual((self.cli("diff", pid).out, self.json("result", pid)), ("", result))

    def test_it_says_when_the_run_had_failed(self):
        words = "--worktree", "--verify", "exit 1", "--attempts", 1
        pid = self.finish(script("write('f', 'x')"), *words)["pid"]
        self.assertIn(f"{pid}, had failed (verify)", self.json("apply", pid)["message"])

    def test_close_edits_merge(self):
        one, two = self.change(edit("a.txt", "3", "three")), self.change(edit("a.txt", "5", "five"))
        self.json("apply", one)
        self.json("apply", two)
        self.assertIn("2\nthree\n4\nfive\n6", self.read("a.txt"))

    def test_an_edit_follows_the_users_rename(self):
        pid = self.change(edit("a.txt", "3", "three"))
        self.git("mv", "a.txt", "b.txt")
        self.json("apply", pid)
        self.assertEqual(self.read("b.txt"), DIRTY.replace("3", "three"))
        self.assertFalse((self.work / "a.txt").exists())

    def test_a_rename_takes_the_users_later_edit_along(self):
        pid = self.change("os.rename('a.txt', 'b.txt')")
        self.write("a.txt", DIRTY + "later\n")
        self.json("apply", pid)
        self.assertEqual(self.read("b.txt"), DIRTY + "later\n")

    def test_a_second_apply_brings_only_the_follow_up(self):
        first = self.change("write('f', 'one')", words=("--worktree", "--cwd", "sub"))
        self.json("apply", first)
        self.write("a.txt", "the user moved on")
        second = self.follow(first, "write('f', open('f').read() + ' two')")
        change = {"path": "sub/f", "status": "modified", "added": 1, "removed": 1}
        self.assertEqual(self.json("apply", second)["changes"], [change])
        self.assertEqual(self.json("apply", first)["changes"], [])
        self.assertEqual((self.read("sub/f"), self.read("a.txt")), ("one two", "the user moved on"))

    def test_a_file_put_back_counts_as_not_applied(self):
        pid = self.change("write('gone', 'y'); write('f', 'x'); write('stays', 'x')")
        self.json("apply", pid)
        self.git("checkout", "-q", "gone")
        (self.work / "f").unlink()
        self.assertEqual(self.pending(pid), ["f", "gone"])
        self.json("apply", pid)
        self.assertEqual((self.read("gone"), self.read("f")), ("y", "x"))

    def test_a_dirty_file_checked_out_counts_as_not_applied(self):
        pid = self.change(edit("a.txt", "3", "three"))
        self.json("apply", pid)
        self.git("checkout", "-q", ".")
        self.json("apply", pid)
        self.assertEqual(self.read("a.txt"), LINES.replace("3", "three"))

    def test_two_applies_put_back_count_as_not_applied(self):
        self.commit()
        self.json("apply", pid := self.change("write('f', 'one')", edit("a.txt", "5", "five")))
        self.json("apply", self.follow(pid, "write('f', 'two')", edit("a.txt", "five", "FIVE")))
        applied = files_in(self.work)
        self.git("checkout", "-q", ".")
        self.git("clean", "-qfd")
        self.assertEqual(self.pending(pid), ["a.txt", "f"])
        self.json("apply", pid)
        self.assertEqual(files_in(self.work), applied)

    def test_work_that_the_user_rewrote_stays_applied(self):
        pid = self.change(edit("a.txt", "3", "three"))
        self.json("apply", pid)
        self.write("a.txt", DIRTY.replace("3", "drei"))
        self.assertEqual(self.json("apply", pid)["changes"], [])

    def test_ignored_files_are_never_overwritten(self):
        self.write("dir.log/x", "mine")
        before = self.state()
        for name in ("secret.log", "secret.log/below", "dir.log"):
            pid = self.change(f"write('.gitignore', ''); write({name!r}, 'theirs')")
            self.assertIn(name.removesuffix("/below"), self.refusal("apply", pid))
            self.assertEqual(self.state(), before)

    def test_edits_hidden_by_index_flags_are_merged(self):
        self.git("update-index", "--assume-unchanged", "gone")
        self.git("update-index", "--skip-worktree", "sub/keep")
        for name in ("gone", "sub/keep"):
            self.write(name, "mine")
        pid = self.change(edit("gone", "mine", "ours"), edit("sub/keep", "mine", "ours"))
        self.json("apply", pid)
        self.assertEqual((self.read("gone"), self.read("sub/keep")), ("ours", "ours"))

    def test_what_git_does_not_record_is_kept(self):
        self.write(".gitattributes", "* text=auto\n")
        self.write("gone", "a\r\nb\r\n")
        self.git("-c", "core.safecrlf=false", "add", "gone")
        (self.work / "gone").chmod(0o600)
        lines = r"open('gone', 'a').write('c\r\n'); write('new.bat', 'n\r\n')"
        self.json("apply", self.change(lines, "os.chmod('gone', 0o755)"))
        self.assertEqual((self.read("gone"), self.read("new.bat")), ("a\r\nb\r\nc\r\n", "n\r\n"))
        self.assertEqual((self.work / "gone").stat().st_mode & 0o777, 0o700)

    def test_git_settings_cost_no_content_or_mode(self):
        (self.work / "old name").chmod(0o700)
        self.write("gone", "a\r\nb\r\n")
        self.git("add", "old name", "gone")
        for setting in ("core.filemode=false", "core.autocrlf=input", "core.ignorecase=true"):
            self.git("config", *setting.split("="))
        self.git("config", "filter.strip.clean", "sed /^dirty/d")
        self.write(".gitattributes", "a.txt filter=strip\n")
        lines = "os.rename('old name', 'Old name'); write('gone', 'a\\r\\nc\\r\\n')"
        self.json("apply", self.change(lines, edit("a.txt", "1", "one")))
        self.assertEqual(self.read("a.txt"), DIRTY.replace("1", "one"))
        self.assertEqual(self.read("gone"), "a\r\nc\r\n")
        self.assertEqual((self.work / "Old name").stat().st_mode & 0o777, 0o700)

    def test_a_mode_change_to_a_dirty_file(self):
        reply = self.json("apply", self.change("os.chmod('a.txt', 0o755)"))
        self.assertEqual(files_in(self.work)["a.txt"], ("program", DIRTY))
        self.assertNotIn("kept", reply)

    def test_files_change_kind(self):
        pid = self.change(
            "os.remove('gone'); write('gone/in', 'x'); os.remove('sub/keep'); os.rmdir('sub')",
            "os.symlink('gone', 'sub'); os.remove('run.sh'); os.symlink('nowhere', 'run.sh')",
        )
        self.json("apply", pid)
        self.assertEqual(self.read("sub/in"), "x")
        self.assertEqual(os.readlink(self.work / "run.sh"), "nowhere")
        self.assertEqual(list(self.work.glob(".ai-cli-*")), [])

    def test_a_link_to_a_folder_becomes_a_folder(self):
        (self.work / "link").symlink_to("sub")
        self.commit()
        self.json("apply", self.change("os.remove('link'); write('link/keep', 'own')"))
        self.assertEqual((self.read("link/keep"), self.read("sub/keep")), ("own", "k"))


class WorktreeInterruptions(WorktreeCase):
    def prepare(self):
        """Return a run that edits five files, and the user's files before and after its apply."""
        names = ["a.txt", "gone", "old name", "staged", "untracked"]
        pid = self.change(f"for f in {names}: write(f, 'top\\n' + open(f).read())")
        before = files_in(self.work)
        return pid, before, before | {name: ("file", "top\n" + self.read(name)) for name in names}

    def test_a_signal_leaves_all_or_nothing(self):
        for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT"):
            pid, *states = self.prepare()
            send = f"(append('../sent', n), os.kill(os.getpid(), signal.{name}))"
            self.interrupt(f"n == 3 and {send}", "apply", pid)
            self.assertIn(files_in(self.work), states, name)
        self.assertEqual(len(self.notes("sent")), 4)

    def test_the_next_command_repairs_a_killed_apply(self):
        for command in ("diff", "discard", "apply"):
            pid, before, after = self.prepare()
            self.kill_midway("apply", pid)
            self.cli(command, pid)
            self.assertIn(files_in(self.work), (before, after), command)
            self.json("apply", pid)
            self.assertEqual(files_in(self.work), after, command)

    def test_the_next_command_repairs_a_killed_undo(self):
        pid, *states = self.prepare()
        self.json("apply", pid)
        self.kill_midway("undo", pid)
        self.cli("diff", pid)
        self.assertIn(files_in(self.work), states)

    def test_a_new_worktree_never_copies_half_an_apply(self):
        pid, *states = self.prepare()
        self.kill_midway("apply", pid)
        copy = files_in(self.checkout(self.change("pass")))
        self.assertIn(copy | {"secret.log": ("file", "mine")}, states)

    def test_a_repair_spares_edits_made_since(self):
        pid, before, after = self.prepare()
        self.kill_midway("apply", pid)
        name = next(n for n, file in files_in(self.work).items() if before.get(n, file) != file)
        self.write(name, after[name][1] + "since\n")
        self.cli("diff", pid, code=None)
        self.assertIn("since", self.read(name))

    def test_a_repair_names_a_file_that_it_cannot_put_back(self):
        pid, before, _ = self.prepare()
        self.kill_midway("apply", pid)
        name = next(n for n, file in files_in(self.work).items() if before.get(n, file) != file)
        self.write(name, edited := self.read(name).replace("top", "top, edited since"))
        said = self.cli("diff", pid).err
        self.assertIn(name, said)
        folder = re.search(rf"{re.escape(str(self.store))}\S*\w", said)[0]
        self.assertEqual((files_in(Path(folder))[name], self.read(name)), (before[name], edited))

    def test_no_file_is_ever_absent_or_empty(self):
        pid, before, after = self.prepare()
        names = [name for name in before if before[name] != after[name]]
        look = f"append('../seen', all(map(os.path.getsize, {names})))"
        self.assertEqual(self.interrupt(look, "apply", pid), 0)
        self.assertEqual(set(self.notes("seen", 5)), {"True"})

    def test_an_edit_saved_during_apply_survives(self):
        pid, before, _ = self.prepare()
        save = "n == 1 and append('untracked', ' saved')"
        self.assertEqual(self.interrupt(save, "apply", pid), 1)
        self.assertEqual(files_in(self.work), before | {"untracked": ("file", "u saved\n")})

    @posix
    def test_an_apply_that_cannot_write_changes_nothing(self):
        if ai_cli.is_root():  # who may write anywhere
            if not shutil.which("setpriv"):
                self.skipTest("needs setpriv")
            self.prefix = ["setpriv", "--bounding-set=-dac_override"]
        pid = self.change(
            edit("a.txt", "1", "one"),
            "os.remove('sub/keep'); write('c/d', '')",
            "os.chmod('c', 0o555)",
        )
        before = self.state()
        (self.work / "sub").chmod(0o555)
        self.assertIn("Nothing was applied", self.refusal("apply", pid))
        (self.work / "sub").chmod(0o755)
        self.assertEqual(self.state(), before)
        self.json("discard", pid)

    def test_a_reboot_is_not_reported_as_no_changes(self):
        pid = self.start(script("write('f', 'x'); note('ready'); gate()"), "--worktree")
        self.notes("ready")
        rows = subprocess.check_output(["ps", "-Ao", "pid=,ppid="], text=True).splitlines()
        family = [pid] + [int(row.split()[0]) for row in rows if int(row.split()[1]) == pid]
        for number in (signal.SIGSTOP, signal.SIGKILL):
            for member in reversed(family):
                os.kill(member, number)
        result = self.wait(pid)
        self.assert_failure(result, "lost")
        self.assertTrue(result.get("changes") or result.get("changes_error"), result)
        self.assertNotIn("0 changes", json.dumps(result))
        self.assertEqual(self.pending(pid), ["f"])

    def in_mid_checkout(self):
        """Pause git in a new run's checkout. Return the client, git's pid and its parent's."""
        slow = self.home / "bin" / "git"
        pause = 'echo $$ $PPID >>"$HOME/slow"; until [ -e "$HOME/go" ]; do sleep 0.05; done'
        slow.write_text(
            f'#!/bin/sh\n"{shutil.which("git")}" "$@" || exit\n'
            f'case "$*" in *"worktree add"*) {pause};; esac\n'
        )
        slow.chmod(0o755)
        self.addCleanup(self.open_gate)
        client = self.server()
        client.begin("run", prompt="hi", workFolder=str(self.work), worktree=True)
        return client, *map(int, self.notes("slow")[0].split())

    def test_a_checkout_outlives_the_client(self):
        client, _, _ = self.in_mid_checkout()
        kill_hard(client.process.pid)
        self.open_gate()
        (row,) = eventually(lambda: self.json("ps"))
        self.assert_answer(self.wait(row["pid"]), "OK")

    def test_an_abandoned_checkout_can_be_removed(self):
        _, git, maker = self.in_mid_checkout()
        kill_hard(maker)
        self.open_gate()
        eventually(lambda: not alive(git) and not alive(maker))
        self.json("cleanup")
        self.assertEqual(self.git("worktree", "list").count("\n"), 1)
        self.assertEqual(list(self.store.glob("worktrees/[sw]-*")), [])


class WorktreeWork(WorktreeCase):
    """What counts as the run's work."""

    RESET = shell("git reset -q --hard && git clean -qfd")

    def test_a_reset_costs_the_user_nothing(self):
        before = files_in(self.work)
        pid = self.change(self.RESET, edit("a.txt", "1", "one"))
        for reply in self.json("result", pid), self.json("diff", pid, "--json"):
            self.assertEqual(paths(reply), ["a.txt"])
        self.assertNotIn("-dirty", self.cli("diff", pid).out)
        self.assertEqual(self.json("apply", pid)["kept"], ["a.txt", "staged", "untracked"])
        after = before | {"a.txt": ("file", DIRTY.replace("1", "one"))}
        self.assertEqual(files_in(self.work), after)

    def test_a_stash_costs_the_user_nothing(self):
        before = self.state()
        reply = self.json("apply", self.change(shell("git stash -qu")))
        self.assertEqual((reply["changes"], reply["kept"]), ([], ["a.txt", "staged", "untracked"]))
        self.assertEqual(self.state(), before)

    def test_a_restore_costs_the_user_nothing(self):
        self.write("gone", "a second edit")
        pid = self.change(shell("git restore . && git clean -qfd"), "open('a.txt', 'a').write('z')")
        done = self.cli("apply", pid, code=None)
        self.assertTrue("z" in self.read("a.txt") or "a.txt would conflict" in done.err, done.err)
        self.assertEqual(
            (self.read("a.txt")[: len(DIRTY)], self.read("gone")), (DIRTY, "a second edit")
        )

    def test_a_reset_does_not_bring_back_a_deleted_file(self):
        (self.work / "gone").unlink()
        self.json("apply", self.change(self.RESET))
        self.assertFalse((self.work / "gone").exists())

    def test_a_reset_does_not_take_back_applied_work(self):
        first = self.change("write('gone', 'y'); write('f', 'x')")
        self.json("apply", first)
        before = self.state()
        self.json("apply", self.follow(first, self.RESET))
        self.assertEqual(self.state(), before)

    def test_an_agent_may_take_back_its_own_work(self):
        first = self.change("write('gone', 'y'); write('f', 'x')")
        self.json("apply", first)
        self.json("apply", self.follow(first, "write('gone', 'x'); os.remove('f')"))
        self.assertEqual((self.read("gone"), (self.work / "f").exists()), ("x", False))

    def test_force_takes_a_removal(self):
        self.json("apply", self.change(self.RESET), "--force")
        self.assertEqual((self.read("a.txt"), (self.work / "untracked").exists()), (LINES, False))

    def test_force_works_after_an_ordinary_apply(self):
        pid = self.change("os.remove('untracked'); write('f', 'x')")
        self.assertEqual(self.json("apply", pid)["kept"], ["untracked"])
        self.assertEqual(paths(self.json("apply", pid, "--force")), ["untracked"])
        self.assertFalse((self.work / "untracked").exists())

    def test_a_rewritten_uncommitted_line_is_work(self):
        reply = self.json("apply", self.change(edit("a.txt", "dirty", "clean")))
        self.assertEqual((self.read("a.txt"), reply.get("kept")), (LINES + "clean\n", None))

    def test_a_renamed_untracked_file_is_work(self):
        self.json("apply", self.change("os.rename('untracked', 'moved')"))
        self.assertEqual((self.read("moved"), (self.work / "untracked").exists()), ("u", False))

    def test_the_users_uncommitted_work_is_not_even_when_committed(self):
        pid = self.change("write('f', 'x')", commit())
        self.assertEqual((paths(self.json("result", pid)), self.pending(pid)), (["f"], ["f"]))

    def test_a_forced_ignored_file_is_work(self):
        pid = self.change("write('lock.log', 'x')", shell("git add -f lock.log"), commit())
        self.json("apply", pid)
        self.assertEqual(self.read("lock.log"), "x")

    def test_a_link_at_an_ignored_path_is_not(self):
        self.write(".gitignore", "node_modules/\n*.log\n")
        self.write("node_modules/left-pad/index.js", "pad")
        link = f"os.symlink({str(self.work / 'node_modules')!r}, 'node_modules')"
        pid = self.change(link, "write('gone', 'y')")
        self.assertEqual(paths(self.json("apply", pid)), ["gone"])
        self.assertEqual(self.read("node_modules/left-pad/index.js"), "pad")

    def test_commits_merged_from_the_user_are_not(self):
        self.commit()
        first = self.change("write('f', 'x')", commit())
        self.write("later", "the user's")
        self.commit()
        second = self.follow(first, shell("git merge -q --no-edit main"))
        self.assertEqual((paths(self.json("result", second)), self.pending(second)), (["f"], ["f"]))
        review = self.finish("", "--review", second)
        self.assertNotIn("+the user's", self.call_of(review["pid"])["prompt"])

    def test_untracking_a_file_is_not_deleting_it(self):
        before = files_in(self.work)
        pid = self.change(
            shell("git checkout -qb fix main; git rm -q --cached gone"),
            "write('.gitignore', '*.log\\ngone\\nuntracked\\n')",
            "write('.git', 'gitdir: elsewhere')",
        )
        self.assertEqual(paths(self.json("apply", pid)), [".gitignore"])
        self.assertEqual(files_in(self.work).keys(), before.keys())
        self.assertEqual(self.git("log", "--oneline", "main..fix"), "")

    def test_nested_repositories_are_named_as_left_out(self):
        self.git("init", "-q", "mine")
        self.git("update-index", "--add", "--cacheinfo", f"160000,{'1' * 40},vendor")
        (self.work / "vendor").mkdir()
        pid = self.change(
            shell(f"git clone -q {self.work} added; git add added; git init -q empty"),
            "write('vendor/fix', 'x'); write('f', 'x')",
        )
        for reply in (self.json("result", pid), self.json("apply", pid)):
            self.assertEqual(reply["left_out"], ["added", "empty", "vendor"])
            self.assertEqual(paths(reply), ["f"])


class WorktreeConflicts(WorktreeCase):
    def clash(self):
        pid = self.change(edit("a.txt", "3", "three"), "write('also', 'x')")
        self.write("a.txt", DIRTY.replace("3", "drei"))
        return pid

    def test_a_conflict_changes_nothing(self):
        pid, before = self.clash(), self.state()
        self.assertRegex(self.refusal("apply", pid), "a.txt would conflict.*markers.*follow.up")
        self.assertEqual(self.state(), before)

    def test_markers_show_both_sides(self):
        reply = json.loads(self.cli("apply", self.clash(), "--markers", code=None).out)
        self.assertEqual((reply["conflicts"], self.read("also")), (["a.txt"], "x"))
        self.assertRegex(self.read("a.txt"), r"\n2\n<{7}.*\ndrei\n={7}\nthree\n>{7}.*\n4\n")

    def test_resolved_markers_stay_resolved(self):
        self.cli("apply", pid := self.clash(), "--markers", code=None)
        self.write("a.txt", DIRTY.replace("3", "both"))
        self.assertEqual(self.json("apply", pid)["changes"], [])

    def test_a_binary_conflict_stays_pending(self):
        pid = self.change(r"write('gone', b'\0theirs'); write('f', 'x')")
        self.write("gone", "\0ours")
        reply = json.loads(self.cli("apply", pid, "--markers", code=None).out)
        self.assertEqual((reply["conflicts"], self.read("gone")), (["gone"], "\0ours"))
        self.assertEqual(self.pending(pid), ["gone"])

    def test_a_renamed_binary_conflict_stays_pending(self):
        self.write("old.bin", blob := "\0" + LINES * 50)
        self.commit()
        pid = self.change("os.rename('old.bin', 'new.bin'); open('new.bin', 'a').write('theirs')")
        self.write("old.bin", blob + "ours")
        self.assertTrue(self.json("apply", pid, "--markers", code=None)["conflicts"])
        self.assertEqual((self.pending(pid), self.read("old.bin")), (["new.bin"], blob + "ours"))

    def test_deleting_a_file_edited_since_is_a_conflict(self):
        pid = self.change("os.remove('gone')")
        self.write("gone", "needed after all")
        self.assertIn("gone would conflict", self.refusal("apply", pid))

    def after_dropping(self, line, name):
        """The agent throws the user's edits away unseen, and then works in the same place."""
        before = self.state()
        for drop in WorktreeWork.RESET, shell("git stash -qu"):
            self.assertIn(f"{name} would conflict", self.refusal("apply", self.change(drop, line)))
            self.assertEqual(self.state(), before)

    def test_rewriting_a_dropped_line_is_a_conflict(self):
        self.write("a.txt", LINES.replace("3", "mine"))
        self.after_dropping(edit("a.txt", "3", "theirs"), "a.txt")

    def test_replacing_a_dropped_file_is_a_conflict(self):
        self.after_dropping("write('untracked', 'theirs')", "untracked")

    def test_deleting_a_file_whose_edits_were_dropped_is_a_conflict(self):
        self.after_dropping("os.remove('a.txt')", "a.txt")

    def resolve(self, begin, end):
        pid = self.clash()
        self.commit()
        both = DIRTY.replace("3", "three drei")
        fix = f"write('a.txt', {both!r})", shell(f"git add -A && GIT_EDITOR=true git {end}")
        pid = self.follow(pid, commit(), shell(f"! git {begin}"), *fix)
        self.assertEqual(self.pending(pid), ["a.txt", "also"])
        self.json("apply", pid)
        self.assertEqual((self.read("a.txt"), self.read("also")), (both, "x"))

    def test_a_follow_up_resolves_by_merging(self):
        self.resolve("merge main", "commit -q")

    def test_a_follow_up_resolves_by_rebasing(self):
        self.resolve("rebase main", "rebase --continue")


class WorktreeUndo(WorktreeCase):
    def applied(self, *lines):
        self.json("apply", pid := self.change(*lines))
        return pid

    def test_undo_restores_every_kind_of_change(self):
        before = self.state()
        pid = self.applied(
            "os.remove('gone'); os.rename('old name', 'new name'); os.chmod('run.sh', 0o755)",
            "write('new/f', 'x'); os.symlink('a.txt', 'link')",
            edit("a.txt", "3", "three"),
        )
        self.assertEqual(self.json("undo", pid)["status"], "undone")
        self.assertEqual(self.state(), before)

    def test_later_edits_stay(self):
        pid = self.applied(edit("a.txt", "3", "three"))
        self.write("a.txt", self.read("a.txt") + "later\n")
        self.json("undo", pid)
        self.assertEqual(self.read("a.txt"), DIRTY + "later\n")

    def test_undone_work_can_be_applied_again(self):
        pid = self.applied(edit("a.txt", "3", "three"))
        self.write("a.txt", self.read("a.txt") + "later\n")
        self.json("undo", pid)
        self.json("apply", pid)
        self.assertEqual(self.read("a.txt"), DIRTY.replace("3", "three") + "later\n")

    def test_only_the_last_apply_is_undone(self):
        pid = self.follow(self.applied("write('f', 'one')"), "write('f', 'two')")
        self.json("apply", pid)
        self.json("apply", pid)  # which changes nothing, so does not count
        self.json("undo", pid)
        self.assertEqual(self.read("f"), "one")

    def test_a_forced_removal_is_undone(self):
        before, pid = self.state(), self.change(WorktreeWork.RESET)
        self.json("apply", pid, "--force")
        self.json("undo", pid)
        self.assertEqual(self.state(), before)

    def test_an_undo_of_stashed_work_can_be_repeated(self):
        pid = self.applied(edit("a.txt", "3", "three"))
        self.git("stash", "-q")
        self.assertEqual(self.json("undo", pid)["changes"], [])
        self.git("stash", "pop", "-q")
        self.json("undo", pid)
        self.assertEqual(self.read("a.txt"), DIRTY)

    def test_a_clash_needs_markers(self):
        pid = self.applied(edit("a.txt", "3", "three"), "write('f', 'x')")
        self.write("a.txt", DIRTY.replace("3", "drei"))
        before = self.state()
        self.assertIn("a.txt", self.refusal("undo", pid))
        self.assertEqual(self.state(), before)
        self.cli("undo", pid, "--markers", code=None)
        self.assertRegex(self.read("a.txt"), r"<{7}.*\ndrei\n={7}\n3\n>{7}")

    def test_nothing_to_undo(self):
        self.refusal("undo", self.change("write('f', 'x')"))


class WorktreeBranches(WorktreeCase):
    def branch(self, pid):
        """Return the subjects of the new branch's commits, and the files that they touch."""
        before = files_in(self.work), self.repository_state()[0]
        self.assertEqual(self.json("apply", pid, "--branch", "fix")["branch"], "fix")
        self.assertEqual((files_in(self.work), self.repository_state()[0]), before)
        shutil.rmtree(self.store)  # the branch must not lean on it
        self.git("rev-list", "--objects", "fix")
        touched = self.git("log", "--format=", "--name-only", "main..fix").split()
        return self.git("log", "--format=%s", "main..fix").splitlines(), sorted(touched)

    def test_a_clean_start_keeps_the_agents_commits(self):
        self.commit()
        lines = "write('f', 'x')", commit("one"), "write('g', 'x')", commit("two"), "write('h', '')"
        subjects, touched = self.branch(self.change(*lines))
        self.assertEqual((subjects[1:], touched), (["two", "one"], ["f", "g", "h"]))

    def test_no_commit_is_added_when_nothing_is_left(self):
        self.commit()
        self.assertEqual(self.branch(self.change("write('f', 'x')", commit())), (["mine"], ["f"]))

    def test_a_dirty_start_gives_one_commit_of_the_work_alone(self):
        pid = self.change(edit("a.txt", "1", "one"), commit(), "write('f', 'x')")
        subjects, touched = self.branch(pid)
        self.assertEqual((len(subjects), touched), (1, ["a.txt", "f"]))
        self.assertEqual(self.git("show", "fix:a.txt"), LINES.replace("1", "one"))

    def test_included_files_stay_out_of_the_history(self):
        self.write(".worktreeinclude", "secret.log\n")
        self.commit()
        pid = self.change(shell("git add -f secret.log"), commit(), "write('f', 'x')", commit())
        subjects, touched = self.branch(pid)
        self.assertEqual((len(subjects), touched), (1, ["f"]))

    def test_a_file_that_the_agent_untracked_stays_off_the_branch(self):
        self.commit()
        untrack = "write('.gitignore', '*.log\\ngone\\n')", shell("git rm -q --cached gone")
        self.branch(self.change(*untrack, commit(), "write('gone', 'private'); write('f', 'x')"))
        self.assertEqual(self.git("ls-tree", "--name-only", "fix", "f", "gone"), "f\n")

    def test_work_outlives_a_branch_that_was_only_tried_out(self):
        self.commit()
        self.json("apply", pid := self.change("write('f', 'x')", commit()), "--branch", "fix")
        self.git("checkout", "-q", "fix")
        self.json("discard", pid)
        self.git("checkout", "-q", "main")
        self.git("branch", "-qD", "fix")
        self.assertEqual(paths(self.json("apply", pid)), ["f"])

    def test_a_follow_ups_work_outlives_a_branch_that_was_only_tried_out(self):
        self.commit()
        self.json("apply", pid := self.change("write('f', 'x')", commit()), "--branch", "fix")
        self.json("discard", pid)
        self.git("checkout", "-q", "fix")
        self.json("discard", self.follow(pid, "write('g', 'y')"))
        self.git("checkout", "-q", "main")
        self.git("branch", "-qD", "fix")
        self.assertEqual(paths(self.json("apply", pid)), ["f", "g"])

    def test_the_commits_of_a_base_are_not_work_after_a_merge(self):
        self.commit()
        for branch, start in ("feat", "main"), ("main", "feat~"):
            self.git("checkout", "-qB", branch, start)
            self.write(f"from-{branch}", branch)
            self.commit()
        lines = "write('f', 'x')", commit(), shell("git merge -q --no-edit main")
        self.assertEqual(self.pending(self.change(*lines, words=("--base", "feat"))), ["f"])

    def test_work_that_needs_uncommitted_work_is_refused(self):
        for line in edit("a.txt", "dirty", "clean"), edit("untracked", "u", "v"):
            self.assertIn("commit", self.refusal("apply", self.change(line), "--branch", "fix"))
        self.assertEqual(self.git("branch", "--list", "fix"), "")

    def test_the_name_must_be_new(self):
        self.git("branch", "taken")
        pid, before = self.change("write('f', 'x')"), self.state()
        for name, code in ("main", 1), ("taken", 1), ("a..b", 2):
            self.assertIn(name, self.refusal("apply", pid, "--branch", name, code=code))
        self.assertEqual(self.state(), before)

    def test_base_starts_clean_at_that_commit(self):
        self.commit()
        self.write("later", "x")
        pid = self.change("pass", words=("--base", "HEAD~"))
        copy = self.checkout(pid)
        self.assertEqual(self.git("rev-parse", "HEAD", cwd=copy), self.git("rev-parse", "HEAD~"))
        self.assertEqual(self.git("status", "--porcelain", cwd=copy), "")

    def test_work_on_a_base_is_applied_alone(self):
        self.commit()
        pid = self.change(edit("a.txt", "1", "one"), words=("--base", "HEAD~"))
        self.assertEqual(paths(self.json("apply", pid)), ["a.txt"])
        self.assertEqual(self.read("a.txt"), DIRTY.replace("1", "one"))

    def test_a_bad_base_starts_nothing(self):
        for base in ("nowhere", "", "HEAD:a.txt"):
            self.assertNotEqual(self.cli("run", "x", f"--base={base}", code=None).returncode, 0)
        self.assertEqual(self.git("worktree", "list").count("\n"), 1)


class WorktreeDiscard(WorktreeCase):
    def discarded(self):
        self.json("discard", pid := self.change("write('f', 'kiwi')"))
        return pid

    def exists(self, *pids):
        return [self.json("result", pid)["worktree"]["exists"] for pid in pids]

    def test_the_checkouts_are_freed(self):
        pids = self.change("write('f', 'x')"), self.change("pass")
        copies = [self.checkout(pid) for pid in pids]
        self.assertEqual(self.exists(*pids), [True, True])
        self.assertEqual(self.json("discard", *pids)["pids"], list(pids))
        self.assertEqual(self.exists(*pids) + [copy.exists() for copy in copies], [False] * 4)
        self.assertEqual(self.git("worktree", "list").count("\n"), 1)

    def test_the_work_can_still_be_applied(self):
        pid = self.discarded()
        self.git("gc", "-q", "--prune=now")
        self.assertIn("+kiwi", self.cli("diff", pid).out)
        self.json("apply", pid)
        self.assertEqual(self.read("f"), "kiwi")

    def test_the_agents_commits_are_saved(self):
        self.commit()
        self.json("discard", pid := self.change("write('f', 'x')", commit()))
        self.git("gc", "-q", "--prune=now")
        self.json("apply", pid, "--branch", "fix")
        self.assertEqual(self.git("log", "--format=%s", "main..fix"), "mine\n")

    def test_a_follow_up_gets_the_work_back(self):
        pid = self.follow(self.discarded(), "write('g', open('f').read())")
        self.assertFalse((self.work / "g").exists())
        self.assertEqual(paths(self.json("apply", pid)), ["f", "g"])

    def test_a_follow_up_is_on_the_agents_branch_again(self):
        first = self.change(shell("git switch -qc topic"), "write('f', 'x')", commit())
        self.json("discard", first)
        copy = self.checkout(self.follow(first, "pass"))
        self.assertEqual(self.git("branch", "--show-current", cwd=copy), "topic\n")

    def test_no_branch_of_ours_stays_in_a_repository_without_commits(self):
        self.git("init", "-q", fresh := self.home / "fresh")
        pid = self.change("write('f', 'x')", commit(), words=("--worktree", "--cwd", fresh))
        self.json("discard", pid)
        self.assertEqual((self.git("for-each-ref", cwd=fresh), self.pending(pid)), ("", ["f"]))

    def test_a_review_gets_the_work_back(self):
        call = self.call_of(self.finish("", "--review", self.discarded())["pid"])
        self.assertIn("+kiwi", call["prompt"])
        self.assertEqual(Path(call["cwd"], "f").read_text(), "kiwi")

    def test_discarding_a_review_saves_what_it_reviewed(self):
        pid = self.change("write('f', 'x')")
        self.json("discard", self.finish("", "--review", pid)["pid"])
        self.assertEqual(self.pending(pid), ["f"])

    def test_cleanup_keeps_a_run_that_has_a_checkout(self):
        pid = self.change("write('f', 'x')")
        self.assertIn("worktree", self.json("cleanup", pid)["kept"][0]["reason"])
        self.assertEqual(self.pending(pid), ["f"])

    def test_saved_work_goes_with_the_chains_last_run(self):
        first = self.change("write('f', 'x')")
        self.json("discard", second := self.follow(first, "pass"))
        self.assertEqual(self.json("cleanup", first)["removed"], 1)
        self.assertEqual(self.pending(second), ["f"])
        self.assertEqual(self.json("cleanup", second)["removed"], 1)
        self.assertEqual(list(self.store.glob("worktrees/[sw]-*")), [])

    def test_files_that_cannot_be_saved_need_force(self):
        for name, line in ("inner", shell("git init -q inner")), ("git~1", "pass"):
            pid = self.change(line, f"write('{name}/x', 'x')")
            self.assertRegex(self.refusal("discard", pid), f"{name}.*force")
            self.assertTrue((self.checkout(pid) / name / "x").exists())
            self.json("discard", pid, "--force")
            self.assertEqual(self.exists(pid), [False])

    def in_mid_rebase(self):
        """Its files are the user's for now, so it looks as if nothing were left to apply."""
        self.commit()
        pid = self.change(edit("a.txt", "3", "three"), commit(), "write('f', 'x')", commit())
        self.write("a.txt", DIRTY.replace("3", "drei"))
        self.commit()
        return self.follow(pid, shell("! git rebase main && git checkout --ours a.txt"))

    def test_an_unfinished_rebase_needs_force(self):
        self.assertRegex(self.refusal("discard", pid := self.in_mid_rebase()), "rebase.*force")
        self.assertEqual(self.exists(pid), [True])
        self.json("discard", pid, "--force")
        self.assertEqual(self.exists(pid), [False])

    def test_landed_leaves_an_unfinished_rebase(self):
        pid = self.in_mid_rebase()
        self.assertEqual((self.json("discard", "--landed")["pids"], self.exists(pid)), ([], [True]))

    def test_a_nested_run_holds_the_worktree(self):
        pid = self.change(f"nest({script('gate()')!r})")
        self.assertIn("is using", self.refusal("discard", pid, "--force"))

    def test_leftover_processes_are_stopped(self):
        for count, command in enumerate(("discard", "kill"), 1):
            pid = self.change("child(start_new_session=True, stdout=-3, stderr=-3)")
            server = self.children(count)[-1]
            self.assertTrue(alive(server))
            self.json(command, pid)
            self.assert_gone([server])

    def test_landed_picks_idle_worktrees_with_nothing_left(self):
        applied, waiting = self.change("write('f', 'x')"), self.change("write('g', 'x')")
        empty, busy = self.change("pass"), self.start(script("gate()"), "--worktree")
        self.json("apply", applied)
        self.assertEqual(set(self.json("discard", "--landed")["pids"]), {applied, empty})
        self.assertEqual(self.exists(applied, empty, waiting, busy), [False, False, True, True])

    def test_landed_leaves_other_repositories_alone(self):
        pid = self.change("pass")
        self.git("init", "-q", other := self.home / "other")
        self.assertEqual(self.json("discard", "--landed", cwd=other)["pids"], [])
        self.assertEqual(self.exists(pid), [True])


class WorktreeDiffs(WorktreeCase):
    LOCK = "write('a.lock', ''.join(f'package {n}\\n' for n in range(60_000)))"

    def test_changes_count_lines(self):
        pid = self.change(edit("a.txt", "3", "a\nb"), r"write('blob', b'\0')")
        changes = [
            {"path": "a.txt", "status": "modified", "added": 2, "removed": 1},
            {"path": "blob", "status": "added", "binary": True},
        ]
        self.assertEqual(self.json("result", pid)["changes"], changes)
        reply = self.json("diff", pid, "--stat", "--json")
        self.assertEqual((reply["changes"], reply.get("diff")), (changes, None))
        self.assertRegex(self.cli("diff", pid, "--stat").out, r"\A[^@]*a\.txt[^@]*\Z")

    def test_paths_narrow_a_diff(self):
        pid = self.change("for f in ('f', 'g', 'sub/h'): write(f, f + ' text')")
        self.assertEqual(self.pending(pid, "f", "sub"), ["f", "sub/h"])
        self.assertNotIn("g text", self.cli("diff", pid, "f").out)

    def test_a_cut_diff_names_the_rest(self):
        pid = self.change("for n in range(900): write(f'dir/file-{n}', f'{n}\\n' * 50)")
        client = self.server()
        reply = client.tool("worktree", pid=pid, action="diff")
        self.assertIn("file-899", Path(reply["truncated"]["diff"]).read_text())
        self.assertIn("changes", client.tool("get_result", pid=pid)["truncated"])

    def test_a_lock_file_cannot_hide_a_change_in_a_reply(self):
        pid = self.change(self.LOCK, "write('z.py', 'kiwi')")
        self.assertIn("+kiwi", self.server().tool("worktree", pid=pid, action="diff")["diff"])

    def test_a_lock_file_cannot_hide_a_change_in_a_review(self):
        for words in (["--worktree"], []):
            pid = self.change(self.LOCK, "write('z.py', 'kiwi')", words=words)
            review = self.finish("", "--review", pid)
            self.assertTrue("+kiwi" in self.call_of(review["pid"])["prompt"], words)

    def test_a_review_is_not_sent_older_untracked_files(self):
        self.write("creds.txt", "hunter2")
        os.utime(self.work / "creds.txt", (1e9, 1e9))
        pid = self.follow(self.change("write('f', 'kiwi')", words=()), "pass")
        prompt = self.call_of(self.finish("", "--review", pid)["pid"])["prompt"]
        self.assertEqual(("+kiwi" in prompt, "hunter2" in prompt), (True, False))


class WorktreeRepositories(WorktreeCase):
    def test_the_repository_gains_no_ref_or_object(self):
        def holdings():
            return self.git("for-each-ref"), sorted((self.work / ".git" / "objects").rglob("*"))

        before, pid = holdings(), self.change("write('f', 'x')", edit("a.txt", "1", "one"))
        self.finish("", "--review", self.change("write('g', 'y')", words=()))
        for command in ("diff", "apply", "undo", "discard"):
            self.cli(command, pid)
            self.assertEqual(holdings(), before, command)

    def test_work_outlives_a_rewritten_history(self):
        self.json("discard", pid := self.change(edit("a.txt", "1", "one"), edit("gone", "x", "y")))
        self.git("rm", "-qf", "staged", "old name")
        self.git("commit", "-qa", "--amend", "-m", "rewritten")
        self.git("reflog", "expire", "--expire=now", "--all")
        self.git("gc", "-q", "--prune=now")
        self.json("apply", pid)
        self.assertEqual((self.read("a.txt"), self.read("gone")), (DIRTY.replace("1", "one"), "y"))

    def test_a_fresh_clone_does_not_pass_for_the_old_repository(self):
        pid, upstream = self.change("write('f', 'x')"), self.home / "upstream"
        self.commit()
        self.git("clone", "-q", self.work.rename(upstream), self.work, cwd=self.home)
        self.change("pass")  # git gives this worktree the name that the first one had
        before = self.state()
        self.assertIn("copy the work from", self.refusal("apply", pid))
        self.assertEqual(self.state(), before)

    def test_included_files_are_copied_in(self):
        self.write(".worktreeinclude", "*.log\n!other.log\n")
        for name in ("other.log", "deep.log/er/file"):
            self.write(name, "x")
        copied = files_in(self.checkout(self.change("pass")))
        self.assertEqual({n for n in copied if ".log" in n}, {"secret.log", "deep.log/er/file"})

    def test_included_files_are_never_applied(self):
        self.write(".worktreeinclude", "secret.log\n")
        lines = "write('secret.log', 'theirs'); write('f', 'x')", shell("git add -f secret.log")
        pid = self.change(*lines, commit())
        self.assertEqual(self.pending(pid), ["f"])
        self.json("apply", pid, "--force")
        self.assertEqual(self.read("secret.log"), "mine")

    def test_ignored_hooks_run_for_the_agent(self):
        self.write(".hooks/_/.gitignore", "*\n")
        self.write(".hooks/_/pre-commit", '#!/bin/sh\npwd -P >>"$HOME/hooked"\n')
        (self.work / ".hooks/_/pre-commit").chmod(0o755)
        self.git("config", "core.hooksPath", ".hooks/_")
        pid = self.change("write('f', 'x')", commit())
        self.assertEqual((self.home / "hooked").read_text(), f"{self.checkout(pid)}\n")
        self.assertEqual(self.pending(pid), ["f"])

    def test_empty_submodules_are_named(self):
        self.git("clone", "-q", ".", "vendor")
        self.git("submodule", "-q", "add", "./", "vendor")
        self.commit()
        result = self.json("result", self.change("pass"))
        self.assertEqual(result["worktree"]["empty_submodules"], ["vendor"])
        self.assertEqual(result["changes"], [])

    def test_a_committed_submodule_bump_is_named_as_left_out(self):
        self.git("clone", "-q", ".", "vendor")
        self.git("submodule", "-q", "add", "./", "vendor")
        self.commit()
        bump = f"git update-index --cacheinfo 160000,{'1' * 40},vendor && git commit -qm bump"
        self.assertEqual(self.json("result", self.change(shell(bump)))["left_out"], ["vendor"])

    def test_our_own_git_commands_run_no_hook(self):
        for name in ("post-checkout", "post-index-change", "reference-transaction", "pre-commit"):
            self.write(f".git/hooks/{name}", '#!/bin/sh\necho "$0" >>"$HOME/hooked"\n')
            (self.work / ".git" / "hooks" / name).chmod(0o755)
        pid = self.change("write('f', 'x')")
        for words in ("apply --branch fix", "apply", "undo", "discard"):
            self.json(*words.split(), pid)
        self.assertFalse((self.home / "hooked").exists())

    def test_a_hooks_git_variables_do_not_reach_the_agent(self):
        env = {"GIT_DIR": str(self.work / ".git"), "GIT_INDEX_FILE": str(self.work / ".git/index")}
        call = self.call_of(self.finish("hi", "--worktree", env=env)["pid"])
        self.assertFalse(call["env"].keys() & env)

    def test_a_sparse_checkout_takes_files_outside_its_cone(self):
        self.git("sparse-checkout", "set", "--cone", "other")
        self.assertEqual(paths(self.json("apply", self.change("write('out/f', 'x')"))), ["out/f"])
        self.assertEqual(self.read("out/f"), "x")

    def test_a_sparse_checkout_keeps_its_untracked_files(self):
        self.git("sparse-checkout", "set", "--cone", "other")
        self.write("notes/todo.md", "mine")
        before = self.state()
        self.assertEqual(self.json("apply", self.change("pass"))["changes"], [])
        self.assertEqual(self.state(), before)

    def test_a_merge_in_progress(self):
        self.commit()
        for branch, start in ("left", "main"), ("right", "main"):
            self.git("checkout", "-qb", branch, start)
            self.git("mv", "old name", branch)
            self.commit()
        self.assertRaises(subprocess.CalledProcessError, self.git, "merge", "-q", "left")
        before = self.repository_state()
        self.assertEqual(paths(self.json("apply", self.change("write('f', 'x')"))), ["f"])
        self.assertEqual(self.repository_state(), before)

    @posix
    def test_someone_elses_repository_is_refused_with_the_remedy(self):
        if ai_cli.is_root():
            os.chown(self.work, 12345, 12345)
        options = {"cwd": self.work, "env": self.env, "capture_output": True}
        if subprocess.run(["git", "status"], **options).returncode == 0:
            self.skipTest("needs root, and a git that checks owners")
        self.assertIn("safe.directory", self.refusal("run", "x", "--worktree"))

    def test_a_repository_without_commits(self):
        self.git("init", "-q", fresh := self.home / "fresh")
        (fresh / "a").write_text("a")
        pid = self.change("write('b', open('a').read())", words=("--worktree", "--cwd", fresh))
        self.json("apply", pid)
        self.assertEqual((fresh / "b").read_text(), "a")

    def test_folders_that_git_does_not_track_are_refused(self):
        (self.work / "out.log").mkdir()
        for folder, words in (self.home, "not in a git repository"), ("out.log", "ignores"):
            self.assertIn(words, self.refusal("run", "x", "--worktree", "--cwd", folder))


class WorktreeChains(WorktreeCase):
    def test_a_prompt_that_names_the_checkout_gets_a_note(self):
        prompt = f"Fix {self.work}/a.txt"
        result = self.finish(prompt, "--worktree")
        told = self.call_of(result["pid"])["prompt"]
        self.assertTrue(told.startswith(prompt), told)
        self.assertIn(result["worktree"]["path"], told)

    def test_other_prompts_get_no_note(self):
        self.assertEqual(self.call_of(self.start("Fix it", "--worktree"))["prompt"], "Fix it")

    def test_a_follow_up_never_leaves_its_worktree(self):
        first, before = self.change("pass"), self.state()
        filled = {"worktree": False, "workFolder": str(self.work), "wait": True}
        self.server().tool("run", prompt=script("write('f', 'x')"), follow_up=first, **filled)
        self.assertEqual((self.state(), self.pending(first)), (before, ["f"]))

    def test_a_follow_up_in_another_repository_is_refused(self):
        self.git("init", "-q", other := self.home / "other")
        self.refusal("run", "x", "--follow-up", self.change("pass"), "--cwd", other)

    def test_a_session_stays_in_its_worktree_unless_asked(self):
        first = self.finish("x", "--worktree")
        second = self.finish("x", "--session-id", first["session_id"])
        self.assertEqual(second["worktree"], first["worktree"])
        third = self.finish("x", "--session-id", first["session_id"], "--worktree")
        self.assertNotEqual(third["worktree"], first["worktree"])

    def test_a_writer_holds_the_worktree(self):
        first = self.change("write('f', 'x')")
        writer = self.start(script("gate()"), "--follow-up", first)
        for command in ("apply", "discard"):
            self.assertIn(f"Run {writer} is", self.refusal(command, first))
        self.assertEqual(self.finish("", "--review", first)["status"], "completed")
        self.assertTrue(self.json("run", "x", "--follow-up", first)["queued"])


class WorktreeInterfaces(WorktreeCase):
    WORK = script("write('f', 'x'); write('g', 'y')")

    def test_mcp(self):
        client, before = self.server(), files_in(self.work)
        start = {"prompt": self.WORK, "workFolder": str(self.work), "base": "main", "wait": True}
        pid = client.tool("run", **start)["pid"]

        def act(action, **arguments):
            return client.tool("worktree", action=action, pid=pid, **arguments)

        reply = act("diff", paths=["g"], stat=True)
        self.assertEqual((paths(reply), reply.get("diff")), (["g"], None))
        self.assertEqual(paths(act("apply")), ["f", "g"])
        self.assertEqual((act("undo")["status"], files_in(self.work)), ("undone", before))
        self.assertEqual(act("apply", branch="fix")["branch"], "fix")
        self.assertEqual(client.tool("worktree", action="discard", pids=[pid])["pids"], [pid])

    def test_an_option_of_another_action_is_refused(self):
        client, pid, before = self.server(), self.change("write('f', 'x')"), self.state()
        for action, option, value in ("apply", "paths", ["g"]), ("discard", "branch", "fix"):
            refusal = client.refusal("worktree", action=action, pid=pid, **{option: value})
            self.assertIn(option, refusal)
        self.assertEqual(self.state(), before)

    def test_a_run_without_a_worktree_is_refused(self):
        pid = self.change("pass", words=())
        for command in ("diff", "apply", "undo", "discard"):
            self.assertIn("worktree", self.refusal(command, pid))

    def test_the_library(self):
        program = (
            f"import json, sys; sys.path.insert(0, {str(ROOT)!r}); import ai_cli as a\n"
            f"pid = a.run({self.WORK!r}, base='main', wait=True)['pid']\n"
            "print(json.dumps([a.diff(pid, paths=['g'], stat=True), a.apply(pid, markers=True),"
            " a.undo(pid), a.apply(pid, branch='fix'), a.discard([pid], force=True)]))"
        )
        argv = [sys.executable, "-Bc", program]
        diff, *rest = json.loads(subprocess.check_output(argv, env=self.env, cwd=self.work))
        self.assertEqual(paths(diff), ["g"])
        self.assertEqual([r["status"] for r in rest], ["applied", "undone", "applied", "discarded"])


class WorktreeMigration(WorktreeCase):
    """Worktrees that the released script made."""

    def setUp(self):
        super().setUp()
        if [int(n) for n in re.findall(r"\d+", self.git("version"))[:2]] < [2, 38]:
            self.skipTest("the released script needs git 2.38")
        with self.released():
            first = self.change(edit("a.txt", "1", "one"), "write('f', 'first')")
            self.json("apply", first)
            more = "write('f', 'second'); write('gone', 'y'); write('new', 'z')"
            self.pid = self.follow(first, edit("a.txt", "5", "five"), more)
        self.assertIn("refs/ai-cli/", self.git("for-each-ref"))
        texts = {"a.txt": DIRTY.replace("1", "one").replace("5", "five")}
        texts |= {"f": "second", "gone": "y", "new": "z"}
        self.after = files_in(self.work) | {name: ("file", text) for name, text in texts.items()}

    def assert_lands(self):
        self.json("apply", self.pid)
        self.assertEqual(files_in(self.work), self.after)
        self.json("discard", self.pid)
        self.assertNotIn("refs/ai-cli/", self.git("for-each-ref"))
        self.assertEqual(self.git("worktree", "list").count("\n"), 1)

    def test_only_the_unapplied_half_is_left(self):
        lines = re.findall(r"(?m)^\+(\w+)", self.cli("diff", self.pid).out)
        self.assertEqual(sorted(lines), ["five", "second", "y", "z"])
        self.assert_lands()

    def test_the_work_outlives_its_ref(self):
        self.json("discard", self.pid)
        self.assertNotIn("refs/ai-cli/", self.git("for-each-ref"))
        self.git("gc", "-q", "--prune=now")
        self.json("apply", self.pid)
        self.assertEqual(files_in(self.work), self.after)

    def test_a_follow_up_goes_on_there(self):
        self.pid = self.follow(self.pid, "write('new', open('new').read() + '!')")
        self.after["new"] = "file", "z!"
        self.assert_lands()

    def test_an_apply_that_was_cut_short(self):
        with self.released():
            self.assertEqual(self.interrupt("n == 4 and os._exit(9)", "apply", self.pid), 9)
        self.assertEqual(
            [(self.work / name).exists() for name in (".ai-cli-apply", "f")], [True, False]
        )
        self.cli("diff", self.pid)
        self.assert_lands()


class WorktreeProperties(GitCase):
    """Random work on both sides, against plain git. Each line that anyone writes is unique.

    AI_CLI_TEST_ROUNDS / 100 is the number of seeds, and STRESS_SEED the first one.
    """

    def line(self, author):
        return f"{author}-{self.rng.getrandbits(48):012x}"

    def text(self, author):
        return "".join(self.line(author) + "\n" for _ in range(12))

    def lines(self, folder):
        return {line for _, text in files_in(folder).values() for line in text.split()}

    def attempt(self, folder, command):
        options = {"cwd": folder, "env": self.env, "capture_output": True}
        return subprocess.run(command, shell=True, **options).returncode == 0

    def scribble(self, folder, author, kinds="insert insert rewrite add delete rename mode link"):
        """Make one random change, and return the lines that it removed."""
        before, files = self.lines(folder), files_in(folder)
        regular = sorted(name for name in files if files[name][0] != "link")
        kind = self.rng.choice(kinds.split()) if regular else "add"
        new = folder / self.rng.choice(["", "dir"]) / self.line("name")
        path = new if kind == "add" else folder / self.rng.choice(regular)
        new.parent.mkdir(exist_ok=True)
        self.story.append(f"{author}: {kind} {path.relative_to(folder)}")
        if kind in ("insert", "rewrite"):
            lines = path.read_text().splitlines()
            at = self.rng.randrange(len(lines))
            lines[at : at + (kind == "rewrite")] = [self.line(author)]
            path.write_text("\n".join(lines) + "\n")
        elif kind == "add":
            path.write_text(self.text(author))
        elif kind == "rename":
            path.rename(new)
        elif kind == "mode":
            path.chmod(path.stat().st_mode ^ 0o111)
        else:
            path.unlink()
            if kind == "link":
                path.symlink_to(self.line(author))
        return before - self.lines(folder)

    def work_on_both_sides(self, copy):
        """Return the lines that the agent removed on purpose, and the git commands that it ran."""
        save = "git add -A; git commit -qm work"
        commands = {
            "commit": save,
            "pop": "git stash -u | grep Saved && git stash pop",
            "merge": f"{save}; git merge --no-edit main || git merge --abort",
            "rebase": f"{save}; git rebase main || git rebase --abort",
            "stash": "git stash",
            "reset": "git reset --hard",
            "clean": "git clean -fd",
        }
        removed, ran = set(), set()
        for _ in range(self.rng.randint(3, 10)):
            (step,) = self.rng.choices(["agent", "user", "git"], [4, 2, 2])
            if step == "agent":
                removed |= self.scribble(copy, "agent")
            elif step == "user":
                self.scribble(self.work, "user")
            else:
                ran.add(name := self.rng.choice(list(commands)))
                self.story.append(f"agent: git {name}")
                if name in ("merge", "rebase"):
                    self.commit()
                self.attempt(copy, commands[name])
                if name == "clean":  # which ends an unstaged rename as a deletion
                    tracked = self.git("grep", "-h", ".", "HEAD", cwd=copy).split()
                    removed |= set(tracked) - self.lines(copy)
        return removed, ran

    def plain_merge(self, first, start, copy):
        """The files after git's own merge of the two sides, or None if it finds a conflict."""
        oracle = self.work.with_name(f"{self.work.name}-oracle")
        self.git("clone", "-qs", ".", oracle)

        def record(folder, *parents):
            self.git("--work-tree", folder, "add", "-A", cwd=oracle)
            tree = self.git("write-tree", cwd=oracle).strip()
            options = [word for parent in parents for word in ("-p", parent)]
            return self.git("commit-tree", "-m", "side", *options, tree, cwd=oracle).strip()

        base = record(start, first)
        ours, theirs = (
            record(side, base, self.git("rev-parse", "HEAD", cwd=side).strip())
            for side in (self.work, copy)
        )
        merge = f"git -c merge.directoryRenames=false merge --no-edit {theirs}"
        self.assertTrue(self.attempt(oracle, f"git checkout -qf {ours} && git clean -qfd"))
        return files_in(oracle) if self.attempt(oracle, merge) else None

    def play(self, seed):
        self.rng, self.work = random.Random(seed), self.home / f"work-{seed}"
        self.work.mkdir()
        self.repository({name: self.text("first") for name in ("a", "b", "c", "dir/d", "dir/e")})
        first = self.git("rev-parse", "HEAD").strip()
        for _ in range(self.rng.randrange(4)):
            self.scribble(self.work, "user")
            if self.rng.random() < 0.3:
                self.git("add", "-A")
        start = shutil.copytree(self.work, self.home / f"start-{seed}", symlinks=True)
        self.story.append("run")
        pid = self.start(script(f"gate('go-{seed}')"), "--worktree")
        copy = Path(self.call_of(pid)["cwd"])
        self.assertEqual(files_in(copy), files_in(self.work))
        removed, ran = self.work_on_both_sides(copy)
        self.open_gate(f"go-{seed}")
        self.wait(pid)

        agents = {line for line in self.lines(copy) if line.startswith("agent")}
        merged = self.plain_merge(first, start, copy)
        # Git would take dropped work for a removal, so it judges only where none can be.
        judged = not ran & {"stash", "reset", "clean"}
        steps = self.rng.choices(["apply", "undo", "checkout", "discard", "edit"], k=5)
        undone = None  # what an undo must restore, while nothing else has touched the files
        for step in [*["apply"] * self.rng.randrange(2), *steps, "apply"]:
            self.story.append(step)
            before, had = files_in(self.work), self.lines(self.work)
            if step in ("checkout", "edit"):
                if step == "edit":
                    self.scribble(self.work, "user", "insert add")
                else:
                    self.attempt(self.work, "git checkout .")
                judged, undone = False, None
                continue
            done = self.cli(step, pid, code=None)
            after, have = files_in(self.work), self.lines(self.work)
            if done.returncode or step == "discard":
                self.assertEqual(after, before)
            if step == "undo":
                self.assertEqual(after, undone or after)
                self.assertEqual({line for line in had - have if line[:5] != "agent"}, set())
                undone = None
            if step == "apply":
                self.assertEqual(had - have - removed, set())
                self.assertRegex(done.err, "^$|would conflict")
                undone = before if after != before else undone
                if judged and merged and '"kept"' not in done.out:
                    self.assertEqual((after, done.err), (merged, ""))
                elif judged and not ran & {"merge", "rebase"} and '"kept"' not in done.out:
                    self.assertIn("would conflict", done.err)
            if missing := agents - have:
                self.assertFalse(step == "apply" and not done.returncode, f"not applied: {missing}")
                offered = re.findall(r"(?m)^\+(\S+)", self.cli("diff", pid).out)
                self.assertEqual(missing - set(offered), set())

    def test_no_line_becomes_unreachable(self):
        first = int(os.environ.get("STRESS_SEED", 1))
        for seed in range(first, first + int(os.environ.get("AI_CLI_TEST_ROUNDS", 500)) // 100):
            with self.subTest(STRESS_SEED=seed):
                self.story = []
                try:
                    self.play(seed)
                except AssertionError as error:
                    raise AssertionError("\n".join([str(error), *self.story])) from error


# === 8. Steps ====================================================================================
# A retry's prompt has no script, so here an agent without one takes the next line of a play.

PLAYER = """
turns = os.path.join(home, "turns")
turn = {**call, "agent": name, "resumed": old, "session": session, "run": os.environ["AI_CLI_RUN"]}
write(draft := os.path.join(home, f"turn-{os.getpid()}"), json.dumps(turn))
os.rename(draft, os.path.join(turns, str(time.time_ns())))
if not script and (lines := sorted(os.listdir(play := os.path.join(home, "play")))):
    with open(os.path.join(play, lines[0])) as file:
        script = [file.read()]
    os.remove(file.name)
"""
HANG = "note('children', os.getpid()); child(); child(start_new_session=True); gate('never')"
COUNT = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}


def step_kinds(result):
    return [step["kind"] for step in result["steps"]]


class StepsCase(GitCase):
    def setUp(self):
        super().setUp()
        for name in ("turns", "play", "commands"):
            (self.home / name).mkdir()
        (self.home / "agent.py").write_text(STAND_IN.replace("\nknown = ", f"{PLAYER}known = "))
        self.repository({"a.txt": LINES, "sub/keep": "k"})

    def play(self, *lines):
        """What the next agents do, one line each. After that they say OK."""
        for number, line in enumerate(lines):
            (self.home / "play" / f"{number:02}").write_text(line)

    def command(self, code):
        """A shell command that runs Python, with the stand-in's note, gate, write and child."""
        tools = STAND_IN[STAND_IN.index("def note") : STAND_IN.index("def nest")]
        path = self.home / "commands" / f"{len(os.listdir(self.home / 'commands'))}.py"
        path.write_text(
            f"import os, subprocess, sys, time\nhome = os.environ['HOME']\n{tools}{code}"
        )
        return f'"{sys.executable}" -IS "{path}"'

    def needs(self, name):
        """A check that passes once a file exists."""
        return self.command(
            f"print('no ' + {name!r}); sys.exit(3 * (not os.path.exists({name!r})))"
        )

    def schema(self, schema=COUNT):
        (self.home / "schema.json").write_text(json.dumps(schema))
        return "--output-schema", self.home / "schema.json"

    def turns(self, pid=None):
        """How each agent was started, in order: all of them, or those of one run."""
        found = [json.loads(path.read_text()) for path in sorted(self.home.glob("turns/*"))]
        marker = pid and json.loads((self.folder(pid) / "run.json").read_bytes())["marker"]
        return [turn for turn in found if marker in (None, turn["run"])]

    def busy(self, then="pass", *words):
        """Start a run whose agent has its session, and waits at the gate."""
        pid = self.start(script(f"gate(); {then}"), *words)
        eventually(lambda: self.json("result", pid).get("session_id"))
        return pid


class Verify(StepsCase):
    def test_a_failure_goes_back_to_the_same_session_on_every_agent(self):
        for agent, model in MODELS.items():
            with self.subTest(agent):
                self.play("say('All tests pass')", f"write({agent!r}, ''); say('Fixed')")
                result = self.finish("task", "-m", model, "--verify", self.needs(agent))
                self.assert_answer(result, "Fixed")
                first, second = self.turns(result["pid"])
                self.assertEqual({second["resumed"], result["session_id"]}, {first["session"]})
                self.assertRegex(second["prompt"], f"(?s)exit code 3.*no {agent}")
                self.assertEqual(
                    (result["verify"]["passed"], result["verify"]["exit_code"]), (True, 0)
                )

    def test_the_run_fails_when_its_attempts_are_used_up(self):
        for words, attempts in (((), 3), (("--attempts", 1), 1)):
            result = self.finish("task", "--verify", self.needs("x"), *words)
            self.assert_failure(result, "verify", "no x")
            self.assertEqual(step_kinds(result), ["agent", "verify"] * attempts)
            self.assertEqual(
                (result["verify"]["passed"], result["verify"]["exit_code"]), (False, 3)
            )

    def test_a_check_that_cannot_run_is_not_retried(self):
        for code in (126, 127):
            self.assert_failure(result := self.finish("task", "--verify", f"exit {code}"), "verify")
            self.assertEqual(
                (len(self.turns(result["pid"])), result["verify"]["exit_code"]), (1, code)
            )

    def test_a_failed_agent_is_not_checked(self):
        result = self.finish(script("fail('broken')"), "--verify", self.command("note('checked')"))
        self.assert_failure(result, "agent", "broken")
        self.assertFalse("verify" in result or (self.home / "checked").exists())

    def test_the_agent_gets_the_last_4000_bytes_of_both_streams(self):
        check = self.command(
            "print('~' * 3_000_000, end='', flush=True); os.write(2, b'END'); sys.exit(1)"
        )
        result = self.finish("task", "--verify", check, "--attempts", 2)
        self.assertIn("\n" + "~" * 3997 + "END\n", self.turns()[1]["prompt"])
        self.assertEqual(result["verify"]["output"], "~" * 3997 + "END")

    def test_commands_run_in_their_folders_with_no_input(self):
        where = self.command(
            "note('seen', [os.getcwd(), os.environ['AI_CLI_SOURCE'], sys.stdin.read()])"
        )
        pid = self.finish(
            "task", "--worktree", "--cwd", "sub", "--setup", where, "--verify", where
        )["pid"]
        folders = self.checkout(pid), self.checkout(pid) / "sub"
        self.assertEqual(self.notes("seen"), [str([str(f), str(self.work), ""]) for f in folders])

    def test_an_agent_without_sessions_is_told_its_whole_task_again(self):
        command = [sys.executable, "-IS", str(self.home / "agent.py"), "mine"]
        self.configure({"agents": {"mine": {"command": command, "format": "text"}}})
        task = f"{'a' * 9000} the middle {'z' * 9000}"
        self.finish(task, "-m", "mine", "--verify", self.needs("x"), "--attempts", 2)
        self.assertEqual([word in self.turns()[1]["prompt"] for word in ("no x", task)], [True] * 2)

    def test_a_pass_is_not_reported_for_files_that_changed_after_it(self):
        self.play("write('x', ''); say('not JSON')", "os.remove('x'); fail('broken')")
        result = self.finish("task", "--verify", self.needs("x"), *self.schema())
        self.assert_failure(result, "agent")
        self.assertFalse(result.get("verify", {}).get("passed"))

    def test_a_check_carries_over_with_its_attempts_until_it_is_ended(self):
        first = self.finish("task", "--verify", self.needs("x"), "--attempts", 2)
        second = self.finish("more", "--follow-up", first["pid"])
        self.assertEqual(step_kinds(second), ["agent", "verify"] * 2)
        third = self.finish("more", "--follow-up", second["pid"], "--verify", "true")
        self.assert_answer(third, "OK")
        self.assertNotIn("steps", self.finish("more", "--follow-up", third["pid"]))

    def test_a_check_is_not_carried_below_full_access(self):
        pid = self.finish("task", "--verify", self.command("note('checked')"))["pid"]
        for words in (("--follow-up", pid, "--access", "edit"), ("--review", pid)):
            self.assert_answer(self.finish("more", *words), "OK")
        self.assertEqual(len(self.notes("checked")), 1)


class Setup(StepsCase):
    def test_a_failure_ends_the_run_before_its_agent(self):
        result = self.finish("task", "--worktree", "--setup", self.needs("x"))
        self.assert_failure(result, "setup", "no x")
        self.assertEqual(self.turns(), [])

    def test_each_checkout_is_prepared_once(self):
        setup = self.command("note('prepared'); write('env', 'ready')")
        uses = "assert open('env').read() == 'ready'"
        pid = self.follow(self.change(uses, words=("--worktree", "--setup", setup)), uses)
        self.assertEqual(len(self.notes("prepared")), 1)
        self.json("discard", pid)
        self.follow(pid, uses)

    def test_a_follow_up_does_the_setup_that_an_interrupted_run_never_reached(self):
        self.env["AI_CLI_MAX_PARALLEL"] = "1"
        self.busy()
        pid = self.start("task", "--worktree", "--setup", self.command("write('env', '')"))
        steered = self.start(
            script("say(str(os.path.exists('env')))"), "--follow-up", pid, "--interrupt"
        )
        self.wait(pid)
        self.open_gate()
        self.assert_answer(self.wait(steered), "True")

    def test_the_config_prepares_only_that_repositorys_full_access_worktrees(self):
        mine, other = (self.command(f"note('prepared', {name!r})") for name in ("mine", "other"))
        self.configure({"projects": {"~/other": {"setup": other}, "~/work": {"setup": mine}}})
        for words in ((), ("--access", "edit", "--worktree"), ("--worktree", "--setup", "exit 0")):
            self.assert_answer(self.finish("task", *words), "OK")
        self.assertFalse((self.home / "prepared").exists())
        self.finish("task", "--worktree", "--cwd", "sub")
        self.assertEqual(self.notes("prepared"), ["mine"])

    def test_what_commands_write_is_not_the_runs_work(self):
        setup = self.command(f"write('env/lib', 'x'); {edit('a.txt', '1', 'one')}")
        verify = self.command("write('report', 'x'); os.remove('sub/keep')")
        work = edit("a.txt", "9", "nine"), "write('new', 'n')", commit()
        pid = self.change(*work, words=("--worktree", "--setup", setup, "--verify", verify))
        self.assertEqual(paths(self.json("result", pid)), ["a.txt", "new"])
        self.json("apply", pid, "--branch", "fix")
        self.assertEqual(self.git("diff", "--name-only", "main", "fix").split(), ["a.txt", "new"])
        self.json("apply", pid)
        self.assertEqual(self.read("a.txt"), LINES.replace("9", "nine"))

    def test_the_agents_edit_to_a_by_product_is_its_work(self):
        words = "--worktree", "--setup", self.command("write('made', 'stub')")
        self.json("apply", self.change("write('made', 'real')", words=words))
        self.assertEqual(self.read("made"), "real")

    def test_an_agent_that_repeats_an_old_checkouts_by_product_keeps_it(self):
        fix = edit("a.txt", "1", "one")
        pid = self.change("pass", words=("--worktree", "--verify", self.command(fix)))
        self.json("discard", pid)
        pid = self.change(fix, words=("--follow-up", pid, "--verify", "true"))
        self.assertEqual(self.pending(pid), ["a.txt"])

    def test_an_agent_that_writes_a_by_product_again_keeps_it(self):
        generate = "write('made', 'same')"
        pid = self.change("pass", words=("--worktree", "--verify", self.command(generate)))
        self.assertEqual(self.pending(pid), [])
        self.json("apply", self.follow(pid, generate))
        self.assertEqual(self.read("made"), "same")

    def test_a_by_product_that_the_user_commits_too_is_not_taken_back(self):
        verify = self.command(f"write('lock', 'x'); {edit('a.txt', '1', 'one')}")
        pid = self.change("write('f', 'x')", words=("--worktree", "--verify", verify))
        self.json("apply", pid)
        self.write("lock", "x")
        self.write("a.txt", (self.checkout(pid) / "a.txt").read_bytes().decode())
        self.commit()
        self.follow(pid, commit(), shell("git merge -q --no-edit main"), "write('g', 'y')")
        self.json("apply", pid)
        self.assertEqual(self.git("status", "--porcelain"), "?? g\n")

    def after_a_second_setup(self, setup):
        """The text of a file that an agent wrote before a discard, and a follow-up added to."""
        pid = self.change("write('conf', 'one')", words=("--worktree", "--setup", setup))
        self.json("discard", pid)
        self.json("apply", self.follow(pid, "open('conf', 'a').write(' two')"))
        return self.read("conf")

    def test_a_second_setup_does_not_overwrite_saved_work(self):
        setup = self.command("write('conf', 'template')")
        self.assertEqual(self.after_a_second_setup(setup), "one two")

    def test_a_second_setup_replaces_what_the_first_wrote(self):
        broken, good = (self.command(f"write('conf', {text!r})") for text in ("broken", "good"))
        pid = self.change("pass", words=("--worktree", "--setup", broken))
        self.change(
            "assert open('conf').read() == 'good'", words=("--follow-up", pid, "--setup", good)
        )

    def test_work_that_a_setup_deleted_comes_back_private(self):
        pid = self.change("write('key', 'x'); os.chmod('key', 0o600)")
        self.change("pass", words=("--follow-up", pid, "--setup", "git clean -fdq"))
        self.assertEqual((self.checkout(pid) / "key").stat().st_mode & 0o777, 0o600)

    def test_a_stash_does_not_make_a_by_product_work(self):
        words = "--worktree", "--setup", self.command(edit("a.txt", "1", "one"))
        pid = self.change(shell("git stash -q && git stash pop -q"), words=words)
        self.assertEqual(self.pending(pid), [])

    def test_a_second_setup_does_not_delete_saved_work(self):
        self.assertEqual(self.after_a_second_setup("git clean -fdxq"), "one two")


class Answers(StepsCase):
    def test_a_schema_is_met_after_one_bad_answer_on_every_agent(self):
        for agent, model in MODELS.items():
            with self.subTest(agent):
                self.play("""say('{"n": "one"}')""", r"""say('Here:\n```json\n{"n": 1}\n```')""")
                result = self.finish("task", "-m", model, *self.schema())
                self.assertEqual((result["status"], result["output"]), ("completed", {"n": 1}))
                first, second = self.turns(result["pid"])
                self.assertIn('"required":["n"]', first["prompt"])
                self.assertIn('$.n is "one"', second["prompt"])
                self.assertEqual(second["resumed"], first["session"])

    def test_checks_share_the_attempts(self):
        self.play("pass", "write('x', '')")
        result = self.finish("task", "--verify", self.needs("x"), *self.schema())
        self.assert_failure(result, "schema", "not one JSON value")
        self.assertEqual((len(self.turns()), "output" in result), (3, False))

    def test_empty_values_come_back_over_mcp(self):
        client, schema = self.server(), {"type": ["null", "boolean", "array"]}
        for value in (None, False, []):
            prompt = script(f"say({json.dumps(value)!r})")
            result = client.tool(
                "run", prompt=prompt, workFolder=str(self.work), output_schema=schema, wait=True
            )
            self.assertEqual(result["output"], value)

    def test_the_library_takes_every_step(self):
        self.play(QUOTA, "pass", "write('x', ''); say('{\"n\": 2}')")
        given = {"worktree": True, "setup": "exit 0", "verify": self.needs("x"), "attempts": 2}
        given |= {"fallback": ["codex"], "output_schema": COUNT}
        given["after"] = [self.start(script("say('earlier')"))]
        program = f"import json, sys; sys.path.insert(0, {str(ROOT)!r}); import ai_cli\n"
        program += f"print(json.dumps(ai_cli.run('task', wait=True, **{given!r})))"
        result = json.loads(
            subprocess.check_output([sys.executable, "-Bc", program], env=self.env, cwd=self.work)
        )
        self.assertEqual(
            (result["output"], result["agent"], len(result["steps"])), ({"n": 2}, "codex", 6)
        )


class Fallback(StepsCase):
    def test_it_follows_only_an_outage(self):
        outages = (
            "429 rate limit exceeded",
            "401 Invalid API key",
            "Connection error.",
            "529 Overloaded",
        )
        for message in (*outages, "a bug"):
            self.play(f"fail('API Error: {message}')")
            result = self.finish("task", "--fallback", "codex")
            self.assertEqual(result["agent"], "codex" if message in outages else "claude", message)

    def test_it_gets_the_digest_then_the_whole_input_in_the_same_place(self):
        earlier, task = self.change("say('a finding')", words=()), "word " * 9000 + "end"
        self.play(f"write('half', 'x'); tool('make half'); {QUOTA}", "say(open('half').read())")
        words = "--worktree", "--access", "edit", "--reasoning-effort", "low", "--after", earlier
        result = self.finish(task, *words, "--fallback", "gpt-5.5")
        self.assert_answer(result, "x")
        last = self.turns()[-1]
        self.assertRegex(last["prompt"], "(?s)make half.*429.*request follows.*a finding")
        self.assertTrue(last["prompt"].endswith(task))
        self.assertRegex(" ".join(last["argv"]), "^(?!.*=low).*workspace-write")
        self.assertEqual(
            [result[key] for key in ("agent", "model", "session_id")],
            ["codex", "gpt-5.5", last["session"]],
        )

    def test_models_go_in_order_until_none_is_left(self):
        self.play(QUOTA, QUOTA, QUOTA)
        result = self.finish("task", "-m", "sonnet", "--fallback", "opus", "--fallback", "haiku")
        self.assert_failure(result, "quota")
        self.assertEqual([step["model"] for step in result["steps"]], ["sonnet", "opus", "haiku"])

    def test_long_retrying_hands_over_except_in_the_last_model(self):
        self.alter("RETRY_SECONDS = 60", "RETRY_SECONDS = 0.2")
        self.play(
            f"note('children', os.getpid()); {RETRYING}; gate('never')",
            f"{RETRYING}; time.sleep(2); say('served')",
        )
        self.assert_answer(result := self.finish("task", "--fallback", "opus"), "served")
        self.assertEqual(result["steps"][0]["error_kind"], "quota")
        self.assert_gone(self.children(1))

    def test_an_aliass_fallback_carries_over(self):
        self.configure({"model_aliases": {"safe": {"model": "opus", "fallback": ["codex"]}}})
        self.play("pass", QUOTA)
        pid = self.finish("task", "-m", "safe")["pid"]
        self.assertEqual(self.finish("more", "--follow-up", pid)["agent"], "codex")

    def test_follow_ups_continue_with_the_last_agent(self):
        pids = [self.busy(f"name == 'claude' and {QUOTA}", "--fallback", "codex")]
        for _ in range(2):
            pids.append(self.start("more", "--follow-up", pids[-1]))
        self.open_gate()
        results = [*self.json("wait", *pids), self.finish("more", "--follow-up", pids[0])]
        self.assertEqual(
            [(r["agent"], r.get("handoff_from")) for r in results], [("codex", None)] * 4
        )

    def test_the_first_agents_session_stays_its_own(self):
        self.play(QUOTA)
        self.finish("task", "--fallback", "codex")
        session = self.turns()[0]["session"]
        self.assertEqual(self.finish("more", "--session-id", session)["agent"], "claude")


class Waiting(StepsCase):
    def test_answers_go_before_the_prompt_within_bounds(self):
        first, second = self.busy("say('short')"), self.busy("say('<' + '~' * 300_000 + '>')")
        pid = self.start("the task", "--after", first, "--after", second)
        self.assertTrue(self.json("result", pid)["queued"])
        self.open_gate()
        self.assert_answer(self.wait(pid), "OK")
        prompt = self.turns(pid)[0]["prompt"]
        self.assertRegex(prompt, r"(?s)short.*\n<~.*~>\n.*the task$")
        self.assertLess(len(prompt), 101_000)

    def test_a_failure_ends_the_whole_chain_without_waiting_for_the_rest(self):
        slow, broken = self.start(script("gate('never')")), self.busy("fail('broken')")
        second = self.start("x", "--after", slow, "--after", broken, "--worktree")
        third = self.start("x", "--after", second)
        self.open_gate()
        for pid, cause in ((second, broken), (third, second)):
            self.assert_failure(self.wait(pid), "dependency", str(cause))
            self.assertEqual(self.turns(pid), [])
        self.assertEqual(self.json("result", slow)["status"], "running")
        self.assertEqual(self.json("cleanup", second, third)["removed"], 2)

    def test_a_waiting_run_holds_no_slot(self):
        self.env["AI_CLI_MAX_PARALLEL"] = "2"
        self.start("x", "--after", self.busy())
        self.assert_answer(self.finish(), "OK")

    def test_a_waiting_run_counts_toward_the_queues_limit(self):
        self.alter("LONGEST_QUEUE = 200", "LONGEST_QUEUE = 1")
        self.start("x", "--after", pid := self.busy())
        self.assertIn("queue is full", self.refusal("run", "x", "--follow-up", pid))

    def test_a_worktree_is_taken_at_the_start_without_the_other_runs_files(self):
        first = self.busy("write('theirs', '')", "--worktree")
        pid = self.start(
            script("say(' '.join(sorted(os.listdir())))"), "--after", first, "--worktree"
        )
        self.write("late", "")
        self.open_gate()
        self.assert_answer(self.wait(pid), ".git a.txt late sub")

    def after_a_failure(self, link):
        """The turn of a run that fails, then that of one which was waiting for it."""
        pid = self.busy("write('new', 'late work'); fail('broken')", "--worktree")
        waiter = self.start("x", link, pid)
        self.open_gate()
        self.json("wait", "--check", waiter)
        return self.turns()

    def test_a_follow_up_goes_on_after_a_failure(self):
        failed, follower = self.after_a_failure("--follow-up")
        self.assertEqual(follower["resumed"], failed["session"])

    def test_a_review_goes_on_after_a_failure(self):
        self.assertIn("+late work", self.after_a_failure("--review")[1]["prompt"])

    def test_a_kill_cancels_all_that_waits(self):
        pid = self.busy()
        waiting = [self.start("x", link, pid) for link in ("--review", "--after", "--follow-up")]
        waiting.append(self.start("x", "--follow-up", waiting[-1]))
        self.json("kill", pid)
        for result in self.json("wait", *waiting):
            self.assert_failure(result, "dependency")
        self.assertEqual(len(self.turns()), 1)
        self.assert_answer(self.finish("x", "--follow-up", pid), "OK")

    def test_a_lost_run_cancels_no_follow_up(self):
        follower = self.start("x", "--follow-up", pid := self.busy())
        kill_hard(pid)
        self.assert_answer(self.wait(follower), "OK")

    def test_writers_take_a_worktree_in_order(self):
        pid, turn = (
            self.busy("pass", "--worktree"),
            "note('order', {0}); time.sleep(.2); note('order', {0})",
        )
        writers = [self.start(script(turn.format(n)), "--follow-up", pid) for n in range(3)]
        self.open_gate()
        self.json("wait", "--check", *writers)
        self.assertEqual("".join(self.notes("order")), "001122")

    def test_cleanup_keeps_what_is_waited_for(self):
        ended = self.finish(script("say('needed')"))["pid"]
        pid = self.start("x", "--after", ended, "--after", self.busy())
        self.assertEqual(self.json("cleanup", "--force")["removed"], 0)
        self.open_gate()
        self.wait(pid)
        self.assertIn("needed", self.turns(pid)[0]["prompt"])

    def test_an_interrupt_stops_the_run(self):
        pid, family = self.start(script(HANG)), self.children(3)
        result = self.finish("more", "--follow-up", pid, "--interrupt")
        self.assert_failure(self.wait(pid), "killed", str(result["pid"]))
        self.assert_gone(family)

    def test_an_interrupt_goes_on_where_the_run_was(self):
        pid = self.start(script("write('half', 'x'); note('ready'); gate()"), "--worktree")
        self.notes("ready")
        result = self.finish(script("say(open('half').read())"), "--follow-up", pid, "--interrupt")
        self.assert_answer(result, "x")
        self.assertEqual(self.turns()[1]["resumed"], self.turns()[0]["session"])

    UNSAVED = "fail(f'No conversation found with session ID: {old}')"

    def test_an_interrupted_runs_unsaved_session_gives_way_to_a_digest(self):
        self.play("tool('peel it'); note('ready'); gate()", self.UNSAVED, "say('done')")
        pid = self.start("Fix the kiwi")
        self.notes("ready")
        self.assert_answer(result := self.finish("more", "--follow-up", pid, "--interrupt"), "done")
        self.assertEqual((result["handoff_from"], step_kinds(result)), (pid, ["agent", "agent"]))
        self.assertIsNone(self.turns()[2]["resumed"])
        self.assertRegex(self.turns()[2]["prompt"], "(?s)Fix the kiwi.*peel it.*more$")

    def test_a_completed_runs_missing_session_is_a_failure(self):
        self.play("pass", self.UNSAVED)
        self.assert_failure(self.finish("more", "--follow-up", self.finish()["pid"]), "session")

    def test_interrupting_a_follow_up_that_still_waits_keeps_the_session(self):
        second = self.start("x", "--follow-up", first := self.busy())
        third = self.start("y", "--follow-up", second, "--interrupt")
        self.wait(second)
        self.open_gate()
        self.wait(third)
        self.assertEqual(self.turns(third)[0]["resumed"], self.turns(first)[0]["session"])

    def test_a_pipeline_finishes_in_one_slot_after_its_server_is_killed(self):
        self.play(
            f"gate(); {QUOTA}",
            "write('draft', 'retries')",
            "write('x', ''); say('Fixed')",
            "say('a flaw')",
            "write('fix', ''); say('Fixed')",
        )
        client = self.server({"AI_CLI_MAX_PARALLEL": "1"})
        steps = {"worktree": True, "verify": self.needs("x"), "fallback": ["gpt-5.5"]}
        first = client.tool("run", prompt="Add retries", workFolder=str(self.work), **steps)["pid"]
        review = client.tool("run", review=first, model="gemini")["pid"]
        last = client.tool("run", prompt="Fix it", follow_up=first, after=[review])["pid"]
        client.process.kill()
        client.close()
        self.open_gate()
        result = self.json("wait", "--check", first, review, last)[-1]
        self.assertEqual(
            [t["agent"] for t in self.turns()], ["claude", "codex", "codex", "gemini", "codex"]
        )
        self.assertIn("+retries", self.turns(review)[0]["prompt"])
        self.assertIn("a flaw", self.turns(last)[0]["prompt"])
        self.assertEqual((paths(result), result["verify"]["passed"]), (["draft", "fix", "x"], True))


class StepRefusals(StepsCase):
    def test_what_cannot_work_is_refused_when_it_is_asked_for(self):
        client, asked = self.server(), {"prompt": "x", "workFolder": str(self.work)}
        for given, reason in (
            ({"setup": "x"}, "worktree"),
            ({"setup": "x", "worktree": True, "access": "edit"}, "full access"),
            ({"verify": "x", "access": "read-only"}, "full access"),
            ({"verify": "x", "attempts": -1}, "attempts"),
            ({"output_schema": {"items": {"contains": {}}}}, "contains"),
            ({"fallback": ["forge"], "access": "edit"}, "forge"),
            ({"after": [999_999_990]}, "not found"),
            ({"interrupt": True}, "follow_up"),
        ):
            with self.subTest(given):
                self.assertIn(reason, client.refusal("run", **asked, **given))
                words = []
                for name, value in given.items():
                    text = value[0] if isinstance(value, list) else value
                    option = f"--{name}" + ("" if value is True else f"={text}")
                    words += self.schema(value) if isinstance(value, dict) else [option]
                done = self.cli("run", "x", *words, code=None)
                self.assertTrue(
                    done.returncode and reason in done.err.replace("-up", "_up"), done.err
                )
        self.assertEqual((self.json("ps"), self.git("worktree", "list").count("\n")), ([], 1))

    def test_the_shell_refuses_an_unset_variable(self):
        for name in ("setup", "verify", "attempts", "output-schema", "after"):
            self.assertIn(name[:5], self.refusal("run", "x", "--worktree", f"--{name}", "", code=2))

    def test_an_interrupt_that_could_never_go_on_stops_nothing(self):
        pid = self.busy()
        self.cli("run", "x", "--follow-up", pid, "--interrupt", "--after", pid, code=2)
        self.open_gate()
        self.assert_answer(self.wait(pid), "OK")


class StepEndings(StepsCase):
    def hanging(self, *words):
        """Yield a run that hangs in each kind of step, and that step's processes."""
        hang = self.command(f"write('junk', ''); {HANG}")
        for kind, lines, more in (
            ("setup", [], ["--setup", hang]),
            ("verify", ["pass"], ["--verify", hang]),
            ("retry", ["pass", HANG], ["--verify", "exit 1"]),
            ("fallback", [QUOTA, HANG], ["--fallback", "codex", "--fallback", "opus"]),
        ):
            self.play(*(f"write('work', 'w'); {line}" for line in lines))
            pid = self.start("task", "--worktree", *more, *words)
            yield kind, pid, self.children(3)
            (self.home / "children").unlink()

    def assert_ended(self, kind, pid, error):
        self.assert_failure(result := self.wait(pid), error)
        self.assertEqual(result.get("steps", [result])[-1]["status"], "failed")
        self.assertEqual(len(self.turns(pid)), {"setup": 0, "verify": 1}.get(kind, 2))
        self.assertEqual(self.pending(pid), [] if kind == "setup" else ["work"])

    def test_a_kill_in_each_kind_of_step(self):
        for kind, pid, family in self.hanging():
            self.assertEqual(self.json("kill", pid)["status"], "terminated")
            self.assert_gone(family)
            self.assert_ended(kind, pid, "killed")

    def test_a_time_limit_in_each_kind_of_step(self):
        for kind, pid, family in self.hanging("--idle-seconds", 3):
            self.assert_ended(kind, pid, "timeout")
            self.assert_gone(family)

    def test_a_killed_supervisor_in_each_kind_of_step(self):
        for kind, pid, family in self.hanging():
            kill_hard(pid)
            eventually(lambda family=family: not any(map(alive, family)))
            self.assert_ended(kind, pid, "lost")

    def test_max_seconds_is_for_all_the_steps_together(self):
        check = self.command("time.sleep(.4); sys.exit(1)")
        result = self.finish("task", "--verify", check, "--attempts", 20, "--max-seconds", 2)
        self.assert_failure(result, "timeout", "max_seconds")

    def test_edits_by_hand_after_a_lost_check_are_work(self):
        pid = self.start("task", "--worktree", "--verify", self.command("note('in'); gate()"))
        self.notes("in")
        kill_hard(pid)
        self.wait(pid)
        (self.checkout(pid) / "mine").write_text("by hand")
        self.assertEqual(self.pending(pid), ["mine"])

    @posix
    def test_a_time_limit_in_a_slow_schema_pattern(self):
        self.play("say(json.dumps('a' * 50 + '!'))")
        pid = self.start("task", *self.schema({"pattern": r"^(\w+\s?)+$"}), "--max-seconds", 2)
        (result,) = self.json("wait", pid, "--timeout", 20, code=None)
        if result["status"] == "running":
            kill_hard(pid)
        self.assert_failure(result, "timeout")

    def between_steps(self, *words):
        """Start a run that is held in git, after its agent has ended and before its check."""
        hold = 'cd "$HOME"; mv hold held 2>/dev/null && echo $$ >>children && '
        hold += "for n in $(seq 2400); do [ -e go ] && break; sleep .05; done"
        (git := self.home / "bin" / "git").write_text(
            f'#!/bin/sh\n({hold})\nexec "{shutil.which("git")}" "$@"\n'
        )
        git.chmod(0o755)
        prompt = script("child(start_new_session=True); write('work', 'w'); note('hold')")
        pid = self.start(prompt, "--worktree", "--verify", self.command("note('checked')"), *words)
        self.addCleanup(self.open_gate)
        return pid, self.children(2)

    def assert_ended_unchecked(self, pid, family, error):
        self.assert_failure(result := self.wait(pid, "--timeout", 30), error)
        self.assert_gone(family)
        self.assertFalse("verify" in result or (self.home / "checked").exists())
        self.assertEqual(self.pending(pid), ["work"])

    @posix
    def test_a_kill_between_two_steps(self):
        pid, family = self.between_steps()
        os.kill(pid, signal.SIGTERM)
        self.open_gate()
        self.assert_ended_unchecked(pid, family, "killed")

    @posix
    def test_a_time_limit_between_two_steps(self):
        pid, family = self.between_steps("--max-seconds", 3)
        self.json("wait", pid, "--timeout", 3.5, code=None)
        self.open_gate()
        self.assert_ended_unchecked(pid, family, "timeout")

    @posix
    def test_a_killed_supervisor_between_two_steps(self):
        pid, family = self.between_steps()
        kill_hard(pid)
        self.assert_ended_unchecked(pid, family, "lost")


class StepReports(StepsCase):
    def many_steps(self):
        """Codex counts a whole session, so its second turn used 30."""
        usage = {"input_tokens": 4, "output_tokens": 2}
        first = f"say('one'); emit('result', result='API Error: 429', is_error=True, usage={usage})"
        first += "; sys.exit(1)"
        self.play(
            first,
            "say('two'); end(20); sys.exit()",
            "write('x', ''); say('three'); end(50); sys.exit()",
        )
        words = "--worktree", "--setup", "echo ready", "--verify", self.needs("x")
        return self.finish("task", "-m", "sonnet", "--fallback", "gpt-5.5", *words)

    def test_a_result_lists_the_steps_with_their_usage(self):
        self.assert_answer(result := self.many_steps(), "three")
        self.assertEqual(
            [
                (s["kind"], s.get("model"), s["status"], s.get("usage", {}).get("input_tokens"))
                for s in result["steps"]
            ],
            [
                ("setup", None, "completed", None),
                ("agent", "sonnet", "failed", 4),
                ("agent", "gpt-5.5", "completed", 20),
                ("verify", None, "failed", None),
                ("agent", "gpt-5.5", "completed", 30),
                ("verify", None, "completed", None),
            ],
        )
        self.assertEqual(result["usage"], {"input_tokens": 54, "output_tokens": 27})

    IN_ORDER = "(?s)setup: echo ready.*one.*gpt-5.5.*two.*verify: .*three.*verify: "

    def test_logs_show_every_step_in_order(self):
        self.assertRegex(self.cli("logs", self.many_steps()["pid"]).out, self.IN_ORDER)

    def test_peek_shows_every_step_in_order(self):
        shown = self.server().text("peek", pids=[self.many_steps()["pid"]], cursor="start")
        self.assertRegex(shown, self.IN_ORDER)

    def test_a_running_check_is_what_the_run_is_doing(self):
        pid = self.start("task", "--verify", self.command("gate()"))
        eventually(lambda: "verify" in self.json("result", pid).get("doing", ""))
        result = self.json("result", pid)
        self.assertEqual([step["status"] for step in result["steps"]], ["completed", "running"])
        self.assertEqual((result["status"], "verify" in result), ("running", False))

    def test_a_damaged_summary_is_rebuilt_the_same(self):
        def read():
            events = self.server().tool("peek", pids=[pid], cursor="start")["processes"][0][
                "events"
            ]
            return self.json("result", pid, "--verbose"), [event | {"ts": 0} for event in events]

        pid = self.many_steps()["pid"]
        expected = read()
        for name in ("summary.json", "answer.txt", "events.jsonl", "run.json"):
            with self.subTest(name):
                (self.folder(pid) / name).write_bytes(b"\xff{")
                self.assertEqual(read(), expected)

    def test_ended_runs_of_the_release_read_the_same(self):
        with self.released():
            before = [self.finish(script("tool('ls'); say('old')")), self.finish(script(QUOTA))]
        after = self.json("wait", *(result["pid"] for result in before))
        self.assertEqual(after[0], before[0])
        self.assertEqual(
            *([r[k] for k in ("status", "exitCode", "error")] for r in (after[1], before[1]))
        )

    def test_a_run_of_the_release_that_is_still_going_is_waited_for(self):
        with self.released():
            pid = self.busy("say('old')")
        later = self.start("x", "--follow-up", pid, "--after", pid, "--verify", "exit 0")
        self.assertEqual(self.json("result", pid)["status"], "running")
        self.open_gate()
        self.assert_answer(self.wait(later), "OK")
        self.assertEqual(self.turns(later)[0]["resumed"], self.turns(pid)[0]["session"])
        with self.released():
            expected = self.wait(pid)
        self.assertEqual(self.wait(pid), expected)

    def test_the_tool_list_offers_the_steps_within_7_kb(self):
        listed = self.server().result("tools/list")
        self.assertLessEqual(len(json.dumps(listed, separators=(",", ":"))), 7000)
        names = {"setup", "verify", "attempts", "output_schema", "fallback", "after", "interrupt"}
        self.assertLessEqual(names, set(listed["tools"][0]["inputSchema"]["properties"]))


PYDANTIC_SCHEMA = """{"$defs": {"Bug": {"additionalProperties": false, "properties": {"line":
{"exclusiveMinimum": 0, "title": "Line", "type": "integer"}, "level": {"$ref": "#/$defs/Level"},
"span": {"anyOf": [{"maxItems": 2, "minItems": 2, "prefixItems": [{"type": "integer"}, {"type":
"string"}], "type": "array"}, {"type": "null"}], "default": null, "title": "Span"}, "on": {"anyOf":
[{"format": "date", "type": "string"}, {"type": "null"}], "default": null, "title": "On"}, "causes":
{"default": [], "items": {"$ref": "#/$defs/Bug"}, "title": "Causes", "type": "array"}}, "required":
["line", "level"], "title": "Bug", "type": "object"}, "Level": {"enum": ["low", "high"], "title":
"Level", "type": "string"}}, "$ref": "#/$defs/Bug"}"""  # from Pydantic 2.14
ZOD_SCHEMA = """{"$schema":"https://json-schema.org/draft/2020-12/schema","type":"object",
"properties":{"line":{"type":"integer","minimum":1,"maximum":9007199254740991},"kind":{"oneOf":[
{"type":"object","properties":{"k":{"type":"string","const":"a"}},"required":["k"],
"additionalProperties":false},{"type":"object","properties":{"k":{"type":"string","const":"b"}},
"required":["k"],"additionalProperties":false}]},"span":{"anyOf":[{"type":"array","prefixItems":[
{"type":"number"},{"type":"string"}],"items":false,"minItems":2,"maxItems":2},{"type":"null"}]},
"tags":{"type":"object","propertyNames":{"type":"string","maxLength":3},"additionalProperties":
{"type":"boolean"}}},"required":["line","kind","span"],"additionalProperties":false}"""  # Zod 4.6


class Schemas(unittest.TestCase):
    """Seeded. AI_CLI_TEST_ROUNDS makes the property longer."""

    def meets(self, schema, value):
        return not ai_cli.Schema(schema).complaint(json.dumps(value))

    def value(self, rng, depth=2):
        kind, size = rng.randrange(4 if depth else 2), rng.randrange(4)
        if kind < 2:
            return rng.choice([None, True, False, 0, 1, -3, 2.5, 6, "", "a", "ab", "é😀"])
        items = [self.value(rng, depth - 1) for _ in range(size)]
        return items if kind == 2 else dict(zip("abc", items, strict=False))

    def schema(self, rng, value, fits, depth=3):
        """A schema that is built so that the value meets it, or so that it does not."""

        def inner(item=value, fits=fits):
            return self.schema(rng, item, fits, depth - 1)

        if not depth:
            return fits
        miss, names = (
            int(not fits),
            {bool: "boolean", int: "integer", float: "number", str: "string"},
        )
        names |= {list: "array", dict: "object", type(None): "null"}
        twin = {"true": 1, "false": 0, "1": True, "0": False}.get(json.dumps(value), [value])
        others = [n for n in names.values() if n not in (names[type(value)], "number")]
        choices = [
            lambda: {"type": names[type(value)] if fits else others},
            lambda: {"const": value if fits else twin},
            lambda: {"enum": [twin, *[value] * fits]},
            lambda: {"not": inner(fits=not fits)},
            lambda: {"allOf": [inner(fits=True), inner()]},
            lambda: {"anyOf": [inner(fits=False), inner()]},
            lambda: {"oneOf": [inner(fits=True), inner(fits=not fits)]},
        ]
        if type(value) in (int, float):
            own = [{"minimum": value + miss}, {"exclusiveMaximum": value + 1 - miss}]
            own += [{"maximum": value - miss}, {"exclusiveMinimum": value - 1 + miss}]
            own += [{"multipleOf": 0.5 if fits else 7}] * bool(value)
        elif unit := {str: "Length", list: "Items", dict: "Properties"}.get(type(value)):
            own = [{f"min{unit}": len(value) + miss}]
            own += [{f"max{unit}": len(value) - miss}] * bool(value)
        else:  # a limit on another type rules nothing out
            own = [{"minimum": 9, "minLength": 9, "required": ["z"], "items": False}] * fits
        if isinstance(value, str):
            own.append({"pattern": f"^{value}{'.' * miss}$"})
        if value and isinstance(value, list):
            own.append(
                {"prefixItems": [inner(v, True) for v in value[:-1]], "items": inner(value[-1])}
            )
        if value and isinstance(value, dict):
            rest = {name: inner(item, True) for name, item in value.items() if name != "a"}
            own.append({"properties": rest, "additionalProperties": inner(value["a"])})
            own.append({"patternProperties": {"^a": inner(value["a"])}})
            own.append({"required": [*value, *"z" * miss]})
            own.append({"propertyNames": {"maxLength": 1 - miss}})
        return rng.choice(own) if own and rng.random() < 0.5 else rng.choice(choices)()

    def cases(self, rounds):
        rng = random.Random(1)
        for _ in range(rounds):
            value, fits = self.value(rng), rng.random() < 0.5
            schema = self.schema(rng, value, fits)
            referred = {"$defs": {"a/b": schema}, "$ref": "#/$defs/a~1b"}
            yield rng.choice([schema, referred]), value, fits

    def test_a_value_meets_just_the_schemas_that_were_built_to_fit_it(self):
        for schema, value, fits in self.cases(5 * int(os.environ.get("AI_CLI_TEST_ROUNDS", 300))):
            self.assertEqual(self.meets(schema, value), fits, (schema, value))

    def assert_tells_apart(self, text, good, faults):
        self.assertTrue(self.meets(json.loads(text), good))
        self.assertEqual([f for f in faults if self.meets(json.loads(text), good | f)], [])

    def test_what_pydantic_writes(self):
        cause = {"line": 2, "level": "high", "span": None}
        good = {
            "line": 1.0,
            "level": "low",
            "span": [1, "a"],
            "on": "2027-01-04",
            "causes": [cause],
        }
        faults = [
            {"line": 0},
            {"line": True},
            {"level": "Low"},
            {"span": ["a", 1]},
            {"on": "today"},
        ]
        self.assert_tells_apart(PYDANTIC_SCHEMA, good, [*faults, {"causes": [{}]}, {"more": 1}])

    def test_what_zod_writes(self):
        good = {"line": 1, "kind": {"k": "b"}, "span": [0.5, "a"], "tags": {"new": True}}
        faults = [{"line": 2**53}, {"kind": {"k": "c"}}, {"span": [1, "a", 2]}, {"tags": {"a": 1}}]
        self.assert_tells_apart(ZOD_SCHEMA, good, [*faults, {"tags": {"long": True}}])

    def test_an_answer_is_one_value_bare_or_in_one_fence(self):
        schema, fenced = ai_cli.Schema(True), "```json\r\n[1]\r\n```"
        good = [" [1]\n", fenced, f"Here:\n{fenced}\nDone.", '"```"']
        bad = ["", "Here: [1]", "[1] [2]", f"{fenced}\n{fenced}", "NaN", "1e999", "[" * 9999]
        self.assertEqual([text for text in good + bad if not schema.complaint(text)], good)

    def test_a_complaint_names_the_property_that_is_missing(self):
        names = [f"property_{n}" for n in range(30)]
        answer = json.dumps(dict.fromkeys(names[:-1], 1))
        self.assertIn(names[-1], ai_cli.Schema({"required": names}).complaint(answer))

    def test_a_schema_that_cannot_be_checked_is_refused(self):
        schemas = [[], {"type": "text"}, {"minimum": "1"}, {"pattern": "("}, {"if": {}}]
        schemas += [{"$ref": "other.json"}, {"$ref": "#/$defs/none"}, {"$ref": "#"}]
        for schema in (*schemas, {"additionalProperties": [False]}, {"multipleOf": 0}):
            with self.subTest(schema), self.assertRaises(ai_cli.Error):
                ai_cli.Schema(schema)


# === 9. Config ===================================================================================


class Configuration(Case):
    ALIAS = {"name": "codex-ultra", "resolvesTo": "gpt-5.5", "agent": "codex"}

    def add_alias(self, *words):
        return self.json("alias", "add", "codex-ultra", "gpt-5.5", *words)

    def test_an_alias_is_added(self):
        added = self.add_alias("--effort", " HIGH ")
        alias = {**self.ALIAS, "defaultReasoningEffort": "high"}
        self.assertEqual((added["status"], added["alias"]), ("added", alias))

    def test_adding_an_alias_again_replaces_it(self):
        self.add_alias("--effort", "high")
        self.assertEqual(self.add_alias()["status"], "updated")
        self.assertEqual(self.json("models")["aliases"][1], self.ALIAS)

    def test_a_run_uses_an_alias(self):
        self.add_alias()
        result = self.finish("hi", "-m", "codex-ultra")
        self.assertEqual(result["model"], "codex-ultra")
        self.assertIn("gpt-5.5", " ".join(self.call_of(result["pid"])["argv"]))

    def test_a_mistyped_alias_gets_a_hint(self):
        self.add_alias()
        mistyped = self.finish(script("fail('no such model')"), "-m", "codex-ulta")
        self.assert_failure(mistyped, "agent", "did you mean codex-ultra")
        self.assertIn("did you mean codex-ultra", self.refusal("alias", "rm", "codex-ultr"))

    def test_removing_an_alias_restores_the_built_in_one(self):
        self.add_alias()
        restored = self.json("alias", "rm", "codex-ultra")["restoredDefault"]
        self.assertEqual(restored["resolvesTo"], "gpt-6-astra")

    def test_a_bad_alias_is_refused(self):
        bad_names = "sonnet opus", "oc-x opus", "1x opus"
        for words in (*bad_names, "a claude-ultra", "a a", "a gemini-x --effort low"):
            self.refusal("alias", "add", *words.split())
        self.assertEqual(len(self.json("alias", "list")["aliases"]), 6)

    def test_the_default_model_serves_a_run_that_names_none(self):
        self.configure({"default_model": "gpt-5.5"})
        results = self.finish(), self.finish("hi", "-m", "opus")
        self.assertEqual([result["model"] for result in results], ["gpt-5.5", "opus"])
        self.assertEqual(results[0]["agent"], "codex")

    def test_a_follow_up_ignores_the_default_model(self):
        self.configure({"default_model": "gpt-5.5"})
        pid = self.finish("hi", "-m", "opus")["pid"]
        self.assertEqual(self.finish("more", "--follow-up", pid)["agent"], "claude")

    def test_a_default_alias_brings_its_fallback(self):
        aliases = {"safe": {"model": "opus", "fallback": ["codex"]}}
        self.configure({"default_model": "safe", "model_aliases": aliases})
        self.assertEqual(self.finish(script(f"name == 'claude' and {QUOTA}"))["agent"], "codex")

    def test_a_client_is_told_the_default_model(self):
        self.configure({"default_model": "gpt-5.5"})
        self.assertIn("Default: gpt-5.5", json.dumps(self.server().result("tools/list")))

    def test_a_default_model_must_be_a_name(self):
        self.configure({"default_model": ["opus"]})
        self.assertIn("default_model must be a name", self.refusal("run", "hi"))

    def test_concurrent_adds_lose_nothing(self):
        with ThreadPoolExecutor(12) as pool:
            list(pool.map(lambda n: self.json("alias", "add", f"a{n}", "opus"), range(12)))
        self.assertEqual(len(self.json("alias", "list")["aliases"]), 18)

    def test_writing_keeps_the_other_settings(self):
        path = self.configure(before := {"agents": {"codex": {}}})
        self.json("alias", "add", "a", "opus")
        added = {"model_aliases": {"a": {"model": "opus"}}}
        self.assertEqual(json.loads(path.read_text()), before | added)

    @posix
    def test_writing_goes_through_a_link(self):
        link = self.configure({})
        link.symlink_to(link.rename(self.home / "dotfile.json"))
        self.json("alias", "add", "a", "opus")
        self.assertIn("opus", (self.home / "dotfile.json").read_text())
        self.assertTrue(link.is_symlink())

    @posix
    def test_writing_keeps_the_mode(self):
        (path := self.configure({})).chmod(0o640)
        self.json("alias", "add", "a", "opus")
        self.assertEqual(path.stat().st_mode & 0o777, 0o640)

    def test_files_as_people_save_them(self):
        self.configure(b'\xef\xbb\xbf{\r\n"model_aliases": {"a": {"model": "opus"}}}\r\n')
        self.assertEqual(self.json("alias", "list")["aliases"][-1]["name"], "a")
        for data, cause in [
            (b"{\n// note\n}", "comment on line 2"),
            (b'{"agents": {},\n}', "trailing comma on line 1"),
            (b"", "empty"),
            (b"[]", "object"),
            ("{}".encode("utf-16"), "not UTF-8"),
            (b'{"model_alias": {}}', "did you mean model_aliases"),
            (b"[" * 999_999, "not valid JSON"),
        ]:
            path = self.configure(data)
            self.assertRegex(self.refusal("run", "x"), f"{re.escape(str(path))}.*{cause}")
        self.assertIn("run", self.server().names())
        self.assertEqual(self.json("ps"), [])
        self.assertIn("no.json", self.refusal("models", env={"AI_CLI_CONFIG_PATH": "no.json"}))

    def configure_agents(self):
        """Some entries are bad, which must not trouble the others."""
        command = [sys.executable, str(self.home / "agent.py")]
        agents = {
            "claude": {"args": ["--extra"], "env": {"KEY": "hunter2"}},
            "local": {"command": [*command, "text"]},
            "clone": {"command": [*command, "codex"], "format": "codex"},
            "gemini": {"args": "oops"},
        }
        self.configure({"agents": agents, "model_aliases": {"bad": {"model": 5}}})

    def test_a_built_in_agent_gets_its_settings(self):
        self.configure_agents()
        call = self.call_of(self.finish()["pid"])
        self.assertEqual((call["argv"][0], call["env"]["KEY"]), ("--extra", "hunter2"))

    def test_an_agents_variables_are_not_stored(self):
        self.configure_agents()
        self.finish()
        files = [path for path in self.store.rglob("*") if path.is_file()]
        self.assertEqual([path for path in files if b"hunter2" in path.read_bytes()], [])

    def test_a_users_agent_may_answer_in_plain_text(self):
        self.configure_agents()
        self.assert_answer(self.finish(script(r"raw('\n a\n\nb \n\n')"), "-m", "local"), "a\n\nb")

    def test_a_users_agent_is_followed_up_from_a_digest(self):
        self.configure_agents()
        self.assert_answer(clone := self.finish("hi", "-m", "clone"), "OK")
        follower = self.finish("more", "--follow-up", clone["pid"])
        self.assertEqual(follower["handoff_from"], clone["pid"])

    def test_a_bad_entry_is_named(self):
        self.configure_agents()
        self.assertIn("args must be a list", self.refusal("run", "x", "-m", "gemini-x"))
        self.assertIn('alias "bad"', self.refusal("run", "x", "-m", "bad"))
        self.assertEqual(len(self.json("doctor")["errors"]), 2)

    def test_a_bad_alias_can_be_removed(self):
        self.configure_agents()
        self.json("alias", "rm", "bad")
        self.assertNotIn("errors", self.json("alias", "list"))

    def test_doctor(self):
        report = self.json(
            "doctor", env={"CODEX_CLI_NAME": "a/b", "FORGE_CLI_NAME": str(self.home / "no")}
        )
        self.assertEqual(
            (report["claude"]["available"], report["claude"]["lookup"]), (True, "path")
        )
        self.assertIn("CODEX_CLI_NAME", report["codex"]["error"])
        self.assertEqual(
            (report["forge"]["resolvedPath"], report["forge"]["available"]),
            (str(self.home / "no"), False),
        )
        done = self.cli("doctor", "--deep", env={"FORGE_CLI_NAME": "no-such"})
        deep = json.loads(done.out)
        self.assertEqual((deep["claude"]["version"], deep["claude"]["loggedIn"]), ("9.8.7", True))
        self.assertEqual("as root" in deep["claude"]["nextStep"], ai_cli.is_root())
        self.assertIn("codex login", deep["codex"]["nextStep"])
        self.assertIn("FORGE_CLI_NAME", deep["forge"]["nextStep"])
        self.assertNotIn("SECRET", done.out + done.err)

    @posix
    def test_agents_are_found_with_a_bare_path(self):
        for place in (
            ".local/share/fnm/node-versions/v22.1.0/installation/bin",
            *(".nvm/versions/node/v9.0.0/bin", ".nvm/versions/node/v20.1.0/bin"),
            *(".bun/bin", ".volta/bin", ".local/bin"),
        ):
            program = self.shim(self.home / place, "claude")
            found = self.json("doctor", env={"PATH": str(self.home / "empty")})["claude"]
            self.assertEqual(found["resolvedPath"], str(program))

    @posix
    def test_an_agent_finds_the_node_beside_it(self):
        folder, bare = self.home / ".volta/bin", self.home / "empty"
        for name in ("claude", "node"):
            self.shim(folder, name)
        call = self.call_of(self.finish(env={"PATH": str(bare)})["pid"])
        self.assertEqual(call["env"]["PATH"], f"{folder}:{bare}")

    @posix
    def test_claudes_local_install_comes_before_the_path(self):
        local = self.shim(self.home / ".claude/local", "claude")
        self.assertEqual(self.json("doctor")["claude"]["resolvedPath"], str(local))

    @posix
    def test_a_variable_names_the_program(self):
        self.shim(self.home / ".claude/local", "claude")
        program = str(self.shim(self.home / "elsewhere", "claude"))
        chosen = self.json("doctor", env={"CLAUDE_CLI_NAME": program})["claude"]
        self.assertEqual((chosen["resolvedPath"], chosen["lookup"]), (program, "env"))

    @unittest.skipUnless(WINDOWS, "needs cmd.exe")
    def test_a_batch_file_gets_no_syntax(self):
        self.assertIn("batch file", self.refusal("run", "x", "-m", "a&echo>pwned%PATH%"))
        self.assertEqual(os.listdir(self.work), [])

    @unittest.skipUnless(WINDOWS, "needs cmd.exe")
    def test_an_npm_shim_is_bypassed(self):
        model, folder = "a&echo>pwned%PATH%", self.home / "bin"
        shutil.copy(sys.executable, folder / "node.exe")  # Python plays Node
        (folder / "cli.js").write_text("import sys; sys.argv.insert(1, 'claude')\n" + STAND_IN)
        (folder / "claude.cmd").write_text('@ECHO off\nendLocal & "%_prog%"  "%dp0%\\cli.js" %*\n')
        home = os.path.dirname(sys.executable)
        env = {"PYTHONHOME": home, "PATH": self.env["PATH"] + os.pathsep + home}
        result = self.finish("hi", "-m", model, "--access", "read-only", env=env)
        self.assertEqual(self.call_of(result["pid"])["argv"][-2:], ["--model", model])
        self.assertEqual(os.listdir(self.work), [])


# === 10. MCP =====================================================================================


class Protocol(Case):
    def test_the_tool_list(self):
        self.configure({"model_aliases": {f"alias{n}": {"model": "opus"} for n in range(500)}})
        answer = self.server(revision=None).ask("tools/list", {"_meta": MODERN})
        self.assertLessEqual(len(json.dumps(answer, separators=(",", ":"))), 7000)
        tools = answer["result"]["tools"]
        names = "run list_processes get_result wait peek kill_process cleanup_processes"
        names += " doctor models worktree"
        self.assertEqual([tool["name"] for tool in tools], names.split())
        self.assertRegex(json.dumps(tools[0]), "sonnet.*gpt-6.3-astra.*claude-ultra.*alias1")
        self.assertEqual(
            [t["name"] for t in tools if not t["annotations"].get("readOnlyHint")],
            ["run", "kill_process", "cleanup_processes", "worktree"],
        )

    def test_eras(self):
        client, version = self.server(revision=None), f"{META}protocolVersion"
        self.assertEqual(client.result("ping"), {})
        self.assertEqual(list(client.result("tools/list")), ["tools"])
        found = client.result("server/discover", _meta=MODERN)
        self.assertEqual((found["supportedVersions"][0], found["ttlMs"]), ("2026-07-28", 0))
        error = client.error("tools/list", _meta={**MODERN, version: "1"})
        self.assertEqual((error["code"], error["data"]["requested"]), (-32022, "1"))
        self.assertEqual(client.error("tools/list", _meta={version: "2026-07-28"})["code"], -32602)
        self.assertEqual(client.error("ping", _meta=MODERN)["code"], -32601)
        failed = client.result("tools/call", name="get_result", _meta=MODERN)
        self.assertEqual((failed["isError"], failed["resultType"]), (True, "complete"))
        for asked, given in [("2024-11-05",) * 2, ("2026-07-28", "2025-11-25"), ([], "2025-11-25")]:
            opened = client.result("initialize", protocolVersion=asked)
            self.assertEqual(opened["protocolVersion"], given)
        self.assertEqual(list(client.result("tools/list")), ["tools"])
        self.assertEqual(client.error("resources/list")["code"], -32601)

    def test_only_gemini_gets_the_structured_content_that_it_needs(self):
        client = self.server()
        self.assertEqual(list(client.call("list_processes")["result"]), ["content"])
        client.ask("initialize", {**LEGACY, "clientInfo": {"name": "gemini-cli-mcp-client"}})
        self.assertEqual(client.call("list_processes")["result"]["structuredContent"], {})

    def test_each_line_of_junk_gets_one_error(self):
        client = self.server()
        for line, code in [
            (b"junk", -32700),
            (b"\xff", -32700),
            (b"[" * 999_999, -32700),
            (b'{"id":NaN}', -32700),
            (b"7", -32600),
            (b"[]", -32600),
            (b'{"jsonrpc":"2.0","id":null,"method":"ping"}', -32600),
            (b'{"jsonrpc":"2.0","id":true,"method":"ping"}', -32600),
            (b" " * 2**26 + b"{}", -32600),
        ]:
            client.received.clear()
            client.write(line + b'\n\r\n{"method":7}\n{"id":1,"result":{}}\n')
            client.ask("ping")
            self.assertEqual(
                [(m.get("id"), m["error"]["code"]) for m in client.received[:-1]], [(None, code)]
            )

    def test_a_malformed_call_is_invalid_params(self):
        client, params = self.server(), {"name": "run", "arguments": []}
        client.write({"jsonrpc": "2.0", "id": 0, "method": "tools/call", "params": params})
        self.assertEqual(client.answer(0)["error"]["code"], -32602)
        self.assertEqual(client.call("rn")["error"]["code"], -32602)

    def test_batches_only_in_their_revision(self):
        client = self.server(revision="2025-03-26")
        call = {"jsonrpc": "2.0", "id": "b", "method": "tools/call", "params": {"name": "models"}}
        client.write([{"jsonrpc": "2.0", "method": "x"}])
        client.write([{"jsonrpc": "2.0", "id": "a", "method": "ping"}, {"method": "x"}, call])
        eventually(lambda: len(client.received) == 2)
        self.assertEqual({answer["id"] for answer in client.received[1]}, {"a", "b"})

    def test_bad_arguments_are_tool_errors(self):
        client = self.server()
        for tool, arguments, expected in [
            ("run", {"prompt": "x", "workFolder": "~", "acces": "edit"}, "did you mean access"),
            ("run", {"prompt": "x"}, "workFolder"),
            ("run", {"prompt": 5, "workFolder": "~"}, "prompt must be text"),
            ("run", {"prompt": "\ud800", "workFolder": "~"}, "Unicode"),
            ("run", {"prompt": "x", "workFolder": "a\0"}, "NUL"),
            ("run", {"prompt": "x", "workFolder": "~/\ud800"}, "does not exist"),
            ("run", {"prompt": "x", "workFolder": "~", "wait": "no"}, "true or false"),
            ("get_result", {"pid": "one"}, "pid"),
            ("get_result", {"pid": True}, "pid"),
            ("get_result", {"pid": 5}, "PID 5 not found"),
            ("wait", {"pids": []}, "pids"),
            ("wait", {"pids": [1.5]}, "1.5"),
            ("peek", {"pids": [*range(1, 40)]}, "32"),
            ("worktree", {"pid": 1, "action": "merge"}, "diff, apply, undo, discard"),
        ]:
            with self.subTest(arguments):
                self.assertIn(expected, client.refusal(tool, **arguments))

    def waiting(self, client):
        """Begin a call that waits for a run at the gate. Return its number once it is waiting."""
        start = {"prompt": script("gate(); say('x')"), "workFolder": str(self.work), "wait": True}
        number = client.begin("run", {"progressToken": 0}, **start)
        eventually(lambda: client.notices("notifications/progress"))
        return number

    def test_a_wait_reports_progress(self):
        self.waiting(client := self.server())
        first, second, *_ = eventually(
            lambda: (notices := client.notices("notifications/progress"))[1:] and notices
        )
        self.assertEqual(
            [(p["progressToken"], p["progress"]) for p in (first, second)], [(0, 1), (0, 2)]
        )

    def test_a_wait_blocks_no_other_call(self):
        number = self.waiting(client := self.server())
        self.assertEqual([row["status"] for row in client.tool("list_processes")], ["running"])
        self.assertNotIn(number, client.answers)

    def test_a_cancelled_wait_leaves_the_run_going(self):
        client = self.server()
        client.cancel(number := self.waiting(client))
        (row,) = client.tool("list_processes")
        self.open_gate()
        self.assert_answer(client.tool("wait", pids=[row["pid"]])[0], "x")
        client.close()
        self.assertNotIn(number, client.answers)

    def slow_run(self):
        """A client, and a run that outlasts the usual wait."""
        self.alter("SHORT_WAIT_SECONDS = 50", "SHORT_WAIT_SECONDS = 0.2")
        return self.server(), self.start(script("gate()"))

    def test_run_gives_the_pid_back_in_time_despite_a_progress_token(self):
        given = {"prompt": script("gate()"), "workFolder": str(self.work), "wait": True}
        result = self.slow_run()[0].tool("run", _meta={"progressToken": 1}, **given)
        self.assertEqual((result["status"], result["timed_out"]), ("running", True))

    def test_wait_returns_before_a_client_would_give_up(self):
        client, pid = self.slow_run()
        self.assertTrue(client.tool("wait", pids=[pid])[0]["timed_out"])

    def assert_outlasts(self, client, number):
        eventually(lambda: client.notices("notifications/progress") or number in client.answers)
        self.open_gate()
        self.assertIn('"completed"', client.answer(number)["result"]["content"][0]["text"])

    def test_a_client_known_to_be_patient_waits_longer(self):
        client, pid = self.slow_run()
        client.ask("initialize", {**LEGACY, "clientInfo": {"name": "claude-code"}})
        self.assert_outlasts(client, client.begin("wait", {"progressToken": 1}, pids=[pid]))

    def test_a_timeout_of_zero_is_no_limit(self):
        client, pid = self.slow_run()
        number = client.begin("wait", {"progressToken": 1}, pids=[pid], timeout="0")
        self.assert_outlasts(client, number)

    def test_too_many_requests_in_flight_are_refused(self):
        client, pid = self.server(), self.start(script("gate()"))
        numbers = [client.begin("wait", pids=[pid], timeout=0) for _ in range(256)]
        self.assertIn("256", client.call("models")["error"]["message"])
        self.open_gate()
        self.assertTrue(all("result" in client.answer(number) for number in numbers))
        self.assertIn("claude", client.tool("models"))

    def test_a_request_needs_no_initialize(self):
        self.assertEqual(self.server(revision=None).tool("list_processes"), [])

    def test_what_was_asked_is_answered_at_the_end_of_input(self):
        client = self.server()
        number = client.begin("run", prompt=script("gate()"), workFolder=str(self.work), wait=True)
        self.assertEqual((client.close(), client.process.returncode), ("", 0))
        result = json.loads(client.answer(number)["result"]["content"][0]["text"])
        self.assertEqual((result["status"], result["timed_out"]), ("running", True))

    @posix
    def test_a_signal_ends_the_server(self):
        for number in (signal.SIGINT, signal.SIGTERM):
            client = self.server()
            client.process.send_signal(number)
            self.assertEqual((client.process.wait(30), client.close()), (0, ""))

    @posix
    def test_a_closed_output_ends_the_server(self):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with subprocess.Popen(self.argv("mcp"), env=self.env, bufsize=0, **pipes) as server:
            server.stdout.close()
            server.stdin.write(
                json.dumps(
                    {"jsonrpc": "2.0", "id": 1, "method": "tools/list", "params": {"_meta": MODERN}}
                ).encode()
                + b"\n"
            )
            self.assertEqual(server.wait(30), 0)

    def test_a_long_answer_is_paged(self):
        answer, client = 'é😀"\n' * 20_000, self.server()
        long = self.finish(script("tool('ls', 'x' * 99999); say('é😀\"\\n' * 20000)"))
        self.assert_answer(long, answer)
        pieces, page = [], {"next_offset": 0}
        while "next_offset" in page:
            page = client.tool("get_result", pid=long["pid"], offset=page["next_offset"])
            pieces.append(page["agentOutput"]["message"])
        self.assertEqual("".join(pieces), answer)
        self.assertIn("é😀", client.text("get_result", pid=long["pid"]))

    def test_long_answers_share_the_reply(self):
        answer, client = 'é😀"\n' * 20_000, self.server()
        long = self.finish(script("tool('ls', 'x' * 99999); say('é😀\"\\n' * 20000)"))
        short, noisy = (
            self.finish()["pid"],
            self.finish(script("raw('x' * 99999); sys.exit(1)"))["pid"],
        )
        results = client.tool("wait", pids=[long["pid"], short, noisy], verbose=True)
        self.assertEqual(
            [set(r.get("truncated", ())) for r in results], [{"tools"}, set(), {"stdout"}]
        )
        self.assert_answer(results[1], "OK")
        self.assertEqual(
            {r["status"] for r in client.tool("wait", pids=[long["pid"]] * 400)}, {"completed"}
        )
        event = client.tool("peek", pids=[long["pid"]], cursor="start")["processes"][0]["events"][0]
        self.assertTrue(answer.startswith(event["text"]) and os.path.exists(event["full_text"]))


class Tasks(Case):
    DECLARED = {**MODERN, f"{META}clientCapabilities": {"extensions": {f"{META}tasks": {}}}}

    def setUp(self):
        super().setUp()
        self.alter("TASK_SECONDS = 5", "TASK_SECONDS = 0.2")
        self.alter("SHORT_WAIT_SECONDS = 50", "SHORT_WAIT_SECONDS = 0.4")
        self.client = self.server(revision=None)

    def call(self, tool, meta=DECLARED, **arguments):
        return self.client.result("tools/call", name=tool, arguments=arguments, _meta=meta)

    def slow(self, gate="go"):
        return self.start(script(f"gate({gate!r}); say('late')"))

    def task(self):
        """A run that goes on, and the task that waits for it."""
        pid = self.slow()
        return pid, self.call("wait", pids=[pid])["taskId"]

    def ask(self, method, task):
        return self.client.ask(f"tasks/{method}", {"taskId": task, "_meta": self.DECLARED})

    def status(self, task):
        return self.ask("get", task)["result"]["status"]

    def reply(self, task):
        eventually(lambda: self.status(task) == "completed")
        return self.ask("get", task)["result"]["result"]

    def value(self, reply):
        self.assertEqual(reply["resultType"], "complete")
        return json.loads(reply["content"][0]["text"])

    def test_the_extension_is_announced(self):
        found = self.client.result("server/discover", _meta=MODERN)
        self.assertEqual(found["capabilities"]["extensions"], {f"{META}tasks": {}})

    def test_a_slow_run_becomes_a_task_that_ends_with_its_result(self):
        prompt = script("gate(); say('late')")
        task = self.call("run", prompt=prompt, workFolder=str(self.work), wait=True)
        self.assertEqual((task["resultType"], self.status(task["taskId"])), ("task", "working"))
        self.open_gate()
        self.assert_answer(self.value(self.reply(task["taskId"])), "late")

    def test_a_wait_that_is_over_is_no_task(self):
        self.assert_answer(self.value(self.call("wait", pids=[self.finish()["pid"]]))[0], "OK")

    def test_a_request_that_does_not_declare_them_gets_none(self):
        pid, _ = self.task()
        self.assertTrue(self.value(self.call("wait", MODERN, pids=[pid]))[0]["timed_out"])

    def test_an_older_revision_gets_none(self):
        meta = {**self.DECLARED, f"{META}protocolVersion": "2025-11-25"}
        self.assertEqual(list(self.call("wait", meta, pids=[self.slow()])), ["content"])

    def test_a_wait_with_a_timeout_is_no_task(self):
        reply = self.call("wait", pids=[self.slow()], timeout=0.5)
        self.assertTrue(self.value(reply)[0]["timed_out"])

    def test_a_task_waits_for_every_run(self):
        pids = [self.slow("a"), self.start(script("gate()"), "--cwd", self.home)]
        task = self.call("wait", pids=pids)["taskId"]
        self.open_gate("a")
        self.wait(pids[0])
        self.assertEqual(self.status(task), "working")

    def test_a_task_for_any_run_ends_with_the_first(self):
        pids = [self.slow("a"), self.start(script("gate()"), "--cwd", self.home)]
        task = self.call("wait", pids=pids, any=True)["taskId"]
        self.open_gate("a")
        statuses = [result["status"] for result in self.value(self.reply(task))]
        self.assertEqual(statuses, ["completed", "running"])

    def test_a_task_survives_the_server(self):
        _, task = self.task()
        kill_hard(self.client.process.pid)
        self.client = self.server(revision=None)
        self.open_gate()
        self.assert_answer(self.value(self.reply(task))[0], "late")

    def test_a_killed_run_ends_its_task(self):
        pid, task = self.task()
        self.json("kill", pid)
        self.assert_failure(self.value(self.reply(task))[0], "killed")

    def test_cancelling_stops_no_run(self):
        pid, task = self.task()
        self.assertEqual(self.ask("cancel", task)["result"]["resultType"], "complete")
        self.open_gate()
        self.assert_answer(self.wait(pid), "late")
        self.assertEqual(self.status(task), "cancelled")

    def test_an_unknown_id_is_an_error(self):
        self.task()
        for task in ("0" * 32, "../lock", "", 7, None):
            for method in ("get", "update", "cancel"):
                self.assertEqual(self.ask(method, task)["error"]["code"], -32602)

    def test_asking_needs_the_declaration(self):
        error = self.client.error("tasks/get", taskId=self.task()[1], _meta=MODERN)
        self.assertEqual(error["code"], -32021)

    def finished_task(self):
        _, task = self.task()
        self.open_gate()
        eventually(lambda: self.json("ps")[0]["status"] == "completed")
        return task

    def test_a_result_that_was_not_fetched_is_unread(self):
        task = self.finished_task()
        self.json("cleanup")
        self.assert_answer(self.value(self.reply(task))[0], "late")

    def test_a_result_that_was_fetched_is_read(self):
        self.reply(self.finished_task())
        self.json("cleanup")
        self.assertEqual(self.json("ps"), [])

    def test_a_task_goes_with_its_run(self):
        task = self.finished_task()
        self.json("cleanup", "--force")
        self.assertEqual(self.ask("get", task)["error"]["code"], -32602)


# === 11. Proxy ===================================================================================

TOKEN, PASSWORD = "qcli_pat_secret", " pass phrase "
READ, WRITE = {"name": "read", "annotations": {"readOnlyHint": True}}, {"name": "write", "x": [1.5]}
# Self-signed for 127.0.0.1, from 2000 to 2100. The key guards nothing but the mock.
CERTIFICATE = """\
-----BEGIN PRIVATE KEY-----
MIGHAgEAMBMGByqGSM49AgEGCCqGSM49AwEHBG0wawIBAQQgcVnNiLB7AOWNH/u/
MAu6EHjUauNoY54WR7KDD83zp7uhRANCAAS4rGUi0TfMsoe1BYxdBzBQuczWYPQZ
sbMJCBdNDG8DCwEBJelLSgEoZh1GdzMhXgXQhgaHAPbidi/kVuF99MpQ
-----END PRIVATE KEY-----
-----BEGIN CERTIFICATE-----
MIIBUTCB+KADAgECAgEBMAoGCCqGSM49BAMCMA8xDTALBgNVBAMMBHRlc3QwIBcN
MDAwMTAxMDAwMDAwWhgPMjEwMDAxMDEwMDAwMDBaMA8xDTALBgNVBAMMBHRlc3Qw
WTATBgcqhkjOPQIBBggqhkjOPQMBBwNCAAS4rGUi0TfMsoe1BYxdBzBQuczWYPQZ
sbMJCBdNDG8DCwEBJelLSgEoZh1GdzMhXgXQhgaHAPbidi/kVuF99MpQo0MwQTAP
BgNVHREECDAGhwR/AAABMA8GA1UdEwEB/wQFMAMBAf8wHQYDVR0OBBYEFM38GFu5
9TE6x2OOMTw+Orq0bJRNMAoGCCqGSM49BAMCA0gAMEUCIDsEBC4wX0wwZe5iqUUs
DOV7ie0wJ2WeMVwnkOl5ictYAiEAyPSrwikVygfsXuiUD7PwtC8gWRHGib4HL+DI
BpU76Pg=
-----END CERTIFICATE-----
"""


class Mock(http.server.ThreadingHTTPServer):
    """A Qodalis server that can also do what the real one never does. `tricks` maps a method to
    functions, each of which handles one request for it in place of the usual answer."""

    request_queue_size = 128

    def __init__(self, port=0, certificate=None):
        super().__init__(("127.0.0.1", port), MockHandler)
        self.url = f"{'https' if certificate else 'http'}://127.0.0.1:{self.server_port}"
        if certificate:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(certificate)
            self.socket = context.wrap_socket(self.socket, server_side=True)
        self.seen, self.tricks, self.tools, self.connections = [], {}, [READ, WRITE], []
        self.tokens, self.session, self.released = {TOKEN}, None, threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def handle_error(self, request, address):
        if not isinstance(sys.exc_info()[1], OSError):
            super().handle_error(request, address)

    def get_request(self):
        self.connections.append(accepted := super().get_request())
        return accepted

    def of(self, method):
        return [request for request in list(self.seen) if request["method"] == method]

    def stop(self):
        self.released.set()
        self.shutdown()
        self.server_close()
        for connection, _ in self.connections:
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)


class MockHandler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        mock, size = self.server, int(self.headers.get("Content-Length", 0))
        self.message = json.loads(self.rfile.read(size) or "{}")
        method = (
            "sign-in" if "username" in self.message else self.message.get("method", self.command)
        )
        mock.seen.append(
            {
                **self.message,
                "method": method,
                "headers": self.headers,
                "path": self.path,
                "peer": self.client_address,
            }
        )
        if mock.tricks.get(method):
            return mock.tricks[method].pop(0)(self)
        if method == "sign-in":
            if self.message["password"] != PASSWORD:
                return self.reply(401, {"error": f"{self.message['password']} is wrong"})
            mock.tokens.add(token := f"session-secret-{len(mock.seen)}")
            return self.reply(201, {"token": token})
        given = self.headers.get("Authorization", "")
        if given.removeprefix("Bearer ") not in mock.tokens:
            return self.reply(401, {"error": f"bad {given}"})
        if method != "initialize" and self.headers.get("Mcp-Session-Id") != mock.session:
            return self.reply(404, {})
        if "id" not in self.message or "method" not in self.message:
            return self.reply(202, b"")
        opened = {"protocolVersion": "2025-06-18", "instructions": "Mind the gap."}
        called = {
            "content": [{"type": "text", "text": "é\u2028"}],
            "structuredContent": self.message["params"],
        }
        result = {"initialize": opened, "tools/list": {"tools": mock.tools}}.get(method, called)
        return self.reply(200, self.answer(result), {"Mcp-Session-Id": mock.session})

    do_GET = do_DELETE = do_POST

    def answer(self, result):
        return {"jsonrpc": "2.0", "id": self.message["id"], "result": result}

    def reply(self, status, body, headers=None):
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(data), **(headers or {})}.items():
            if value is not None:
                self.send_header(name, value)
        self.end_headers()
        self.wfile.write(data)

    def stream(self, *events):
        self.close_connection = True
        text = "".join(
            e if isinstance(e, str) else f"data: {json.dumps(e)}\r\n\r\n" for e in events
        )
        self.reply(
            200,
            text.encode(),
            {"Content-Type": "text/event-stream; charset=utf-8", "Content-Length": None},
        )

    def reset(self):
        self.connection.setsockopt(
            socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("HH" if WINDOWS else "ii", 1, 0)
        )
        self.close_connection = True

    def stall(self):
        self.server.released.wait(60)

    def log_message(self, *_):
        pass


class Proxy(Case):
    def setUp(self):
        super().setUp()
        self.mock = Mock()
        self.addCleanup(self.mock.stop)

    def proxy(self, mode="proxy", revision="2025-11-25", **settings):
        login = {"USER": "ops"} if "PASSWORD" in settings else {"TOKEN": TOKEN}
        env = {f"QCLI_{k}": v for k, v in {"URL": self.mock.url, **login, **settings}.items()}
        client = self.server({**env, "http_proxy": self.mock.url}, mode, revision=revision)
        self.addCleanup(
            lambda: self.assertNotRegex(client.close() + str(client.received), "secret|phrase")
        )
        return client

    def test_a_large_call_arrives_whole_both_ways(self):
        arguments = {"value": 'é "arguments": {} \u2028\n' * 9000, "result": {"n": 1}}
        result = self.proxy().call(self.mock.tools[0]["name"], **arguments)["result"]
        self.assertEqual(result["structuredContent"]["arguments"], arguments)

    def test_a_large_failure_is_redacted(self):
        failure = {"isError": True, "content": [{"type": "text", "text": "x" * 70_000 + TOKEN}]}
        self.mock.tricks["tools/call"] = [lambda h: h.reply(200, h.answer(failure))]
        self.assertIn("x[hidden]", self.proxy().refusal(self.mock.tools[0]["name"]))

    def test_it_connects_only_when_needed(self):
        self.assertIn(self.mock.url, self.proxy().opened["instructions"])
        self.assertEqual(self.mock.seen, [])

    def test_tools_pass_through(self):
        self.assertEqual(self.proxy().ask("tools/list")["result"]["tools"], [READ, WRITE])

    def test_a_call_passes_through(self):
        result = self.proxy().call("write", _meta={**MODERN, "trace": 1}, a=[None])["result"]
        self.assertEqual(result["content"], [{"type": "text", "text": "é\u2028"}])
        self.assertEqual(
            result["structuredContent"],
            {"name": "write", "arguments": {"a": [None]}, "_meta": {"trace": 1}},
        )

    def test_one_session_serves_every_request(self):
        client = self.proxy()
        client.names()
        client.text("write")
        self.assertEqual(
            [r["method"] for r in self.mock.seen],
            ["initialize", "notifications/initialized", "tools/list", "tools/call"],
        )
        self.assertEqual(len({r["peer"] for r in self.mock.seen[:3]}), 1)
        self.assertEqual(self.mock.seen[-1]["headers"]["MCP-Protocol-Version"], "2025-06-18")

    def test_a_local_server_is_reached_directly(self):
        self.proxy().names()
        paths = {r["path"] for r in self.mock.seen}  # by way of http_proxy they would be URLs
        self.assertEqual(paths, {"/api/qcli/mcp"})

    def test_the_servers_instructions_pass_through(self):
        (client := self.proxy()).names()
        found = client.result("server/discover", _meta=MODERN)
        self.assertIn("Mind the gap.", found["instructions"])

    FILTERS = {"READ_ONLY": "Yes", "TOOLS": " re*, ,", "EXCLUDE": "write,READ"}

    def test_filters_govern_listing(self):
        for name, value in self.FILTERS.items():
            self.assertEqual(self.proxy(**{name: value}).names(), ["read"])

    def test_filters_govern_calling(self):
        for name, value in self.FILTERS.items():
            error = self.proxy(**{name: value}).call("write")["error"]
            self.assertEqual((error["code"], f"QCLI_{name}" in error["message"]), (-32602, True))
        self.assertEqual(self.mock.of("tools/call"), [])

    def test_a_filter_that_matches_nothing_is_logged(self):
        (client := self.proxy(EXCLUDE="write,READ")).names()
        self.assertIn('"READ" in QCLI_EXCLUDE', client.close())

    def test_a_tool_that_stops_being_read_only_is_refused(self):
        client = self.proxy(READ_ONLY="1")
        client.text("read")
        self.mock.tools = [{"name": "read"}]
        self.assertIn("error", client.call("read"))
        self.assertEqual(len(self.mock.of("tools/call")), 1)

    def test_a_looping_list_ends(self):
        pages = [
            {"tools": [READ], "nextCursor": ""},
            *[{"tools": [WRITE], "nextCursor": "loop"}] * 2,
        ]
        self.mock.tricks["tools/list"] = [
            lambda h, p=page: h.reply(200, h.answer(p)) for page in pages
        ]
        client = self.proxy()
        self.assertEqual([client.names(), client.names()], [["read", "write"]] * 2)
        self.assertEqual(
            [r["params"].get("cursor") for r in self.mock.of("tools/list")], [None, "", "loop"]
        )

    def test_a_new_tool_is_announced(self):
        client = self.proxy()
        listen = client.send(
            "subscriptions/listen", {"_meta": MODERN, "notifications": {"toolsListChanged": True}}
        )
        client.names()
        self.mock.tools = [READ, {"name": "new"}]
        client.text("new")
        self.assertEqual(
            client.notices("notifications/tools/list_changed"),
            [None, {"_meta": {f"{META}subscriptionId": listen}}],
        )
        self.assertEqual(client.call("nope")["error"]["code"], -32602)
        client.close()
        self.assertEqual(client.answer(listen)["result"]["resultType"], "complete")

    def test_the_tool_cache_expires(self):
        self.alter("TOOLS_TTL_SECONDS = 60", "TOOLS_TTL_SECONDS = 0.2")
        client = self.proxy()
        self.assertEqual(client.names(), ["read", "write"])
        self.mock.tools = [READ]
        eventually(lambda: client.names() == ["read"])

    def sign_ins_after_a_burst(self, client):
        for number in [client.begin("write") for _ in range(20)]:
            self.assertIn("structuredContent", client.answer(number)["result"])
        return len(self.mock.of("sign-in"))

    def test_one_sign_in_is_shared(self):
        self.assertEqual(self.sign_ins_after_a_burst(self.proxy(PASSWORD=PASSWORD)), 1)

    def test_an_expired_sign_in_is_renewed_once(self):
        (client := self.proxy(PASSWORD=PASSWORD)).text("write")
        self.mock.tokens.clear()
        self.assertEqual(self.sign_ins_after_a_burst(client), 2)

    def test_it_signs_out_at_the_end(self):
        (client := self.proxy(PASSWORD=PASSWORD)).text("write")
        client.close()
        self.assertEqual(self.mock.seen[-1]["path"], "/api/v1/qcli/sessions/current")

    def test_wrong_passwords_are_never_tried_five_times(self):
        clients = [self.proxy(PASSWORD="wrong phrase") for _ in range(5)]
        for client, number in [(client, client.begin("read")) for client in clients * 3]:
            self.assertRegex(str(client.answer(number)), '"ops".*QCLI_PASSWORD')
        self.assertEqual(len(self.mock.of("sign-in")), 2)
        self.proxy(PASSWORD=PASSWORD).text("read")
        self.mock.seen.clear()
        for typo in "aaabcd":
            env = {"QCLI_URL": self.mock.url, "QCLI_USER": "ops", "QCLI_PASSWORD": typo * 9}
            self.cli("proxy", "--check", env=env, code=1)
        self.assertEqual(len(self.mock.of("sign-in")), 4)

    def test_a_client_whose_list_failed_hears_of_the_recovery(self):
        self.mock.tricks["tools/list"] = [lambda h: h.reply(503, {})]
        client = self.proxy()
        self.assertIn("503", client.error("tools/list")["message"])
        client.text("read")
        self.assertEqual(client.notices("notifications/tools/list_changed"), [None])

    def test_it_ends_cleanly_though_no_one_reads(self):
        env = {"QCLI_URL": self.mock.url, "QCLI_USER": "ops", "QCLI_PASSWORD": PASSWORD}
        params = {"name": "read", "arguments": {"a": "x" * 999_999}, "_meta": MODERN}
        request = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params}
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        with subprocess.Popen(self.argv("proxy"), env={**self.env, **env}, **pipes) as proxy:
            proxy.stdin.write(json.dumps(request).encode() + b"\n")
            proxy.stdin.close()
            self.assertEqual(proxy.wait(30), 0)
        self.assertEqual(self.mock.seen[-1]["path"], "/api/v1/qcli/sessions/current")

    def test_only_a_safe_call_is_sent_again(self):
        client = self.proxy()
        for trick in (MockHandler.reset, lambda h: h.stream(": nothing\n\n")):
            self.mock.seen.clear()
            self.mock.tricks["tools/call"] = [trick]
            self.assertIn("may have run", client.refusal("write"))
            self.assertEqual(len(self.mock.of("tools/call")), 1)
            self.mock.tricks["tools/call"] = [trick]
            client.text("read")
        for status in (303, 504):
            self.mock.tricks["tools/call"] = [lambda h, s=status: h.reply(s, {})]
            self.assertRegex(client.refusal("write"), f"{status}.*may have run")

    def test_a_closed_idle_connection_or_expired_session_costs_no_call(self):
        self.mock.session = "one"
        client, closed = self.proxy(), threading.Event()
        self.mock.tricks["tools/call"] = [
            lambda h: (
                h.reply(200, h.answer({})),
                h.connection.shutdown(socket.SHUT_RDWR),
                closed.set(),
            )
        ]
        client.call("write")
        closed.wait(30)
        client.text("write")
        self.mock.session = "two"
        client.text("write")
        client.close()
        self.assertEqual(
            (self.mock.seen[-1]["method"], self.mock.seen[-1]["headers"]["Mcp-Session-Id"]),
            ("DELETE", "two"),
        )

    def streamed(self, *events):
        """Call a tool whose stream has these events, then breaks off before the answer."""

        def answer(handler):
            handler.stream({"id": self.mock.of("tools/call")[0]["id"], "result": {"content": []}})

        self.mock.tricks["tools/call"] = [lambda h: h.stream(*events, "id: 7\nretry: 5\n\n")]
        self.mock.tricks["GET"] = [answer]
        client = self.proxy()
        result = client.call("write", _meta={"progressToken": "p"})["result"]
        self.assertEqual(result, {"content": []})
        return client

    def test_a_streams_progress_is_relayed(self):
        method, params = "notifications/progress", {"progressToken": "p", "progress": 1}
        client = self.streamed({"method": method, "params": params})
        self.assertEqual(client.notices(method), [params])

    def test_a_ping_in_a_stream_is_answered(self):
        self.streamed({"id": "s", "method": "ping"})
        self.assertEqual([(r["id"], r["result"]) for r in self.mock.of("POST")], [("s", {})])

    def test_a_broken_stream_is_resumed(self):
        self.streamed("data:\n\n")
        self.assertEqual(self.mock.of("GET")[0]["headers"]["Last-Event-ID"], "7")

    def test_a_dripping_reply_times_out(self):
        def drip(handler):
            while not handler.server.released.wait(0.05):
                handler.wfile.write(b"H")

        client = self.proxy(REQUEST_TIMEOUT="1e3")
        self.mock.tricks["tools/call"] = [drip]
        self.assertRegex(client.refusal("write"), "1000 ms.*QCLI_REQUEST_TIMEOUT.*may have run")

    def test_a_stalled_opening_times_out(self):
        self.mock.tricks["initialize"] = [MockHandler.stall]
        self.assertIn(
            "QCLI_CONNECTION_TIMEOUT", self.proxy(CONNECTION_TIMEOUT="500").refusal("read")
        )

    def test_cancellation_touches_only_its_own_call(self):
        client = self.proxy()
        self.mock.tricks["tools/call"] = [MockHandler.stall] * 2
        cancelled, abandoned = client.begin("write", n=1), client.begin("write", n=2)
        eventually(lambda: not self.mock.tricks["tools/call"])
        client.text("read")
        client.cancel(cancelled)
        (notice,) = eventually(lambda: self.mock.of("notifications/cancelled"))
        (sent,) = [r for r in self.mock.of("tools/call") if r["params"]["arguments"] == {"n": 1}]
        self.assertEqual(notice["params"]["requestId"], sent["id"])
        client.close()
        self.assertNotIn(cancelled, client.answers)
        self.assertIn("may have taken effect", str(client.answer(abandoned)))

    def test_no_credential_follows_a_redirect_to_another_origin(self):
        other = Mock()
        self.addCleanup(other.stop)
        for status in (302, 307):
            self.mock.tricks["sign-in"] = [
                lambda h, s=status: h.reply(s, b"", {"Location": other.url + h.path})
            ]
            self.assertIn("redirect", self.proxy(PASSWORD=PASSWORD).refusal("read"))
        self.assertEqual(other.seen, [])

    def test_a_redirect_on_the_server_is_followed(self):
        self.mock.tricks["tools/call"] = [lambda h: h.reply(307, b"", {"Location": "/moved"})]
        self.proxy().text("write")
        self.assertEqual(self.mock.seen[-1]["path"], "/moved")

    def test_each_failure_has_its_sentence(self):
        client = self.proxy()
        for status, body, expected in [
            (401, {"error": TOKEN}, "401.*QCLI_TOKEN.*token create"),
            (403, {"error": "nope"}, "403.*nope.*commands:execute"),
            (404, {}, "/api/qcli/mcp.*`mcp` option"),
            (500, b"oops", "500"),
            (202, b"", "no MCP answer"),
            (200, b"<html>", "no MCP answer"),
        ]:
            self.mock.tricks["tools/call"] = [lambda h, s=status, b=body: h.reply(s, b)]
            self.assertRegex(client.refusal("read"), f"{self.mock.url}.*{expected}")
        error = {"code": -32602, "message": f"no {TOKEN}", "data": [1]}
        self.mock.tricks["tools/call"] = [
            lambda h: h.reply(200, {"id": h.message["id"], "error": error})
        ]
        self.assertEqual(client.call("read")["error"], {**error, "message": "no [hidden]"})
        for status, expected in [
            (404, "users plugin.*QCLI_TOKEN"),
            (429, '"ops".*wait'),
            (201, "no session token"),
        ]:
            self.mock.tricks["sign-in"] = [lambda h, s=status: h.reply(s, {})]
            self.assertRegex(self.proxy(PASSWORD=PASSWORD).refusal("read"), expected)
        self.assertIn("QCLI_USER", self.proxy(TOKEN="").refusal("read"))
        with socket.socket() as closed:
            closed.bind(("127.0.0.1", 0))
            error = self.proxy(URL=f"http://127.0.0.1:{closed.getsockname()[1]}").ask("tools/list")[
                "error"
            ]
        self.assertEqual(error["code"], -32603)
        self.assertRegex(error["message"], "ECONNREFUSED.*QCLI_URL.*VPN")

    def test_tls_goes_through_https_proxy_with_no_credential_of_the_server(self):
        with socket.create_server(("127.0.0.1", 0)) as listener:
            listener.settimeout(30)
            env = {"QCLI_URL": "https://qodalis.invalid", "QCLI_TOKEN": TOKEN}
            env["HTTPS_PROXY"] = f"http://me:pw@127.0.0.1:{listener.getsockname()[1]}"
            self.server(env, "proxy").send("tools/list")
            with listener.accept()[0] as connection, connection.makefile("rb") as lines:
                head = b"".join(iter(lines.readline, b"\r\n"))
        self.assertRegex(
            head, b"(?s)^CONNECT qodalis.invalid:443 .*Basic " + base64.b64encode(b"me:pw")
        )
        self.assertNotIn(b"secret", head)

    def test_a_tools_own_failure_hides_the_token(self):
        failed = {"isError": True, "content": [{"type": "text", "text": f"no {TOKEN}"}]}
        self.mock.tricks["tools/call"] = [lambda h: h.reply(200, h.answer(failed))]
        self.assertEqual(self.proxy().refusal("read"), "no [hidden]")

    def test_a_required_password_change_is_named(self):
        for method in ("sign-in", "tools/call"):
            body = {"error": "password change required"}
            self.mock.tricks[method] = [lambda h, body=body: h.reply(403, body)]
            self.assertIn("change the password", self.proxy(PASSWORD=PASSWORD).refusal("read"))

    def sign_ins_in_five_starts(self):
        for _ in range(5):
            self.proxy(PASSWORD="wrong phrase").refusal("read")
        return len(self.mock.of("sign-in"))

    def test_wrong_passwords_are_counted_without_a_store(self):
        self.store.write_text("in the way")
        self.env["TMPDIR"] = str(self.home)
        self.assertEqual(self.sign_ins_in_five_starts(), 2)

    def test_sign_ins_whose_reply_was_lost_are_counted(self):
        self.mock.tricks["sign-in"] = [MockHandler.reset] * 10
        self.assertLess(self.sign_ins_in_five_starts(), 5)

    def test_all_pages_of_a_listing_share_one_deadline(self):
        def page(handler):
            handler.server.released.wait(0.3)
            handler.reply(200, handler.answer({"nextCursor": str(handler.message["id"])}))

        self.mock.tricks["tools/list"] = [page] * 20
        error = self.proxy(REQUEST_TIMEOUT="2000").error("tools/list")
        self.assertIn("QCLI_REQUEST_TIMEOUT", error["message"])

    def with_env_file(self, line, **env):
        (self.home / "q.env").write_text(f"QCLI_URL={self.mock.url}\nQCLI_TOKEN={TOKEN}\n{line}\n")
        return self.cli("proxy", "--env-file", "~/q.env", "--check", env=env, code=None)

    def test_a_setting_that_cannot_be_read_is_refused(self):
        for line in (
            *("QCLI_READ_ONLY: true", "QCLI_READ_ONLY", "set QCLI_READ_ONLY=1", "qcli_tools=read"),
            *('QCLI_EXCLUDE="a","write"', "QODALIS_CLI_EXCLUDE='a' write"),
        ):
            done = self.with_env_file(line)
            self.assertEqual((done.returncode, "Line 3" in done.err), (1, True), line)

    def test_an_empty_variable_hides_no_limit(self):
        for name, value in ("QCLI_READ_ONLY", ""), ("QODALIS_CLI_READ_ONLY", " "):
            done = self.with_env_file("QCLI_READ_ONLY=true\n# QCLI_TOOLS: all", **{name: value})
            self.assertEqual(json.loads(done.out)["tools"], ["read"])

    def test_bad_settings_are_refused_by_name(self):
        for settings, expected in [
            ({"URL": ""}, "QCLI_URL.*QODALIS_CLI_URL"),
            ({"URL": "localhost:8047"}, "localhost:8047"),
            ({"URL": "ftp://u:secret@h"}, "QCLI_URL"),
            ({"URL": "https://u:/secret@h"}, "QCLI_URL"),
            ({"TOKEN": "${QCLI_TOKEN}"}, "QCLI_TOKEN.*expand"),
            ({"TOKEN": "secret\nx"}, "QCLI_TOKEN"),
            ({"TOKEN": "secret", "USER": "u"}, "beside"),
            ({"USER": "u"}, "QCLI_PASSWORD"),
            ({"READ_ONLY": "maybe"}, 'QCLI_READ_ONLY is "maybe"'),
            ({"ENV_FILE": "no.env"}, "no.env"),
            *(({"REQUEST_TIMEOUT": bad}, f'"{bad}"') for bad in ("0", "1.5", "8s", "1_000", "inf")),
            ({"REQUEST_TIMEOUT": "0x1F4"}, '"0x1F4"'),
        ]:
            env = {f"QCLI_{k}": v for k, v in {"URL": self.mock.url, **settings}.items()}
            self.assertRegex(said := self.refusal("proxy", env=env), expected)
            self.assertNotIn("secret", said)
        self.assertIn("--env-file", self.refusal("proxy", "--envfile", code=2))
        self.assertEqual(self.cli("proxy", "-v").out, f"{ai_cli.__version__}\n")
        self.assertIn("QCLI_TRUST_CERT", self.cli("proxy", "-h").out)

    def test_check_with_an_env_file(self):
        lines = [
            "export QCLI_URL = http://loses",
            f'QCLI_PASSWORD="{PASSWORD}" # note',
            "QCLI_USER=ops # me",
            "QCLI_TOOLS= # all",
            "junk",
        ]
        (self.work / "q.env").write_bytes(b"\xef\xbb\xbf" + "\r\n".join(lines).encode())
        report = self.json(
            "proxy", "--env-file", "q.env", "--check", env={"QODALIS_CLI_URL": self.mock.url}
        )
        self.assertEqual(
            report, {"url": self.mock.url, "auth": "password", "tools": ["read", "write"]}
        )
        self.assertEqual(self.mock.seen[-1]["method"], "DELETE")

    def test_urls_are_normalised(self):
        for given, expected in {
            "https://Host:443/base/API/qcli/mcp/": "https://host/base",
            "http://u:p@bücher.example:80/a/c d?q#f": "http://xn--bcher-kva.example/a/c%20d",
            "http://[::1]:8047//": "http://[::1]:8047",
        }.items():
            self.assertEqual(ai_cli.load_proxy_config({"QCLI_URL": given}).url, expected)

    def test_embedding(self):
        config = ai_cli.load_proxy_config({"QCLI_URL": self.mock.url, "QCLI_TOKEN": TOKEN})
        remote, output = ai_cli.RemoteServer(config, log=lambda line: None), io.BytesIO()
        self.assertEqual(
            remote.call_tool("read", {"a": 1})["structuredContent"]["arguments"], {"a": 1}
        )
        request = {"jsonrpc": "2.0", "id": 1, "method": "tools/list", "params": {"_meta": MODERN}}
        ai_cli.ProxyServer(remote).serve(io.BytesIO(json.dumps(request).encode()), output)
        self.assertEqual(json.loads(output.getvalue())["result"]["tools"], [READ, WRITE])


class ProxyTls(Case):
    def setUp(self):
        super().setUp()
        self.pem = self.home / "test.pem"
        self.pem.write_text(CERTIFICATE)
        self.mock = Mock(certificate=self.pem)
        self.addCleanup(self.mock.stop)
        self.env |= {"QCLI_URL": self.mock.url, "QCLI_TOKEN": TOKEN}

    def check(self, code=0, **env):
        done = self.cli("proxy", "--check", env=env, code=code)
        self.assertEqual(bool(self.mock.seen), code == 0)
        return done.err

    def without_roots(self, system_roots, code):
        self.alter('SYSTEM_ROOTS = "/etc/ssl/cert.pem"', f"SYSTEM_ROOTS = {str(system_roots)!r}")
        return self.check(code, SSL_CERT_FILE="~/none", SSL_CERT_DIR="~/none")

    def test_an_unknown_certificate_is_refused(self):
        self.assertIn("not trusted", self.check(code=1))

    def test_a_certificate_for_another_name_is_refused(self):
        url = self.mock.url.replace("127.0.0.1", "localhost")
        self.assertIn("mismatch", self.check(code=1, QCLI_URL=url, SSL_CERT_FILE=str(self.pem)))

    def test_the_users_own_authority_is_trusted(self):
        self.check(SSL_CERT_FILE="~/test.pem")

    def test_the_check_can_be_turned_off(self):
        self.assertIn("not checked", self.check(QCLI_TRUST_CERT="true"))

    @posix
    def test_a_python_without_roots_uses_the_systems(self):
        self.without_roots(self.pem, code=0)

    @posix
    def test_with_no_roots_at_all_the_advice_is_to_install_them(self):
        self.assertIn("Install Certificates", self.without_roots(self.home / "none", code=1))


# === 12. Terminal and installation ===============================================================


def costing(dollars):
    usage = {"input_tokens": 10, "output_tokens": 5}
    return emit("result", result="OK", usage=usage, total_cost_usd=dollars) + "; sys.exit()"


def asking(*words):
    """A line with which an agent runs one of our commands, and answers with what it printed."""
    argv = f"[sys.executable, os.environ['AI_CLI_SCRIPT'], *{words}]"
    return f"say(subprocess.run({argv}, stdout=-1, stderr=-2, text=True).stdout)"


def pids_of(rows):
    return [row["pid"] for row in rows]


@posix
class TerminalCase(Case):
    def on_terminal(self, *words, env=None, until=None, then=None):
        """Run on an 80-column terminal. `then` is called with the process once `until` shows."""
        import fcntl
        import termios

        ours, theirs = os.openpty()
        fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 24, 80, 0, 0))
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
        shown = b""
        with subprocess.Popen(
            self.argv(*words), env={**self.env, **(env or {})}, cwd=self.work, **streams
        ) as process:
            os.close(theirs)
            with contextlib.suppress(OSError):
                while select.select([ours], [], [], 60)[0] and (data := os.read(ours, 65536)):
                    shown += data
                    if until and until.encode() in shown:
                        until = then(process)
        os.close(ours)
        return process.returncode, shown.decode().replace("\r\n", "\n")

    def screen(self, *words, colour=False):
        code, shown = self.on_terminal(*words, env={} if colour else {"NO_COLOR": "1"})
        self.assertEqual((code, "Traceback" in shown), (0, False), shown)
        return shown


class Terminal(TerminalCase):
    def hostile_run(self):
        prompt = "日本語 \x1b]0;title\x07" * 20 + "\n" + script(r"say('a\x1b[2Jb\x9b\rc')")
        return self.finish(prompt, "-m", "gemini-3.1-pro-preview-customtools")["pid"]

    def test_screens_fit(self):
        for words, expected in {
            "ps": f"{self.hostile_run()} +completed",
            "models": "sonnet",
            "--help": "cleanup",
            "run --help": "--follow-up RUN",
            "mcp --help": "stdio",
            "proxy --help": "QCLI_URL",
            "alias list": "codex-ultra +gpt-6-astra",
        }.items():
            self.assertRegex(shown := self.screen(*words.split()), expected)
            self.assertLessEqual(max(map(ai_cli.cells, shown.splitlines())), 80, words)
            self.assertNotIn("\x1b", shown)

    def test_control_characters_are_harmless(self):
        pid = self.hostile_run()
        for words in (["result", pid], ["logs", pid], ["result", pid, "--json"]):
            self.assertIn("[2Jb", shown := self.screen(*words))
            self.assertNotRegex(shown, "[\x1b\x9b\x07\r]")
        self.assertEqual(self.cli("result", pid, "--text").out, "a\\x1b[2Jb\\x9b\\rc\n")

    def test_statuses_have_colours(self):
        self.finish()
        self.assertIn("\x1b[32mcompleted", self.screen("ps", colour=True))

    def assert_views(self, *views):
        for words, expected in views:
            with self.subTest(words):
                self.assertRegex(self.screen(*words.split()), f"(?s){expected}")

    def test_the_views_of_runs(self):
        good = self.finish(script("tool('ls', 'a.txt'); say('fine')"))["pid"]
        denial = {"permission_denials": [{"tool_name": "Write"}]}
        failure = emit("result", is_error=True, result="Not logged in", **denial)
        bad = self.finish(script(failure, "sys.exit(1)"))["pid"]
        busy = self.start(script("say('at work'); gate()"))
        eventually(lambda: self.json("result", busy).get("doing"))
        self.assert_views(
            (f"result {good} --verbose", 'In .*Bash {"command":"ls"}.*fine.*10 tokens in, 5 out'),
            (f"result {bad}", r"Not logged in.*Denied: Write.*failed \(auth\).*doctor --deep"),
            (f"result {busy}", "running · .* · at work"),
            (f"wait {good} {bad}", f"── {good} claude completed.*fine.*── {bad} claude failed"),
            (f"peek {good} --cursor start --include-tool-calls", r"\$ ls.*fine.*--cursor \d+:"),
            (f"peek {good} 999999999", "nothing new.*process not found"),
            (f"logs {bad}", rf"{bad} failed \(auth\): Not logged in"),
            ("cleanup", f"Removed 2 runs and kept 1.*{busy}: it is still running"),
            (f"kill {busy}", "The run was stopped"),
            ("cleanup --force", "Removed 1 run "),
            ("ps", "No runs to list"),
            ("run hi", r"Started claude as run \d+.*ai-cli wait \d+"),
        )

    def test_the_views_of_settings(self):
        self.configure({"agents": {"own": {"command": ["none"]}}, "model_aliases": {"bad": 5}})
        self.assert_views(
            ("doctor", 'claude +~/bin/claude.*own +not found.*alias "bad".*doctor --deep'),
            ("doctor --deep", "codex +9.8.7, not logged in.*Log in: codex login"),
            ("models", 'yours +own.*alias "bad"'),
            ("alias add quick haiku", "Added quick in ~/.config.*quick +haiku +claude"),
            ("alias rm quick", "Removed quick"),
        )

    @needs_git
    def test_the_views_of_a_worktree(self):
        self.repository({"a": "old\n"})
        (self.work / "mine").write_text("uncommitted")
        pid = self.finish(script("write('a', 'new\\n'); os.remove('mine')"), "--worktree")["pid"]
        self.assert_views(
            (f"result {pid}", rf"modified a \(\+1 -1\).*kept +mine.*Next: ai-cli diff {pid}"),
            (f"diff {pid}", r"-old\n\+new"),
            (f"apply {pid}", "modified a.*Applied 1 change"),
            (f"diff {pid}", "No changes"),
            (f"undo {pid}", "Took back 1 change"),
            (f"discard {pid}", "Discarded 1 worktree"),
            (f"result {pid}", "has been discarded"),
        )

    THINKING = script("say('thinking' + ' hard'); gate()")

    def after_signal(self, number, *words):
        """The exit code of a command that is waiting for the one run, and how that stands."""
        code, _ = self.on_terminal(
            *words, until="thinking hard", then=lambda process: process.send_signal(number)
        )
        (row,) = self.json("ps")
        return code, row.get("error_kind", row["status"])

    def test_ctrl_c_under_run_kills(self):
        ending = self.after_signal(signal.SIGINT, "run", "--wait", self.THINKING)
        self.assertEqual(ending, (130, "killed"))

    def test_term_under_run_kills(self):
        ending = self.after_signal(signal.SIGTERM, "run", "--wait", self.THINKING)
        self.assertEqual(ending, (143, "killed"))

    def test_hup_under_run_kills(self):
        ending = self.after_signal(signal.SIGHUP, "run", "--wait", self.THINKING)
        self.assertEqual(ending, (129, "killed"))

    def test_ctrl_c_under_wait_leaves_the_run_going(self):
        ending = self.after_signal(signal.SIGINT, "wait", self.start(self.THINKING))
        self.assertEqual(ending, (130, "running"))

    def test_a_terminal_is_not_read_for_a_prompt(self):
        self.assertEqual(self.on_terminal("run")[0], 2)

    def test_a_closed_pipe_is_no_error(self):
        pid = self.cli("run", "-q", "--wait", script("say('x\\n' * 99999)")).out
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        with subprocess.Popen(self.argv("logs", int(pid)), env=self.env, **pipes) as logs:
            logs.stdout.close()
            self.assertEqual((logs.stderr.read(), logs.wait()), (b"", 0))


class Names(Case):
    def named(self, name, *words):
        return self.finish("hi", "--name", name, *words)["pid"]

    def test_a_name_goes_wherever_a_pid_does(self):
        pid, other = self.named("my fix"), self.finish()["pid"]
        self.assertEqual(self.json("result", "my fix")["pid"], pid)
        self.assertEqual(pids_of(self.json("wait", other, "my fix")), [other, pid])
        self.finish("", "--review", "my fix", "--after", "my fix")
        row = self.json("ps")[-1]
        self.assertEqual((row["review_of"], row["after"]), (pid, [pid]))
        self.assertEqual(self.json("cleanup", "my fix")["removedPids"], [pid])

    def test_a_name_means_its_newest_run(self):
        _, newest = self.named("fix"), self.named("fix")
        self.assertEqual(self.json("result", "fix")["pid"], newest)

    def test_a_follow_up_inherits_the_name(self):
        self.named("fix")
        follower = self.finish("more", "--follow-up", "fix")
        self.assertEqual((follower["name"], self.json("result", "fix")), ("fix", follower))

    def test_a_follow_up_may_have_its_own_name(self):
        first = self.named("fix")
        self.named("polish", "--follow-up", first)
        self.assertEqual(self.json("result", "fix")["pid"], first)

    def test_a_review_does_not_inherit_the_name(self):
        pid = self.named("fix")
        self.assertNotIn("name", self.finish("", "--review", "fix"))
        self.assertEqual(self.json("result", "fix")["pid"], pid)

    def test_a_name_that_would_be_misread_is_refused(self):
        for name in ("12", "1.5", "last", " last ", "-x", "a\nb"):
            self.assertIn("name", self.refusal("run", "hi", f"--name={name}", code=2))
        self.assertEqual(self.json("ps"), [])

    def test_a_mistyped_name_gets_a_hint(self):
        self.named("retries")
        self.assertIn("did you mean retries", self.refusal("result", "retreis", code=2))

    def test_a_run_in_a_folder_below_is_seen(self):
        (self.work / "sub").mkdir()
        pid = self.named("fix", "--cwd", "sub")
        self.assertEqual(pids_of(self.json("wait", "fix", "last")), [pid, pid])

    def test_runs_in_other_folders_are_not_seen(self):
        (sibling := self.home / "work2").mkdir()
        for folder in (sibling, self.home):
            self.named("fix", "--cwd", folder)
        for word in ("fix", "last"):
            self.assertIn("under this folder", self.refusal("result", word, code=2))

    def test_last_is_the_run_that_started_last(self):
        first, second = self.start(script("gate()")), self.finish()["pid"]
        self.open_gate()
        self.wait(first)
        self.assertEqual(self.json("result", "last")["pid"], second)

    def test_an_agent_never_means_its_own_run(self):
        earlier = self.named("fix")
        for word in ("fix", "last"):
            result = self.finish(script(asking("result", word)), "--name", "fix")
            self.assertEqual(json.loads(result["agentOutput"]["message"])["pid"], earlier)
            earlier = result["pid"]

    def test_a_client_can_name_a_run(self):
        pid = self.server().tool("run", prompt="hi", workFolder=str(self.work), name="fix")["pid"]
        self.assertEqual(self.wait("fix")["pid"], pid)


class NamedChains(Case):
    def test_a_kill_by_name_says_that_the_run_before_goes_on(self):
        first = self.start(script("gate()"), "--name", "job")
        self.start("more", "--follow-up", "job")
        self.assertIn(
            f"Run {first}, which it follows, goes on", self.json("kill", "job")["message"]
        )

    def test_a_follow_ups_prompt_file_is_in_the_shells_folder(self):
        pid = self.finish()["pid"]
        (self.home / "task").write_text("the right one")
        words = "--follow-up", pid, "--prompt-file", "task"
        self.assertEqual(
            self.call_of(self.start("", *words, cwd=self.home))["prompt"], "the right one"
        )


class Listing(Case):
    def listed(self, *words):
        return pids_of(self.json("ps", *words))

    def line_of(self, pid):
        return re.search(rf"(?m)^{pid} .*", self.cli("ps", "--text").out)[0]

    def test_it_shows_the_name(self):
        pid = self.finish("the task", "--name", "fix")["pid"]
        self.assertEqual(self.json("ps")[0]["name"], "fix")
        self.assertIn("fix: the task", self.line_of(pid))

    def test_it_shows_what_a_run_follows(self):
        first = self.finish()["pid"]
        second = self.finish("more", "--follow-up", first)["pid"]
        self.assertEqual([row.get("follows") for row in self.json("ps")], [None, first])
        self.assertIn(f"{first} more", self.line_of(second))

    def test_it_shows_the_cost(self):
        pid = self.finish(script(costing(0.25)))["pid"]
        self.assertEqual(self.json("ps")[0]["cost_usd"], 0.25)
        self.assertIn(" $0.25 ", self.line_of(pid))

    def test_it_ends_with_a_total(self):
        lines = costing(0.25), costing(1), "fail('no')"
        self.json("wait", *(self.start(script(line)) for line in lines))
        self.start(script("gate()"))
        total = self.cli("ps", "--text").out.splitlines()[-1]
        self.assertRegex(total, r"^4 runs . 1 going . 1 failed . \$1.25 \(2 unknown\)$")

    def test_here_is_this_folder_with_those_below(self):
        folders = self.work, self.work / "sub", self.home / "work2", self.home
        for folder in folders:
            folder.mkdir(exist_ok=True)
        pids = [self.finish("hi", "--cwd", folder)["pid"] for folder in folders]
        self.assertEqual((self.listed("--here"), self.listed()), (pids[:2], pids))

    def test_status_picks_runs(self):
        self.env["AI_CLI_MAX_PARALLEL"] = "1"
        good, bad = self.finish()["pid"], self.finish(script("fail('no')"))["pid"]
        busy, queued = self.start(script("gate()")), self.start()
        expected = {"completed": [good], "failed": [bad], "queued": [queued]}
        expected["running"] = [busy, queued]
        self.assertEqual({status: self.listed("--status", status) for status in expected}, expected)

    def test_an_unknown_status_is_refused(self):
        self.assertIn("completed", self.refusal("ps", "--status", "done", code=2))

    def test_quiet_prints_only_pids(self):
        self.assertEqual(self.cli("ps", "-q").out, "")
        first, second = self.start(), self.start()
        self.assertEqual(self.cli("ps", "-q").out, f"{first}\n{second}\n")


class ListedWork(WorktreeCase):
    def setUp(self):
        super().setUp()
        self.pid = self.change("write('gone', 'y'); write('run.sh', 'z')")

    def work_of_runs(self):
        return [(row.get("work"), row.get("unapplied_files")) for row in self.json("ps")]

    def test_work_is_waiting(self):
        self.assertEqual(self.work_of_runs(), [("waiting", 2)])
        self.assertRegex(self.cli("ps", "--text").out, "(?s) 2 files .*1 with work to apply")

    def test_a_run_that_changed_nothing_has_none(self):
        self.change("pass")
        self.assertEqual(self.work_of_runs()[1], (None, None))

    def test_work_is_applied(self):
        self.json("apply", self.pid)
        self.assertEqual(self.work_of_runs(), [("applied", None)])
        self.assertIn(" applied ", self.cli("ps", "--text").out)

    def test_work_is_branched(self):
        self.json("apply", self.pid, "--branch", "fix")
        self.assertEqual(self.work_of_runs(), [("branched", None)])

    def test_more_work_after_a_branch_is_waiting(self):
        self.json("apply", self.pid, "--branch", "fix")
        self.follow(self.pid, "write('f', 'x')")
        self.assertEqual(self.work_of_runs()[1][0], "waiting")

    def test_work_that_was_put_back_is_waiting_again(self):
        self.json("apply", self.pid)
        self.json("ps")
        self.git("checkout", "-q", ".")
        self.assertEqual(self.work_of_runs(), [("waiting", 2)])

    def test_undone_work_is_waiting_again(self):
        self.json("apply", self.pid)
        self.json("ps")
        self.json("undo", self.pid)
        self.assertEqual(self.work_of_runs(), [("waiting", 2)])

    def test_discarded_work_is_not_counted_as_to_apply(self):
        self.json("discard", self.pid)
        self.assertRegex(self.cli("ps", "--text").out, r"(?s) \(2 files\) .*\n1 run\n")

    def test_an_edit_by_hand_is_waiting(self):
        self.json("apply", self.pid)
        folder = Path(self.cli("open", "--path", self.pid).out[:-1])
        self.json("ps")
        (folder / "by hand").touch()
        self.assertEqual(self.work_of_runs(), [("waiting", 1)])

    @posix
    def test_the_work_of_a_run_that_was_never_measured_is_waiting(self):
        self.json("apply", self.pid)
        pid = self.start(
            script("gate(); write('f', 'x'); note('wrote'); gate('never')"), "--follow-up", self.pid
        )
        self.cli("diff", pid)
        self.open_gate()
        self.notes("wrote")
        kill_guard_first(pid)
        self.assert_failure(self.wait(pid), "lost")
        self.assertEqual(self.work_of_runs()[1], ("waiting", 1))

    def test_saved_work_is_still_waiting(self):
        self.json("discard", self.pid)
        self.assertEqual(self.work_of_runs(), [("waiting", 2)])

    def test_a_chains_work_is_listed_once(self):
        self.finish("", "--review", self.follow(self.pid, "write('f', 'x')"))
        self.assertEqual(self.work_of_runs(), [(None, None), ("waiting", 3), (None, None)])


class NarrowListing(TerminalCase):
    def test_like_prompts_are_told_apart(self):
        opening = "Read the contributing guide with care, then add type hints to every function in"
        modules = "parser", "lexer", "printer"
        pids = [self.finish(f"{opening} {module}.py, please")["pid"] for module in modules]
        shown = self.screen("ps")
        for pid, module in zip(pids, modules, strict=True):
            self.assertRegex(shown, f"(?m)^{pid} .*Read .*{module}")

    def test_a_long_folder_fits(self):
        (deep := self.work.joinpath(*["packages"] * 10, "app")).mkdir(parents=True)
        self.finish("hi", "--cwd", deep)
        self.assertIn("app", shown := self.screen("ps"))
        self.assertLessEqual(max(map(ai_cli.cells, shown.splitlines())), 80, shown)

    @needs_git
    def test_thirty_mixed_runs_fit(self):
        self.repository({"a": "old"})
        (other := self.work / "sub").mkdir()
        client, pids = self.server(), []
        for number in range(30):
            kind = [
                {"model": "gemini-3.1-pro-preview-customtools", "name": "a long name " * 8},
                {"prompt": "日本語 " * 40, "workFolder": str(other)},
                {"prompt": script(QUOTA)},
                {"prompt": script("write('a', 'new')", costing(12.5)), "worktree": number == 3},
                {"follow_up": pids[0] if pids else 0, "after": pids[:2]},
            ][number % 5]
            start = {"prompt": "word " * 40, "workFolder": str(self.work), **kind}
            pids.append(client.tool("run", **start)["pid"])
        self.json("wait", *pids)
        shown = self.screen("ps")
        self.assertLessEqual(max(map(ai_cli.cells, shown.splitlines())), 80, shown)
        whole = re.findall(r"(?m)^(\d+) +(?:completed|failed \(quota\)) ", shown)
        self.assertEqual(sorted(map(int, whole)), sorted(pids), shown)


class SeveralRuns(GitCase):
    def busy(self, *words):
        return self.start(script("gate()"), *words)

    def test_kill_reports_on_each(self):
        pids = [self.busy(), self.finish()["pid"], self.busy()]
        replies = self.json("kill", *pids)
        self.assertEqual(pids_of(replies), pids)
        self.assertEqual([r["status"] for r in replies], ["terminated", "completed", "terminated"])
        self.assertEqual(self.json("ps", "--status", "running"), [])

    def test_kill_stops_none_if_one_is_unknown(self):
        self.refusal("kill", pid := self.busy(), 999_999_999)
        self.assertEqual(self.json("result", pid)["status"], "running")

    def test_kill_lets_no_queued_run_start(self):
        self.env["AI_CLI_MAX_PARALLEL"] = "1"
        self.json("kill", self.busy(), queued := self.start())
        self.assert_failure(self.wait(queued), "killed")
        self.assertFalse((self.folder(queued) / "child-pid").exists())

    def test_bare_wait_is_all_that_is_going_under_this_folder(self):
        (self.work / "sub").mkdir()
        self.finish()
        self.busy("--cwd", self.home)
        pids = [self.busy(), self.busy("--cwd", "sub")]
        self.assertEqual(pids_of(self.json("wait", "--timeout", "0.1", code=124)), pids)

    def test_bare_wait_returns_at_once_if_nothing_is_going(self):
        self.finish()
        self.assertEqual((self.json("wait"), self.json("wait", "--any")), ([], []))
        self.assertIn("No run is going", self.cli("wait", "--text").err)

    def test_an_agents_bare_wait_leaves_out_its_own_run(self):
        result = self.finish(script(asking("wait", "--timeout", "30")))
        self.assertEqual(json.loads(result["agentOutput"]["message"]), [])

    def rivals(self):
        """Two runs that change the same file. Only the first passes its check."""
        self.repository({"a": "old\n"})
        work, words = r"write('a', 'one\ntwo\n')", ("--worktree", "--attempts", "1", "--verify")
        good = self.start(script(work, costing(0.25)), *words, "exit 0", "-m", "opus")
        return good, self.start(script("os.remove('a')"), *words, "exit 1", "-m", "gpt-5.5")

    def test_results_end_with_a_comparison(self):
        good, bad = self.rivals()
        head, first, second = self.cli("wait", good, bad, "--text").out.splitlines()[-3:]
        self.assertRegex(head, "^PID +STATUS +MODEL +VERIFY +LINES +TIME +COST +TASK$")
        self.assertRegex(first, rf"^{good} +completed +opus +passed +\+2 -1 +\d\S+ +\$0.25 +! ")
        self.assertRegex(
            second, rf"^{bad} +failed \(verify\) +gpt-5.5 +failed +\+0 -1 +\d\S+ +- +! "
        )

    def test_one_result_has_no_comparison(self):
        done = self.cli("wait", self.start(), "--text")
        self.assertNotIn("STATUS", done.out + done.err)

    def test_the_next_step_is_said_once(self):
        done = self.cli("wait", *self.rivals(), "--text")
        self.assertEqual((done.out + done.err).count("Next: ai-cli diff"), 1)

    def test_no_next_step_is_said_for_applied_work(self):
        self.wait(pid := self.rivals()[0])
        self.json("apply", pid)
        self.assertNotIn("Next:", self.cli("result", pid, "--text").err)

    def test_a_shared_remedy_is_said_once(self):
        pids = [self.start(script("fail('Not logged in')")) for _ in range(2)]
        done = self.cli("wait", *pids, "--text")
        self.assertEqual((done.out + done.err).count("doctor --deep"), 1)


class Opening(WorktreeCase):
    INTERFACE = """
import json, os, sys
typed = input()
print(json.dumps({"argv": sys.argv[1:], "cwd": os.getcwd(), "typed": typed}))
exec(typed)
"""

    def opened(self, pid, typed="pass", **options):
        """Open a run in a stand-in for the agent's own interface, which runs what is typed."""
        (self.home / "agent.py").write_text(self.INTERFACE)
        return self.json("open", pid, input=f"{typed}\n".encode(), **options)

    def test_each_agent_is_given_its_session_alone(self):
        flags = {"claude": "--resume", "codex": "resume", "gemini": "--resume"}
        flags |= {"opencode": "--session", "forge": "--conversation-id"}
        for result in self.json("wait", *(self.start("hi", "-m", m) for m in MODELS.values())):
            expected = [result["agent"], flags[result["agent"]], result["session_id"]]
            self.assertEqual(self.opened(result["pid"])["argv"], expected)

    def test_it_opens_in_the_agents_folder(self):
        pid = self.change("pass", words=("--worktree", "--cwd", "sub"))
        self.assertEqual(Path(self.opened(pid)["cwd"]), self.checkout(pid) / "sub")

    def test_the_exit_code_is_the_interfaces(self):
        self.opened(self.finish()["pid"], "sys.exit(7)", code=7)

    def test_what_is_done_there_is_listed_as_work(self):
        self.opened(pid := self.change("pass"), "open('f', 'w').close()")
        self.assertEqual((self.json("ps")[0].get("work"), self.pending(pid)), ("waiting", ["f"]))

    def test_a_discarded_worktree_is_checked_out_again(self):
        self.json("discard", pid := self.change("write('f', 'kiwi')"))
        self.assertEqual(Path(self.opened(pid)["cwd"], "f").read_text(), "kiwi")

    def test_a_run_that_is_going_is_refused(self):
        self.assertIn("still going", self.refusal("open", self.start(script("gate()"))))

    def test_a_session_that_another_run_is_using_is_refused(self):
        pid = self.finish("hi", "-m", "forge")["pid"]
        follower = self.start(script("gate()"), "--follow-up", pid)
        self.assertIn(f"Run {follower} is still going", self.refusal("open", pid))

    def test_a_worktree_that_another_run_is_using_is_refused(self):
        follower = self.start(script("gate()"), "--follow-up", pid := self.change("pass"))
        self.assertIn(f"Run {follower} is still going", self.refusal("open", pid))

    def test_a_worktree_is_not_discarded_under_an_open_session(self):
        argv = self.argv("discard", pid := self.change("pass"))
        self.opened(pid, f"import subprocess; sys.exit(subprocess.call({argv!r}))", code=1)
        self.assertTrue(self.checkout(pid).exists())

    def test_no_second_writer_joins_an_open_session(self):
        argv = self.argv("run", "more", "--follow-up", pid := self.change("pass"))
        self.opened(pid, f"import subprocess; sys.exit(subprocess.call({argv!r}))", code=1)
        self.assertEqual(len(self.json("ps")), 1)

    def test_a_run_without_a_session_is_refused(self):
        pid = self.finish(script("sys.exit(1)  # silent start"), "-m", "codex")["pid"]
        self.assertIn("no session", self.refusal("open", pid))

    def test_path_prints_the_folder_of_a_run_that_is_going(self):
        for words in ([], ["--worktree"]):
            pid = self.start(script("gate()"), *words)
            self.assertEqual(self.cli("open", pid, "--path").out, self.call_of(pid)["cwd"] + "\n")

    def test_path_has_the_work_after_a_discard(self):
        self.json("discard", pid := self.change("write('f', 'kiwi')"))
        self.assertEqual(Path(self.cli("open", pid, "--path").out[:-1], "f").read_text(), "kiwi")


@posix
class BashCompletion(Case):
    SHELL, OPENING = "bash", 'eval "$(ai-cli completion bash)"'

    def setUp(self):
        if not shutil.which(self.SHELL):
            self.skipTest(f"needs {self.SHELL}")
        super().setUp()
        self.cli("install", "--prefix", self.home)

    def test_a_name_is_completed(self):
        self.finish("hi", "--name", "retries")
        self.assertEqual(self.completed("result retr"), "retries")

    def test_a_name_runs_no_command(self):
        self.finish("hi", "--name", "l$(touch${IFS}mark)")
        self.assertEqual((self.completed("result l"), os.listdir(self.work)), ("last", []))

    def completed(self, typed):
        """Type after `ai-cli`, press Tab, and return the last word."""
        (self.home / f".{self.SHELL}rc").write_text(f"{self.OPENING}\nPS1=ready\n")
        ours, theirs = os.openpty()
        self.addCleanup(os.close, ours)
        options = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
        options |= {"env": {**self.env, "TERM": "xterm"}, "start_new_session": True}
        process = subprocess.Popen([self.SHELL, "-i"], cwd=self.work, **options)
        self.addCleanup(process.wait)
        self.addCleanup(process.kill)
        os.close(theirs)
        shown = b""
        for keys, awaited in ("", b"ready"), (f"ai-cli {typed}\t]\x01echo $((6*7)) \r", b"42 ai"):
            os.write(ours, keys.encode())
            while not re.search(awaited + b"(.*)]" * bool(keys), shown):
                self.assertTrue(select.select([ours], [], [], 60)[0], shown)
                shown += os.read(ours, 65536)
        return re.search(b"42 ai(.*)]", shown)[1].split()[-1].decode()

    def test_a_command(self):
        self.assertEqual(self.completed("unin"), "uninstall")

    def test_a_command_of_two_words(self):
        self.assertEqual(self.completed("alias l"), "list")

    def test_an_option_of_that_command(self):
        self.assertEqual(
            [self.completed("run --fo"), self.completed("discard --fo")], ["--follow-up", "--force"]
        )

    def test_an_options_choices(self):
        self.assertEqual(self.completed("run --access r"), "read-only")

    def test_a_model(self):
        self.assertEqual(self.completed("run -m hai"), "haiku")

    def test_a_run(self):
        pid = str(self.finish()["pid"])
        self.assertEqual(self.completed(f"result {pid[:-1]}"), pid)
        self.assertEqual(self.completed("run --follow-up la"), "last")

    def test_a_file(self):
        (self.work / "prompt.md").touch()
        self.assertEqual(self.completed("run --prompt-file pro"), "prompt.md")


class ZshCompletion(BashCompletion):
    SHELL = "zsh"
    OPENING = 'bindkey -e; autoload compinit; compinit -uD; eval "$(ai-cli completion zsh)"'


class FishCompletion(BashCompletion):
    SHELL = "fish"

    def completed(self, typed):
        argv = ["fish", "-c", f"ai-cli completion fish | source; complete -C 'ai-cli {typed}'"]
        offered = subprocess.check_output(argv, env=self.env, cwd=self.work, text=True)
        return offered.split()[0]


class Installing(Case):
    """From a lone copy of the script, as after a download."""

    def setUp(self):
        super().setUp()
        self.script_path = Path(shutil.copy(SCRIPT, self.home / "downloaded.py"))
        self.place = self.home / ".local"

    def program(self, name):
        return self.place / "bin" / (f"{name}.cmd" if WINDOWS else name)

    def output_of(self, *words):
        argv = [self.program("ai-cli"), *words]
        done = subprocess.run(argv, env=self.env, cwd=self.work, capture_output=True, text=True)
        self.assertEqual(done.returncode, 0, done.stderr)
        return done.stdout.strip()

    def installed_files(self):
        return sorted(path for path in self.place.rglob("*") if not path.is_dir())

    def client(self, *argv, **env):
        self.addCleanup((client := Client(argv, self.env | env, self.work)).close)
        return client

    def assert_entry_serves(self, printed):
        entry = json.loads(re.search(r'{"mcpServers".*', printed)[0])["mcpServers"]["ai-cli"]
        self.assertTrue(os.path.isabs(entry["command"]), entry)
        self.assertFalse(entry["command"].endswith(".cmd"))  # which a client cannot start
        client = self.client(entry["command"], *entry["args"])
        result = client.tool("run", prompt="hi", workFolder=str(self.work), wait=True)
        self.assert_answer(result, "OK")

    @posix
    def test_uninstall_finds_its_programs_when_lib_is_a_link(self):
        (self.home / "elsewhere").mkdir()
        self.place.mkdir()
        (self.place / "lib").symlink_to(self.home / "elsewhere")
        self.cli("install")
        self.output_of("uninstall")
        self.assertEqual(os.listdir(self.place / "bin"), [])

    def test_it_works_after_the_download_is_gone(self):
        self.cli("install")
        self.script_path.unlink()
        self.script_path = SCRIPT
        self.assertEqual(self.output_of("run", "--wait", "--text", "hi"), "OK")

    def test_it_starts_from_bytecode(self):
        self.cli("install")
        (compiled,) = self.place.rglob("ai_cli.*.pyc")
        before = compiled.stat().st_mtime_ns
        self.output_of("--version")
        self.assertEqual(compiled.stat().st_mtime_ns, before)

    def test_the_npm_tools_names_start_their_servers(self):
        self.addCleanup((mock := Mock()).stop)
        self.cli("install")
        for name, expected in ("ai-cli-mcp", "ai_cli_mcp"), ("mcp-cli", "@qodalis/mcp-cli"):
            client = self.client(self.program(name), QCLI_URL=mock.url)
            self.assertEqual(client.opened["serverInfo"]["name"], expected)

    def test_the_printed_entry_serves(self):
        self.assert_entry_serves(self.cli("install").out)

    def test_each_clis_line_has_full_paths(self):
        printed = self.cli("install").out
        for name in ("claude", "codex", "gemini", "opencode"):
            self.assertRegex(
                printed, f"(?m)^ +{name} mcp add .*{re.escape(str(self.place))}.* mcp$"
            )

    def test_the_prefix_may_have_a_space(self):
        self.place = self.home / "my prefix"
        self.assert_entry_serves(self.cli("install", "--prefix", self.place).out)
        self.assertIn(ai_cli.__version__, self.output_of("--version"))

    def test_it_says_when_the_folder_is_not_on_the_path(self):
        self.assertRegex(self.cli("install").out, r"not\s+on\s+your\s+PATH")
        path = os.pathsep.join([str(self.place / "bin"), self.env["PATH"]])
        self.assertNotIn("PATH", self.cli("install", env={"PATH": path}).out)

    def test_it_names_a_program_that_comes_first_on_the_path(self):
        other = self.shim(self.home / "bin", "ai-cli")
        path = os.pathsep.join([self.env["PATH"], str(self.place / "bin")])
        self.assertEqual(
            Path(self.json("install", "--json", env={"PATH": path})["hidden_by"]), other
        )

    def test_a_piped_script_is_refused(self):
        options = {"env": self.env, "cwd": self.work, "capture_output": True}
        done = subprocess.run(
            [sys.executable, "-", "install"], input=SCRIPT.read_bytes(), **options
        )
        self.assertEqual((done.returncode, self.installed_files()), (1, []))
        self.assertIn(b"save ai_cli.py", done.stderr)

    def test_a_second_install_upgrades(self):
        self.cli("install")
        self.alter(f'__version__ = "{ai_cli.__version__}"', '__version__ = "99.0.0"')
        self.assertEqual(self.json("install", "--json")["skipped"], [])
        self.assertIn("99.0.0", self.output_of("--version"))

    def make(self, target, folder):
        if WINDOWS or not shutil.which("make"):
            self.skipTest("needs make")
        argv = ["make", target, f"PREFIX={self.place}", f"PYTHON={sys.executable}"]
        subprocess.run(argv, cwd=folder, env=self.env, check=True, capture_output=True)

    def test_the_makefile_passes_its_prefix_on(self):
        self.place = self.home / "my prefix"
        self.make("install", ROOT)
        self.assertIn(ai_cli.__version__, self.output_of("--version"))
        self.make("uninstall", ROOT)
        self.assertEqual(self.installed_files(), [])

    def install_the_release(self):
        with self.released():
            shutil.copy(self.script_path, self.work / "ai_cli.py")
        argv = ["git", "-C", ROOT, "show", f"{RELEASE}:Makefile"]
        (self.work / "Makefile").write_bytes(subprocess.check_output(argv))
        self.make("install", self.work)

    def test_the_releases_install_is_upgraded(self):
        self.install_the_release()
        self.assertEqual(self.json("install", "--json")["skipped"], [])
        self.assertIn("uninstall", self.output_of("--help"))

    def test_the_releases_install_is_removed(self):
        self.install_the_release()
        self.cli("uninstall")
        self.assertEqual(self.installed_files(), [])

    def test_uninstall_removes_what_install_made(self):
        self.cli("install")
        self.output_of("--version")
        self.cli("uninstall")
        self.assertEqual(self.installed_files(), [])

    def test_an_installed_copy_uninstalls_itself(self):
        self.place = self.home / "elsewhere"
        self.cli("install", "--prefix", self.place)
        self.assertIn("Removed", self.output_of("uninstall"))
        self.assertEqual(self.installed_files(), [])

    def test_uninstall_keeps_the_users_files(self):
        self.cli("install")
        (mine := self.place / "lib" / "ai-cli" / "notes").touch()
        pid, config = self.finish()["pid"], self.configure({})
        self.cli("uninstall")
        self.assertEqual((self.installed_files(), config.exists()), ([mine], True))
        self.assert_answer(self.wait(pid), "OK")

    def anothers(self, name):
        (path := self.program(name)).parent.mkdir(parents=True)
        return path

    def assert_spared(self, path, look):
        before = look(path)
        for command in ("install", "uninstall"):
            printed = " ".join(self.cli(command).out.split())
            self.assertEqual(look(path), before, command)
            self.assertIn(f"Left {path} alone", printed)
        self.assertEqual(self.installed_files(), [path])

    def test_another_tools_program_is_spared(self):
        (path := self.anothers("mcp-cli")).write_text("#!/usr/bin/env python3\nimport mcp_cli\n")
        self.assert_spared(path, Path.read_bytes)

    @posix
    def test_another_tools_link_is_spared(self):
        (target := self.home / "cli.js").write_text("theirs")
        (path := self.anothers("mcp-cli")).symlink_to(target)
        self.assert_spared(path, lambda link: (link.is_symlink(), link.read_bytes()))

    @posix
    def test_another_tools_broken_link_is_spared(self):
        (path := self.anothers("mcp-cli")).symlink_to("unmounted")
        self.assert_spared(path, Path.is_symlink)

    def test_the_printed_entry_serves_though_another_tool_has_our_name(self):
        self.anothers("ai-cli").write_text("theirs")
        self.assert_entry_serves(self.cli("install").out)


@posix
@needs_git
class Manual(Case):
    """The README's shell examples, as written, with an agent that edits a file or gives JSON."""

    WORK = "say('{\"safe\": true}') if 'JSON Schema' in prompt else write('src/new.py', prompt)"
    SECTIONS = re.split(r"(?m)^#+ ", (ROOT / "README.md").read_text("utf-8"))
    EXAMPLES = {
        section.partition("\n")[0]: "".join(re.findall(r"(?s)```sh\n(.*?)```", section))
        for section in SECTIONS
        if "```sh" in section
    }

    def setUp(self):
        super().setUp()
        busy = "'Document the' in prompt and 'Only those' not in prompt and gate()"
        work = f"{busy}; {self.WORK} if not prompt.startswith('Review') else say('Fine')"
        (self.home / "agent.py").write_text(STAND_IN.replace("\"say('OK')\"", repr(work)))
        programs = {"make": "echo $1 >>~/made", "gh": 'echo "$@" >>~/asked'}
        for name, command in {**programs, "python3": f'exec "{sys.executable}" "$@"'}.items():
            (self.home / "bin" / name).write_text(f"#!/bin/sh\n{command}\n")
            (self.home / "bin" / name).chmod(0o755)
        self.env["PATH"] = f"{self.home}/.local/bin:{self.env['PATH']}"
        self.repository({"src/a.py": "", "src/b.py": "", ".gitignore": "ai_cli.py\n"})
        self.git("commit", "--allow-empty", "-qm", "second")
        shutil.copy(SCRIPT, self.work)

    def follow(self, heading):
        """Run a section's examples, let its runs end, and return the list of them."""
        install = "" if heading == "ai_cli.py" else "python3 ai_cli.py install\n"
        argv = ["sh", "-ec", f"{install}{self.EXAMPLES[heading]}ai-cli wait --timeout 0"]
        done = subprocess.run(argv, env=self.env, cwd=self.work, input=b"", capture_output=True)
        self.assertEqual(done.returncode, 0, done.stderr)
        return self.json("ps")

    def test_every_example_is_tested_here(self):
        tested = ["ai_cli.py", "Best of three", "An overnight batch", "Review and fix", "A CI job"]
        self.assertEqual(list(self.EXAMPLES), [*tested, "A pull request"])

    def test_the_first_screen(self):
        self.follow("ai_cli.py")
        self.assertIn("Add retries", (self.work / "src/new.py").read_text())
        self.assertEqual(self.notes("made"), ["test"])

    def test_best_of_three(self):
        work = [(run["agent"], run["work"]) for run in self.follow("Best of three")]
        self.assertEqual(work, [("claude", "waiting"), ("codex", "applied"), ("gemini", "waiting")])

    def test_an_overnight_batch(self):
        runs = self.follow("An overnight batch")
        self.assertEqual(
            [(r["status"], r["unapplied_files"]) for r in runs], [("completed", 1)] * 2
        )

    def test_review_then_fix(self):
        outcomes = [run.get("error_kind", run["status"]) for run in self.follow("Review and fix")]
        self.assertEqual(outcomes, ["completed"] * 3 + ["killed", "completed"])

    def test_a_ci_job(self):
        self.follow("A CI job")
        self.assertEqual(json.loads((self.work / "result.json").read_text())["access"], "read-only")

    def test_a_pull_request(self):
        self.git("init", "-q", "--bare", origin := self.home / "origin")
        self.git("remote", "add", "origin", origin)
        self.follow("A pull request")
        self.assertIn("flaky", self.git("show", "fix/cache:src/new.py", cwd=origin))
        self.assertEqual(self.notes("asked"), ["pr create --head fix/cache --fill"])


class Anywhere(Case):
    def test_piped_into_python_beside_a_hostile_module(self):
        for name in ("json", "queue", "msvcrt"):
            (self.work / f"{name}.py").write_text("raise SystemExit('imported')")
        argv = [sys.executable, "-", "run", "--wait", "--text", "hi"]
        done = subprocess.run(
            argv, input=SCRIPT.read_bytes(), env=self.env, cwd=self.work, capture_output=True
        )
        self.assertEqual(done.stdout.strip(), b"OK", done.stderr)

    def test_replaced_on_disk_while_serving(self):
        self.script_path = Path(shutil.copy(SCRIPT, self.home))
        client = self.server()
        self.script_path.write_text("raise SystemExit('replaced')")
        self.assert_answer(
            client.tool("run", prompt="hi", workFolder=str(self.work), wait=True), "OK"
        )

    @posix
    def test_linked_in_the_c_locale_from_a_deleted_folder(self):
        self.script_path = self.home / "ai-cli"
        self.script_path.symlink_to(SCRIPT)
        (folder := self.home / "é").mkdir()
        command = ["sh", "-c", 'mkdir gone; cd gone; rmdir ../gone; exec "$@"', "sh"]
        options = {"env": {**self.env, "LC_ALL": "C"}, "cwd": self.work, "capture_output": True}
        words = self.argv("run", "--wait", "--text", script("say('é✓')"))
        self.assertEqual(
            subprocess.run([*command, *words, "--cwd", folder], **options).stdout.decode(), "é✓\n"
        )
        self.assertIn(b"folder was deleted", subprocess.run([*command, *words], **options).stderr)

    @posix
    def test_a_script_runners_empty_environment_is_not_passed_on(self):
        thrown, own = self.home / "ai-cli-0123456789abcdef", self.home / "own"
        for folder in (thrown, own):
            subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
        path = f"{own}/bin:{self.env['PATH']}"
        env = {**self.env, "PATH": f"{thrown}/bin:{path}", "VIRTUAL_ENV": str(thrown)}
        argv = [thrown / "bin/python", SCRIPT, "run", "-q", "hi"]
        given = self.call_of(int(subprocess.check_output(argv, env=env, cwd=self.work)))["env"]
        self.assertEqual((given["PATH"][: len(path)], given["VIRTUAL_ENV"]), (path, str(own)))

    def test_an_import_is_quiet(self):
        env = {**self.env, "PYTHONPATH": str(ROOT)}
        heavy = "import ai_cli, sys; assert not {'subprocess', 'ssl', 'argparse'} & {*sys.modules}"
        subprocess.run([sys.executable, "-BS", "-c", heavy], env=env, check=True)
        self.assertFalse(self.store.exists())

    def test_the_readme_example(self):
        example = re.search(
            r"```python\n(import ai_cli\n.*?)```", (ROOT / "README.md").read_text("utf-8"), re.S
        )[1]
        env = {**self.env, "PYTHONPATH": str(ROOT)}
        printed = subprocess.check_output(
            [sys.executable, "-B", "-c", example], env=env, cwd=self.work, text=True
        )
        self.assertEqual(printed.split(), ["claude", "OK", "codex", "OK"])


# === 13. Properties of the parsers ===============================================================

ODD_VALUES = [
    None,
    True,
    -1,
    10**30,
    1.5,
    "",
    "\ud800",
    "x" * 300,
    [],
    [[]],
    [None],
    {},
    {"type": {}},
]
ODD_VALUES.append(json.loads("[" * 400 + "]" * 400))


def mutate_json(value, rng):
    """Replace one node, anywhere in the value, with something odd."""
    if not isinstance(value, (dict, list)) or not value or rng.random() < 0.1:
        return rng.choice(ODD_VALUES)
    copy = value.copy()
    key = rng.choice(list(copy) if isinstance(copy, dict) else range(len(copy)))
    copy[key] = mutate_json(copy[key], rng)
    return copy


def mutate_bytes(data, rng):
    start = rng.randrange(len(data) + 1)
    piece = rng.choice(
        [b"", b"\xff", b"\0", b'"', b"\\", b"\r", b"{", data[:start], rng.randbytes(3)]
    )
    return data[:start] + piece + data[start + rng.choice([0, 1, 5, len(data)]) :]


class Properties(unittest.TestCase):
    """Seeded. AI_CLI_TEST_ROUNDS makes them longer."""

    def setUp(self):
        self.rng = random.Random(1)
        self.rounds = range(int(os.environ.get("AI_CLI_TEST_ROUNDS", 300)))

    def test_no_agent_output_breaks_a_reader(self):
        logs = {
            name: [s["stdout"] for s in SAMPLES if s["agent"] == name and s["stdout"]]
            for name in ai_cli.FORMATS
        }
        tool = {"step_type": "tool", "state": "DONE", "tool_info": {"parameters": {}, "error": "x"}}
        ended = {"response": "x", "denied_actions": [{"action": "x"}], "usage": {"input_tokens": 1}}
        events = [("init", {"conversation_id": UUID}), ("step_update", tool), ("result", ended)]
        events.insert(1, ("step_update", {"step_type": "agent_response", "text_delta": "x"}))
        logs["agy"] = [[json.dumps({"event": kind, kind: body}) for kind, body in events]]
        titles = [f"Initialize {UUID}", "Execute [sh] ls", "ERROR: x", f"Finished {UUID}"]
        logs["forge"] = logs["text"] = [
            [f"● [10:02:11] {title}" for title in titles] + ["Summary: x"]
        ]
        for _ in self.rounds:
            for name, reader in ai_cli.FORMATS.items():
                transcript = reader(ai_cli.Turn(), keep_tools=True)
                for line in self.rng.choice(logs[name]):
                    if line.startswith("{") and self.rng.random() < 0.7:
                        data = json.dumps(mutate_json(json.loads(line), self.rng)).encode()
                    else:
                        data = mutate_bytes(line.encode(), self.rng)
                    transcript.read_stdout(data + b"\n")
                    transcript.read_stderr(data.decode(errors="replace"))
                transcript.flush(final=True)
                stored = ai_cli.compact(
                    [transcript.facts.dump(), transcript.events, transcript.tools]
                )
                self.assertEqual(len(ai_cli.parse_json(stored.decode())), 3)
                self.assertIsInstance("".join(transcript.answer), str)
                self.assertTrue(ai_cli.describe_failure(transcript.facts, "", reader.noise, 1)[1])

    def test_every_mangled_request_gets_one_proper_answer(self):
        calls = [
            ("get_result", {"pid": 1, "offset": 2}),
            ("peek", {"pids": [1], "cursor": "1:0"}),
            ("wait", {"pids": [1]}),
        ]
        calls.append(
            ("run", {"workFolder": "/no/such", "prompt": "x", "access": "edit", "session_id": "s"})
        )
        lines = []
        for number in self.rounds:
            name, arguments = self.rng.choice(calls)
            params = {"name": name, "arguments": arguments, "_meta": MODERN}
            message = mutate_json({"method": "tools/call", "params": params}, self.rng)
            if isinstance(message, dict):
                lines.append(
                    json.dumps({"method": "x", **message, "jsonrpc": "2.0", "id": number}).encode()
                )
        asked = sorted(json.loads(line)["id"] for line in lines)
        lines += [
            mutate_bytes(b'{"jsonrpc":"2.0","id":"x","method":"ping"}', self.rng)
            for _ in self.rounds
        ]
        with tempfile.TemporaryDirectory() as home:
            env = {**os.environ, "AI_CLI_STATE_DIR": home, "CLAUDE_CLI_NAME": "no-such"}
            done = subprocess.run(
                [sys.executable, SCRIPT, "mcp"],
                input=b"\n".join(lines),
                env=env,
                capture_output=True,
            )
        answers = [json.loads(line) for line in done.stdout.splitlines()]
        self.assertEqual(sorted(a["id"] for a in answers if isinstance(a.get("id"), int)), asked)
        self.assertEqual((done.stderr, done.returncode), (b"", 0))

    def test_a_large_message_is_passed_on_unchanged(self):
        for _ in self.rounds:
            inner = {"result": {"text": 'é"result":{}\n'}, "odd": self.rng.choice(ODD_VALUES)}
            fields = [("id", 1), ("_meta", inner), ("result", {**inner, "long": "x" * 66_000})]
            fields = self.rng.sample(fields, self.rng.randrange(1, 4))
            style = {"indent": self.rng.choice([None, None, 1]), "ensure_ascii": False}
            message = mutate_json(dict(fields), self.rng) if self.rng.random() < 0.3 else fields
            text = json.dumps(dict(fields) if message is fields else message, **style)
            text = text.encode(errors="backslashreplace").decode()
            try:
                meant = ai_cli.parse_json(text)
            except ValueError:
                self.assertRaises(ValueError, ai_cli.parse_message, text, "result")
                continue
            line = ai_cli.encode_message(ai_cli.parse_message(text, "result"), "result")
            self.assertEqual((json.loads(line), b"\n" in line), (meant, False))

    def test_sse_events_survive_any_framing(self):
        for _ in self.rounds:
            events = [
                [
                    self.rng.choice([b"a", b" b", b"c: d", b"\xe2\x80\xa8", b"\x0c"])
                    for _ in range(n)
                ]
                for n in (1, 3, 2)
            ]
            end = self.rng.choice([b"\n", b"\r", b"\r\n"])
            stream = b"".join(
                b": hi" + end + b"".join(b"data: " + line + end for line in event) + end
                for event in events
            )
            cuts = [0, *sorted(self.rng.sample(range(1, len(stream)), 12)), len(stream)]
            chunks = [stream[a:b] for a, b in zip(cuts, cuts[1:], strict=False)]  # noqa: RUF007
            self.assertEqual(
                list(ai_cli.sse_events(chunks, {})), [b"\n".join(event) for event in events]
            )
            self.assertTrue(all(ai_cli.sse_events([mutate_bytes(stream, self.rng)], {})))

    def test_env_values_survive_quoting(self):
        for _ in self.rounds:
            value = "".join(self.rng.choices("a #'\"\\=$n\n\t\ré\u2028", k=self.rng.randrange(9)))
            line = f"export K = {json.dumps(value, ensure_ascii=False)} # note"
            noise = mutate_bytes(line.encode(), self.rng).decode(errors="replace")
            self.assertEqual(ai_cli.parse_env_file(f"{noise}\n{line}\n")["K"], value)
        self.assertEqual(
            ai_cli.parse_env_file("A=a#b #c\nB='x\\n' y\nC=\"open"),
            {"A": "a#b", "B": "x\\n", "C": "open"},
        )

    def test_a_cursor_parses_exactly_or_is_refused(self):
        for _ in self.rounds:
            positions = {self.rng.randrange(1, 10**7): self.rng.randrange(10**9) for _ in range(3)}
            cursor = ",".join(f"{pid}:{position}" for pid, position in positions.items())
            self.assertEqual(ai_cli.parse_cursor(cursor), positions)
            damaged = mutate_bytes(cursor.encode(), self.rng).decode(errors="replace")
            with contextlib.suppress(ai_cli.Error):
                self.assertLessEqual(len(ai_cli.parse_cursor(damaged)), damaged.count(",") + 1)
                self.assertRegex(damaged, r"^[0-9:,]+\Z")


# Runs each command line of a JSON list in one process, and writes down how each went.
COMMAND_LINES = """
import io, json, sys, ai_cli
outcomes = []
for words in json.load(sys.stdin):
    sys.argv[1:], sys.stdout, sys.stderr = words, io.StringIO(), io.StringIO()
    try:
        outcomes.append([ai_cli.main(), sys.stdout.getvalue(), sys.stderr.getvalue()])
    except Exception as error:
        outcomes.append(["crash", "", repr(error)])
json.dump(outcomes, sys.__stderr__)
"""


class ValueProperties(Case):
    """Seeded, like Properties. `result` shows what its arguments were read as."""

    ANSWER = "0123456789" * 3

    def setUp(self):
        super().setUp()
        self.rng = random.Random(1)
        self.rounds = range(int(os.environ.get("AI_CLI_TEST_ROUNDS", 300)))
        self.pid = self.finish(script(f"say({self.ANSWER!r})"))["pid"]

    def command_lines(self, lines):
        options = {"env": self.env, "cwd": ROOT, "capture_output": True, "timeout": 240}
        argv = [sys.executable, "-Bc", COMMAND_LINES]
        done = subprocess.run(argv, input=json.dumps(lines).encode(), **options)
        return zip(lines, json.loads(done.stderr), strict=True)

    def meaning(self, result):
        return len(self.ANSWER) - len(result["agentOutput"]["message"]), "prompt" in result

    def number(self, value):
        return self.rng.choice(["{}", " {} ", "{}.0", "{}e0"]).format(value)

    def test_every_form_of_a_value_means_the_same(self):
        client, choose = self.server(), self.rng.choice
        for _ in self.rounds:
            offset, verbose = self.rng.randrange(30), choose([True, False])
            given = {
                "pid": choose([self.pid, float(self.pid), self.number(self.pid)]),
                "offset": choose([offset, float(offset), self.number(offset)]),
                "verbose": choose([verbose, int(verbose), str(verbose), json.dumps(verbose)]),
            }
            for name in ["offset"] * (not offset) + ["verbose"] * (not verbose):
                given[name] = choose([given[name], None, "", [], {}])
            result = client.tool("get_result", **given)
            self.assertEqual(self.meaning(result), (offset, verbose), given)

    def test_an_odd_value_is_taken_or_refused_by_name(self):
        client = self.server()
        odd = [*ODD_VALUES, "nan", "inf", "1e999", "[", "[[1]]", '{"a": 1}', "\0", "9" * 5000]
        for _ in self.rounds:
            name, value = self.rng.choice(["pids", "timeout", "any"]), self.rng.choice(odd)
            value = self.rng.choice([value, json.dumps(value), [value]])
            result = client.call("wait", **{"pids": [self.pid], name: value})["result"]
            if result.get("isError"):
                self.assertIn(name, result["content"][0]["text"])
        self.assertEqual(client.close(), "")

    def test_every_spelling_of_a_command_line_means_the_same(self):
        lines, meant, choose = [], [], self.rng.choice
        for _ in self.rounds:
            offset, verbose = self.rng.randrange(30), choose([True, False])
            groups = [
                choose([["--offset", self.number(offset)], [f"--offset={offset}"]]),
                choose([[f"--verbose={verbose}"], ["--verbose"] * verbose]),
                choose([["--json"], []]),
                [self.number(self.pid)],
            ]
            if self.rng.random() < 0.2:
                groups.insert(3, ["--"])
            else:
                self.rng.shuffle(groups)
            lines.append(["result", *(word for group in groups for word in group)])
            meant.append((offset, verbose))
        for (words, (code, out, err)), meaning in zip(
            self.command_lines(lines), meant, strict=True
        ):
            self.assertEqual((code, err or self.meaning(json.loads(out))), (0, meaning), words)

    def test_any_words_get_a_reply_or_one_sentence(self):
        words = [str(self.pid), "--", "-", "", " ", "=", "-1", "1.5", "é\n", "[1]", "nan", "-x"]
        words += ["--verbose", "--offset", "--offset=", "--timeout", "--any=2", "--text", "--json"]
        words += ["--time", "--cursor", "start", "--offset 3", "--help", "--older-than", "9" * 400]
        commands = ["result", "wait", "peek", "ps", "logs", "kill", "alias", "help", "models"]
        lines = [
            [self.rng.choice(commands), *self.rng.choices(words, k=self.rng.randrange(5))]
            for _ in self.rounds
        ]
        for line, (code, out, err) in self.command_lines(lines):
            self.assertIn(code, (0, 1, 2), (line, err))
            self.assertTrue((out, err.count("\n")) == ("", 1) if code else out, (line, err))


def each_test(suite):
    for item in suite:
        yield from each_test(item) if isinstance(item, unittest.TestSuite) else [item]


def run_alone(test):
    """Return one test's failures and its reasons to skip, as text."""
    test.run(result := unittest.TestResult())
    failures = [f"{case}\n{trace}" for case, trace in result.failures + result.errors]
    return "\n".join(failures), [reason for _, reason in result.skipped]


def run_in_pool(tests, jobs, result):
    # Processes, since a thread that forks while another writes a stand-in makes it "busy".
    with ProcessPoolExecutor(jobs) as pool:
        for test, (failures, skips) in zip(tests, pool.map(run_alone, tests), strict=True):
            result.startTest(test)
            if failures:
                result.addFailure(test, (AssertionError, AssertionError(failures), None))
            elif skips:
                result.addSkip(test, skips[0])
            else:
                result.addSuccess(test)
            result.stopTest(test)
            if result.shouldStop:
                pool.shutdown(cancel_futures=True)
                break


def main(jobs=1):
    # A shell has a background job ignore these, and unlike a handler that would be inherited.
    for number in () if WINDOWS else (signal.SIGINT, signal.SIGQUIT, signal.SIGHUP):
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, lambda *_: None)

    class Runner(unittest.TextTestRunner):
        def run(self, suite):
            tests = list(each_test(suite))
            if min(jobs, len(tests)) < 2 or unittest.defaultTestLoader.errors:
                return super().run(suite)
            return super().run(lambda result: run_in_pool(tests, jobs, result))

    with tempfile.TemporaryDirectory() as folder:
        compiled = os.environ["AI_CLI_TEST_COMPILED"] = os.path.join(folder, "ai_cli.pyc")
        py_compile.compile(str(SCRIPT), compiled, doraise=True)
        os.chmod(folder, 0o755)  # some tests run it as another user
        result = unittest.main(exit=False, testRunner=Runner).result
    failed = len({getattr(test, "test_case", test) for test, _ in result.failures + result.errors})
    skipped = len(result.skipped)
    print(f"{result.testsRun - failed - skipped} passed, {failed} failed, {skipped} skipped")
    sys.exit(not result.wasSuccessful())


if __name__ == "__main__":
    JOBS = 1 if WINDOWS else min(8, (os.cpu_count() or 1) + 1)  # under Wine, a pool has stalled
    main(int(os.environ.get("AI_CLI_TEST_JOBS") or JOBS))
