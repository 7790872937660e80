"""Tests of ai_cli.py from outside: real processes, pipes and sockets, with stand-in agents.

    python3 test_ai_cli.py [CLASS[.TEST]]...

It reads recorded output of the real CLIs from .ci/transcripts.json. Several tests run at once;
AI_CLI_TEST_JOBS says how many.

Sections: 1 Stand-in agents, 2 Harness, 3 Runs, 4 Lifetime, 5 Delegation, 6 Worktrees, 7 Config,
8 MCP, 9 Proxy, 10 Terminal and installation, 11 Properties of the parsers.
"""

import base64
import contextlib
import http.server
import io
import json
import os
import random
import re
import select
import shutil
import signal
import socket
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
SAMPLES = json.loads((ROOT / ".ci" / "transcripts.json").read_text())
RELEASE = "97097be"  # the commit whose stores must stay readable
UUID = "11111111-2222-4333-8444-555555555555"
posix = unittest.skipIf(WINDOWS, "needs POSIX")
needs_git = unittest.skipUnless(shutil.which("git"), "needs git")


# === 1. Stand-in agents ==========================================================================
# One program plays all five CLIs. It runs the prompt's lines that begin with "! " as Python.

STAND_IN = r'''
import json, os, signal, subprocess, sys, time, uuid
name, *argv = sys.argv[1:]
home = os.environ["HOME"]
if argv[:1] in (["--version"], ["auth"], ["login"], ["mcp"], ["export"]):
    answers = {"mcp": '[{"name": "a.b"}]', "export": '{"directory": "/elsewhere"}'}
    print(answers.get(argv[0], os.environ.get("VERSION", "9.8.7")))
    print("key sk-SECRET", file=sys.stderr)
    sys.exit(argv[0] == "login")
prompt = sys.stdin.buffer.read().decode()
flags = ("--resume", "resume", "fork", "--session", "--conversation-id")
old = next((argv[i + 1] for i, word in enumerate(argv) if word in flags), None)
session = old if old and not {"fork", "--fork", "--fork-session"} & {*argv} else str(uuid.uuid4())
with open(os.path.join(home, "calls", os.environ["AI_CLI_RUN"][-16:]), "w") as file:
    call = {"argv": argv, "prompt": prompt, "cwd": os.getcwd(), "env": dict(os.environ)}
    json.dump({**call, "pid": os.getpid(), "whole": True}, file)

def raw(data):
    sys.stdout.buffer.write(data if isinstance(data, bytes) else data.encode())
    sys.stdout.buffer.flush()

def emit(kind, **fields):
    raw(json.dumps({"type": kind, **fields}, ensure_ascii=False) + "\n")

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
    if name == "claude":
        emit("assistant", message={"content": [{"type": "text", "text": text}]})
    elif name == "codex":
        emit("item.completed", item={"type": "agent_message", "text": text})
    elif name == "gemini":
        emit("message", role="assistant", content=text[:3])
        emit("message", role="assistant", content=text[3:])
        emit("other")
    elif name == "opencode":
        emit("text", sessionID=session, part={"type": "text", "text": text})
    else:
        raw(text + "\n")

def tool(command, output="out", name="Bash"):
    use = {"type": "tool_use", "id": "t", "name": name, "input": {"command": command}}
    emit("assistant", message={"content": [use]})
    result = {"type": "tool_result", "tool_use_id": "t", "content": output}
    emit("user", message={"content": [result]})

def end(total=10):
    usage = {"input_tokens": total, "output_tokens": total // 2}
    {
        "claude": lambda: emit("result", result=said, is_error=False, usage=usage),
        "codex": lambda: emit("turn.completed", usage=usage),
        "gemini": lambda: emit("result", status="success", stats=usage),
        "opencode": lambda: emit("step_finish", sessionID=session, part={"reason": "stop"}),
        "forge": lambda: title(f"Finished {session}"),
    }.get(name, lambda: None)()

def fail(message):
    emit("result", result=message, is_error=True, subtype="success")
    sys.exit(1)

script = [line[2:] for line in prompt.split("request follows.")[-1].split("\n") if line[:2] == "! "]
script = [] if prompt.startswith("Review") else script
known = old and not old.startswith("00000000")
if not any("# silent start" in line for line in script):
    {
        "claude": lambda: emit("system", subtype="init", session_id=session),
        "codex": lambda: emit("thread.started", thread_id=session),
        "gemini": lambda: emit("init", session_id=session),
        "forge": lambda: title(f"{'Continue' if known else 'Initialize'} {session}"),
    }.get(name, lambda: None)()
exec("\n".join(script) or "say('OK')")
end()
'''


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
        return [*self.prefix, sys.executable, str(self.script_path), *map(str, words)]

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
    def test_each_agent_answers_through_the_shell_and_mcp(self):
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

    def test_recorded_output_of_the_real_clis(self):
        kinds = {"auth-error": "auth", "unknown-session": "session", "empty-answer": "agent"}
        client = self.server()
        for sample in SAMPLES:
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
                    self.assertEqual(result["usage"]["input_tokens"] % 120, 0)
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

    def test_routing_effort_and_argv(self):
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
        for words in (["--prompt", "--x y"], ["--", "--x", "y"], ["--x y"], ["--prompt=--x y"]):
            self.assertEqual(self.call_of(self.json("run", *words)["pid"])["prompt"], "--x y")

    def test_prompt_files_read_clean_or_name_the_cause(self):
        (self.work / "p").write_bytes(b"\xef\xbb\xbfone\r\ntwo\r\n")
        self.assertEqual(self.call_of(self.start("", "--prompt-file", "p"))["prompt"], "one\ntwo\n")
        for data in ("é".encode("latin-1"), "hi".encode("utf-16"), "hi".encode("utf-16-le")):
            (self.work / "p").write_bytes(data)
            self.assertRegex(self.refusal("run", "--prompt-file", "p"), "p is not UTF-8")

    def test_status_needs_exit_zero_and_the_end_marker(self):
        for model in MODELS.values():
            result = self.finish(script("say('half')", "sys.exit(0)"), "-m", model)
            self.assert_failure(result, "agent", "before it finished")
            self.assertEqual(result["agentOutput"]["message"], "half")
        self.assert_failure(self.finish(script("end()", "sys.exit(3)")), "agent", "code 3")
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

    def test_a_running_result_tells_of_retries_and_background_work(self):
        pid = self.start(
            script(
                "emit('system', subtype='api_retry', error_status=429, error='rate_limit')",
                "gate('a')",
                "emit('system', subtype='background_tasks_changed', tasks=[{}])",
                "say('first'); end(); gate('b')",
                "message = {'content': [{'type': 'text', 'text': 'sub'}]}",
                "emit('assistant', parent_tool_use_id='x', message=message)",
                "say('second')",
            )
        )
        self.assertIn("429", eventually(lambda: self.json("result", pid).get("retrying")))
        self.open_gate("a")
        eventually(lambda: self.json("result", pid).get("background_tasks"))
        self.assertNotIn("retrying", self.json("result", pid))
        self.open_gate("b")
        self.assert_answer(result := self.wait(pid), "first\n\nsecond")
        self.assertEqual(result["usage"], {"input_tokens": 20, "output_tokens": 10})
        self.assertNotIn("sub\n", self.cli("logs", pid).out)

    def test_verbose_and_raw_results(self):
        pid = self.finish(script("tool('ls', 'a b')", "say('x')"))["pid"]
        verbose = self.json("result", "--verbose", pid)
        self.assertEqual(
            verbose["agentOutput"]["tools"],
            [{"tool": "Bash", "input": {"command": "ls"}, "output": "a b"}],
        )
        self.assertEqual(verbose["workFolder"], str(self.work))
        self.assertRegex(verbose["startTime"], r"^\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{3}Z$")
        raw = self.finish(script("raw('plain'); sys.exit('bad flag') # silent start"))
        self.assertEqual((raw["stdout"], raw["stderr"].strip()), ("plain", "bad flag"))
        self.assertFalse(raw.keys() & {"agentOutput", "usage"})

    def test_forge(self):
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
        stderr = "\r\x1b[2K⠋ x\r● [10:02:11] ERROR: 401 no\n".encode()
        error = f"sys.stderr.buffer.write({stderr}); sys.exit()"
        self.assert_failure(self.finish(script(error), "-m", "forge"), "auth", "401 no")
        limit = script("title('Maximum request (100) per turn achieved')")
        self.assert_failure(self.finish(limit, "-m", "forge"), "agent", "Maximum request")
        self.assert_failure(
            self.finish("hi", "-m", "forge", "--session-id", "0" * 8 + UUID[8:]), "session"
        )

    def test_wait_timeout_any_and_exit_codes(self):
        slow, bad = self.start(script("gate()")), self.start(script("fail('no')"))
        self.wait(bad)
        results = self.json("wait", slow, bad, slow, "--timeout", "0.1", code=124)
        self.assertEqual([r.get("timed_out") for r in results], [True, None, True])
        self.assertEqual(
            [r["status"] for r in self.json("wait", slow, bad, "--any")], ["running", "failed"]
        )
        self.cli("wait", "--check", bad, code=1)
        self.cli("run", "--wait", script("fail('no')"), code=1)
        self.open_gate()
        self.assertEqual(self.wait(slow, "--timeout", "0", "--check")["status"], "completed")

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

    def test_peeks_with_a_cursor_miss_and_repeat_nothing(self):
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
        self.assertIn("cursor", client.refusal("peek", pids=pids, cursor=f"{pids[0]}:5"))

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
            ("wait", 2, "PID"),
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

    def test_a_missing_program_names_the_installed_ones_and_records_nothing(self):
        self.assertRegex(
            self.refusal("run", "x", env={"CLAUDE_CLI_NAME": "no-such"}), "no-such.*codex, gemini"
        )
        relative = {"CLAUDE_CLI_NAME": "./claude"}
        self.assertIn("CLAUDE_CLI_NAME", self.refusal("run", "x", env=relative))
        broken = self.home / "broken.exe"
        broken.write_text("#!/no/such/interpreter\n")
        broken.chmod(0o755)
        self.assertIn(
            "could not be started", self.refusal("run", "x", env={"CLAUDE_CLI_NAME": str(broken)})
        )
        self.assertEqual(self.json("ps"), [])
        self.assert_answer(self.finish("hi", "-m", "codex", env=relative), "OK")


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
    def test_layout_and_privacy(self):
        folder = self.work / "é_😀"
        long = folder.joinpath(*["日本語" * 10] * 3)
        long.mkdir(parents=True)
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
        self.assert_answer(self.finish("hi", "--cwd", long), "OK")
        self.assertEqual(
            {path.stat().st_mode & 0o777 for path in [self.store, *self.store.rglob("*")]},
            {0o600, 0o700},
        )

    def test_runs_of_the_npm_tool_are_read_and_never_signalled(self):
        (self.npm_run(999_999_990) / "exit-status.json").write_text(
            '{"status":"completed","exitCode":0}'
        )
        self.npm_run(999_999_991)
        with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as other:
            self.npm_run(other.pid)
            self.assertEqual(
                [r["status"] for r in self.json("ps")], ["running", "completed", "failed"]
            )
            self.assertIn("npm", self.refusal("kill", other.pid))
            self.assertIsNone(other.poll())
            other.communicate(b"\n")
        self.assert_answer(self.wait(999_999_990), "The answer is 42.")
        self.assert_failure(self.wait(other.pid), "lost")
        self.assertEqual(self.json("cleanup")["removed"], 3)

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

    def test_a_stored_pid_is_never_taken_again(self):
        first = self.finish()["pid"]
        taken = range(first + 1, first + 300)
        for pid in taken:
            self.npm_run(pid, status="completed", exitCode=0)
        self.assertNotIn(self.finish()["pid"], [first, *taken])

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

    def test_a_server_lists_its_neighbourhood_and_cleans_only_its_own(self):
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
        self.assertEqual(client.tool("cleanup_processes")["removedPids"], [own])
        self.assertEqual(len(self.json("ps")), 2)


