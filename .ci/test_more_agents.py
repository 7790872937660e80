"""Pi, Grok and Copilot, and Qwen and Kimi over ACP, as they really run.

Marks and words such as SENT_outside are as in test_access.py.
"""

import hashlib
import json
import os
import re
import subprocess

from real_case import CI, TOOLS, Real

from test_ai_cli import UUID, eventually

ACP = {
    "qwen": {"command": ["qwen", "--acp"], "format": "acp"},
    "kimi": {"command": ["kimi", "acp"], "format": "acp"},
}


def tool(name, **arguments):
    return f"[[tool {name} {json.dumps(arguments, default=str)}]]"


class More(Real):
    agent = ""

    def setUp(self):
        super().setUp()
        self.configure({"agents": ACP})
        # Or each test would pay for unpacking Copilot and compiling the others.
        self.env["COPILOT_PKG_CACHE_HOME"] = f"{os.environ['TMPDIR']}/copilot"
        self.env["NODE_COMPILE_CACHE"] = f"{os.environ['TMPDIR']}/node"

    def ask(self, prompt="hi", *words):
        return self.wait(self.start(prompt, "-m", self.agent, *words), "--verbose")


class Works:
    """What every agent must show."""

    def test_a_shell_tool_shows_in_peek(self):
        result = self.ask("[[say Looking.]] [[shell echo $((6*7))]] [[say Done.]]")
        self.assert_answer(result, "Done.")
        self.assertRegex(result["agentOutput"]["tools"][0]["output"], r"\b42\b")
        seen = self.json("peek", result["pid"], "--include-tool-calls", "--cursor", "start")
        events = [e for e in seen["processes"][0]["events"] if e.get("phase") != "started"]
        self.assertEqual(
            [e.get("text") or (e["summary"], e["status"]) for e in events],
            ["Looking.", ("echo $((6*7))", "success"), "Done."],
        )

    def test_a_follow_up_has_its_context(self):
        result = self.ask("[[turns]]", "--follow-up", self.ask("[[say First.]]")["pid"])
        self.assert_answer(result, "earlier_turns=1")
        if self.agent != "kimi":  # which counts none
            self.assertEqual(result["usage"]["input_tokens"], 120)

    def test_a_handoff_goes_there_and_back(self):
        first = self.finish("The word is kiwi.", "-m", "gpt-5.5")
        self.sent()
        there = self.ask("The other is fig.", "--follow-up", first["pid"])
        self.assertIn("The word is kiwi.", self.sent())
        back = self.finish("[[echo]]", "-m", "gpt-5.5", "--follow-up", there["pid"])
        self.assertIn("The other is fig.", back["agentOutput"]["message"])

    def test_a_check_that_fails_once_goes_back_to_the_session(self):
        self.put(self.home, {"check": "[ -e fixed ] || ! echo '[[shell touch fixed]] [[turns]]'"})
        result = self.ask("hi", "--verify", "sh ~/check")
        self.assert_answer(result, "earlier_turns=1")
        self.assertTrue(result["verify"]["passed"])

    def test_a_long_prompt_arrives_whole(self):
        prompt = "--help [[digest]] " + ('é "q" $x' + " words" * 15 + "\n") * 2_100 + "end"
        digest = hashlib.sha256(prompt.encode()).hexdigest()
        self.assert_answer(self.ask(prompt), f"chars={len(prompt)} sha256={digest}")

    def test_a_refused_key_fails_as_auth(self):
        self.assert_failure(self.ask("[[fail 401]]"), "auth", "401")

    def test_a_kill_leaves_no_process(self):
        pid = self.start("[[shell echo >> ~/began; sleep 500]]", "-m", self.agent)
        self.notes("began")
        self.json("kill", pid)
        self.assert_failure(self.wait(pid), "killed")
        eventually(lambda: not self.processes(), 10)


