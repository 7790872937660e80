"""The benchmark: medians, side by side in one run, in a clean environment. Run it by `make bench`.

Arguments name the parts to run; the default is all of them. A missed target is reported, and does
not change the exit code, since timings depend on the machine.
"""

import contextlib
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from http.client import HTTPConnection
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
TOOLS = Path(os.environ["AI_CLI_TOOLS"])
HOME = Path(tempfile.mkdtemp(prefix="ai-cli-bench-"))
NODE, PEERS = shutil.which("node"), TOOLS / "node-peers/node_modules/.bin"
FORMS = {"script": [sys.executable, ROOT / "ai_cli.py"], "installed": [HOME / "bin/ai-cli"]}
AI_CLI = FORMS["installed"]
ENV = {"HOME": str(HOME), "PATH": "/usr/bin:/bin", "CLAUDE_CLI_NAME": str(HOME / "agent")}
# The agent runs its prompt as a shell command, and then answers.
AGENT = """#!/bin/sh\nread -r task\neval "$task"\necho '{"type":"result","result":"done"}'\n"""


class Server:
    def __init__(self, argv, **env):
        began = time.perf_counter()
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        self.process = subprocess.Popen(argv, env={**ENV, **env}, cwd=HOME, **pipes)
        client = {"name": "bench", "version": "1"}
        self.ask("initialize", protocolVersion="2025-06-18", capabilities={}, clientInfo=client)
        self.process.stdin.write(b'{"jsonrpc":"2.0","method":"notifications/initialized"}\n')
        assert self.ask("tools/list")["tools"]
        self.start_ms = (time.perf_counter() - began) * 1000

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.communicate()

    def send(self, method, **params):
        request = {"jsonrpc": "2.0", "id": time.time_ns() % 10**12, "method": method}
        self.process.stdin.write(json.dumps({**request, "params": params}).encode() + b"\n")
        self.process.stdin.flush()

    def receive(self):
        while "id" not in (message := json.loads(self.process.stdout.readline())):
            pass
        assert "result" in message and not message["result"].get("isError"), message
        return message["result"]

    def ask(self, method, **params):
        self.send(method, **params)
        return self.receive()

    def text(self, tool, **arguments):
        return self.ask("tools/call", name=tool, arguments=arguments)["content"][0]["text"]

    def tool(self, tool, **arguments):
        return json.loads(self.text(tool, **arguments))

    def run(self, task=":", **arguments):
        usual = {"prompt": task, "workFolder": str(HOME), "wait": True}
        return self.tool("run", **usual | arguments)


def agent_server(store):
    return Server([*AI_CLI, "mcp"], AI_CLI_STATE_DIR=str(HOME / store))


def command(store, *words, program=AI_CLI, cwd=HOME):
    options = {"env": {**ENV, "AI_CLI_STATE_DIR": str(HOME / store)}, "cwd": cwd, "check": True}
    silent = dict.fromkeys(("stdout", "stderr"), subprocess.DEVNULL)
    subprocess.run([*program, *map(str, words)], **silent, **options)


def milliseconds(action):
    began = time.perf_counter()
    action()
    return (time.perf_counter() - began) * 1000


def side_by_side(*actions, rounds=21):
    """Interleave the actions, so that a slow spell of the machine touches all alike."""
    samples = [[milliseconds(action) for action in actions] for _ in range(rounds)]
    return [statistics.median(column) for column in zip(*samples, strict=True)]


def bare_python():
    subprocess.run([sys.executable, "-c", "pass"], env=ENV, check=True)


def megabytes(pid, field="VmRSS"):
    status = Path(f"/proc/{pid}/status").read_text()
    return int(status.partition(f"{field}:")[2].split()[0]) / 1024


def cpu_seconds(pid):
    threads = Path(f"/proc/{pid}/task").glob("*/schedstat")
    return sum(int(path.read_text().split()[0]) for path in threads) / 1e9


def row(name, ours, unit, other=None, most=None):
    ratio = f"{other:9.2f} {ours / other:6.2f}x" if other else ""
    verdict = f"  at most {most}x: {'ok' if ours <= most * other else 'MISSED'}" if most else ""
    print(f"{name:58}{ours:9.2f} {unit:2}{ratio}{verdict}", flush=True)


