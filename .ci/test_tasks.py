"""MCP tasks with the real CLIs as clients: who gets one, and is woken by it."""

import contextlib
import os
import pty
import signal
import subprocess
import threading
import time

from real_case import MODELS, Real, mcp

from test_ai_cli import UUID, eventually

GATED = "[[shell until [ -e ~/go ]; do sleep 0.1; done; echo $((6*7))-inner]]"
# Stands in for the installed program, and keeps what the server says.
RELAY = """
import os, subprocess
said = os.path.join({home!r}, f"said-{{os.getpid()}}")
copier = subprocess.Popen(["tee", said], stdin=subprocess.PIPE)
os.dup2(copier.stdin.fileno(), 1)
os.execv({argv[0]!r}, {argv!r})
"""


class Tasks(Real):
    def register(self, agents):
        super().register(agents, RELAY.format(home=str(self.home), argv=self.argv("mcp")))

    def said(self):
        return "".join(path.read_text() for path in self.home.glob("said-*"))

    def slow_run(self, prompt=GATED):
        return mcp("run", prompt=prompt, workFolder=str(self.work), model="gpt-5.5", wait=True)

    def open_claude(self, *words):
        """Interactive Claude Code, on a terminal of its own."""
        known = {
            "hasCompletedOnboarding": True,
            "customApiKeyResponses": {"approved": [self.env["ANTHROPIC_API_KEY"]]},
            "projects": {str(self.work): {"hasTrustDialogAccepted": True}},
        }
        self.merge(".claude.json", known)
        self.keys, terminal = pty.openpty()
        self.claude = claude = subprocess.Popen(
            ["claude", "--allowedTools=mcp__ai-cli", "--permission-mode=default", *words],
            env={**self.env, "TERM": "xterm"},
            cwd=self.work,
            start_new_session=True,
            **dict.fromkeys(("stdin", "stdout", "stderr"), terminal),
        )
        os.close(terminal)

        def watch(keys):
            with contextlib.suppress(OSError), open(keys, "rb", 0) as screen:
                while screen.read(65536):
                    pass

        threading.Thread(target=watch, args=[self.keys], daemon=True).start()
        self.addCleanup(lambda: (claude.kill(), claude.wait()))

    def start_and_end_the_turn(self, prompt):
        self.register(["claude"])
        self.open_claude("--session-id", UUID, f"{prompt} [[say Asleep.]]")
        eventually(lambda: '"resultType":"task"' in self.said())
        logs = self.home / ".claude/projects"
        eventually(lambda: any('"end_turn"' in p.read_text() for p in logs.glob("*/*.jsonl")))
        self.assertNotIn("42-inner", self.sent())

    def assert_woken(self, words):
        self.open_gate()
        pattern = rf"<task-notification>.*?<result>.*?{words}"
        dump = os.environ["FAKE_MODEL_DUMP"]

        def woken():
            return subprocess.run(["grep", "-rqP", pattern, dump]).returncode == 0

        eventually(woken)

    def test_claude_is_woken_with_the_answer(self):
        self.start_and_end_the_turn(self.slow_run())
        self.assert_woken("42-inner")

    def test_claude_is_woken_from_a_wait_when_the_run_is_killed(self):
        pid = self.start("[[sleep 500]]", "-m", "gpt-5.5")
        self.start_and_end_the_turn(mcp("wait", pids=[pid]))
        self.json("kill", pid)
        self.assert_woken("killed")

    def test_claude_is_woken_once_a_dead_server_is_reconnected(self):
        """Claude does not start it again while it is idle."""
        self.start_and_end_the_turn(self.slow_run())
        logs = set(self.home.glob("said-*"))
        (log,) = (path for path in logs if "taskId" in path.read_text())
        os.kill(int(log.name.partition("-")[2]), signal.SIGKILL)

        def reconnected():
            """It may not have noticed the death yet."""
            for keys in (b"/mcp reconnect ai-cli", b"\r"):
                os.write(self.keys, keys)
                time.sleep(1)  # or they would count as one paste
            return set(self.home.glob("said-*")) - logs

        eventually(reconnected)
        self.assert_woken("42-inner")

    def test_a_resumed_claude_is_woken_by_a_new_server(self):
        self.start_and_end_the_turn(self.slow_run())
        self.claude.terminate()
        self.claude.wait()
        self.open_claude("--resume", UUID)
        self.assert_woken("42-inner")

    def test_the_other_clients_get_the_answer_and_no_task(self):
        self.register(MODELS)
        prompt = self.slow_run("[[sleep 7]] [[shell echo $((6*7))-inner]]")
        for result in self.json("wait", *self.on_all(prompt)):  # nor does `claude -p`
            self.assertIn("42-inner", result["agentOutput"]["message"], result["agent"])
        self.assertNotIn("taskId", self.said())
