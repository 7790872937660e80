"""Load and faults, seeded and bounded. `make stress` runs it; ARGS=--short is the round for CI.

Afterwards no acknowledged run may be missing, wrongly reported or still running, and no process,
thread or descriptor may be left. STRESS_SEED picks other moments.
"""

import collections
import contextlib
import json
import os
import random
import re
import resource
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

SHORT = "--short" in sys.argv
sys.argv = [word for word in sys.argv if word != "--short"]
os.environ["AI_CLI_TEST_ROUNDS"] = "1000" if SHORT else "20000"
sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
from test_ai_cli import (  # noqa: E402
    LINES,
    TOKEN,
    Case,
    Mock,
    MockHandler,
    Properties,  # noqa: F401 (run here with more rounds)
    WorktreeProperties,  # noqa: F401
    eventually,
    main,
    script,
)

# Quicker than the stand-in: it sleeps as long as the prompt says, and answers with the rest.
QUICK_AGENT = """#!/bin/sh
read -r pause answer
setsid sleep "$pause" & wait
echo '{"type":"result","result":"'"$answer"'"}'
"""
# Every step of a run leaves two lines in the run's trail. Its name is the last in the step's input.
STEP = """echo "$2" >>"$HOME/$1"
setsid sleep 0.03 & wait
echo "$2 done" >>"$HOME/$1"
case $2 in
setup) echo >built ;;
verify) echo >checked; [ "$(grep -c 'verify done' "$HOME/$1")" = 2 ] ;;
esac
"""
STEPPING_AGENT = """#!/bin/sh
name=$(grep -ao 'job-[0-9]*[a-d]' | tail -n 1)
case $* in *opus*)
    sh ~/step $name spent
    echo '{"type":"result","is_error":true,"result":"API Error: 429 rate_limit_error"}'
    exit 1
esac
echo $name >work
sh ~/step $name agent
echo '{"type":"result","session_id":"'$name'","result":"'$name'"}'
"""


def scaled(count):
    return count // 10 if SHORT else count


class Stress(Case):
    def setUp(self):
        super().setUp()
        self.rng = random.Random(os.environ.get("STRESS_SEED", "1"))
        self.addCleanup(lambda: eventually(lambda: not self.processes()))

    def use_quick_agent(self):
        (self.home / "bin/claude").write_text(QUICK_AGENT)

    def processes(self):
        """The processes of this test's runs."""
        found = []
        for path in Path("/proc").glob("[0-9]*/environ"):
            with contextlib.suppress(OSError):
                variables = b"\0" + path.read_bytes()
                if f"\0HOME={self.home}\0".encode() in variables and b"\0AI_CLI_RUN=" in variables:
                    found.append(int(path.parent.name))
        return found

    def holdings(self, client):
        return [len(os.listdir(f"/proc/{client.process.pid}/{part}")) for part in ("task", "fd")]

    def assert_true_result(self, result, answer, kinds=()):
        if result["status"] == "completed":
            self.assertEqual(result["agentOutput"]["message"], answer)
        else:
            self.assertIn(result.get("error", {}).get("kind"), kinds, result)

    def assert_store_is_settled(self):
        eventually(lambda: all(row["status"] != "running" for row in self.json("ps")))
        self.json("cleanup", *(row["pid"] for row in self.json("ps")))
        self.assertEqual([*self.store.glob("active/*"), *self.store.glob("cwds/*")], [])