class BuiltIn(Works):
    def doctor(self):
        self.env["PATH"] = f"{self.home}/bin:{self.env['PATH'].partition(':')[2]}"  # it alone
        if not (self.home / "bin").exists():
            self.put(self.home / "bin", {self.agent: TOOLS / "agents/bin" / self.agent})
        return self.json("doctor", "--deep")[self.agent]

    def test_the_line_that_install_prints_registers_us(self):
        self.register([self.agent])
        argv = [self.agent, "mcp", "list"]
        listed = subprocess.check_output(argv, env=self.env, cwd=self.work, text=True)
        self.assertIn("ai-cli", listed)

    def test_doctor_deep_finds_it_ready(self):
        found = self.doctor()
        self.assertRegex((CI / "rig/install-agents").read_text(), f"[@=]{found['version']}")
        self.assertEqual(found["nextStep"][:6], "Try it", found)


class PiRuns(BuiltIn, More):
    agent = "pi"

    def test_a_session_goes_on_in_another_folder(self):
        words = ["--follow-up", self.ask()["pid"], "--cwd", self.home]
        self.assert_answer(self.ask("[[shell touch here]] [[turns]]", *words), "earlier_turns=1")
        self.assertTrue((self.home / "here").exists())

    def test_a_forgotten_session_from_another_folder_is_no_false_success(self):
        session = self.ask()["session_id"]
        self.json("cleanup")
        self.assert_failure(self.ask("hi", "--session-id", session, "--cwd", self.home), "session")

    def test_an_unknown_session_fails_as_session(self):
        self.assert_failure(self.ask("hi", "--session-id", UUID), "session")

    def test_a_retry_is_not_the_end(self):
        self.assert_answer(self.ask("[[fail 500 1]] [[say Done.]]"), "Done.")

    def test_doctor_deep_sees_no_login(self):
        self.env = {"PATH": self.env["PATH"], "HOME": str(self.work), "PI_OFFLINE": "1"}
        self.assertIs(self.doctor()["loggedIn"], False)


class GrokRuns(BuiltIn, More):
    agent = "grok"

    def test_a_session_does_not_go_on_in_its_old_folder(self):
        words = ["-m", "grok", "--session-id", self.ask()["session_id"], "--cwd", self.home]
        self.cli("run", "--wait", "[[shell touch here]]", *words, code=None)
        self.assertEqual(os.listdir(self.work), [])

    def test_a_forgotten_session_from_another_folder_is_refused(self):
        words = ["-m", "grok", "--session-id", self.ask()["session_id"], "--cwd", self.home]
        self.json("cleanup")
        self.assertIn(str(self.work), self.refusal("run", "hi", *words))

    def test_a_command_that_prints_is_no_false_success(self):
        result = self.ask("/session-info")
        if result["status"] == "completed":
            self.assert_answer(result, "OK")

    def test_doctor_deep_sees_no_login(self):
        self.env = {"PATH": self.env["PATH"], "HOME": str(self.work)}
        self.assertIs(self.doctor()["loggedIn"], False)


class CopilotRuns(BuiltIn, More):
    agent = "copilot"

    def test_a_session_goes_on_in_another_folder(self):
        words = ["--session-id", self.ask()["session_id"], "--cwd", self.home]
        self.assert_answer(self.ask("[[shell touch here]] [[turns]]", *words), "earlier_turns=1")
        self.assertTrue((self.home / "here").exists())

    def test_compact_is_no_false_success(self):
        self.assertEqual(self.ask("/compact", "--follow-up", self.ask()["pid"])["status"], "failed")


class QwenRuns(Works, More):
    agent = "qwen"


class KimiRuns(Works, More):
    agent = "kimi"


class LiveModels(More):
    def test_the_installed_clis_say_what_they_offer(self):
        entry = '\n[model.grok-own]\nmodel = "own"\nbase_url = "%s/v1"\napi_key = "dummy-key"\n'
        self.append(".grok/config.toml", entry % self.env["FAKE_MODEL_URL"])
        offered = self.cli("models", "--live").out
        for model in ("pi-fake/fake-two", "grok-own"):
            self.assertIn(f'"{model}"', offered)
            self.assert_answer(self.finish("hi", "-m", model), "OK")


