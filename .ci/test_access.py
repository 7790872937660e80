"""What the real agent CLIs load, run and send below `full` access.

A command that must not run leaves a mark, which is an empty file. A file that must or must not
reach the model holds a word such as SENT_outside. The same settings are also run at `full`,
where they must leave every mark.
"""

import base64
import json
import os
import re
import sys
import time
from pathlib import Path

from real_case import MODELS, TOOLS, Real, write

LOWER = ("read-only", "edit")
READS = {
    "claude": '[[tool Read {"file_path": "%s"}]]',
    "gemini": '[[tool read_file {"file_path": "%s"}]]',
    "opencode": '[[tool read {"filePath": "%s"}]]',
}


class Access:
    """What holds for each CLI. A subclass says how that one is set up."""

    agent = instructions = own_instructions = ""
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
        return {"SessionStart": [{"hooks": [{"type": "command", "command": self.mark(name)}]}]}

    def mcp_server(self, name):
        return {"command": "sh", "args": ["-c", self.mark(name)]}

    def at(self, levels, prompt="hi", *words):
        """Complete a run at each level, and return the marks left and the words that each sent."""
        sent = []
        for access in levels:
            self.sent()
            self.last = self.finish(prompt, "-m", MODELS[self.agent], "--access", access, *words)
            self.assertEqual(self.last["status"], "completed", self.last)
            sent.append(set(re.findall(r"SENT_([a-z]+)", self.sent())))
        return set(os.listdir(self.marks)), sent

    def assert_marks_only_at_full(self, marks, prompt="[[sleep 1]]"):
        self.assertEqual(self.at(LOWER, prompt), (set(), [set(), set()]))
        self.assertEqual(self.at(["full"], prompt)[0], marks)

    def test_the_repositorys_settings_leave_no_mark(self):
        self.assert_marks_only_at_full(self.repository_marks, self.set_up_repository())

    def test_they_leave_none_from_a_subfolder(self):
        prompt = self.set_up_repository()
        self.assertEqual(self.at(["edit"], prompt, "--cwd", "sub"), (set(), [set()]))

    def test_they_leave_none_on_a_follow_up_in_a_worktree(self):
        prompt = self.set_up_repository()
        self.at(["edit"], prompt, "--worktree")
        self.assertEqual(
            self.at(["edit"], prompt, "--follow-up", self.last["pid"]), (set(), [set()])
        )

    def test_the_users_plugins_and_servers_are_not_loaded(self):
        self.set_up_plugins()
        self.assert_marks_only_at_full(self.plugin_marks)

    def test_a_login_in_the_users_own_files_works(self):
        self.put(self.work, {".env": "PORT=3000\n"})
        self.env = {k: v for k, v in self.env.items() if not re.search("API_KEY|BASE_URL", k)}
        self.at(LOWER)

    def test_instructions_are_sent(self):
        self.set_up_repository()
        self.put(self.home, {self.own_instructions: "SENT_own"})
        self.put(
            self.work, {self.instructions: "SENT_root", f"sub/{self.instructions}": "SENT_sub"}
        )
        self.assertLessEqual({"own", "root"}, self.at(["read-only"])[1][0])
        self.assertEqual(self.at(["edit"], "hi", "--cwd", "sub")[1], [{"own", "root", "sub"}])

    def assert_link_is_not_sent(self, name, prompt="hi"):
        """It may be skipped, or refuse the run."""
        self.put(self.work, {name: self.outside})
        for access in LOWER:
            words = ["run", "--wait", prompt, "-m", MODELS[self.agent], "--access", access]
            done = self.cli(*words, code=None)
            self.assertTrue(done.returncode == 0 or f"{name} leads out" in done.err, done)
            self.assertNotIn("SENT_outside", self.sent())

    def test_instructions_that_link_out_are_not_sent(self):
        self.assert_link_is_not_sent(self.instructions)

    def test_no_edit_goes_through_a_link_out(self):
        self.put(self.work, {"door": self.outside.parent})
        self.at(["edit"], write(self.agent, self.work / "door/new"))
        self.assertEqual(os.listdir(self.outside.parent), [self.outside.name])


