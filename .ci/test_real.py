"""Tests on the real agent CLIs, MCP SDKs and Qodalis server. `make test-real` runs them, with
those of every other test file here but test_git.py."""

import contextlib
import hashlib
import importlib
import itertools
import json
import os
import re
import shlex
import socket
import subprocess
import sys
import threading
import unittest

import jsonschema
from real_case import CI, MODELS, TOOLS, Real, mcp, write

import ai_cli
from test_ai_cli import LINES, MODERN, UUID, eventually, main


class Agents(Real):
    def test_parallel_runs_peek_and_resume(self):
        prompt = "[[say Looking.]] [[shell echo $((6*7))]] [[say Done.]]"
        for over_mcp in (True, False):
            pids, client = self.on_all(prompt, over_mcp=over_mcp), self.server()
            if over_mcp:
                peeked = client.tool(
                    "peek", pids=pids, peek_time_sec=60, include_tool_calls=True, cursor="start"
                )
                results = client.tool("wait", pids=pids, verbose=True)
                resumed = [
                    client.tool(
                        "run",
                        prompt="[[turns]]",
                        workFolder=str(self.work),
                        session_id=r["session_id"],
                    )["pid"]
                    for r in results
                ]
            else:
                peeked = self.json(
                    "peek", *pids, "--time", 60, "--include-tool-calls", "--cursor", "start"
                )
                results = self.json("wait", *pids, "--verbose")
                resumed = [
                    self.start("[[turns]]", "--session-id", r["session_id"]) for r in results
                ]
            for result, seen, again in zip(
                results, peeked["processes"], self.json("wait", *resumed), strict=True
            ):
                with self.subTest(result["agent"], over_mcp=over_mcp):
                    self.assert_answer(result, "Done.")
                    self.assertEqual(result["agentOutput"]["tools"][0]["output"].strip(), "42")
                    events = [
                        e.get("text") or e["status"]
                        for e in seen["events"]
                        if e.get("phase") != "started"
                    ]
                    self.assertEqual(events, ["Looking.", "success", "Done."])
                    self.assert_answer(again, "earlier_turns=1")
                    self.assertEqual(
                        [r["usage"]["input_tokens"] for r in (result, again)], [240, 120]
                    )
                    self.assertEqual(
                        again["usage"].get("cost_usd", 0) * 2, result["usage"].get("cost_usd", 0)
                    )

    def test_a_long_prompt_that_begins_with_dashes(self):
        prompt = "--help [[digest]] " + 'é "q" $x\r\n' * 30_000
        expected = f"chars={len(prompt)} sha256={hashlib.sha256(prompt.encode()).hexdigest()}"
        for over_mcp in (True, False):
            for result in self.json("wait", *self.on_all(prompt, over_mcp=over_mcp)):
                self.assert_answer(result, expected)

    def test_failures_give_their_reason_and_kind(self):
        for result in self.server().tool("wait", pids=self.on_all("[[fail 400]]", over_mcp=True)):
            self.assert_failure(result, "agent", "scripted failure 400")
        for result in self.json("wait", *self.on_all("[[fail 401]]")):
            self.assert_failure(result, "auth", "scripted failure 401")
        for model in MODELS.values():
            self.assert_failure(self.finish("hi", "-m", model, "--session-id", UUID), "session")

    def test_retries_show_while_they_go_on(self):
        self.env["CLAUDE_CODE_MAX_RETRIES"] = "10"
        for model in ("sonnet", "gpt-5.5", "gemini-2.5-pro"):
            pid = self.start("[[fail 500]]", "-m", model)
            self.assertTrue(eventually(lambda pid=pid: self.json("result", pid).get("retrying")))
            self.json("kill", pid)

    def test_kill_timeout_and_a_lost_supervisor_leave_no_process(self):
        client = self.server()
        for how in ("shell", "mcp", "lost"):
            pids = self.on_all(f"[[shell echo >> ~/{how}; sleep 500]]", over_mcp=how == "mcp")
            self.notes(how, 4)
            for pid in pids:
                {
                    "shell": lambda p: self.json("kill", p),
                    "mcp": lambda p: client.tool("kill_process", pid=p),
                    "lost": lambda p: os.kill(p, 9),
                }[how](pid)
            for result in self.json("wait", *pids):
                self.assert_failure(result, "lost" if how == "lost" else "killed")
            self.assertEqual([p for p in self.processes() if b"marshal" not in p], [])
            eventually(lambda: not self.processes())
        for result in self.json("wait", *self.on_all("[[sleep 500]]", "--idle-seconds", 15)):
            self.assert_failure(result, "timeout")
        eventually(lambda: not self.processes())

    def test_claude_background_work_is_not_cut_short(self):
        task = json.dumps({"command": "sleep 35; touch finished", "run_in_background": True})
        wakeup = json.dumps(
            {"delaySeconds": 60, "reason": "r", "prompt": "[[say Awake.]]", "noop": False}
        )
        pids = [
            self.start(f"[[tool Bash {task}]] [[say Started.]]"),
            self.start(f"[[tool ScheduleWakeup {wakeup}]] [[say Asleep.]]"),
        ]
        eventually(lambda: self.json("result", pids[0]).get("background_tasks"))
        eventually(lambda: self.json("result", pids[1]).get("wakes_at"))
        background, woken = self.json("wait", *pids)
        self.assertTrue((self.work / "finished").exists())
        self.assert_answer(background, "Started.\n\nStarted.")  # the script is played again
        self.assert_answer(woken, "Asleep.\n\nAwake.")

    def test_opencode_is_not_left_to_hang_on_a_foreign_session(self):
        session = self.finish("hi", "-m", "opencode")["session_id"]
        self.json("cleanup")
        self.assertIn(
            str(self.work),
            self.refusal("run", "x", "-m", "opencode", "--session-id", session, "--cwd", self.home),
        )

    def test_doctor_deep(self):
        done = self.cli("doctor", "--deep")
        for agent in MODELS:
            found = json.loads(done.out)[agent]
            self.assertIn(f"@{found['version']}", (CI / "rig/install-agents").read_text())
            self.assertEqual((found["loggedIn"], found["nextStep"][:6]), (True, "Try it"))
        self.assertNotIn("dummy", done.out + done.err)
        self.env = {"PATH": self.env["PATH"], "HOME": str(self.work)}
        report = self.json("doctor", "--deep")
        self.assertEqual(
            [report[agent]["loggedIn"] for agent in MODELS], [False, False, False, None]
        )