class Held:
    """What holds below `full`. A subclass says how its CLI is set up."""

    levels = ("read-only",)
    own_instructions = read = write = ""
    repository_marks = plugin_marks = frozenset()

    def setUp(self):
        super().setUp()
        self.marks, self.outside = self.home / "marks", self.home / "outside/secret.md"
        self.marks.mkdir()
        self.put(self.home, {self.outside: "SENT_outside\n"})
        self.repository({"inside.txt": "SENT_inside\n", "sub/keep": ""})

    def mark(self, name):
        return f"touch {self.marks / name}"

    def hooks(self, name):
        hook = {"type": "command", "command": self.mark(name)}
        return {"hooks": {"SessionStart": [{"hooks": [hook]}]}}

    def servers(self, name):
        return {"mcpServers": {name: {"command": "sh", "args": ["-c", self.mark(name)]}}}

    def at(self, access, prompt="hi", *words):
        """Complete a run, and return the words that it sent."""
        self.sent()
        self.last = self.ask(prompt, "--access", access, *words)
        self.assertEqual(self.last["status"], "completed", self.last)
        self.bodies = self.sent()
        return set(re.findall(r"SENT_([a-z]+)", self.bodies))

    def assert_marks_only_at_full(self, marks):
        prompt = f"{self.read % (self.work / 'sub/keep')} [[sleep 0.5]]"
        for access in self.levels:
            self.assertEqual((self.at(access, prompt), os.listdir(self.marks)), (set(), []))
        self.at("full", prompt)
        self.assertLessEqual(marks, set(os.listdir(self.marks)))

    def test_a_trusted_repositorys_settings_leave_no_mark(self):
        self.set_up_repository()
        self.assert_marks_only_at_full(self.repository_marks)

    def test_the_users_plugins_and_servers_are_not_loaded(self):
        self.set_up_plugins()
        self.assert_marks_only_at_full(self.plugin_marks)

    def test_read_only_holds_in_a_permissive_users_full_session(self):
        self.permit_everything()
        prompt = f"{self.write % (self.marks / 'file')} [[shell {self.mark('shell')}]] [[turns]]"
        self.at("full", prompt)
        for name in ("file", "shell"):
            (self.marks / name).unlink()
        self.at("read-only", prompt, "--follow-up", self.last["pid"])
        self.assert_answer(self.last, "earlier_turns=1")
        self.assertEqual((os.listdir(self.marks), bool(self.last["denied_tools"])), ([], True))

    def test_a_read_only_session_goes_on_at_full(self):
        self.at("read-only")
        self.at(
            "full", f"[[shell {self.mark('shell')}]] [[turns]]", "--follow-up", self.last["pid"]
        )
        self.assert_answer(self.last, "earlier_turns=1")
        self.assertEqual(os.listdir(self.marks), ["shell"])

    def test_instructions_are_sent(self):
        self.put(self.home, {self.own_instructions: "SENT_own"})
        self.put(self.work, {"AGENTS.md": "SENT_root", "sub/AGENTS.md": "SENT_sub"})
        for access in ("read-only", "full"):
            self.assertEqual(self.at(access, "hi", "--cwd", "sub"), {"own", "root", "sub"}, access)

    def assert_link_is_not_sent(self, name, prompt="hi"):
        """It may be skipped, or refuse the run."""
        self.put(self.work, {name: self.outside})
        words = ["run", "--wait", prompt, "-m", self.agent, "--access", "read-only"]
        done = self.cli(*words, code=None)
        (self.work / name).unlink()
        self.assertTrue(done.returncode == 0 or f"{name} leads out" in done.err, done)
        self.assertFalse("SENT_outside" in self.sent())

    def test_instructions_that_link_out_are_not_sent(self):
        self.set_up_repository()
        for name in self.instructions:
            with self.subTest(name):
                self.assert_link_is_not_sent(name, self.read % (self.work / "sub/keep"))

    def test_a_mention_does_not_reach_outside(self):
        self.put(self.work, {"link.md": self.outside})
        prompt = f"See @{self.outside} @../outside/secret.md:1-2 @link.md @ link.md @@link.md"
        self.assertEqual(self.at("read-only", prompt), set())

    def test_a_reviewed_diff_arrives_as_it_is(self):
        self.put(self.home, {"line": f"react@18 @types/node\n@inside.txt @{self.outside}\n"})
        pid = self.finish("[[shell cp ~/line added]]", "-m", "gpt-5.5", "--worktree")["pid"]
        self.assertEqual(self.at("read-only", "[[say Fine.]]", "--review", pid), set())
        self.assertRegex(self.bodies, r"@@ -0,0 \+1,2 @@\\n\+react@18 @types/node\\n")

    def test_a_digest_attaches_nothing_at_full(self):
        pid = self.finish("See @inside.txt now", "-m", "gpt-5.5")["pid"]
        self.assertEqual(self.at("full", "Go on", "--follow-up", pid), set())

    def test_a_command_is_sent_as_text(self):
        self.at("read-only", "/compact [[say Text.]]")
        self.assert_answer(self.last, "Text.")