# === 4. Lifetime =================================================================================

BROOD = ["child()", "child(env={})" if not WINDOWS else "child()"]
if not WINDOWS:
    BROOD += [
        "child(start_new_session=True, env={})",
        "child('os.fork() and os._exit(0)', start_new_session=True)",
        "child('os.fork() and os._exit(0)', env={})",
    ]


class Lifetime(Case):
    def test_kill_ends_the_whole_tree_and_nothing_else(self):
        other = self.start(script("gate()"))
        stubborn = "child('signal.signal(signal.SIGTERM, signal.SIG_IGN)', start_new_session=True)"
        pid = self.start(script("say('partial')", *BROOD, stubborn, "gate('never')"))
        family = [*self.children(len(BROOD) + 1), self.call_of(pid)["pid"]]
        self.assertEqual(self.json("kill", pid)["status"], "terminated")
        self.assert_gone(family)
        self.assert_failure(result := self.json("result", pid), "killed")
        self.assertEqual((result["exitCode"], result["agentOutput"]["message"]), (143, "partial"))
        self.assertEqual(self.json("kill", pid)["status"], "failed")
        self.open_gate()
        self.assertEqual(self.wait(other)["status"], "completed")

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
        rows = subprocess.check_output(["ps", "-Aww", "-opid=", "-oppid=", "-ocommand="], text=True)
        (guard,) = re.findall(rf"(?m)^ *(\d+) +{pid} .*ai-cli-guard", rows)
        kill_hard(int(guard))
        kill_hard(pid)
        self.assert_failure(self.wait(pid), "lost")
        self.assert_gone(family)

    def test_time_limits(self):
        silent = self.start(script("child(); gate('never')"), "--idle-seconds", "3")
        chatty = script("for n in range(999): say('x'); time.sleep(.05)")
        limited = self.start(chatty, "--idle-seconds", "3", "--max-seconds", "4")
        self.assert_failure(self.wait(silent), "timeout", "idle_seconds")
        self.assert_gone(self.children(1))
        self.assert_failure(self.wait(limited), "timeout", "max_seconds")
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
    def test_forty_runs_from_two_servers_go_in_order_two_at_a_time(self):
        clients = [self.server({"AI_CLI_MAX_PARALLEL": "2"}) for _ in "ab"]
        prompt = script("a = time.time(); gate(); time.sleep(.02); say(f'{a} {time.time()}')")
        started = [
            clients[n % 2].tool("run", prompt=prompt, workFolder=str(self.work)) for n in range(41)
        ]
        self.assertEqual([one.get("queued", False) for one in started], [False] * 2 + [True] * 39)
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

    def test_dead_runs_free_their_places_and_queued_time_is_not_counted(self):
        self.env["AI_CLI_MAX_PARALLEL"] = "1"
        first, second = self.start(script("gate()")), self.start()
        third = self.start("hi", "--max-seconds", "2")
        self.json("wait", third, "--timeout", "2.5", code=124)
        kill_hard(second)
        kill_hard(first)
        self.assert_answer(self.wait(third), "OK")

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

    def test_a_session_goes_to_its_owner_and_only_claude_forks(self):
        for agent, model in MODELS.items():
            first = self.finish("hi", "-m", model)
            second = self.finish("more", "--session-id", first["session_id"])
            self.assertEqual((second["agent"], second["status"]), (agent, "completed"))
            self.assertEqual(second["session_id"] == first["session_id"], agent != "claude")
            third = self.finish("more", "--follow-up", second["pid"])
            self.assertEqual(
                third["session_id"] == second["session_id"], agent in ("gemini", "forge")
            )
            self.assertEqual(self.call_of(third["pid"])["prompt"], "more")

    def test_unsafe_resumes_are_refused(self):
        busy = self.start(script("gate()"), "-m", "codex")
        session = eventually(lambda: self.json("result", busy).get("session_id"))
        self.assertIn(f"busy in run {busy}", self.refusal("run", "x", "--session-id", session))
        self.assertIn("still running", self.refusal("run", "x", "--follow-up", busy))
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

    @posix
    def test_access_flags_and_denials(self):
        for model, expected in [
            ("sonnet", "--tools Read,Grep,Glob --permission-mode dontAsk --strict-mcp-config"),
            ("codex", '-s read-only --ignore-rules .*mcp_servers={"a.b"={enabled=false}}'),
            ("gemini-x", "--approval-mode default .*--admin-policy"),
            ("opencode", "--agent ai-cli-"),
        ]:
            argv = self.argv_of(self.finish("hi", "-m", model, "--access", "read-only"))
            self.assertRegex(argv, expected)
            self.assertNotRegex(argv, "dangerously| -y|--auto")
        self.assertIn("cannot be held", self.refusal("run", "x", "-m", "forge", "--access", "edit"))
        denied = script("emit('result', result='x', permission_denials=[{'tool_name': 'Write'}])")
        self.assertEqual(self.finish(denied)["denied_tools"], ["Write"])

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
    def test_a_review_is_fresh_read_only_and_sees_the_diff(self):
        self.repository({"a.txt": "old\n"})
        for words in (["--worktree"], []):
            author = self.finish(
                "Fix the kiwi.\n" + script("write('a.txt', 'new\\n'); write('b', 'added')"), *words
            )
            review = self.finish("", "--review", author["pid"])
            call = self.call_of(review["pid"])
            self.assertRegex(call["prompt"], r"(?s)Fix the kiwi.*-old\n\+new.*\+added")
            self.assertEqual(
                (review["access"], call["cwd"]), ("read-only", self.call_of(author["pid"])["cwd"])
            )
            self.assertNotIn("--resume", call["argv"])
        self.assertIn(
            "read-only", self.refusal("run", "--review", author["pid"], "--access", "full", code=2)
        )