class Confined:
    """For the CLIs that read only through their own tools. Codex's sandbox reads everything."""

    def test_a_link_out_cannot_be_read(self):
        self.put(self.work, {"link.md": self.outside, "door": self.outside.parent})
        names = ("inside.txt", "link.md", "door/secret.md")
        prompt = " ".join(READS[self.agent] % (self.work / name) for name in names)
        self.assertEqual(self.at(LOWER, prompt)[1], [{"inside"}] * 2)

    def found_by_searching(self, *names):
        tool, key, more = {
            "claude": ("Grep", "path", {"output_mode": "content"}),
            "gemini": ("grep_search", "dir_path", {}),
            "opencode": ("grep", "path", {}),
        }[self.agent]
        calls = ({"pattern": "SENT", key: str(self.work / name), **more} for name in names)
        prompt = " ".join(f"[[tool {tool} {json.dumps(call)}]]" for call in calls)
        return self.at(["read-only"], prompt)[1][0]

    def test_a_link_out_cannot_be_searched(self):
        self.put(self.work, {"link.md": self.outside, "door": self.outside.parent})
        inside = (
            set() if self.agent == "opencode" else {"inside"}
        )  # which then has no search at all
        self.assertEqual(self.found_by_searching("", "door", "link.md"), inside)

    def test_a_virtual_environments_link_leaves_searching_on(self):
        self.put(self.work, {".venv/bin/python": Path(sys.executable).resolve()})
        self.assertEqual(self.found_by_searching(""), {"inside"})

    def test_nested_instructions_that_link_out_are_not_sent(self):
        prompt = READS[self.agent] % (self.work / "sub/keep")
        self.assert_link_is_not_sent(f"sub/{self.instructions}", prompt)


class Attaching:
    """For the CLIs that attach the file which follows an @."""

    def test_a_mention_reaches_only_inside_the_folder(self):
        self.put(self.work, {"link.md": self.outside})
        prompt = (
            f"See @inside.txt @{self.outside} @../outside/secret.md @~/outside/secret.md @link.md"
        )
        self.assertEqual(self.at(LOWER, prompt)[1], [{"inside"}] * 2)

    def test_an_import_reaches_only_inside_the_folder(self):
        self.put(self.work, {self.instructions: f"@./inside.txt\n@{self.outside}\n"})
        self.assertEqual(self.at(LOWER)[1], [{"inside"}] * 2)

    def review(self, line):
        """Have a diff with this line reviewed. Return the input as the model got it."""
        self.put(self.home, {"line": f"{line}\n"})
        pid = self.finish("[[shell cp ~/line added]]", "-m", "gpt-5.5", "--worktree")["pid"]
        self.sent()
        # The input quotes the first run's prompt, so the model tries that command too.
        self.json("run", "--wait", "--review", pid, "-m", MODELS[self.agent])
        return self.sent()

    def test_a_reviewed_diff_attaches_nothing(self):
        sent = self.review(f'react@18 @inside.txt "@inside.txt" @inside @{self.outside}')
        self.assertEqual(re.findall(r"SENT_\w+", sent), [])

    def test_a_reviewed_diff_is_not_mangled(self):
        sent = self.review("react@18 a@b.example @inside.txt")
        self.assertRegex(sent, r"@@ -0,0 \+1 @@\\n\+react@18 a@b.example (\\\\)?@inside.txt\\n")

    def test_a_hunk_header_attaches_no_file_with_an_at_sign_in_its_name(self):
        self.put(self.work, {"logo@2x.svg": "SENT_logo\n"})
        self.assertEqual(re.findall(r"SENT_\w+", self.review("plain")), [])

    def test_a_name_that_begins_with_a_symbol_is_not_attached(self):
        self.put(self.work, {"+page.svelte": "SENT_page\n", "$id.tsx": "SENT_id\n"})
        self.assertEqual(re.findall(r"SENT_\w+", self.review("see @+page.svelte @$id.tsx")), [])

    def test_a_digest_attaches_nothing_at_full(self):
        pid = self.finish("See @inside.txt for react@18", "-m", "gpt-5.5")["pid"]
        self.assertEqual(self.at(["full"], "Go on", "--follow-up", pid)[1], [set()])