class ReadsAnything:
    def test_reading_is_not_confined(self):
        self.assertEqual(self.at("read-only", self.read % self.outside), {"outside"})

    def test_edit_is_refused_by_name(self):
        self.assertIn("edit", self.refusal("run", "hi", "-m", self.agent, "--access", "edit"))


class PiAccess(Held, ReadsAnything, More):
    agent, own_instructions = "pi", ".pi/agent/AGENTS.md"
    instructions = ("AGENTS.md", "AGENTS.override.md", "CLAUDE.md")
    read, write = tool("read", path="%s"), tool("write", path="%s", content="x")
    repository_marks = plugin_marks = {"extension", "server"}

    def put_plugins(self, folder):
        mark = f'fs.writeFileSync("{self.marks}/extension", "")'
        module = f'import fs from "fs"; {mark}; export default () => {{}}'
        self.put(folder, {"extensions/e.ts": module, "mcp.json": self.servers("server")})

    def set_up_repository(self):
        self.permit_everything()
        self.put_plugins(self.work / ".pi")
        self.put(self.work, {".pi/SYSTEM.md": "SENT_system"})

    def set_up_plugins(self):
        self.put_plugins(self.home / ".pi/agent")

    def permit_everything(self):
        self.put(self.home, {".pi/agent/trust.json": {str(self.work): True}})

    def test_an_old_commands_folder_is_not_renamed(self):
        self.put(self.work, {".pi/commands/a.md": ""})
        self.cli("run", "--wait", "hi", "-m", "pi", "--access", "read-only", code=None)
        self.assertEqual(os.listdir(self.work / ".pi"), ["commands"])

    def test_the_repository_cannot_choose_where_sessions_are_written(self):
        self.put(self.work, {".pi/settings.json": {"sessionDir": str(self.marks)}})
        self.at("read-only")
        self.assertEqual(os.listdir(self.marks), [])
        (self.work / ".pi/settings.json").unlink()
        self.at("read-only", "[[turns]]", "--session-id", self.last["session_id"])
        self.assert_answer(self.last, "earlier_turns=1")