def starts(commands, **env):
    """Median time to the tool list, and memory then, of each command."""
    samples = [[] for _ in commands]
    for _ in range(15):
        for argv, found in zip(commands, samples, strict=True):
            with Server(argv, **env) as server:
                found.append((server.start_ms, megabytes(server.process.pid)))
    return [[statistics.median(c) for c in zip(*found, strict=True)] for found in samples]


def start_up():
    peer_command = [NODE, PEERS / "claude-code-mcp"]
    script, installed, peer = starts([*([*argv, "mcp"] for argv in FORMS.values()), peer_command])
    row("Start to tools/list, script / claude-code-mcp", script[0], "ms", peer[0], 0.75)
    row("Start to tools/list, installed / claude-code-mcp", installed[0], "ms", peer[0], 0.125)
    pairs = []
    for _ in range(41):
        with agent_server("idle") as server:
            pairs.append((server.start_ms, milliseconds(bare_python)))
    ours, bare = map(statistics.median, zip(*pairs, strict=True))
    row("Start to tools/list, installed / bare Python", ours, "ms", bare)
    row("Idle memory, script / claude-code-mcp", script[1], "MB", peer[1], 0.35)
    row("Idle memory, installed / claude-code-mcp", installed[1], "MB", peer[1], 0.2)


def proxy():
    argv = [TOOLS / "qodalis/bin/python", ROOT / ".ci/rig/qodalis_server.py", "--auth", "open"]
    with contextlib.ExitStack() as stack:
        qodalis = stack.enter_context(subprocess.Popen(argv, stdout=subprocess.PIPE))
        stack.callback(qodalis.kill)
        url = json.loads(qodalis.stdout.readline())["url"]
        endpoint = f"{url}/api/qcli/mcp"
        commands = [
            *([*argv, "proxy"] for argv in FORMS.values()),
            [NODE, PEERS / "mcp-remote", endpoint, "--allow-http", "--transport", "http-only"],
            [TOOLS / "python-peers/bin/mcp-proxy", "--transport", "streamablehttp", endpoint],
        ]
        figures = starts(commands, QCLI_URL=url)
        best = [min(column) for column in zip(*figures[2:], strict=True)]
        for form, ours, most in zip(FORMS, figures, ((None, None), (0.15, 0.4)), strict=False):
            row(f"Proxy start, {form} / better peer", ours[0], "ms", best[0], most[0])
            row(f"Proxy memory, {form} / better peer", ours[1], "MB", best[1], most[1])
        servers = [stack.enter_context(Server(argv, QCLI_URL=url)) for argv in commands[1:]]
        direct = stack.enter_context(contextlib.closing(HTTPConnection(url.split("/")[2])))
        for size, rounds in ((10, 500), (10**6, 41), (10**7, 5)):
            value = "x" * size
            calls = [lambda s=s, v=value: s.text("echo", value=v) for s in servers]
            calls = calls[: 3 if size < 10**7 else 1]
            floor, ours, *peers = side_by_side(partial(echo, direct, value), *calls, rounds=rounds)
            peer = min(peers or [0])
            row(f"Proxied call, {size:,} bytes / better peer", ours, "ms", peer, peer and 0.5)
            row("  the same call with no proxy / better peer", floor, "ms", peer)


