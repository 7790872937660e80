"""What the tests on the real agent CLIs share. They run only inside rig/with-agents."""

import contextlib
import http.server
import json
import os
import re
import shutil
import subprocess
import sys
import threading
from pathlib import Path

CI = Path(__file__).resolve().parent
sys.path.insert(0, str(CI.parent))
from test_ai_cli import Case  # noqa: E402

TOOLS = Path(os.environ["AI_CLI_TOOLS"])
MODELS = {
    "claude": "sonnet",
    "codex": "gpt-5.5",
    "gemini": "gemini-2.5-pro",
    "opencode": "opencode",
}


def mcp(tool, server="ai-cli", **arguments):
    return f"[[mcp {server} {tool} {json.dumps(arguments)}]]"


def write(agent, path):
    """The directive that makes an agent write a file with its own tool, not a shell."""
    patch = f"*** Begin Patch\n*** Add File: {path}\n+x\n*** End Patch"
    whole = json.dumps({"file_path": str(path), "content": "x"})
    return {
        "claude": f"[[tool Write {whole}]]",
        "codex": f"[[shell apply_patch <<EOF\n{patch}\nEOF]]",
        "gemini": f"[[tool write_file {whole}]]",
        "opencode": f"[[tool apply_patch {json.dumps({'patchText': patch})}]]",
    }[agent]


class Real(Case):
    def environment(self):
        shutil.copytree(os.environ["HOME"], self.home, dirs_exist_ok=True)
        return {**os.environ, "HOME": str(self.home), "CLAUDE_CODE_MAX_RETRIES": "1"}

    def setUp(self):
        super().setUp()
        del self.env["AI_CLI_STATE_DIR"]  # Codex would not pass it to a server
        self.store = self.home / ".local/state/ai-cli"
        self.sent()

    def on_all(self, prompt, *words, over_mcp=False):
        """Start one run on each CLI. `prompt` may be a function of the agent's name."""
        prompts = {agent: prompt(agent) if callable(prompt) else prompt for agent in MODELS}
        if over_mcp:
            client = self.server()
            return [
                client.tool("run", prompt=prompts[a], model=m, workFolder=str(self.work))["pid"]
                for a, m in MODELS.items()
            ]
        return [self.start(prompts[agent], "-m", model, *words) for agent, model in MODELS.items()]

    def register(self, agents=MODELS, relay=""):
        """Install, and run the lines that this prints. A `relay` takes the program's place."""
        printed = self.cli("install").out
        if relay:
            (self.home / ".local/bin/ai-cli").write_text(f"#!{sys.executable}\n{relay}")
        for agent in agents:
            self.call("bash", "-c", re.search(rf"(?m)^ +{agent} mcp add .*", printed)[0])

    def merge(self, name, settings):
        path = self.home / name
        path.write_text(json.dumps({**json.loads(path.read_text()), **settings}))

    def append(self, name, text):
        with open(self.home / name, "a") as file:
            file.write(text)

    def put(self, folder, files):
        """A Path makes a link, and a dict a JSON file."""
        for name, content in files.items():
            (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
            if isinstance(content, Path):
                path.symlink_to(content)
            else:
                path.write_text(content if isinstance(content, str) else json.dumps(content))

    def call(self, *argv):
        options = {"env": self.env, "cwd": self.work, "stdin": subprocess.DEVNULL}
        subprocess.run(argv, check=True, capture_output=True, **options)

    def sent(self):
        """The requests that have reached the model since this was last called."""
        paths = sorted(Path(os.environ["FAKE_MODEL_DUMP"]).iterdir())
        bodies = "\n".join(path.read_text() for path in paths)
        for path in paths:
            path.unlink()
        return bodies

    def mock(self, answer):
        """Serve `answer(body)`, which gives a status, headers and JSON, and return the URL."""

        class Handler(http.server.BaseHTTPRequestHandler):
            def do_POST(self):
                status, headers, value = answer(
                    self.rfile.read(int(self.headers.get("Content-Length", 0)))
                )
                data = json.dumps(value).encode()
                self.send_response(status)
                usual = {"Content-Type": "application/json", "Content-Length": len(data)}
                for header in (usual | headers).items():
                    self.send_header(*header)
                self.end_headers()
                with contextlib.suppress(ConnectionError):
                    self.wfile.write(data)

            do_GET = do_DELETE = do_POST

            def log_message(self, *_):
                pass

        server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        self.addCleanup(lambda: (server.shutdown(), server.server_close()))
        return f"http://127.0.0.1:{server.server_port}"

    def processes(self):
        """Everything that runs with this test's home."""
        found = []
        for path in Path("/proc").glob("[0-9]*/environ"):
            try:
                if f"\0HOME={self.home}\0".encode() in b"\0" + path.read_bytes():
                    found.append((path.parent / "cmdline").read_bytes())
            except OSError:
                continue
        return [command for command in found if not command.endswith(b"\0mcp\0")]