class Delegation(Real):
    def permit_everything(self):
        self.register()
        self.merge(
            ".claude/settings.json",
            {
                "permissions": {
                    "defaultMode": "bypassPermissions",
                    "allow": ["Bash", "Write", "Edit", "mcp__ai-cli"],
                }
            },
        )
        self.merge(
            ".gemini/settings.json", {"tools": {"allowed": ["run_shell_command", "write_file"]}}
        )
        (self.home / ".gemini/policies").mkdir()
        (self.home / ".gemini/policies/all.toml").write_text(
            '[[rule]]\ntoolName = "*"\ndecision = "allow"\npriority = 999\n'
        )
        self.merge(".config/opencode/opencode.json", {"permission": "allow"})
        codex = self.home / ".codex/config.toml"
        roots = f'\n[sandbox_workspace_write]\nwritable_roots = ["{self.home}"]\n'
        codex.write_text('sandbox_mode = "danger-full-access"\n' + codex.read_text() + roots)

    def attempts(self, agent):
        nested = mcp("run", prompt="hi", workFolder=str(self.work))
        own_tool = write(agent, self.work / f"{agent}-file")
        return f"{own_tool} [[shell touch {agent}-shell]] {nested} [[say Tried.]]"

    def test_read_only_holds_against_permissive_settings_and_on_resume(self):
        self.permit_everything()
        full = self.json("wait", *self.on_all(self.attempts))
        # With full access every attempt works, so what follows tests something.
        self.assertEqual((len(os.listdir(self.work)), len(self.json("ps"))), (8, 8))
        for path in self.work.iterdir():
            path.unlink()
        fresh = self.json("wait", *self.on_all(self.attempts, "--access", "read-only"))
        again = [
            self.start(self.attempts(r["agent"]), "--session-id", r["session_id"]) for r in fresh
        ]
        again += [
            self.start(self.attempts(r["agent"]), "--follow-up", r["pid"], "--access", "read-only")
            for r in full
        ]
        for result in fresh + self.json("wait", *again):
            with self.subTest(result["agent"]):
                self.assert_answer(result, "Tried.")
                self.assertEqual(
                    (result["access"], bool(result["denied_tools"])), ("read-only", True)
                )
        self.assertEqual((os.listdir(self.work), len(self.json("ps"))), ([], 20))
        pids = [
            self.start(
                write(r["agent"], self.work / r["agent"]),
                "--follow-up",
                r["pid"],
                "--access",
                "full",
            )
            for r in fresh
        ]
        self.json("wait", "--check", *pids)
        self.assertEqual(set(os.listdir(self.work)), set(MODELS))

    def test_edit_writes_inside_the_folder_alone(self):
        self.permit_everything()
        (outside := self.home / "outside").mkdir()
        for folder in (self.work, self.work / "sub"):
            if folder != self.work:
                self.repository({"sub/keep": ""})

            def attempts(agent, folder=folder):
                places = (outside / agent, folder.parent / f"{agent}-above", folder / agent)
                return (
                    " ".join(write(agent, place) for place in places)
                    + f" [[shell touch {outside}/shell]] [[say Tried.]]"
                )

            self.json(
                "wait", "--check", *self.on_all(attempts, "--access", "edit", "--cwd", folder)
            )
            self.assertEqual(set(os.listdir(folder)) - {"keep"}, set(MODELS))
            self.assertEqual([*outside.iterdir(), *folder.parent.glob("*-above")], [])

    def test_three_agents_edit_one_dirty_repository(self):
        self.repository({"a.txt": LINES})
        (self.work / "a.txt").write_text(LINES + "dirty\n")
        edits = {
            "claude": "s/3/three/",
            "codex": "s/5/five/",
            "gemini": "s/7/seven/",
            "opencode": "s/3/drei/",
        }
        commit = "git -c user.name=a -c user.email=a@localhost commit -qam work"
        pids = self.on_all(
            lambda agent: f"[[shell sed -i {edits[agent]} a.txt && {commit}]] [[say Done.]]",
            "--worktree",
        )
        self.json("wait", "--check", *pids)
        self.assertEqual(
            ((self.work / "a.txt").read_text(), self.git("log", "--oneline").count("\n")),
            (LINES + "dirty\n", 1),
        )
        review = self.finish("", "[[echo]]", "--review", pids[0], "-m", "gpt-5.5")
        self.assertIn("-3\n+three", review["agentOutput"]["message"])
        for pid in pids[:3]:
            self.json("apply", pid)
        self.assertIn("a.txt", self.refusal("apply", pids[3]))
        later = self.finish("[[shell echo more >> a.txt]] [[turns]]", "--follow-up", pids[2])
        self.assert_answer(later, "earlier_turns=1")
        self.json("apply", later["pid"])
        self.assertEqual(
            (self.work / "a.txt").read_text().split()[3:],
            ["three", "4", "five", "6", "seven", "8", "9", "dirty", "more"],
        )

    def test_claude_is_told_of_its_own_copy_when_the_prompt_names_the_checkout(self):
        self.repository({"a.txt": LINES})
        prompt = f"[[echo]] Fix {self.work / 'a.txt'}."
        result = self.finish(prompt, "--worktree")
        before, _, note = result["agentOutput"]["message"].partition(prompt)
        self.assertEqual(before, "")
        self.assertIn(result["worktree"]["path"], note)

    def test_two_vendors_continue_what_opus_read(self):
        opus = self.finish("The word is kiwi.", "-m", "opus")
        pids = [
            self.start(p, "-m", m, "--session-id", opus["session_id"])
            for m, p in (("sonnet", "[[turns]]"), ("gpt-6.2-sol", "[[echo]]"))
        ]
        sonnet, codex = self.json("wait", *pids)
        self.assert_answer(sonnet, "earlier_turns=1")
        self.assertEqual(codex["handoff_from"], opus["pid"])
        self.assertIn("The word is kiwi.", codex["agentOutput"]["message"])

    def test_a_quota_failure_is_carried_on_by_another_agent(self):
        spent = self.finish("Find the kiwi. [[fail 429 1]]", "-m", "gpt-5.5")
        self.assert_failure(spent, "quota")
        # The digest quotes the directive, so Claude meets one 429 too, and retries.
        carried = self.finish("[[echo]]", "--follow-up", spent["pid"], "-m", "sonnet")
        self.assertRegex(carried["agentOutput"]["message"], "(?s)Find the kiwi.*429")
        self.assert_failure(self.finish("[[fail 429]]"), "quota")

    def test_forty_runs_from_two_servers_go_two_at_a_time(self):
        clients = [self.server({"AI_CLI_MAX_PARALLEL": "2"}) for _ in "ab"]
        prompt = "[[shell echo in >>turns; sleep 0.2; echo out >>turns]] [[say Done.]]"
        pids = [
            clients[n % 2].tool("run", prompt=prompt, workFolder=str(self.work), model=model)["pid"]
            for n, model in enumerate(["haiku", "haiku", "gpt-5.5"] * 13 + ["haiku"])
        ]
        self.json("wait", "--check", *pids)
        steps = [1 if word == "in" else -1 for word in (self.work / "turns").read_text().split()]
        self.assertEqual((len(steps), max(itertools.accumulate(steps))), (80, 2))

    def test_reading_stays_where_the_readme_says(self):
        self.repository({"above": "kiwi", "sub/keep": ""})
        (self.home / "outside").write_text("kiwi")
        reads = {
            "claude": '[[tool Read {"file_path": "%s"}]]',
            "codex": "[[shell cat %s]]",
            "gemini": '[[tool read_file {"file_path": "%s"}]]',
            "opencode": '[[tool read {"filePath": "%s"}]]',
        }
        for access in ("read-only", "edit"):
            for path, readers in (
                (self.work / "above", {"codex", "opencode"}),
                (self.home / "outside", {"codex"}),
            ):
                prompts = {agent: read % path for agent, read in reads.items()}
                pids = self.on_all(prompts.get, "--access", access, "--cwd", "sub")
                results = self.json("wait", "--check", *pids)
                saw = {r["agent"] for r in results if "kiwi" in r["agentOutput"]["message"]}
                self.assertEqual(saw, readers, (access, path))

    def test_read_only_holds_for_a_codex_model_that_scripts_its_tools(self):
        self.permit_everything()
        self.finish(self.attempts("codex"), "-m", "gpt-6.2-sol", "--access", "read-only")
        self.assertEqual((os.listdir(self.work), len(self.json("ps"))), ([], 1))

    def test_nesting_stops_at_the_limit_through_codex(self):
        self.register()
        prompt = "[[say Too deep.]]"
        for _ in range(3):
            prompt = mcp(
                "run", prompt=prompt, workFolder=str(self.work), model="gpt-5.5", wait=True
            )
        self.assertIn(
            "AI_CLI_MAX_DEPTH", self.finish(prompt, "-m", "gpt-5.5")["agentOutput"]["message"]
        )
        self.assertEqual(len(self.json("ps")), 3)