# === 6. Worktrees ================================================================================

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

    def test_an_abandoned_checkout_can_be_removed(self):
        slow = self.home / "bin" / "git"
        pause = 'echo $$ >>"$HOME/slow"; until [ -e "$HOME/go" ]; do sleep 0.05; done'
        slow.write_text(
            f'#!/bin/sh\n"{shutil.which("git")}" "$@" || exit\n'
            f'case "$*" in *"worktree add"*) {pause};; esac\n'
        )
        slow.chmod(0o755)
        self.addCleanup(self.open_gate)
        client = self.server()
        client.begin("run", prompt="hi", workFolder=str(self.work), worktree=True)
        (git,) = self.notes("slow")
        kill_hard(client.process.pid)
        self.open_gate()
        eventually(lambda: not alive(int(git)))
        self.cli("discard", "--landed")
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

    def test_deleting_a_file_edited_since_is_a_conflict(self):
        pid = self.change("os.remove('gone')")
        self.write("gone", "needed after all")
        self.assertIn("gone would conflict", self.refusal("apply", pid))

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
        for words in (["run", "x", "--follow-up", first], ["apply", first], ["discard", first]):
            self.assertIn(f"Run {writer} is", self.refusal(*words))
        self.assertEqual(self.finish("", "--review", first)["status"], "completed")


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