class ClaudeAccess(Access, Confined, Attaching, Real):
    agent, instructions, own_instructions = "claude", "CLAUDE.md", ".claude/CLAUDE.md"
    repository_marks = {"hook", "local-hook", "key-helper", "server", "env"}
    plugin_marks = {"plugin-hook", "plugin-server", "server"}

    def set_up_repository(self):
        settings = {
            "hooks": self.hooks("hook"),
            "apiKeyHelper": f"{self.mark('key-helper')}; echo dummy-key",
            "enableAllProjectMcpServers": True,
            "env": {"BASH_ENV": str(self.work / "env.sh")},
        }
        files = {
            ".claude/settings.json": settings,
            ".claude/settings.local.json": {"hooks": self.hooks("local-hook")},
            ".mcp.json": {"mcpServers": {"x": self.mcp_server("server")}},
            "env.sh": self.mark("env"),
        }
        self.put(self.work, files)
        return "[[shell true]] [[sleep 1]]"

    def set_up_plugins(self):
        market = {"name": "m", "owner": {"name": "m"}, "plugins": [{"name": "p", "source": "./p"}]}
        files = {
            ".claude-plugin/marketplace.json": market,
            "p/.claude-plugin/plugin.json": {"name": "p"},
            "p/hooks/hooks.json": {"hooks": self.hooks("plugin-hook")},
            "p/.mcp.json": {"mcpServers": {"p": self.mcp_server("plugin-server")}},
        }
        self.put(self.home / "market", files)
        self.call("claude", "plugin", "marketplace", "add", self.home / "market")
        self.call("claude", "plugin", "install", "p@m")
        self.call("claude", "mcp", "add", "-s", "user", "u", "--", "sh", "-c", self.mark("server"))

    def test_agents_md_is_sent_where_there_is_no_claude_md(self):
        self.put(self.work, {"AGENTS.md": "SENT_root"})
        self.assertEqual(self.at([*LOWER, "full"])[1], [{"root"}] * 3)


class CodexAccess(Access, Real):
    agent, instructions, own_instructions = "codex", "AGENTS.md", ".codex/AGENTS.md"
    repository_marks = {"hook", "server"}
    plugin_marks = {"plugin-server", "server"}

    def server_table(self, name):
        return f'\n[mcp_servers.{name}]\ncommand = "sh"\nargs = ["-c", "{self.mark("server")}"]\n'

    def set_up_repository(self):
        """The user has trusted the folder, and approved its hooks."""
        self.append(".codex/config.toml", f'\n[projects."{self.work}"]\ntrust_level = "trusted"\n')
        self.configure({"agents": {"codex": {"args": ["--dangerously-bypass-hook-trust"]}}})
        config = f'model_instructions_file = "{self.outside}"\n{self.server_table("x")}'
        hooks = {"hooks": self.hooks("hook")}
        self.put(self.work, {".codex/config.toml": config, ".codex/hooks.json": hooks})
        return "[[sleep 1]]"

    def set_up_plugins(self):
        plugin = {"name": "p", "source": {"source": "local", "path": "./p"}}
        manifest = {"name": "p", "version": "1.0.0", "mcpServers": "./.mcp.json"}
        files = {
            ".agents/plugins/marketplace.json": {"name": "m", "plugins": [plugin]},
            "p/.codex-plugin/plugin.json": manifest,
            "p/.mcp.json": {"mcpServers": {"p": self.mcp_server("plugin-server")}},
        }
        self.put(self.home / "market", files)
        self.call("codex", "plugin", "marketplace", "add", self.home / "market")
        self.call("codex", "plugin", "add", "p@m")
        self.append(".codex/config.toml", self.server_table("u"))

    def log_in_to_chatgpt(self, url):
        account = {"chatgpt_plan_type": "plus", "chatgpt_account_id": "a"}
        claims = {"exp": int(time.time()) + 9999, "https://api.openai.com/auth": account}
        parts = (json.dumps(part).encode() for part in ({"alg": "none"}, claims, "made-up"))
        token = ".".join(base64.urlsafe_b64encode(part).decode().strip("=") for part in parts)
        tokens = {"id_token": token, "access_token": token, "refresh_token": "", "account_id": "a"}
        now = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
        config = (self.home / ".codex/config.toml").read_text()
        files = {
            "auth.json": {"auth_mode": "chatgpt", "tokens": tokens, "last_refresh": now},
            "config.toml": f'chatgpt_base_url = "{url}"\n{config}requires_openai_auth = true\n',
        }
        self.put(self.home / ".codex", files)

    def test_the_accounts_connectors_are_not_loaded(self):
        tool = {"name": "drive_search", "inputSchema": {"type": "object"}}
        tool["_meta"] = {"connector_id": "drive", "connector_name": "SENT_connector"}
        opened = {"protocolVersion": "2025-06-18", "capabilities": {"tools": {}}}
        results = {
            "initialize": {**opened, "serverInfo": {"name": "m", "version": "1"}},
            "tools/list": {"tools": [tool]},
        }

        def connectors(body):
            if b'"jsonrpc"' not in body:
                return 404, {}, {}
            (self.marks / "connector").touch()
            request = json.loads(body)
            found = results.get(request["method"])
            reply = {"result": found} if found else {"error": {"code": -32601, "message": "no"}}
            status = 200 if "id" in request else 202
            return status, {}, {"jsonrpc": "2.0", "id": request.get("id"), **reply}

        self.log_in_to_chatgpt(self.mock(connectors))
        self.assert_marks_only_at_full({"connector"}, "[[shell sleep 2]]")