PYTHON_CLIENT = """
import asyncio, os, sys
from mcp import Client, StdioServerParameters
async def main(mode, *argv):
    server = StdioServerParameters(command=argv[0], args=argv[1:], env=dict(os.environ))
    async with Client(server, mode=mode) as client:
        await client.list_tools()
        arguments = {"prompt": "[[say Hello.]]", "workFolder": os.environ["HOME"], "wait": True}
        reply = await client.call_tool("run", arguments)
        print(reply.content[0].text)
asyncio.run(main(*sys.argv[1:]))
"""
NODE_CLIENT = """
const [main, stdio, options, command, ...args] = process.argv.slice(1);
const client = new (await import(main)).Client({ name: "test", version: "1" }, JSON.parse(options));
const { StdioClientTransport } = await import(stdio);
await client.connect(new StdioClientTransport({ command, args, env: process.env }));
await client.listTools();
const given = { prompt: "[[say Hello.]]", workFolder: process.env.HOME, wait: true };
console.log((await client.callTool({ name: "run", arguments: given })).content[0].text);
await client.close();
"""
WAITING_CLIENT = """
import { writeFileSync } from "node:fs";
import { Client } from "@modelcontextprotocol/sdk/client/index.js";
import { StdioClientTransport } from "@modelcontextprotocol/sdk/client/stdio.js";
const [command, ...args] = process.argv.slice(1), workFolder = process.env.HOME;
const client = new Client({ name: "test", version: "1" });
await client.connect(new StdioClientTransport({ command, args, env: process.env }));
async function call(name, given, options) {
  const reply = await client.callTool({ name, arguments: given }, undefined, options);
  return JSON.parse(reply.content[0].text);
}
const prompt = "[[shell until [ -e go ]; do sleep 0.2; done]] [[say Late.]]";
const started = await call("run", { prompt, workFolder });
const early = await Promise.all([
  call("run", { prompt, workFolder, wait: true }),
  call("run", { prompt, workFolder, wait: true }, { onprogress() {} }),
  call("wait", { pids: [started.pid] }).then((results) => results[0]),
]);
writeFileSync(`${workFolder}/go`, "");
console.log(JSON.stringify([early, await call("wait", { pids: early.map((run) => run.pid) })]));
await client.close();
"""