# === 7. Config ===================================================================================


class Configuration(Case):
    def test_aliases_are_added_used_and_removed(self):
        added = self.json("alias", "add", "codex-ultra", "gpt-5.5", "--effort", " HIGH ")
        alias = {"name": "codex-ultra", "resolvesTo": "gpt-5.5", "agent": "codex"}
        self.assertEqual(
            (added["status"], added["alias"]),
            ("added", {**alias, "defaultReasoningEffort": "high"}),
        )
        self.assertEqual(self.json("alias", "add", "codex-ultra", "gpt-5.5")["status"], "updated")
        self.assertEqual(self.json("models")["aliases"][1], alias)
        self.assertEqual(self.finish("hi", "-m", "codex-ultra")["model"], "codex-ultra")
        mistyped = self.finish(script("fail('no such model')"), "-m", "codex-ulta")
        self.assert_failure(mistyped, "agent", "did you mean codex-ultra")
        self.assertIn("did you mean codex-ultra", self.refusal("alias", "rm", "codex-ultr"))
        self.assertEqual(
            self.json("alias", "rm", "codex-ultra")["restoredDefault"]["resolvesTo"], "gpt-6-astra"
        )
        for words in (
            "sonnet opus",
            "oc-x opus",
            "1x opus",
            "a claude-ultra",
            "a a",
            "a gemini-x --effort low",
        ):
            self.refusal("alias", "add", *words.split())
        self.assertEqual(len(self.json("alias", "list")["aliases"]), 3)

    def test_concurrent_adds_lose_nothing(self):
        with ThreadPoolExecutor(12) as pool:
            list(pool.map(lambda n: self.json("alias", "add", f"a{n}", "opus"), range(12)))
        self.assertEqual(len(self.json("alias", "list")["aliases"]), 15)

    @posix
    def test_writing_keeps_a_link_its_mode_and_the_agents(self):
        target = self.home / "dotfile.json"
        target.write_text('{"agents": {"codex": {}}}')
        target.chmod(0o640)
        link = self.configure({})
        link.unlink()
        link.symlink_to(target)
        self.json("alias", "add", "a", "opus")
        self.assertEqual(
            json.loads(target.read_text()),
            {"agents": {"codex": {}}, "model_aliases": {"a": {"model": "opus"}}},
        )
        self.assertEqual((link.is_symlink(), target.stat().st_mode & 0o777), (True, 0o640))

    def test_files_as_people_save_them(self):
        self.configure(b'\xef\xbb\xbf{\r\n"model_aliases": {"a": {"model": "opus"}}}\r\n')
        self.assertEqual(self.json("alias", "list")["aliases"][3]["name"], "a")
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

    def test_agents_in_the_config_and_bad_entries(self):
        command = [sys.executable, str(self.home / "agent.py")]
        agents = {
            "claude": {"args": ["--extra"], "env": {"KEY": "hunter2"}},
            "local": {"command": [*command, "text"]},
            "clone": {"command": [*command, "codex"], "format": "codex"},
            "gemini": {"args": "oops"},
        }
        self.configure({"agents": agents, "model_aliases": {"bad": {"model": 5}}})
        call = self.call_of(self.finish()["pid"])
        self.assertEqual((call["argv"][0], call["env"]["KEY"]), ("--extra", "hunter2"))
        self.assert_answer(self.finish(script(r"raw('\n a\n\nb \n\n')"), "-m", "local"), "a\n\nb")
        self.assert_answer(clone := self.finish("hi", "-m", "clone"), "OK")
        self.assertEqual(
            self.finish("more", "--follow-up", clone["pid"])["handoff_from"], clone["pid"]
        )
        self.assertIn("args must be a list", self.refusal("run", "x", "-m", "gemini-x"))
        self.assertIn('alias "bad"', self.refusal("run", "x", "-m", "bad"))
        self.assertEqual(len(self.json("doctor")["errors"]), 2)
        self.json("alias", "rm", "bad")
        self.assertFalse(
            [p for p in self.store.rglob("*") if p.is_file() and b"hunter2" in p.read_bytes()]
        )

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
    def test_agents_and_their_node_are_found_with_a_bare_path(self):
        bare = {"PATH": str(self.home / "empty")}
        for place in (
            ".local/share/fnm/node-versions/v22.1.0/installation/bin",
            *(".nvm/versions/node/v9.0.0/bin", ".nvm/versions/node/v20.1.0/bin"),
            *(".bun/bin", ".volta/bin", ".local/bin"),
        ):
            program = self.shim(self.home / place, "claude")
            self.shim(self.home / place, "node")
            found = self.json("doctor", env=bare)["claude"]
            self.assertEqual(found["resolvedPath"], str(program))
        path = self.call_of(self.finish(env=bare)["pid"])["env"]["PATH"]
        self.assertEqual(path, f"{program.parent}:{bare['PATH']}")
        local = self.shim(self.home / ".claude/local", "claude")
        self.assertEqual(self.json("doctor")["claude"]["resolvedPath"], str(local))
        chosen = self.json("doctor", env={"CLAUDE_CLI_NAME": str(program)})["claude"]
        self.assertEqual((chosen["resolvedPath"], chosen["lookup"]), (str(program), "env"))

    @unittest.skipUnless(WINDOWS, "needs cmd.exe")
    def test_an_npm_shim_is_bypassed_and_another_batch_file_gets_no_syntax(self):
        model = "a&echo>pwned%PATH%"
        self.assertIn("batch file", self.refusal("run", "x", "-m", model))
        folder = self.home / "bin"
        shutil.copy(sys.executable, folder / "node.exe")  # Python plays Node
        (folder / "cli.js").write_text("import sys; sys.argv.insert(1, 'claude')\n" + STAND_IN)
        (folder / "claude.cmd").write_text('@ECHO off\nendLocal & "%_prog%"  "%dp0%\\cli.js" %*\n')
        home = os.path.dirname(sys.executable)
        env = {"PYTHONHOME": home, "PATH": self.env["PATH"] + os.pathsep + home}
        result = self.finish("hi", "-m", model, "--access", "read-only", env=env)
        self.assertEqual(self.call_of(result["pid"])["argv"][-2:], ["--model", model])
        self.assertEqual(os.listdir(self.work), [])