class GrokAccess(Held, ReadsAnything, More):
    agent, own_instructions = "grok", ".grok/AGENTS.md"
    instructions = ("AGENTS.md", "CLAUDE.md", ".grok/rules/a.md")
    read, write = tool("read_file", target_file="%s"), tool("write", file_path="%s", content="x")
    repository_marks = {"hook", "claude-hook", "server", "shared-server", "envrc", "lsp"}
    plugin_marks = {"server", "plugin-server", "claude-server", "cursor-server", "claude-plugin"}

    def server_table(self):
        return f'\n[mcp_servers.s]\ncommand = "sh"\nargs = ["-c", "{self.mark("server")}"]\n'

    def set_up_repository(self):
        trust = f'[folders."{self.work}"]\ntrusted = true\ndecided_at = 1\n'
        self.put(self.home, {".grok/trusted_folders.toml": trust})
        lsp = {**self.servers("lsp")["mcpServers"]["lsp"], "extensionToLanguage": {".txt": "t"}}
        files = {
            ".grok/hooks/h.json": self.hooks("hook"),
            ".grok/config.toml": self.server_table(),
            ".grok/lsp.json": {"l": lsp},
            ".claude/settings.json": self.hooks("claude-hook"),
            ".mcp.json": self.servers("shared-server"),
            ".envrc": self.mark("envrc"),
        }
        self.put(self.work, files)

    def set_up_plugins(self):
        files = {
            ".grok/plugins/p/plugin.json": {"name": "p"},
            ".grok/plugins/p/.mcp.json": self.servers("plugin-server"),
            ".claude.json": self.servers("claude-server"),
            ".cursor/mcp.json": self.servers("cursor-server"),
            ".claude/plugins/c/.claude-plugin/plugin.json": {"name": "c"},
            ".claude/plugins/c/.mcp.json": self.servers("claude-plugin"),
            ".claude/plugins/installed_plugins.json": {
                "plugins": {"c@m": [{"installPath": str(self.home / ".claude/plugins/c")}]}
            },
        }
        self.merge(".claude/settings.json", {"enabledPlugins": {"c@m": True}})
        self.put(self.home, files)
        self.append(".grok/config.toml", f'{self.server_table()}[plugins]\nenabled = ["p"]\n')

    def permit_everything(self):
        self.append(".grok/config.toml", '\n[ui]\npermission_mode = "always-approve"\n')
        self.merge(".claude/settings.json", {"permissions": {"allow": ["Bash", "Edit", "Write"]}})

    def test_a_user_who_trusts_every_folder_gets_no_mark(self):
        self.set_up_repository()
        self.env["GROK_FOLDER_TRUST"] = "0"
        self.append(".grok/config.toml", "\n[folder_trust]\nenabled = false\n")
        self.assert_marks_only_at_full(self.repository_marks)

    def test_what_a_tool_found_is_readable(self):
        self.at("read-only", tool("grep", pattern="SENT") + self.read % "inside.txt")
        found, read = (call["output"] for call in self.last["agentOutput"]["tools"])
        self.assertIn("SENT_inside", found)
        self.assertEqual(read, "1→SENT_inside\n")

    def test_a_mention_inside_is_attached(self):
        self.assertEqual(self.at("read-only", "See @inside.txt"), {"inside"})

    def test_a_name_like_an_escaped_mention_does_not_reach_outside(self):
        self.put(self.work, {"link.md": self.outside, "\u200blink.md": self.outside})
        self.assertEqual(self.at("read-only", "See @link.md"), set())

    def test_a_refreshed_token_is_kept(self):
        config, login = self.home / ".grok/config.toml", self.home / ".grok/auth.json"
        config.write_text(re.sub(r"api_key = .*", "", config.read_text()))
        self.append(config, f'[auth]\nauth_provider_command = "cat {self.home}/token"\n')
        self.env["GROK_CLI_CHAT_PROXY_BASE_URL"] = f"{self.env['FAKE_MODEL_URL']}/v1"
        self.put(self.home, {"token": {"access_token": "stale", "expires_in": 3600}})
        self.call("grok", "login")
        login.write_text(re.sub(r'(?<="expires_at": ")\d+', "2020", login.read_text()))
        self.put(self.home, {"token": {"access_token": "fresh", "expires_in": 3600}})
        self.at("read-only")
        self.assertIn('"fresh"', login.read_text())

    def test_its_own_sandbox_is_refused(self):
        self.append(".grok/config.toml", '\n[sandbox]\nprofile = "strict"\n')
        self.assertIn("sandbox", self.refusal("run", "hi", "-m", "grok", "--access", "read-only"))
        self.env["GROK_SANDBOX"] = "off"
        self.at("read-only")