def echo(connection, value):
    params = {"name": "echo", "arguments": {"value": value}}
    body = json.dumps({"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params})
    headers = {"Content-Type": "application/json", "Accept": "application/json, text/event-stream"}
    connection.request("POST", "/api/qcli/mcp", body.encode(), headers)
    assert json.loads(connection.getresponse().read())["result"]["content"]


def latency():
    os.mkfifo(gate := HOME / "gate")
    task, samples = f"read _ <{gate}", []

    def release(finish):
        with open(gate, "w") as pipe:
            time.sleep(0.05)  # for the waiter to settle
            return milliseconds(lambda: (pipe.close(), finish()))

    with agent_server("latency") as server:
        ours, bare = side_by_side(server.run, bare_python, rounds=41)
        row("run to result, instant agent / bare Python", ours, "ms", bare, 3)
        for _ in range(21):
            pid = server.run(task, wait=False)["pid"]
            server.send("tools/call", name="wait", arguments={"pids": [pid]})
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.DEVNULL}
            ours = release(server.receive)
            with subprocess.Popen(HOME / "agent", bufsize=0, **pipes) as plain:
                plain.stdin.write(f"{task}\n".encode())
                samples.append(ours - release(plain.wait))
    row("Agent's exit to wait, over waitpid / 10 ms", statistics.median(samples), "ms", 10, 1)


def write_log(size):
    use = {"type": "tool_use", "id": "t", "name": "Bash", "input": {"command": "make"}}
    result = {"type": "tool_result", "tool_use_id": "t", "content": "output\n" * 60}
    turn = [("assistant", use), ("user", result), ("assistant", {"type": "text", "text": "On."})]
    lines = "".join(json.dumps({"type": k, "message": {"content": [b]}}) + "\n" for k, b in turn)
    answer = '{"type":"result","result":"so far"}\n{"type":"system","subtype":"init"}\n'
    (path := HOME / f"log-{size}").write_text(answer + lines * (size // len(lines)))
    return path


def large_logs():
    logs = [write_log(size) for size in (1000, 10**7, 10**8)]
    with agent_server("logs") as server:
        idle = megabytes(server.process.pid)
        ended = [server.run(f"cat {log}")["pid"] for log in logs]
        going = [server.run(f"cat {log}; sleep 600", wait=False)["pid"] for log in logs[::2]]
        while cpu_seconds(going[1]) + 0.005 < (time.sleep(1) or cpu_seconds(going[1])):
            pass  # it is still reading the log
        for state, pids in (("ended", ended[::2]), ("running", going)):
            small, large = side_by_side(
                *(lambda p=p: server.text("get_result", pid=p) for p in pids)
            )
            row(f"get_result, {state}, 100 MB log / 1 KB", large, "ms", small, 2)
        row(
            "Server's peak memory then / idle",
            megabytes(server.process.pid, "VmHWM"),
            "MB",
            idle,
            1.5,
        )
        row(
            "Supervisor's peak memory, 100 MB log / 12 MB",
            megabytes(going[1], "VmHWM"),
            "MB",
            12,
            1,
        )
        for pid in going:
            row(
                "kill_process", milliseconds(lambda p=pid: server.text("kill_process", pid=p)), "ms"
            )
        for pid, size in zip(ended[1:], ("10 MB", "100 MB"), strict=True):
            for name, action in {
                "peek from the start": lambda p=pid: server.text("peek", pids=[p], cursor="start"),
                "get_result, verbose": lambda p=pid: server.text("get_result", pid=p, verbose=True),
                "ai-cli result": lambda p=pid: command("logs", "result", p),
                "ai-cli result --verbose": lambda p=pid: command("logs", "result", "--verbose", p),
                "ai-cli logs": lambda p=pid: command("logs", "logs", p),
            }.items():
                row(f"{name}, {size} log", side_by_side(action, rounds=3)[0], "ms")


def paging():
    with agent_server("paging") as server:

        def answering(size, text):
            line = {"type": "result", "result": text * (size // len(text.encode()))}
            (HOME / "answer").write_text(json.dumps(line) + "\n")
            return server.run(f"cat {HOME}/answer; exit")["pid"]

        def read_all(pid):
            page = server.tool("get_result", pid=pid)
            while "next_offset" in page:
                page = server.tool("get_result", pid=pid, offset=page["next_offset"])

        for name, text in (("ASCII", "A line of the answer.\n"), ("non-ASCII", "é✓ 答え\n")):
            pids = [answering(size, text) for size in (10**6, 10**7)]
            small, large = side_by_side(*(lambda p=p: read_all(p) for p in pids), rounds=7)
            row(f"Paging a 10 MB answer, {name} / 1 MB", large, "ms", small, 12)


def flood():
    """The agent writes short lines far faster than they can be read, until it is killed."""
    line = json.dumps(
        {"type": "assistant", "message": {"content": [{"type": "text", "text": "x"}]}}
    )
    os.mkfifo(ready := HOME / "ready")
    tasks = {
        "quiet": f": >{ready}; sleep 600",
        "flood": f"yes '{line}' | head -c 150000000; : >{ready}; yes '{line}'",
    }
    with agent_server("flood") as server:

        def time_to(kill, task):
            pid = server.run(task, wait=False)["pid"]
            ready.read_text()
            spent = milliseconds(lambda: kill(pid))
            assert server.tool("get_result", pid=pid)["error"]["kind"] == "killed"
            command("flood", "cleanup", pid)
            return spent

        for name, kill in {
            "kill_process": lambda pid: server.text("kill_process", pid=pid),
            "ai-cli kill": lambda pid: command("flood", "kill", pid),
        }.items():
            samples = [[time_to(kill, task) for task in tasks.values()] for _ in range(11)]
            quiet, loud = map(statistics.median, zip(*samples, strict=True))
            row(f"{name}, 150 MB behind a flood / quiet", loud, "ms", quiet, 2)


def fill_store(store, count, per_folder=100):
    """Copies of one real run. Returns the last one's pid."""
    with agent_server(store) as server:
        (original,) = (HOME / store).glob(f"cwds/*/{server.run()['pid']}")
    for n in range(count - 1):
        copy = original.parent.with_name(f"{original.parent.name}_2f{n // per_folder}")
        copy /= str(5_000_000 + n)
        shutil.copytree(original, copy, copy_function=shutil.copyfile)
    return int(copy.name)


def many_runs():
    pids = {store: fill_store(store, count) for store, count in (("few", 10), ("many", 10_000))}
    fill_store("some", 1000)
    with agent_server("few") as few, agent_server("many") as many:
        for name, action in {
            "run": lambda server, store: server.run(),
            "get_result": lambda server, store: server.text("get_result", pid=pids[store]),
            "wait": lambda server, store: server.text("wait", pids=[pids[store]]),
            "ai-cli result": lambda server, store: command(store, "result", pids[store]),
        }.items():
            small, large = side_by_side(
                lambda a=action: a(few, "few"), lambda a=action: a(many, "many")
            )
            row(f"{name}, 10,000 stored runs / 10", large, "ms", small, 2)
        some, large = side_by_side(
            lambda: command("some", "ps"), lambda: command("many", "ps"), rounds=5
        )
        row("ai-cli ps, 10,000 stored runs / 1,000", large, "ms", some, 10)
        for name, arguments in (
            ("list_processes", {}),
            ("list_processes", {"all": True}),
            ("doctor", {}),
            ("models", {}),
        ):
            (ours,) = side_by_side(lambda n=name, a=arguments: many.text(n, **a), rounds=5)
            row(f"{name} {arguments or ''}, 10,000 stored runs", ours, "ms")
    for words in (["ps", "--text"], ["ps", "-q", "--here"], ["result", "last"], ["wait"]):
        some, large = side_by_side(
            partial(command, "some", *words), partial(command, "many", *words), rounds=3
        )
        row(f"ai-cli {' '.join(words)}, 10,000 stored runs / 1,000", large, "ms", some)
    for store, count in (("some", "1,000"), ("many", "10,000")):
        shutil.copytree(HOME / store, HOME / "twin")
        os.sync()
        plain = milliseconds(lambda: subprocess.run(["rm", "-rf", HOME / "twin"], check=True))
        ours = milliseconds(partial(command, store, "cleanup", "--force"))
        row(f"ai-cli cleanup, {count} runs / rm -rf", ours, "ms", plain, 2)


def many_folders():
    waits = []
    for store, count in (("folders", 1000), ("more-folders", 10_000)):
        last = fill_store(store, count, per_folder=1)
        waits.append(partial(command, store, "wait", *range(last - 99, last + 1)))
        waits[-1]()  # copies are not in the index of pids until they have been looked for
    small, large = side_by_side(*waits, rounds=7)
    row("wait on 100 runs, 10,000 work folders / 1,000", large, "ms", small, 2)
    with agent_server("folders") as few, agent_server("more-folders") as many:
        small, large = side_by_side(few.run, many.run)
    row("run, 10,000 work folders / 1,000", large, "ms", small)


def install_release():
    """Release 1.0, which listed runs without their cost or their work."""
    (clone := HOME / "release").mkdir()
    for name in ("Makefile", "ai_cli.py"):
        text = subprocess.check_output(["git", "show", f"97097be:{name}"], cwd=ROOT)
        (clone / name).write_bytes(text)
    install(clone, prefix=clone)
    return [clone / "bin/ai-cli"]


def terminal():
    repository, release = make_repository(200), install_release()
    fill_store("morning", 950)
    with agent_server("morning") as server:
        options = {"workFolder": str(repository), "worktree": True}
        pids = [server.run(f"echo >{n}.new", name=f"n{n}", **options)["pid"] for n in range(50)]
    ask = partial(command, "morning", cwd=repository)
    for pid in pids[:25]:
        ask("apply", pid)
    row("ai-cli ps, once after 25 applies", milliseconds(partial(ask, "ps")), "ms")
    for form in ("--json", "--text"):
        ours, old = side_by_side(
            partial(ask, "ps", form), partial(ask, "ps", form, program=release)
        )
        row(f"ai-cli ps {form}, 1,000 runs, 50 worktrees / release 1.0", ours, "ms", old, 2)
    for name, words in {
        "open --path NAME": ["open", "--path", "n7"],
        "wait --text, 5 runs": ["wait", "--text", *pids[:5]],
        "wait --text, 50 runs": ["wait", "--text", *pids],
        "kill, 5 ended runs": ["kill", *pids[:5]],
        "kill, 50 ended runs": ["kill", *pids],
        "completion bash": ["completion", "bash"],
        "install": ["install", "--prefix", HOME / "again"],
    }.items():
        row(f"ai-cli {name}", side_by_side(partial(ask, *words), rounds=5)[0], "ms")


def idle_runs():
    with agent_server("silent") as server:
        pids = [server.run("sleep 600", wait=False)["pid"] for _ in range(16)]
        server.send("tools/call", name="wait", arguments={"pids": pids, "timeout": 14})
        time.sleep(3)
        watched = [*pids, server.process.pid]
        before = sum(map(cpu_seconds, watched))
        time.sleep(10)
        share = (sum(map(cpu_seconds, watched)) - before) * 10
        row("16 silent runs and a waiter, share of a core / 1%", share, "%", 1, 1)
        server.receive()
        for pid in pids:
            server.text("kill_process", pid=pid)


def make_repository(count):
    repository = HOME / f"repository-{count}"
    for n in range(count):
        (repository / str(n // 100)).mkdir(parents=True, exist_ok=True)
        (path := repository / str(n // 100) / f"{n}.txt").write_text(f"line {n}\n" * 50)
        os.utime(path, (10**9, 10**9))  # git reads again any file that is as new as its index
    commit = "git -c user.name=a -c user.email=a -c gc.auto=0 commit -qm a"
    setup = f"git init -q && git add -A && {commit} && git repack -adq"
    subprocess.run(setup, shell=True, cwd=repository, env=ENV, check=True)
    os.sync()
    return repository


def worktree_actions(server, pids, label):
    def act(action, pid):
        return milliseconds(lambda: server.text("worktree", pid=pid, action=action))

    actions = ("diff", "apply", "undo", "discard")
    samples = [[act(action, pid) for action in actions] for pid in pids]
    for action, column in zip(actions, zip(*samples, strict=True), strict=True):
        row(f"worktree {action}, {label}", statistics.median(column), "ms")


def worktrees_of(count, rounds):
    repository, pids = make_repository(count), []

    def plain():
        argv = ["git", "worktree", "add", "-q", "--detach", tempfile.mkdtemp(dir=HOME)]
        subprocess.run(argv, cwd=repository, env=ENV, check=True)

    with agent_server("worktrees") as server:

        def run(task="echo more >>0/0.txt"):
            result = server.run(task, workFolder=str(repository), worktree=True)
            assert result["changes"], result
            return result["pid"]

        ours, git = side_by_side(lambda: pids.append(run()), plain, rounds=rounds)
        row(f"run in a worktree, {count:,} files / git worktree add", ours, "ms", git, 2)
        os.sync()  # or the first flush would pay for all those checkouts
        worktree_actions(server, pids, f"1 of {count:,} files")
        task = "for file in ?/* 1[0-4]/*; do echo more >>$file; done"
        pids = [run(task) for _ in range(3)]
        os.sync()
        worktree_actions(server, pids, f"1,500 of {count:,} files")


def worktrees():
    worktrees_of(2000, rounds=11)
    worktrees_of(20_000, rounds=5)


def install(clone, prefix):
    argv = ["make", "-s", "install", f"PREFIX={prefix}", f"PYTHON={sys.executable}"]
    subprocess.run(argv, cwd=clone, check=True, stdout=subprocess.DEVNULL)


def main():
    parts = [start_up, proxy, latency, large_logs, paging, flood, many_runs, many_folders]
    parts += [terminal, idle_runs, worktrees]
    try:
        install(ROOT, prefix=HOME)
        (HOME / "agent").write_text(AGENT)
        (HOME / "agent").chmod(0o755)
        node = subprocess.check_output([NODE, "--version"], text=True).strip()
        print(f"Python {sys.version.split()[0]}, Node {node}, {os.cpu_count()} cores")
        for part in parts:
            if part.__name__ in sys.argv[1:] or not sys.argv[1:]:
                part()
    finally:
        shutil.rmtree(HOME)


if __name__ == "__main__":
    main()