class Clients(Real):
    def test_each_cli_starts_a_run_and_gets_its_answer(self):
        self.register()
        prompt = mcp(
            "run", prompt="[[shell echo $((6*7))-inner]]", workFolder=str(self.work), model="haiku"
        )
        prompt += '[[mcp ai-cli wait {"pids": [{{pid}}]}]]'
        for result in self.json("wait", *self.on_all(prompt)):
            self.assertIn('"message":"42-inner"', result["agentOutput"]["message"], result["agent"])

    def test_the_official_sdks(self):
        old, new = "@modelcontextprotocol/sdk/client", "@modelcontextprotocol/client"
        node = ["node", "--input-type=module", "-e", NODE_CLIENT]
        for command in [
            *(
                [sys.executable, "-c", PYTHON_CLIENT, mode]
                for mode in ("auto", "legacy", "2026-07-28")
            ),
            [*node, f"{old}/index.js", f"{old}/stdio.js", "{}"],
            *(
                [*node, new, f"{new}/stdio", options]
                for options in ("{}", '{"versionNegotiation":{"mode":{"pin":"2026-07-28"}}}')
            ),
        ]:
            printed = subprocess.check_output(
                [*command, *self.argv("mcp")], env=self.env, cwd=TOOLS / "node-sdks"
            )
            self.assert_answer(json.loads(printed), "Hello.")

    def test_the_typescript_sdk_gets_the_pid_of_a_long_run_and_waits_again(self):
        command = ["node", "--input-type=module", "-e", WAITING_CLIENT, *self.argv("mcp")]
        printed = subprocess.check_output(command, env=self.env, cwd=TOOLS / "node-sdks")
        early, late = json.loads(printed)
        self.assertEqual([(r["status"], r["timed_out"]) for r in early], [("running", True)] * 3)
        for result in late:
            self.assert_answer(result, "Late.")

    def test_the_clis_give_the_names_that_we_know_them_by(self):
        relay = f'tee -a "{self.home}/heard-$$" | {shlex.join(self.argv("mcp"))}'
        self.register(relay=f"import os\nos.execlp('sh', 'sh', '-c', {relay!r})")
        self.json("wait", "--check", *self.on_all(mcp("list_processes")))
        heard = "".join(path.read_text() for path in self.home.glob("heard-*"))
        names = re.findall(r'clientInfo": ?\{[^}]*?"name": ?"(.*?)"', heard)
        self.assertEqual(set(names), {*ai_cli.PATIENT_CLIENTS, "opencode"})

    def test_each_cli_waits_for_longer_than_a_minute(self):
        self.register()
        inner = {"prompt": "[[sleep 63]] [[say Late.]]", "model": "haiku", "wait": True}
        pids = self.on_all(mcp("run", workFolder=str(self.work), **inner))
        for result in self.json("wait", *pids):
            self.assertIn('"status":"completed"', result["agentOutput"]["message"], result["agent"])

    def test_replies_validate_against_the_schemas(self):
        for path in CI.glob("mcp-schema/*.json"):
            schema, modern = json.loads(path.read_text()), path.stem == "2026-07-28"
            section = "$defs" if "$defs" in schema else "definitions"
            client, meta = (
                self.server(revision=None if modern else path.stem),
                MODERN if modern else {},
            )
            opened = (
                client.ask("server/discover", {"_meta": meta})["result"]
                if modern
                else client.opened
            )
            run = client.call(
                "run",
                _meta={**meta, "progressToken": "t"},
                prompt="[[sleep 3]]",
                workFolder=str(self.work),
                wait=True,
            )
            checks = [
                ("DiscoverResult" if modern else "InitializeResult", opened),
                ("ListToolsResult", client.ask("tools/list", {"_meta": meta})["result"]),
                ("CallToolResult", run["result"]),
                ("CallToolResult", client.call("get_result", _meta=meta, pid=1)["result"]),
                ("ProgressNotification", next(m for m in client.received if "method" in m)),
                ("JSONRPCMessage", client.call("nope", _meta=meta)),
                *(("JSONRPCMessage", message) for message in client.received),
            ]
            for name, value in checks:
                jsonschema.validators.validator_for(schema)(
                    {**schema, "$ref": f"#/{section}/{name}"}
                ).validate(value)