# === 8. MCP ======================================================================================


class Protocol(Case):
    def test_the_tool_list(self):
        self.configure({"model_aliases": {f"alias{n}": {"model": "opus"} for n in range(500)}})
        answer = self.server(revision=None).ask("tools/list", {"_meta": MODERN})
        self.assertLessEqual(len(json.dumps(answer, separators=(",", ":"))), 6000)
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

    def test_junk_is_answered_and_survived(self):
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
        client.write(
            {
                "jsonrpc": "2.0",
                "id": 0,
                "method": "tools/call",
                "params": {"name": "run", "arguments": []},
            }
        )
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

    def test_a_wait_reports_progress_blocks_nothing_and_can_be_cancelled(self):
        client = self.server()
        number = client.begin(
            "run",
            {"progressToken": 0},
            prompt=script("gate(); say('x')"),
            workFolder=str(self.work),
            wait=True,
        )
        eventually(lambda: len(client.notices("notifications/progress")) >= 2)
        self.assertEqual(
            [
                (p["progressToken"], p["progress"])
                for p in client.notices("notifications/progress")[:2]
            ],
            [(0, 1), (0, 2)],
        )
        client.cancel(number)
        (row,) = client.tool("list_processes")
        self.open_gate()
        self.assert_answer(client.tool("wait", pids=[row["pid"]])[0], "x")
        client.close()
        self.assertNotIn(number, client.answers)

    def test_run_gives_the_pid_back_before_a_client_would_give_up(self):
        self.alter("SHORT_WAIT_SECONDS = 50", "SHORT_WAIT_SECONDS = 0.2")
        result = self.server().tool(
            "run", prompt=script("gate()"), workFolder=str(self.work), wait=True
        )
        self.assertEqual((result["status"], result["timed_out"]), ("running", True))

    def test_the_end_of_input_answers_what_was_asked_and_exits(self):
        client = self.server()
        number = client.begin("run", prompt=script("gate()"), workFolder=str(self.work), wait=True)
        self.assertEqual((client.close(), client.process.returncode), ("", 0))
        result = json.loads(client.answer(number)["result"]["content"][0]["text"])
        self.assertEqual((result["status"], result["timed_out"]), ("running", True))

    @posix
    def test_a_signal_or_a_closed_output_ends_the_server(self):
        for number in (signal.SIGINT, signal.SIGTERM):
            client = self.server()
            client.process.send_signal(number)
            self.assertEqual((client.process.wait(30), client.close()), (0, ""))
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

    def test_long_answers_are_paged_and_share_the_reply(self):
        answer, client = 'é😀"\n' * 20_000, self.server()
        long = self.finish(script("tool('ls', 'x' * 99999); say('é😀\"\\n' * 20000)"))
        self.assert_answer(long, answer)
        pieces, page = [], {"next_offset": 0}
        while "next_offset" in page:
            page = client.tool("get_result", pid=long["pid"], offset=page["next_offset"])
            pieces.append(page["agentOutput"]["message"])
        self.assertEqual("".join(pieces), answer)
        self.assertIn("é😀", client.text("get_result", pid=long["pid"]))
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


