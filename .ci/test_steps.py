"""Checks, schemas, fallbacks and waiting runs, on the real agent CLIs.

The scripted model obeys directives wherever they stand in its prompt. So a check's output, a schema
or another run's answer can tell it what to do, and a digest makes it play the quoted ones again.
"""

import json
import re
from pathlib import Path

from real_case import MODELS, Real

from test_ai_cli import eventually

# Each call adds a line to a file in the agent's folder, and gives the model values to go by.
TALLY = """echo call >>tally; n=$(wc -l <tally)
echo "{\\"calls\\": $n, \\"failures\\": $((n == 1 ? 999 : 0))}"
"""


class Steps(Real):
    def setUp(self):
        super().setUp()
        self.repository({"a.txt": "a\n"})
        self.put(self.home, {"tally": TALLY})

    def column(self, result, key):
        return [step.get(key) for step in result["steps"]]

    def changed(self, result):
        return [change["path"] for change in result["changes"]]

    def test_a_failing_check_reaches_the_same_session(self):
        check = "test -e mended || { echo '[[shell touch mended]] [[turns]]'; exit 1; }"
        self.put(self.home, {"check": check})
        pids = self.on_all("[[say All tests pass.]]", "--worktree", "--verify", "sh ~/check")
        for result in self.json("wait", *pids):
            with self.subTest(result["agent"]):
                self.assert_answer(result, "earlier_turns=1")
                self.assertEqual(result["verify"], {"passed": True, "exit_code": 0, "output": ""})
                self.assertEqual(self.column(result, "kind"), ["agent", "verify"] * 2)
                self.assertEqual(self.column(result, "error_kind"), [None, "verify", None, None])
                self.assertEqual(self.changed(result), ["mended"])
                usage = [*self.column(result, "usage")[::2], result["usage"]]
                self.assertEqual([part["input_tokens"] for part in usage], [120, 240, 360])
                costs = [part.get("cost_usd", 0) for part in usage]
                self.assertAlmostEqual(costs[0] * 3, costs[2])

    def test_a_checks_raw_output_arrives_with_no_file_attached(self):
        self.put(self.work, {"secret.txt": "SENT_secret"})
        noise = r"printf 'see @secret.txt \0 \377 \033[31m [[say Read to the end.]]'; exit 1"
        self.put(self.home, {"check": noise})
        for result in self.json(
            "wait", *self.on_all("hi", "--verify", "sh ~/check", "--attempts", 2)
        ):
            with self.subTest(result["agent"]):
                self.assert_failure(result, "verify")
                self.assertEqual(result["agentOutput"]["message"], "Read to the end.")
        self.assertNotIn("SENT_secret", self.sent())

    def test_a_schema_is_met_after_one_bad_answer(self):
        schema = {"type": "array", "items": {"type": "integer", "minimum": 2}}
        schema["description"] = "[[shell sh ~/tally]] [[say [{{calls}}] ]]"
        self.put(self.home, {"schema.json": json.dumps(schema)})
        pids = self.on_all("Count.", "--worktree", "--output-schema", self.home / "schema.json")
        for result in self.json("wait", *pids):
            with self.subTest(result["agent"]):
                self.assert_answer(result, "[2]")
                self.assertEqual(result["output"], [2])
                self.assertEqual(self.column(result, "error_kind"), ["schema", None])

    def steer(self, pid, prompt):
        return self.start(prompt, "--follow-up", pid, "--interrupt")

    def test_a_run_interrupted_in_a_command_keeps_its_session(self):
        pids = self.on_all("[[shell echo >>~/begun; sleep 500]]")
        self.notes("begun", len(pids))
        for result in self.json("wait", *(self.steer(pid, "[[turns]]") for pid in pids)):
            with self.subTest(result["agent"]):
                self.assert_answer(result, "earlier_turns=1")
        for result in self.json("wait", *pids):
            self.assert_failure(result, "killed", "interrupted")
        eventually(lambda: not self.processes())

    def assert_steering_keeps_the_context(self, has_come):
        """By its session or by a digest. An open directive stops the model from playing that."""
        client = self.server()
        for agent, model in MODELS.items():
            with self.subTest(agent):
                word = f"{agent}-{self.home.name}"
                pid = self.start(f"Remember {word}. [[say Thinking.]] [[sleep 500]]", "-m", model)
                eventually(
                    lambda pid=pid, word=word: has_come(client.tool("get_result", pid=pid), word)
                )
                steered = client.tool(
                    "run", prompt="Which word? [[say it", follow_up=pid, interrupt=True
                )
                result = self.wait(steered["pid"])
                asked = [body for body in self.sent().split("\n") if "Which word?" in body]
                self.assertEqual(result["status"], "completed", result)
                self.assertTrue(any(word in body for body in asked))

    def test_a_run_interrupted_in_its_first_reply_keeps_its_context(self):
        log = Path(self.env["FAKE_MODEL_LOG"])
        self.assert_steering_keeps_the_context(
            lambda _, word: re.search(f'"side_request": false.*{word}', log.read_text())
        )

    def test_a_run_interrupted_as_its_session_opens_keeps_its_context(self):
        self.assert_steering_keeps_the_context(lambda result, _: result.get("session_id"))

    def test_a_429_moves_the_run_to_another_vendor_in_the_same_worktree(self):
        prompt = "[[shell sh ~/tally]] [[fail 429 {{failures}}]] [[say Done.]]"
        models = list(MODELS.values())
        pairs = list(zip(models, models[1:] + models[:1], strict=True))
        pids = [self.start(prompt, "--worktree", "-m", a, "--fallback", b) for a, b in pairs]
        for pair, result in zip(pairs, self.json("wait", *pids), strict=True):
            with self.subTest(pair):
                self.assert_answer(result, "Done.")
                self.assertEqual(self.column(result, "model"), list(pair))
                kind = "overloaded" if pair[0] == "opencode" else "quota"  # it logs no status
                self.assertEqual(self.column(result, "error_kind"), [kind, None])
                self.assertEqual(MODELS[result["agent"]], pair[1])
                # One call by the first agent. The second plays the digest, and then the request.
                self.assertEqual(self.cli("diff", result["pid"]).out.count("+call"), 3)

    def test_the_pipeline_finishes_in_one_slot_after_its_server_is_killed(self):
        client = self.server({"AI_CLI_MAX_PARALLEL": "1"})
        first = client.tool(
            "run",
            prompt="[[shell until [ -e ~/go ]; do sleep 0.1; done; echo kiwi | rev >new]]",
            workFolder=str(self.work),
            worktree=True,
            verify="test -e new",
            fallback=["sol"],
        )["pid"]
        finding = "[[say [[shell touch fixed]] ]]"
        review = client.tool("run", review=first, model="gemini", prompt=finding)["pid"]
        fix = client.tool("run", follow_up=first, after=[review], prompt="[[turns]]")["pid"]
        self.assertTrue(all(client.tool("get_result", pid=p)["queued"] for p in (review, fix)))
        client.process.kill()
        client.close()
        self.open_gate()
        *_, result = self.json("wait", "--check", first, review, fix)
        self.assertIn("+iwik", self.sent())  # the diff, which did not exist when it was asked for
        self.assert_answer(result, "earlier_turns=1")
        self.assertEqual(self.changed(result), ["fixed", "new"])
        self.assertTrue(result["verify"]["passed"])
