"""What a result says of a run that went wrong, or was paid for, on the real agent CLIs."""

import json

from real_case import MODELS, Real

from test_ai_cli import eventually

NEVER_ASKED = "The model was never asked"
BLOCK = [{"hooks": [{"type": "command", "command": "echo No secrets please >&2; exit 2"}]}]
STOP = [{"hooks": [{"type": "command", "command": """echo '{"continue": false}'"""}]}]


class NeverAsked(Real):
    def hook(self, agent, hook):
        if agent == "codex":  # which runs only hooks that were approved in its own interface
            self.configure({"agents": {"codex": {"args": ["--dangerously-bypass-hook-trust"]}}})
            self.put(self.home, {".codex/hooks.json": {"hooks": {"UserPromptSubmit": hook}}})
        else:
            event = "UserPromptSubmit" if agent == "claude" else "BeforeAgent"
            self.merge(f".{agent}/settings.json", {"hooks": {event: hook}})

    def assert_never_asked(self, result, words=NEVER_ASKED):
        self.assertEqual(self.sent(), "")
        self.assert_failure(result, "agent", words)

    def test_a_hook_that_blocks_the_prompt_fails_the_run(self):
        for agent in ("claude", "codex", "gemini"):
            with self.subTest(agent):
                self.hook(agent, BLOCK)
                reason = "hooks" if agent == "codex" else "No secrets please"  # Codex gives none
                self.assert_never_asked(self.finish("hi", "-m", MODELS[agent]), reason)

    def test_a_hook_that_stops_a_follow_up_fails_it(self):
        for agent in ("claude", "codex", "gemini"):
            with self.subTest(agent):
                first = self.finish("hi", "-m", MODELS[agent])
                self.sent()
                self.hook(agent, STOP)
                self.assert_never_asked(self.finish("more", "--follow-up", first["pid"]))

    def test_a_prompt_that_claude_takes_for_its_own_command_fails(self):
        for prompt in ("/login is broken; fix it", "/cost", "/clear"):
            for access in ("full", "read-only"):
                with self.subTest(prompt, access=access):
                    self.assert_never_asked(self.finish(prompt, "--access", access))

    def test_the_remedy_for_login_works(self):
        prompt = "/login is broken [[say Fixed.]]"
        self.assert_failure(self.finish(prompt), "agent", "put a space before")
        self.assert_answer(self.finish(f" {prompt}"), "Fixed.")

    def test_a_prompt_that_begins_with_a_path_is_answered(self):
        for result in self.json("wait", *self.on_all("/tmp/x is broken [[say Fixed.]]")):
            self.assert_answer(result, "Fixed.")

    def test_a_skill_that_counts_no_turn_is_completed(self):
        skill = "---\nname: aside\ndescription: d\ncontext: fork\n---\n[[say Forked.]]"
        self.put(self.work, {".claude/skills/aside/SKILL.md": skill})
        self.assert_answer(self.finish("/aside"), "Forked.")

    def test_gemini_cannot_stop_to_plan(self):
        prompt = "[[tool enter_plan_mode {}]] [[shell touch done]] [[say Done.]]"
        self.assert_answer(self.finish(prompt, "-m", MODELS["gemini"]), "Done.")
        self.assertTrue((self.work / "done").exists())
        self.assertNotIn('{"name": "enter_plan_mode", "description"', self.sent())


class Retries(Real):
    def start_opencode_told_to_wait(self, *words):
        error = {"error": {"type": "rate_limit_error", "message": "Slow down"}}
        url = self.mock(lambda _: (429, {"Retry-After": 18000}, error))
        provider = {"openai": {"options": {"baseURL": f"{url}/v1", "apiKey": "dummy-key"}}}
        self.merge(".config/opencode/opencode.json", {"provider": provider})
        return self.start("hi", "-m", "opencode", *words)

    def test_opencodes_long_retry_after_shows(self):
        pid = self.start_opencode_told_to_wait()
        self.assertIn("Slow down", eventually(lambda: self.json("result", pid).get("retrying")))

    def test_a_time_limit_that_ends_it_quotes_the_reason(self):
        pid = self.start_opencode_told_to_wait("--idle-seconds", 20)
        self.assert_failure(self.wait(pid), "timeout", "Slow down")

    def test_a_provider_with_no_capacity_is_overloaded(self):
        self.assert_failure(self.finish("[[fail 529]]"), "overloaded")

    def test_a_failure_is_lean(self):
        result = self.finish("[[fail 429]]")
        self.assertLess(len(json.dumps(result)), 2000)


class WhoPays(Real):
    def setUp(self):
        super().setUp()
        self.put(self.home, {".claude/settings.json": {}})
        self.env["CLAUDE_CODE_OAUTH_TOKEN"] = "made-up"  # as a subscription has

    def sources(self):
        pids = [self.start("hi", "--access", access) for access in ("full", "edit", "read-only")]
        return [result.get("api_key_source") for result in self.json("wait", "--check", *pids)]

    def test_a_key_in_the_environment_is_named(self):
        self.assertEqual(self.sources(), ["ANTHROPIC_API_KEY"] * 3)

    def test_null_in_the_config_leaves_it_to_the_subscription(self):
        self.configure({"agents": {"claude": {"env": {"ANTHROPIC_API_KEY": None}}}})
        self.assertEqual(self.sources(), [None] * 3)

    def test_a_helper_in_the_users_settings_is_named(self):
        del self.env["ANTHROPIC_API_KEY"], self.env["CLAUDE_CODE_OAUTH_TOKEN"]
        self.merge(".claude/settings.json", {"apiKeyHelper": "echo dummy-key"})
        self.assertEqual(self.sources(), ["apiKeyHelper"] * 3)