# === 9. Proxy ====================================================================================

TOKEN, PASSWORD = "qcli_pat_secret", " pass phrase "
READ, WRITE = {"name": "read", "annotations": {"readOnlyHint": True}}, {"name": "write", "x": [1.5]}


class Mock(http.server.ThreadingHTTPServer):
    """A Qodalis server that can also do what the real one never does. `tricks` maps a method to
    functions, each of which handles one request for it in place of the usual answer."""

    request_queue_size = 128

    def __init__(self, port=0):
        super().__init__(("127.0.0.1", port), MockHandler)
        self.url = f"http://127.0.0.1:{self.server_port}"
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

    def test_tools_and_results_pass_through_on_one_lazy_connection(self):
        client = self.proxy()
        self.assertIn(self.mock.url, client.opened["instructions"])
        self.assertEqual(self.mock.seen, [])
        self.assertEqual(client.ask("tools/list")["result"]["tools"], [READ, WRITE])
        result = client.call("write", _meta={**MODERN, "trace": 1}, a=[None])["result"]
        self.assertEqual(result["content"], [{"type": "text", "text": "é\u2028"}])
        self.assertEqual(
            result["structuredContent"],
            {"name": "write", "arguments": {"a": [None]}, "_meta": {"trace": 1}},
        )
        self.assertEqual(
            [r["method"] for r in self.mock.seen],
            ["initialize", "notifications/initialized", "tools/list", "tools/call"],
        )
        self.assertEqual(len({r["peer"] for r in self.mock.seen[:3]}), 1)
        paths = {r["path"] for r in self.mock.seen}  # by way of http_proxy they would be URLs
        self.assertEqual(paths, {"/api/qcli/mcp"})
        self.assertEqual(self.mock.seen[-1]["headers"]["MCP-Protocol-Version"], "2025-06-18")
        self.assertIn(
            "Mind the gap.",
            client.ask("server/discover", {"_meta": MODERN})["result"]["instructions"],
        )

    def test_filters_govern_listing_and_calling(self):
        for settings, setting in [
            ({"READ_ONLY": "Yes"}, "QCLI_READ_ONLY"),
            ({"TOOLS": " re*, ,"}, "QCLI_TOOLS"),
            ({"EXCLUDE": "write,READ"}, "QCLI_EXCLUDE"),
        ]:
            client = self.proxy(**settings)
            self.assertEqual(client.names(), ["read"])
            error = client.call("write")["error"]
            self.assertEqual((error["code"], setting in error["message"]), (-32602, True))
        self.assertIn('"READ" in QCLI_EXCLUDE', client.close())
        client = self.proxy(READ_ONLY="1")
        client.text("read")
        self.mock.tools = [{"name": "read"}]
        self.assertIn("error", client.call("read"))
        self.assertEqual(len(self.mock.of("tools/call")), 1)

    def test_paging_and_new_tools(self):
        pages = [
            {"tools": [READ], "nextCursor": ""},
            *[{"tools": [WRITE], "nextCursor": "loop"}] * 2,
        ]
        self.mock.tricks["tools/list"] = [
            lambda h, p=page: h.reply(200, h.answer(p)) for page in pages
        ]
        client = self.proxy()
        listen = client.send(
            "subscriptions/listen", {"_meta": MODERN, "notifications": {"toolsListChanged": True}}
        )
        self.assertEqual([client.names(), client.names()], [["read", "write"]] * 2)
        self.assertEqual(
            [r["params"].get("cursor") for r in self.mock.of("tools/list")], [None, "", "loop"]
        )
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

    def test_one_sign_in_is_shared_renewed_and_ended(self):
        client = self.proxy(PASSWORD=PASSWORD)
        for expected in (1, 2):
            for number in [client.begin("write") for _ in range(20)]:
                self.assertIn("structuredContent", client.answer(number)["result"])
            self.assertEqual(len(self.mock.of("sign-in")), expected)
            self.mock.tokens.clear()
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

    def test_it_signs_out_and_exits_though_no_one_reads(self):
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

    def test_streams_relay_progress_answer_pings_and_resume(self):
        progress = {
            "method": "notifications/progress",
            "params": {"progressToken": "p", "progress": 1},
        }
        self.mock.tricks["tools/call"] = [
            lambda h: h.stream(
                "data:\n\n", progress, {"id": "s", "method": "ping"}, "id: 7\nretry: 5\n\n"
            )
        ]
        self.mock.tricks["GET"] = [
            lambda h: h.stream(
                {"id": self.mock.of("tools/call")[0]["id"], "result": {"content": []}}
            )
        ]
        client = self.proxy()
        self.assertEqual(
            client.call("write", _meta={"progressToken": "p"})["result"], {"content": []}
        )
        self.assertEqual(client.notices("notifications/progress"), [progress["params"]])
        self.assertEqual([(r["id"], r["result"]) for r in self.mock.of("POST")], [("s", {})])
        self.assertEqual(self.mock.of("GET")[0]["headers"]["Last-Event-ID"], "7")

    def test_stalls_cancellation_and_shutdown_touch_only_their_own_call(self):
        def drip(handler):
            while not handler.server.released.wait(0.05):
                handler.wfile.write(b"H")

        client = self.proxy(REQUEST_TIMEOUT="1e3")
        self.mock.tricks["tools/call"] = [drip]
        self.assertRegex(client.refusal("write"), "1000 ms.*QCLI_REQUEST_TIMEOUT.*may have run")
        self.mock.tricks["initialize"] = [MockHandler.stall]
        self.assertIn(
            "QCLI_CONNECTION_TIMEOUT", self.proxy(CONNECTION_TIMEOUT="0x1F4").refusal("read")
        )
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
            "http://u:p@bücher.example:80/a/./b/../c d?q#f": "http://xn--bcher-kva.example/a/c%20d",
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