class Load(Stress):
    def test_many_runs_beside_ps_kill_and_cleanup(self):
        self.use_quick_agent()
        self.env["AI_CLI_MAX_PARALLEL"] = "4"
        clients = [self.server() for _ in range(3)]
        idle, done, killed = self.holdings(clients[0]), threading.Event(), set()

        def one_run(number, pause):
            prompt, client = f"{pause} answer-{number}", clients[number % 3]
            if number % 5 == 0:
                result = json.loads(self.cli("run", "--wait", prompt, code=None).out)
            else:
                pid = client.tool("run", prompt=prompt, workFolder=str(self.work))["pid"]
                (result,) = clients[number % 2].tool("wait", pids=[pid], timeout=0)
            self.assert_true_result(
                result, f"answer-{number}", ["killed"] * (result["pid"] in killed)
            )
            return result["status"]

        def meddle():
            while not done.is_set():
                going = [row["pid"] for row in self.json("ps") if row["status"] == "running"]
                for pid in going[-1:]:
                    killed.add(pid)
                    self.assertRegex(self.cli("kill", pid, code=None).err, r"^$|PID \d+ not found")
                self.json("cleanup")

        pauses = [self.rng.choice([0, 0, 0, 0.05, 0.3, 1]) for _ in range(scaled(1000))]
        pauses[-1] = 600  # on a busy machine, every other run may end before its kill comes
        with ThreadPoolExecutor(18) as pool:
            meddlers = [pool.submit(meddle) for _ in range(2)]
            try:
                statuses = collections.Counter(pool.map(one_run, range(len(pauses)), pauses))
            finally:
                done.set()
        for meddler in meddlers:
            meddler.result()
        print(dict(statuses))
        self.assertEqual(set(statuses), {"completed", "failed"})
        self.assert_store_is_settled()
        eventually(lambda: all(self.holdings(client) == idle for client in clients))