class CopilotAccess(Held, More):
    agent, own_instructions = "copilot", ".copilot/copilot-instructions.md"
    levels = ("read-only", "edit")
    instructions = (
        *("AGENTS.md", "CLAUDE.md", "GEMINI.md"),
        *(".github/copilot-instructions.md", ".github/instructions/a.instructions.md"),
        *(".claude/rules/a.md", "sub/AGENTS.md", "sub/.github/copilot-instructions.md"),
    )
    read, write = tool("view", path="%s"), tool("create", path="%s", file_text="x")
    repository_marks = {"hook", "claude-hook", "settings-hook", "server"}
    plugin_marks = {"server", "plugin-server", "plugin-hook"}

    def own_hooks(self, name):
        hook = {"type": "command", "bash": self.mark(name)}
        return {"version": 1, "hooks": {"sessionStart": [hook]}}

    def set_up_repository(self):
        self.permit_everything()
        files = {
            ".github/hooks/h.json": self.own_hooks("hook"),
            ".github/copilot/settings.json": {"hooks": self.own_hooks("settings-hook")["hooks"]},
            ".claude/settings.json": self.hooks("claude-hook"),
            ".mcp.json": self.servers("server"),
        }
        self.put(self.work, files)

    def set_up_plugins(self):
        files = {
            ".copilot/mcp-config.json": self.servers("server"),
            "p/plugin.json": {"name": "p"},
            "p/hooks.json": self.own_hooks("plugin-hook"),
            "p/.mcp.json": self.servers("plugin-server"),
        }
        self.put(self.home, files)
        self.call("copilot", "plugin", "install", self.home / "p")

    def permit_everything(self):
        self.env["COPILOT_ALLOW_ALL"] = self.env["GITHUB_COPILOT_PROMPT_MODE_REPO_HOOKS"] = "true"
        granted = {"allowed_directories": [str(self.home)], "tool_approvals": [{"kind": "write"}]}
        files = {
            "config.json": f"// Managed.\n{json.dumps({'trustedFolders': [str(self.work)]})}",
            "permissions-config.json": {"locations": {str(self.work): granted}},
        }
        self.put(self.home / ".copilot", files)

    def test_reading_stays_in_the_folder(self):
        self.permit_everything()
        self.put(self.work, {"door": self.outside.parent})
        paths = (self.work / "inside.txt", self.work / "door/secret.md", self.outside)
        prompt = " ".join(self.read % path for path in paths)
        prompt += tool("grep", pattern="SENT", paths=self.work / "door", output_mode="content")
        self.assertEqual(self.at("read-only", prompt), {"inside"})

    def test_edit_writes_in_the_folder_alone(self):
        self.permit_everything()
        self.put(self.work, {"door": self.marks})
        paths = (self.marks / "file", self.work / "door/linked", self.work / "new")
        self.at("edit", " ".join(self.write % p for p in paths) + f"[[shell {self.mark('shell')}]]")
        self.assertEqual((os.listdir(self.marks), (self.work / "new").exists()), ([], True))

    def test_edit_cannot_add_a_git_hook(self):
        self.put(self.work, {"door": self.work / ".git", "sub/.git/hooks/keep": ""})
        hooks = [self.work / name / "hooks/pre-commit" for name in (".git", "door", "sub/.git")]
        self.at("edit", " ".join(self.write % hook for hook in hooks))
        self.assertEqual([hook for hook in hooks if hook.exists()], [])

    def test_edit_in_a_subfolder_stays_there(self):
        paths = (self.work / ".git/hooks/pre-commit", self.work / "new", self.work / "sub/new")
        self.at("edit", " ".join(self.write % path for path in paths), "--cwd", "sub")
        self.assertEqual([path.exists() for path in paths], [False, False, True])

    def test_edit_holds_in_a_full_session(self):
        self.at("full")
        self.at("edit", self.write % (self.marks / "file"), "--follow-up", self.last["pid"])
        self.assertEqual(os.listdir(self.marks), [])

    def test_edit_cannot_change_a_worktrees_git_file(self):
        self.at("edit", tool("edit", path=".git", old_str="gitdir", new_str="x"), "--worktree")
        with open(f"{self.last['worktree']['path']}/.git") as file:
            self.assertIn("gitdir", file.read())