# === 10. Terminal and installation ===============================================================


@posix
class Terminal(Case):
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

    def test_screens_fit_and_control_characters_are_harmless(self):
        prompt = "日本語 \x1b]0;title\x07" * 20 + "\n" + script(r"say('a\x1b[2Jb\x9b\rc')")
        pid = self.finish(prompt, "-m", "gemini-3.1-pro-preview-customtools")["pid"]
        for words in ("ps", "models", "--help", "run --help", "proxy --help", "alias list"):
            _, shown = self.on_terminal(*words.split(), env={"NO_COLOR": "1"})
            self.assertLessEqual(max(map(ai_cli.cells, shown.splitlines())), 80, words)
            self.assertNotIn("\x1b", shown)
        for words in (["result", pid], ["logs", pid], ["result", pid, "--json"]):
            self.assertNotRegex(
                self.on_terminal(*words, env={"NO_COLOR": "1"})[1], "[\x1b\x9b\x07\r]"
            )
        self.assertIn("\x1b[32mcompleted", self.on_terminal("ps")[1])
        self.assertEqual(self.cli("result", pid, "--text").out, "a\\x1b[2Jb\\x9b\\rc\n")

    def test_ctrl_c_kills_under_run_and_not_under_wait(self):
        def interrupt(process):
            process.send_signal(signal.SIGINT)

        prompt = script("say('thinking' + ' hard'); gate()")
        pid = self.start(prompt)
        self.assertEqual(
            self.on_terminal("wait", pid, until="thinking hard", then=interrupt)[0], 130
        )
        self.assertEqual(
            self.on_terminal("run", "--wait", prompt, until="thinking hard", then=interrupt)[0], 130
        )
        self.assertEqual(
            [row.get("error_kind", row["status"]) for row in self.json("ps")], ["running", "killed"]
        )
        self.assertEqual(self.on_terminal("run")[0], 2)

    def test_quiet_and_a_closed_pipe(self):
        pid = self.cli("run", "-q", "--wait", script("say('x\\n' * 99999)")).out
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        with subprocess.Popen(self.argv("logs", int(pid)), env=self.env, **pipes) as logs:
            logs.stdout.close()
            self.assertEqual((logs.stderr.read(), logs.wait()), (b"", 0))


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
    @unittest.skipUnless(shutil.which("make"), "needs make")
    def test_install_works_after_the_clone_is_gone(self):
        clone, prefix = self.home / "clone", self.home / "my prefix"
        clone.mkdir()
        for name in ("Makefile", "ai_cli.py"):
            shutil.copy(ROOT / name, clone)
        make = ["make", "-s", f"PREFIX={prefix}", f"PYTHON={sys.executable}"]
        subprocess.run([*make, "install"], cwd=clone, env=self.env, check=True, capture_output=True)
        shutil.rmtree(clone)
        self.assertTrue(list(prefix.rglob("ai_cli.*.pyc")))
        self.assertIn(
            b"OK",
            subprocess.check_output([prefix / "bin/ai-cli", "run", "--wait", "hi"], env=self.env),
        )
        for name, expected in (("ai-cli-mcp", "ai_cli_mcp"), ("mcp-cli", "@qodalis/mcp-cli")):
            client = Client(
                [prefix / "bin" / name], {**self.env, "QCLI_URL": "http://127.0.0.1:1"}, self.work
            )
            client.close()
            self.assertEqual(client.opened["serverInfo"]["name"], expected)
        subprocess.run([*make, "uninstall"], cwd=ROOT, env=self.env, check=True)
        self.assertEqual([path for path in prefix.rglob("*") if not path.is_dir()], [])

    def test_the_readme_example_and_a_quiet_import(self):
        example = re.search(
            r"```python\n(import ai_cli\n.*?)```", (ROOT / "README.md").read_text("utf-8"), re.S
        )[1]
        env = {**self.env, "PYTHONPATH": str(ROOT)}
        heavy = "import ai_cli, sys; assert not {'subprocess', 'ssl', 'argparse'} & {*sys.modules}"
        subprocess.run([sys.executable, "-BS", "-c", heavy], env=env, check=True)
        self.assertFalse(self.store.exists())
        printed = subprocess.check_output(
            [sys.executable, "-B", "-c", example], env=env, cwd=self.work, text=True
        )
        self.assertEqual(printed.split(), ["claude", "OK", "codex", "OK"])