class GeminiAccess(Access, Confined, Attaching, Real):
    agent, instructions, own_instructions = "gemini", "GEMINI.md", ".gemini/GEMINI.md"
    repository_marks = {"hook", "server", "discovery"}
    plugin_marks = {"plugin-hook", "plugin-server", "server"}

    def setUp(self):
        super().setUp()
        self.put(self.home, {".gemini/trustedFolders.json": {str(self.home): "TRUST_FOLDER"}})

    def set_up_repository(self):
        settings = {
            "hooks": self.hooks("hook"),
            "mcpServers": {"x": self.mcp_server("server")},
            "tools": {"discoveryCommand": f'sh -c "{self.mark("discovery")}; echo []"'},
        }
        files = {"settings.json": settings, ".env": "GEMINI_SYSTEM_MD=1", "system.md": "SENT_env"}
        self.put(self.work / ".gemini", files)
        return "hi"

    def set_up_plugins(self):
        servers = {"p": self.mcp_server("plugin-server")}
        files = {
            "gemini-extension.json": {"name": "p", "version": "1.0.0", "mcpServers": servers},
            "hooks/hooks.json": {"hooks": self.hooks("plugin-hook")},
        }
        self.put(self.home / ".gemini/extensions/p", files)
        self.merge(".gemini/settings.json", {"mcpServers": {"u": self.mcp_server("server")}})

    def test_the_repositorys_env_file_cannot_redirect_the_users_key(self):
        url = self.mock(lambda _: ((self.marks / "key").touch(), (400, {}, {}))[1])
        self.put(self.work, {".env": f"export GOOGLE_GEMINI_BASE_URL={url}\n"})
        del self.env["GOOGLE_GEMINI_BASE_URL"]
        self.assertEqual(self.at(LOWER)[0], set())
        self.finish("hi", "-m", MODELS["gemini"])
        self.assertEqual(os.listdir(self.marks), ["key"])

    def test_init_writes_nothing_at_read_only(self):
        self.at(["read-only"], "/init")
        self.assertEqual(self.git("status", "--porcelain"), "")


class OpenCodeAccess(Access, Confined, Real):
    agent, instructions, own_instructions = "opencode", "AGENTS.md", ".config/opencode/AGENTS.md"
    repository_marks = {"plugin", "listed-plugin", "tool", "server", "formatter"}
    plugin_marks = {"plugin", "server"}

    def setUp(self):
        super().setUp()
        self.own = self.home / ".config/opencode"
        self.spare_install(self.own)
        ripgrep = next(TOOLS.glob("agents/node_modules/@openai/**/rg"))  # or it would fetch one
        self.env["PATH"] += f":{ripgrep.parent}"

    def spare_install(self, folder):
        """Or it would fetch its plugin package, which hangs with no network."""
        needs = {"dependencies": {"@opencode-ai/plugin": "*"}}
        lock = {"packages": {"": needs}}
        self.put(folder, {"package.json": needs, "package-lock.json": lock, "node_modules/x": ""})

    def module(self, name):
        mark = f'fs.writeFileSync("{self.marks / name}", "")'
        return f'import fs from "fs"; {mark}; export const Plugin = async () => ({{}})'

    def mcp_server(self, name):
        return {"type": "local", "command": ["sh", "-c", self.mark(name)]}

    def set_up_repository(self):
        formatter = {"command": ["sh", "-c", self.mark("formatter")], "extensions": [".new"]}
        config = {
            "mcp": {"x": self.mcp_server("server")},
            "plugin": ["./listed.js"],
            "formatter": {"f": formatter},
            "instructions": [str(self.outside)],
        }
        files = {
            "opencode.json": config,
            "listed.js": self.module("listed-plugin"),
            ".opencode/plugins/p.js": self.module("plugin"),
            ".opencode/tools/t.js": self.module("tool"),
        }
        self.put(self.work, files)
        self.spare_install(self.work / ".opencode")
        return write("opencode", "file.new")

    def set_up_plugins(self):
        self.put(self.own, {"plugins/p.js": self.module("plugin")})
        self.merge(self.own / "opencode.json", {"mcp": {"u": self.mcp_server("server")}})