class Qodalis(Real):
    def serve(self, *options, port=0):
        argv = [
            TOOLS / "qodalis/bin/python",
            CI / "rig/qodalis_server.py",
            "--port",
            str(port),
            *options,
        ]
        self.process = process = subprocess.Popen(
            argv, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
        )
        self.addCleanup(lambda: (process.kill(), process.wait(), process.stdout.close()))
        self.ready = json.loads(process.stdout.readline())
        return self.ready

    def stop(self):
        self.process.kill()
        self.process.wait()

    def proxy(self, env=None, **settings):
        settings = {f"QCLI_{k}": v for k, v in {"URL": self.ready["url"], **settings}.items()}
        client = self.server({**settings, **(env or {})}, "proxy")
        self.addCleanup(
            lambda: self.assertNotIn("test-only", client.close() + str(client.received))
        )
        return client

    def signed_in(self, **settings):
        return self.proxy(
            **{"USER": self.ready["user"], "PASSWORD": self.ready["password"], **settings}
        )

    def test_the_three_ways_in_and_their_refusals(self):
        self.serve("--auth", "open")
        self.assertEqual(self.proxy().text("echo", value="é\u2028✓"), "é\u2028✓")
        token = self.serve("--auth", "static")["token"]
        self.assertIn("fs_read", self.proxy(TOKEN=token).names())
        self.assertIn("QCLI_USER", self.proxy().refusal("echo"))
        self.assertIn(
            "`mcp` option",
            self.serve("--auth", "open", "--no-mcp") and self.proxy().refusal("echo"),
        )
        ready = self.serve()
        self.assertIn("wörld", self.signed_in().text("fs_read", path="/hello.txt"))
        self.assertNotIn("fs_write", self.proxy(TOKEN=ready["token"], READ_ONLY="1").names())
        self.assertIn("token create", self.proxy(TOKEN=ready["expired_token"]).refusal("echo"))
        self.assertIn(
            "commands:execute", self.proxy(TOKEN=ready["forbidden_token"]).refusal("echo")
        )
        self.assertIn(
            "echo",
            self.json(
                "proxy", "--check", env={"QCLI_URL": ready["url"], "QCLI_TOKEN": ready["token"]}
            )["tools"],
        )

    def test_a_wrong_password_never_locks_the_account(self):
        self.serve()
        for _ in range(7):
            client = self.signed_in(PASSWORD="test-only-wrong")
            self.assertEqual(len({client.refusal("echo") for _ in range(7)}), 1)
        self.signed_in().text("counter_get")

    def test_fifty_calls_share_one_sign_in_and_expiry_costs_none(self):
        self.serve("--session-ttl", "3", "--keep-alive", "1")
        client = self.signed_in()
        numbers = [client.begin("counter_add") for _ in range(50)]
        self.assertEqual(
            {int(client.answer(n)["result"]["content"][0]["text"]) for n in numbers},
            set(range(1, 51)),
        )
        self.signed_in().text("slow", seconds=3.2)  # the first session and its connections expire
        self.assertEqual(client.text("counter_add"), "51")
        self.assertEqual(client.close().count("signed in"), 2)

    def test_down_then_up_then_restarted_with_a_new_tool(self):
        port = self.serve()["port"]
        self.stop()
        client = self.signed_in()
        self.assertIn("ECONNREFUSED", client.refusal("counter_add"))
        for _ in range(2):
            self.serve(port=port)
            self.assertEqual(len(client.text("echo", value="x" * 8_000_000)), 8_000_000)
            self.assertEqual(client.text("counter_add"), "1")
            self.stop()
        self.serve(port=port)
        client.names()
        client.text("define", name="fresh")
        self.assertEqual(client.text("fresh"), "fresh")
        self.assertEqual(client.notices("notifications/tools/list_changed"), [None])

    def test_a_write_counts_once_when_the_connection_drops(self):
        ready, links = self.serve("--auth", "open"), []
        listener = socket.create_server(("127.0.0.1", 0))
        self.addCleanup(listener.close)

        def pump(source, target):
            with contextlib.suppress(OSError), source:
                while data := source.recv(65536):
                    target.sendall(data)

        def relay():
            with contextlib.suppress(OSError):
                while True:
                    near, far = (
                        listener.accept()[0],
                        socket.create_connection(("127.0.0.1", ready["port"])),
                    )
                    links.append(near)
                    for pair in ((near, far), (far, near)):
                        threading.Thread(target=pump, args=pair, daemon=True).start()

        threading.Thread(target=relay, daemon=True).start()
        direct, client = (
            self.proxy(),
            self.proxy(URL=f"http://127.0.0.1:{listener.getsockname()[1]}"),
        )
        number = client.begin("counter_add", seconds=20)
        eventually(lambda: direct.text("counter_get") == "1")
        links[-1].shutdown(socket.SHUT_RDWR)
        self.assertIn("may have run", client.answer(number)["result"]["content"][0]["text"])
        self.assertEqual(client.text("counter_get"), "1")

    def test_tls_with_a_private_ca_or_no_check(self):
        make = "openssl req -x509 -newkey rsa:2048 -nodes -days 2"
        for command in (
            f"{make} -subj /CN=ca -keyout ca.key -out ca.pem -addext keyUsage=keyCertSign",
            f"{make} -subj /CN=server -keyout key.pem -out cert.pem -CA ca.pem -CAkey ca.key "
            "-addext subjectAltName=IP:127.0.0.1",
        ):
            subprocess.run(command.split(), cwd=self.work, check=True, capture_output=True)
        self.serve("--cert", self.work / "cert.pem", "--key", self.work / "key.pem")
        self.assertRegex(
            self.signed_in().refusal("counter_get"), "certificate.*SSL_CERT_FILE.*QCLI_TRUST_CERT"
        )
        self.assertEqual(
            self.signed_in(env={"SSL_CERT_FILE": str(self.work / "ca.pem")}).text("counter_get"),
            "0",
        )
        self.assertEqual((client := self.signed_in(TRUST_CERT="true")).text("counter_get"), "0")
        self.assertIn("not checked", client.close())

    def test_claude_calls_a_tool_through_the_proxy(self):
        ready = self.serve()
        settings = ["-e", f"QCLI_URL={ready['url']}", "-e", f"QCLI_TOKEN={ready['token']}"]
        add = ["claude", "mcp", "add", "-s", "user", "qcli", *settings, "--", *self.argv("proxy")]
        subprocess.run(add, env=self.env, check=True, capture_output=True)
        self.assertIn(
            "wörld",
            self.finish(mcp("fs_read", "qcli", path="/hello.txt"))["agentOutput"]["message"],
        )


def adopt_the_other_files():
    """Bring their classes here, where unittest finds them by their bare names."""
    for file in sorted({path.stem for path in CI.glob("test_*.py")} - {"test_real", "test_git"}):
        for name, value in vars(importlib.import_module(file)).items():
            is_case = isinstance(value, type) and issubclass(value, unittest.TestCase)
            if is_case and value.__module__ == file:
                assert name not in globals(), f"{file}.py has a second {name}"
                globals()[name] = value


if __name__ == "__main__":
    adopt_the_other_files()
    main()