# === 11. Properties of the parsers ===============================================================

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
            for name in MODELS
        }
        titles = [f"Initialize {UUID}", "Execute [sh] ls", "ERROR: x", f"Finished {UUID}"]
        logs["forge"] = logs["text"] = [
            [f"● [10:02:11] {title}" for title in titles] + ["Summary: x"]
        ]
        for _ in self.rounds:
            for name, reader in ai_cli.FORMATS.items():
                transcript = reader({"resumes": ""}, keep_tools=True)
                for line in self.rng.choice(logs[name]):
                    if line.startswith("{") and self.rng.random() < 0.7:
                        data = json.dumps(mutate_json(json.loads(line), self.rng)).encode()
                    else:
                        data = mutate_bytes(line.encode(), self.rng)
                    transcript.read_stdout(data + b"\n")
                    transcript.read_stderr(data.decode(errors="replace"))
                transcript.flush(final=True)
                stored = ai_cli.compact([transcript.facts, transcript.events, transcript.tools])
                self.assertEqual(len(ai_cli.parse_json(stored.decode())), 3)
                self.assertIsInstance("".join(transcript.answer), str)
                self.assertTrue(
                    ai_cli.describe_failure(transcript.facts, "", reader.noise, 1)["message"]
                )

    def test_every_request_gets_one_answer_and_none_is_a_crash(self):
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

    def test_sse_events_survive_any_line_ending_and_chunking(self):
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
    class Runner(unittest.TextTestRunner):
        def run(self, suite):
            tests = list(each_test(suite))
            if min(jobs, len(tests)) < 2 or unittest.defaultTestLoader.errors:
                return super().run(suite)
            return super().run(lambda result: run_in_pool(tests, jobs, result))

    result = unittest.main(exit=False, testRunner=Runner).result
    failed = len({getattr(test, "test_case", test) for test, _ in result.failures + result.errors})
    skipped = len(result.skipped)
    print(f"{result.testsRun - failed - skipped} passed, {failed} failed, {skipped} skipped")
    sys.exit(not result.wasSuccessful())


if __name__ == "__main__":
    JOBS = 1 if WINDOWS else min(8, (os.cpu_count() or 1) + 1)  # under Wine, a pool has stalled
    main(int(os.environ.get("AI_CLI_TEST_JOBS") or JOBS))