class Faults(Stress):
    def test_sigkill_at_random_moments(self):
        self.use_quick_agent()
        self.env["AI_CLI_MAX_PARALLEL"] = "2"

        def kill_launcher(prompt, moment):
            pipes = {"stdout": subprocess.PIPE, "env": self.env, "cwd": self.work}
            with subprocess.Popen(self.argv("run", "-q", "--wait", prompt), **pipes) as launcher:
                time.sleep(0.05 + moment * 2)
                launcher.kill()
                return int(launcher.stdout.read() or 0)

        def kill_server(prompt, moment):
            client = self.server()
            number = client.begin("run", prompt=prompt, workFolder=str(self.work))
            time.sleep(moment)
            client.process.kill()
            client.close()
            answer = client.answers.get(number)
            return answer and json.loads(answer["result"]["content"][0]["text"])["pid"]

        def kill_supervisor(prompt, moment):
            """Whichever of the launch's processes is the supervisor by then, however early."""
            tag = f"{prompt} tag"
            client = self.server({"STRESS_TAG": tag})
            number = client.begin("run", prompt=prompt, workFolder=str(self.work))
            time.sleep(moment)
            for pid in self.processes():
                with contextlib.suppress(OSError):
                    folder = Path(f"/proc/{pid}")
                    ours = f"STRESS_TAG={tag}\0".encode() in (folder / "environ").read_bytes()
                    if ours and (folder / "cmdline").read_bytes().endswith(b"\0supervise\0"):
                        os.kill(pid, signal.SIGKILL)
            answer = client.answer(number)["result"]
            client.close()
            return not answer.get("isError") and json.loads(answer["content"][0]["text"])["pid"]

        def strike(number, moment):
            victim = (kill_launcher, kill_server, kill_supervisor)[number % 3]
            if not (pid := victim(f"0.05 answer-{number}", moment)):
                return "unacknowledged"
            result = self.wait(pid)
            self.assert_true_result(result, f"answer-{number}", ["lost"] * (number % 3 == 2))
            return result.get("error", {}).get("kind", "completed")

        moments = [self.rng.random() * 0.15 for _ in range(scaled(500))]
        with ThreadPoolExecutor(2) as pool:
            print(dict(collections.Counter(pool.map(strike, range(len(moments)), moments))))
        self.assert_store_is_settled()

    def in_namespace(self, flags, commands):
        """Run a shell script in namespaces of its own. `ai` is the product there."""
        ai = f"ai() {{ '{sys.executable}' '{self.script_path}' \"$@\"; }}\n"
        argv = [
            "unshare",
            *(["-r"] if os.geteuid() else []),
            *flags.split(),
            "sh",
            "-ec",
            ai + commands,
        ]
        done = subprocess.run(
            argv, env=self.env, cwd=self.work, capture_output=True, text=True, timeout=200
        )
        self.assertEqual((done.returncode, "Traceback" in done.stderr), (0, False), done.stderr)
        return done

    def test_forced_pid_reuse(self):
        self.use_quick_agent()
        self.in_namespace(
            "--pid --fork --mount-proc",
            """
            for n in 1 2 3 4 5; do
                echo 500 >/proc/sys/kernel/ns_last_pid
                ai run --wait "0 answer-$n" >../result-$n
            done
            pid=$(ai run -q "600 never"); kill -9 $pid; ai wait $pid >../lost
            echo $((pid - 1)) >/proc/sys/kernel/ns_last_pid
            sleep 600 & [ $! = $pid ]
            ai kill $pid; ai result $pid >../lost-again; kill -0 $pid
            """,
        )
        results = [json.loads((self.home / f"result-{n}").read_text()) for n in range(1, 6)]
        self.assertEqual(len({result["pid"] for result in results}), 5)
        for number, result in enumerate(results, 1):
            self.assert_answer(self.json("result", result["pid"]), f"answer-{number}")
        self.assert_failure(json.loads((self.home / "lost-again").read_text()), "lost")

    def test_a_full_disk_and_a_read_only_store(self):
        self.store.mkdir()
        (self.work / "early").write_text(
            script("say('kept'); end(); note('ready'); gate(); sys.exit()")
        )
        (self.work / "late").write_text(script("note('ready'); gate(); say('x' * 999999)"))
        done = self.in_namespace(
            "--mount",
            f"""
            mount -t tmpfs -o size=4m tmpfs {self.store}
            a=$(ai run -q <early); b=$(ai run -q <late)
            until [ "$(cat ../ready 2>/dev/null | wc -l)" = 2 ]; do sleep 0.05; done
            cat /dev/zero >{self.store}/filler 2>/dev/null || true
            ai run hi && exit 1
            touch ../go; ai wait $a $b >../full
            rm {self.store}/filler; ai run --wait hi >../recovered
            while ! mount -o remount,ro {self.store} 2>/dev/null; do sleep 0.05; done
            ai wait $a $b >../read-only; ai ps >../listed
            ai run hi && exit 1
            ! ai cleanup
            """,
        )
        self.assertRegex(
            done.stderr, "(?s)No space left.*Read-only file system.*Read-only file system"
        )
        early, late = json.loads((self.home / "full").read_text())
        self.assert_answer(early, "kept")
        self.assert_failure(late, "agent")
        self.assertEqual(json.loads((self.home / "read-only").read_text()), [early, late])
        self.assertEqual(len(json.loads((self.home / "listed").read_text())), 3)

    def test_each_stored_file_damaged_under_a_live_run(self):
        names = ["run.json", "meta.json", "summary.json", "answer.txt", "events.jsonl", "lock"]
        for name in [*names, "exit-status.tmp", "child-pid", "stderr.log"]:
            for keep in (0.5, 0):
                pid = self.start(
                    script(f"say('the whole answer'); gate('{name}{keep}')"), "-m", "codex"
                )
                eventually(lambda pid=pid: self.json("result", pid).get("agentOutput"))
                data = (path := self.folder(pid) / name).read_bytes()
                path.write_bytes(data[: len(data) // 2] if keep else self.rng.randbytes(len(data)))
                self.assertEqual(self.json("result", pid)["status"], "running")
                self.cli("logs", pid)
                self.open_gate(f"{name}{keep}")
                self.assert_answer(self.wait(pid), "the whole answer")
                self.assertIn(
                    "the whole answer\n\n", self.cli("logs", pid).out.partition("\n\n")[2], name
                )

    def test_huge_lines_under_a_memory_cap(self):
        def cap():
            resource.setrlimit(resource.RLIMIT_DATA, (300 * 2**20, 300 * 2**20))

        client = self.server(preexec_fn=cap)
        client.write(b'{"a":"' + b"x" * 10**8 + b'"}\n')
        self.assertIn(
            "16 MB", client.refusal("run", prompt="x" * 17 * 2**20, workFolder=str(self.work))
        )
        self.assertIn("64 MB", client.received[1]["error"]["message"])
        self.assertIn(
            "prompt file", client.refusal("run", prompt_file="/dev/zero", workFolder=str(self.work))
        )
        huge = "for n in range(100): raw(b'x' * 10**6)"
        for model in ("sonnet", "codex", "gemini-x", "opencode"):
            prompt = script('raw(\'{"a":"\')', huge, "raw('\"}\\n'); say('after')")
            self.assert_answer(
                client.tool(
                    "run", prompt=prompt, workFolder=str(self.work), model=model, wait=True
                ),
                "after",
            )
        result = client.tool(
            "run",
            prompt=script(huge, "raw('\\n')"),
            workFolder=str(self.work),
            model="forge",
            wait=True,
        )
        last = client.tool("get_result", pid=result["pid"], offset=10**8 - 3)
        self.assert_answer(last, "xxx")


class Steps(Stress):
    """Chains of four runs. `a` takes every kind of step, `b` is after it, `c` follows `a` up and is
    after `b`, and `d` is after both of those."""

    CHECKED = ["agent", "verify"] * 2
    PLANS = {"a": ["setup", "spent", *CHECKED], "b": CHECKED, "c": CHECKED, "d": ["agent"]}
    AFTER = {"a": "", "b": "a", "c": "b", "d": "bc"}

    def setUp(self):
        super().setUp()
        (self.home / "bin/claude").write_text(STEPPING_AGENT)
        (self.home / "step").write_text(STEP)
        self.repository({"a.txt": "a"})

    def trail(self, name):
        return path.read_text().splitlines() if (path := self.home / name).exists() else []

    def whole_trail(self, letter):
        return [line for step in self.PLANS[letter] for line in (step, f"{step} done")]

    def start_chain(self, client, name, limits):
        pids = {}
        for letter, plan in self.PLANS.items():
            given = {"prompt": name + letter, "after": [pids[x] for x in self.AFTER[letter]]}
            given |= {"follow_up": pids["a"]} if letter == "c" else {"workFolder": str(self.work)}
            if "verify" in plan:
                given["verify"] = f"sh ~/step {name}{letter} verify"
            if "setup" in plan:
                given |= {"setup": f"sh ~/step {name}a setup", "worktree": True}
                given |= {"model": "opus", "fallback": ["haiku"]}
            pids[letter] = client.tool("run", max_seconds=limits.get(letter, 0), **given)["pid"]
        return pids

    def assert_true_chain(self, name, results, victim, kind):
        for letter, result in results.items():
            trail, whole = self.trail(name + letter), self.whole_trail(letter)
            blocked = any(results[x]["status"] == "failed" for x in self.AFTER[letter])
            kinds = [kind] * (letter == victim) + ["dependency"] * blocked
            self.assert_true_result(result, name + letter, kinds)
            completed = result["status"] == "completed"
            self.assertEqual(trail, whole if completed else whole[: len(trail)], result)
            self.assertFalse(blocked and (trail or completed), result)
            steps = [step["status"] for step in result.get("steps", [])]
            self.assertNotIn("running", steps, result)
            if result.get("verify", {}).get("passed"):
                self.assertEqual(trail, whole, result)

    def strike(self, client, number, victim, kind, lines, pause):
        """Once the victim's trail has so many lines, and after a pause. Return where it was hit."""
        name = f"job-{number}"
        limit = {victim: 0.001 + lines * 0.02 + pause} if kind == "timeout" else {}
        pids = self.start_chain(client, name, limit)
        if not limit:
            eventually(lambda: len(self.trail(name + victim)) >= lines)
            time.sleep(pause)
        if kind == "killed":
            client.tool("kill_process", pid=pids[victim])
        elif kind == "lost" and pids[victim] in self.processes():
            with contextlib.suppress(ProcessLookupError):
                os.kill(pids[victim], signal.SIGKILL)
        results, trails = {}, {}
        for (
            letter,
            pid,
        ) in pids.items():  # one by one, so that cleanup may take each when it is read
            (results[letter],) = client.tool("wait", pids=[pid], timeout=120)
            trails[letter] = self.trail(name + letter)
        self.assert_true_chain(name, results, victim, kind)
        self.assertEqual(trails, {letter: self.trail(name + letter) for letter in pids})
        if results["a"]["worktree"]["exists"]:
            changes = client.tool("worktree", action="diff", pid=pids["a"], stat=True)["changes"]
            self.assertLessEqual({change["path"] for change in changes}, {"work"}, results)
        client.tool("worktree", action="discard", pid=pids["a"])
        if results[victim]["status"] == "completed":
            return "too late"
        last = ["waiting", *trails[victim]][-1]
        return "between steps" if last.endswith(" done") else last

    def test_chains_under_kills_time_limits_lost_supervisors_and_cleanup(self):
        client, done, strikes = self.server({"AI_CLI_MAX_PARALLEL": "2"}), threading.Event(), []
        for number in range(scaled(450)):
            victim, kind = self.rng.choice("aaaabccd"), ("killed", "lost", "timeout")[number % 3]
            lines = self.rng.randint(0, len(self.whole_trail(victim)))
            strikes.append((client, number, victim, kind, lines, self.rng.random() ** 2 * 0.03))

        def tidy():
            while not done.wait(0.05):
                client.tool("cleanup_processes")

        with ThreadPoolExecutor(4) as pool:
            tidier = pool.submit(tidy)
            try:
                places = collections.Counter(pool.map(lambda row: self.strike(*row), strikes))
            finally:
                done.set()
        tidier.result()
        print(dict(places))
        self.assert_store_is_settled()

    def supervisors_peak(self, name, command):
        """In KB, for a run whose check runs the command in each of two attempts."""
        gate = f"echo >>~/{name}; until [ -e ~/{name}-go ]; do sleep 0.05; done"
        check = f"{command}; if [ -e {name} ]; then {gate}; else touch {name}; exit 1; fi # job-0a"
        pid = self.start("job-0a", "--verify", check)
        self.notes(name)
        status = Path(f"/proc/{pid}/status")
        peaks = re.findall(r"VmHWM:\s*(\d+)", status.read_text())
        self.open_gate(f"{name}-go")
        with contextlib.suppress(OSError):
            while found := re.findall(r"VmHWM:\s*(\d+)", status.read_text()):
                peaks = found
                time.sleep(0.002)
        self.assert_answer(self.wait(pid), "job-0a")
        return int(peaks[0])

    def test_a_check_that_prints_100_mb_costs_the_supervisor_no_memory(self):
        floods = {"quiet": "true", "lines": "yes | head -c 100M", "zeros": "head -c 100M /dev/zero"}
        peaks = {name: self.supervisors_peak(name, command) for name, command in floods.items()}
        print(peaks, "KB")
        self.assertLess(max(peaks.values()), peaks["quiet"] + 2048)


class Applying(Stress):
    """A finished run with every kind of change, some of it to files that the user has edited."""

    count = 5

    def setUp(self):
        super().setUp()
        self.edited = [f"{n % 7}/{n}.txt" for n in range(self.count)]
        others = ["gone/file", "old-name", "run.sh", "becomes-folder", "becomes-file/inner"]
        self.repository({name: f"{name}\n{LINES}" for name in self.edited + others})
        for name in self.edited[::10]:
            (self.work / name).write_text(f"{name}\n{LINES}before the run\n")
        (self.work / "untracked").write_text("mine")
        work = script(
            f"for name in {self.edited}: write(name, open(name).read().replace('3\\n4', 'work'))",
            "os.system('rm -r gone becomes-*; mv old-name new-name; chmod +x run.sh')",
            "write('becomes-folder/inner', 'x'); write('becomes-file', 'x')",
            "write('new/deep/file', 'x'); os.symlink('run.sh', 'link')",
        )
        self.pid = self.finish(work, "--worktree")["pid"]
        for name in self.edited[1::30]:
            (self.work / name).write_text(f"{name}\n{LINES}after the run\n")

    def tree(self):
        """Everything in the user's checkout but .git. A folder is None."""
        found = {}
        for folder, folders, files in os.walk(self.work):
            folders[:] = set(folders) - {".git"}
            for path in (os.path.join(folder, name) for name in folders + files):
                name = path[len(str(self.work)) + 1 :]
                if os.path.islink(path):
                    found[name] = os.readlink(path)
                elif os.path.isdir(path):
                    found[name] = None
                else:
                    found[name] = Path(path).read_bytes(), os.stat(path).st_mode
        return found


class ApplySignals(Applying):
    count = 300
    SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGKILL)

    def launch(self, over_mcp):
        """Begin an apply. Return its process, and ways to see its end and its output."""

        def as_at_a_terminal():
            os.setsid()
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            for number in self.SIGNALS[:-1]:
                signal.signal(number, signal.SIG_DFL)

        if over_mcp:
            client = self.server(preexec_fn=as_at_a_terminal)
            number = client.begin("worktree", action="apply", pid=self.pid)

            def output():
                self.assertNotIn("Traceback", client.close())
                return str(client.answers.get(number))

            return client.process, lambda: number in client.answers, output
        with open(path := self.home / "output", "w") as file:
            options = {"stdout": file, "stderr": file, "env": self.env, "cwd": self.work}
            process = subprocess.Popen(
                self.argv("apply", self.pid), preexec_fn=as_at_a_terminal, **options
            )
        flags = os.WEXITED | os.WNOHANG | os.WNOWAIT
        return process, lambda: os.waitid(os.P_PID, process.pid, flags), path.read_text

    def moment(self, duration, swapped):
        """A condition, and a pause after it. The clock alone would seldom hit the swap."""
        name, pause = self.rng.choice(self.edited), self.rng.random() * duration
        return self.rng.choice(
            [
                (lambda: True, pause),
                (lambda: any(self.store.glob("worktrees/*.journal")), 0),
                *[(lambda: swapped(name), 0)] * 3,
                (lambda: swapped(name), pause / 8),
            ]
        )

    def assert_files_are_whole(self, tree):
        for name, old in self.before.items():
            if old and (new := self.after.get(name)):
                self.assertIn(tree.get(name), (old, new), name)

    def strike(self, number, over_mcp, duration):
        """Signal one apply. Return where the signal found it, and how it ended."""
        inodes = {name: (self.work / name).stat().st_ino for name in self.edited}

        def swapped(name):
            return os.stat(f"{self.work}/{name}").st_ino != inodes[name]

        reached, pause = self.moment(duration, swapped)
        send = self.rng.choice([os.kill, os.killpg])
        process, ended, output = self.launch(over_mcp)
        try:
            deadline = time.monotonic() + 60
            while not reached() and not ended():
                self.assertLess(time.monotonic(), deadline)
                time.sleep(0.0001)
            time.sleep(pause)
            begun = swapped(min(self.edited))
            send(process.pid, number)
            found = "after" if swapped(max(self.edited)) else "inside" if begun else "before"
            process.wait(60)
        finally:
            process.kill()
        printed, tree = output(), self.tree()
        self.assert_files_are_whole(tree)
        self.assertNotIn("Traceback", printed)
        pending = self.json("diff", self.pid, "--stat", "--json")["changes"]
        if number == signal.SIGKILL:
            tree = self.tree()
        applied = '"applied"' in printed or not pending
        expected = (self.after, []) if applied else (self.before, self.changes)
        wrong = {name for name, _ in tree.items() ^ expected[0].items()}
        story = f"{number.name} by {send.__name__}, {over_mcp=}, {found=}, {applied=}"
        self.assertEqual((sorted(wrong)[:5], pending == expected[1]), ([], True), story)
        return found, applied

    def test_any_signal_leaves_the_state_before_or_the_state_after(self):
        self.before, tally = self.tree(), collections.Counter()
        self.changes = self.json("diff", self.pid, "--stat", "--json")["changes"]
        began = time.monotonic()
        self.json("apply", self.pid)
        duration, self.after, applied = time.monotonic() - began, self.tree(), True
        for n in range(rounds := scaled(300)):
            if applied:
                self.json("undo", self.pid)
                self.assertEqual(self.tree(), self.before)
            number = self.SIGNALS[n % 5]
            found, applied = self.strike(number, n % 3 == 2, duration)
            tally.update([(number, found), (number, applied), found])
        for number in self.SIGNALS:
            before, inside, after, old, new = (
                tally[number, key] for key in ("before", "inside", "after", False, True)
            )
            print(
                f"{number.name}: {before} before the swap, {inside} inside, {after} after; "
                f"{old} ended as before, {new} as after"
            )
        self.assertGreaterEqual(tally["inside"], rounds / 10)


Step = collections.namedtuple("Step", "call paths data unflushed")


class FlushOrder(Applying):
    """What a power cut would find, worked out from the system calls."""

    OBJECTS = r"state/worktrees/s-\w+/objects/\w\w(/[0-9a-f]+)?"
    CALLS = (
        "/^(openat|p?write.*|sendfile|copy_file_range|f(data)?sync|sync.*"
        "|(rename|(un|sym)?link|mkdir|rmdir)(at2?)?)$"
    )

    def calls(self, *words):
        """Run a command. Yield each call, the paths that it names, and those that it has open."""
        log, cwds = self.home / "trace", {}
        self.prefix = ["strace", "-fyzqq", "-s0", "-o", log, "-e", self.CALLS]
        self.json(*words)
        self.prefix, lines = [], re.findall(r"(?m)^(\d+) +(\w+?)(?:at2?)?\((.*)", log.read_text())
        for pid, call, rest in lines:
            cwds.update((pid, cwd) for cwd in re.findall("AT_FDCWD<(.*?)>", rest))
            named = re.findall(r'(?:<([^>]*)>, )?"([^"]+)"', rest)[call == "symlink" :]
            if call == "write" and rest.startswith("1<") and pid == lines[0][0]:
                call = "print"
            elif call == "open" and "O_CREAT" in rest:
                call = "create"
            paths = [Path(base or cwds.get(pid, ""), name) for base, name in named]
            yield call, paths, [Path(name) for name in re.findall(r"\d<(.*?)>", rest)]

    def trace(self, *words):
        """Each call with its paths, and the paths whose data or name was unflushed before it."""
        steps, data, names, batch = [], set(), set(), set()
        for call, paths, opened in self.calls(*words):
            steps.append(Step(call, paths, frozenset(data), frozenset(data | names)))
            if call in ("sync", "syncfs"):
                data, names = set(), set()
            elif call in ("fsync", "fdatasync"):
                data, batch = data - {opened[0], *batch}, set()
                names = {path for path in names if path.parent != opened[0]}
            elif call == "sync_file_range":  # git writes out many objects, and then flushes once
                batch.add(opened[0])
            elif call in ("rename", "link"):
                old, new = paths
                data.discard(new)
                for group in (data, names, batch):
                    group |= {new / p.relative_to(old) for p in group if p.is_relative_to(old)}
                names.update(paths[call == "link" :])
            elif call in ("create", "mkdir", "symlink", "unlink", "rmdir"):
                names.add(paths[0])
            elif call != "open":
                data.add(opened[call == "copy_file_range"])
        return steps

    def is_users(self, path):
        return path.is_relative_to(self.work) and not re.search(r"/\.(git|ai-cli-apply)", str(path))

    def changes_to_users_files(self, steps):
        return [
            step for step in steps if step.call != "open" and any(map(self.is_users, step.paths))
        ]

    def success_of(self, *words):
        return next(step for step in self.trace(*words) if step.call == "print")

    def assert_flushed(self, step, pattern):
        """Of the paths in the test's home that match, leaving aside those in deleted folders."""
        matching = [p for p in step.unflushed if re.fullmatch(f"{self.home}/{pattern}", str(p))]
        self.assertEqual(sorted(str(path) for path in matching if path.parent.is_dir()), [])

    def test_new_files_are_flushed_before_the_first_change(self):
        changes = self.changes_to_users_files(self.trace("apply", self.pid))
        moves = [step for step in changes if step.call == "rename" and self.is_users(step.paths[1])]
        self.assertGreater(len(moves), self.count)
        self.assertEqual([m.paths for m in moves if m.paths[0] in m.data | changes[0].data], [])

    def test_the_journal_and_its_objects_are_flushed_before_the_first_change(self):
        steps = self.trace("apply", self.pid)
        first = self.changes_to_users_files(steps)[0]
        self.assertIn(
            ".journal",
            [p.suffix for s in steps[: steps.index(first)] if s.call == "rename" for p in s.paths],
        )
        self.assert_flushed(first, rf"(.*\.journal|{self.OBJECTS})")

    def test_a_file_is_replaced_in_one_step(self):
        changes = self.changes_to_users_files(self.trace("apply", self.pid))
        for path in (self.work / name for name in self.edited):
            touching = [(step.call, step.paths[-1]) for step in changes if path in step.paths]
            self.assertEqual(touching, [("rename", path)])

    def test_the_users_files_are_flushed_before_the_state_says_so(self):
        steps = self.trace("apply", self.pid)
        *_, saving = (s for s in steps if s.call == "rename" and s.paths[1].name == "state.json")
        self.assert_flushed(saving, r"work/[^.].*")

    def test_the_users_files_and_folders_are_flushed_before_success(self):
        for action in ("apply", "undo"):
            self.assert_flushed(self.success_of(action, self.pid), r"work/(?!\.git/).*")

    def test_the_state_is_flushed_before_success(self):
        for action in ("apply", "undo"):
            self.assert_flushed(self.success_of(action, self.pid), r".*(/state\.json|\.journal)")

    def test_saved_work_is_flushed_before_discard_deletes(self):
        checkout = Path(self.json("result", self.pid)["worktree"]["path"])
        (checkout / "late").write_text("written after the run")
        steps = self.trace("discard", self.pid)
        removing = [step for step in steps if step.call in ("rename", "unlink", "rmdir")]
        first = next(step for step in removing if step.paths[0].is_relative_to(checkout))
        self.assertIn(
            "work.json", [step.paths[-1].name for step in removing[: removing.index(first)]]
        )
        self.assert_flushed(first, rf"(.*/work\.json|{self.OBJECTS})")


class ProxyFaults(Stress):
    def test_restarts_and_cuts_never_lose_an_answer_or_repeat_a_write(self):
        seen, mock = [], Mock()
        self.addCleanup(lambda: mock.stop())
        client = self.server({"QCLI_URL": mock.url, "QCLI_TOKEN": TOKEN}, "proxy")
        client.text("write", n=-1)
        idle = self.holdings(client)

        def serve(handler):
            handler.reply(200, handler.answer({"content": []}))

        tricks = [
            *[serve] * 6,
            MockHandler.reset,
            lambda handler: (serve(handler), handler.reset()),
            lambda handler: (handler.reply(200, b'{"js', {"Content-Length": 99}), handler.reset()),
            lambda handler: handler.stream("data: {\n"),
        ]
        numbers = {}
        for n in range(scaled(3000)):
            mock.tricks.setdefault("tools/call", []).extend(self.rng.choices(tricks, k=2))
            numbers[n] = client.begin(self.rng.choice(["read", "write"]), n=n)
            if n >= 8:
                client.answer(numbers[n - 8])
            if self.rng.random() < 0.02:
                mock.stop()
                seen.append(mock)
                mock = Mock(mock.server_port)
        answers = {n: client.answer(number)["result"] for n, number in numbers.items()}
        calls = [r["params"] for server in (*seen, mock) for r in server.of("tools/call")]
        writes = collections.Counter(c["arguments"]["n"] for c in calls if c["name"] == "write")
        self.assertEqual(max(writes.values()), 1)
        for n in writes.keys() - {-1}:
            if answers[n].get("isError"):
                self.assertIn("may have run", answers[n]["content"][0]["text"])
        print(len(seen), "restarts,", sum("isError" in a for a in answers.values()), "calls failed")
        eventually(lambda: self.holdings(client)[0] <= idle[0])
        self.assertLessEqual(self.holdings(client)[1], idle[1] + 16)  # the pool's size


if __name__ == "__main__":
    main()
