"""Worktrees with the real git-lfs, git-crypt and husky, and the worktree tests of test_ai_cli.py.

`make test-git` runs them on the oldest git that is supported, and on the newest.
"""

import hashlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
import test_ai_cli
from test_ai_cli import LINES, Case, edit, main, script

globals().update({k: v for k, v in vars(test_ai_cli).items() if k.startswith("Worktree")})

TOOLS = Path(os.environ["AI_CLI_TOOLS"])
EDIT, EDITED = edit("data.bin", "3", "three"), LINES.replace("3", "three")
COMMIT = "git -c user.name=a -c user.email=a@localhost commit -qam work"
MUST_COMMIT = f"subprocess.run({COMMIT!r}, shell=True, check=True)"


class WithTool:
    """What must hold with each tool. The user's shell finds it; the product has a bare PATH."""

    def setUp(self):
        super().setUp()
        bare, local = self.home / "bin", self.home / ".local/bin"
        local.mkdir(parents=True)
        (local / "git-lfs").symlink_to(TOOLS / "git-lfs/bin/git-lfs")
        (local / "git-crypt").symlink_to(shutil.which("git-crypt"))
        (bare / "git").symlink_to(shutil.which("git"))
        for name in ("basename", "cat", "dirname", "env", "ps", "sh"):
            (bare / name).symlink_to(shutil.which(name))
        self.shell_path = f"{local}:{self.env['PATH']}"
        self.env["PATH"] = str(bare)
        self.data = self.work / "data.bin"
        for name in ("data.bin", "untouched.bin"):
            (self.work / name).write_text(LINES)
        self.git("init", "-q", "-b", "main")
        self.git("config", "user.name", "t")
        self.git("config", "user.email", "t@localhost")
        self.install()
        self.git("add", "-A")
        self.git("commit", "-qm", "first")

    def shell(self, *argv):
        env = {**self.env, "PATH": self.shell_path}
        done = subprocess.run(argv, cwd=self.work, env=env, capture_output=True)
        self.assertEqual(done.returncode, 0, done.stderr)
        return done.stdout

    def git(self, *words):
        return self.shell("git", *words).decode()

    def change(self, *lines, words=("--worktree",)):
        result = self.finish(script(*lines), *words)
        self.assertEqual(result["status"], "completed", result)
        return result["pid"]

    def assert_agent_reads(self, text, *words):
        self.assert_answer(
            self.finish(script("say(open('data.bin').read() + '.')"), *words), text + "."
        )

    def assert_branch_has_the_edit(self):
        self.assertEqual(self.git("diff", "--name-only", "main", "work"), "data.bin\n")
        self.assert_stored(self.shell("git", "cat-file", "blob", "work:data.bin"), EDITED.encode())
        self.git("checkout", "-q", "work")
        self.assertEqual((self.data.read_text(), self.git("status", "--porcelain")), (EDITED, ""))

    def test_the_agent_reads_the_real_content(self):
        self.assert_agent_reads(LINES, "--worktree")

    def test_the_agent_reads_an_uncommitted_edit(self):
        self.data.write_text(EDITED)
        self.assert_agent_reads(EDITED, "--worktree")

    def test_the_agent_reads_the_real_content_at_a_base(self):
        self.data.write_text(EDITED)
        self.git("commit", "-qam", "second")
        self.assert_agent_reads(LINES, "--base", "HEAD~")

    def test_the_agent_finds_a_clean_checkout(self):
        status = "say(repr(subprocess.check_output(['git', 'status', '--porcelain'])))"
        self.assert_answer(self.finish(script(status), "--worktree"), "b''")

    def test_diff_shows_the_edit_alone(self):
        shown = self.json("diff", self.change(EDIT), "--json")
        self.assertEqual([change["path"] for change in shown["changes"]], ["data.bin"])
        self.assertIn("-3\n+three\n", shown["diff"])

    def test_apply_writes_the_real_content(self):
        self.json("apply", self.change(EDIT, "write('new.bin', 'new')"))
        self.assertEqual(
            (self.data.read_text(), (self.work / "new.bin").read_text()), (EDITED, "new")
        )
        self.assertEqual(self.git("status", "--porcelain"), " M data.bin\n?? new.bin\n")

    def test_apply_takes_what_the_agent_committed(self):
        self.json("apply", self.change(EDIT, MUST_COMMIT))
        self.assertEqual(self.data.read_text(), EDITED)

    def test_apply_merges_with_edits_made_before_and_after_the_run(self):
        self.data.write_text(LINES + "before\n")
        pid = self.change(EDIT)
        self.data.write_text("after\n" + LINES + "before\n")
        self.json("apply", pid)
        self.assertEqual(self.data.read_text(), "after\n" + EDITED + "before\n")

    def test_an_edit_that_the_agent_resets_is_kept(self):
        self.data.write_text(EDITED)
        pid = self.change("subprocess.run(['git', 'reset', '-q', '--hard'], check=True)")
        self.assertEqual(self.json("apply", pid).get("kept"), ["data.bin"])
        self.assertEqual(self.data.read_text(), EDITED)

    def test_undo_brings_back_the_real_content(self):
        self.json("apply", pid := self.change(EDIT))
        self.json("undo", pid)
        self.assertEqual(self.data.read_text(), LINES)

    def test_a_branch_of_uncommitted_work(self):
        self.json("apply", self.change(EDIT), "--branch", "work")
        self.assert_branch_has_the_edit()

    def test_a_branch_of_committed_work(self):
        self.json("apply", self.change(EDIT, MUST_COMMIT), "--branch", "work")
        self.assert_branch_has_the_edit()

    def test_a_branch_leaves_out_the_users_uncommitted_edit(self):
        self.data.write_text(LINES + "mine\n")
        self.json("apply", self.change(EDIT), "--branch", "work")
        self.git("checkout", ".")
        self.assert_branch_has_the_edit()

    def test_a_branch_after_discard(self):
        self.json("discard", pid := self.change(EDIT))
        self.json("apply", pid, "--branch", "work")
        self.assert_branch_has_the_edit()

    def test_apply_after_discard(self):
        self.json("discard", pid := self.change(EDIT))
        self.json("apply", pid)
        self.assertEqual(self.data.read_text(), EDITED)

    def test_a_follow_up_after_discard_reads_the_real_content(self):
        self.json("discard", pid := self.change(EDIT))
        self.assert_agent_reads(EDITED, "--follow-up", pid)

    def test_no_object_is_added_to_the_repository(self):
        self.data.write_text(LINES + "mine\n")
        before = self.git("cat-file", "--batch-all-objects", "--batch-check")
        self.json("apply", pid := self.change(EDIT))
        self.json("discard", pid)
        self.assertEqual(self.git("cat-file", "--batch-all-objects", "--batch-check"), before)


class Lfs(WithTool, Case):
    def install(self):
        self.git("lfs", "install")
        self.git("lfs", "track", "*.bin")

    def assert_stored(self, blob, content):
        self.assertIn(f"oid sha256:{hashlib.sha256(content).hexdigest()}".encode(), blob)


class Crypt(WithTool, Case):
    def install(self):
        self.shell("git-crypt", "init")
        (self.work / ".gitattributes").write_text("*.bin filter=git-crypt diff=git-crypt\n")

    def assert_stored(self, blob, content):
        self.assertEqual((blob[:10], content in blob), (b"\0GITCRYPT\0", False))


class Husky(WithTool, Case):
    def install(self):
        self.shell("node", TOOLS / "husky/node_modules/husky/bin.js")
        (self.work / ".husky/pre-commit").write_text('pwd >"$HOME/hook"\n[ ! -e forbidden ]\n')

    def assert_stored(self, blob, content):
        self.assertEqual(blob, content)

    def test_the_agents_commit_runs_the_hook_in_the_worktree(self):
        result = self.json("result", self.change(EDIT, MUST_COMMIT))
        self.assertEqual(self.notes("hook"), [result["worktree"]["path"]])

    def test_the_hook_can_refuse_the_agents_commit(self):
        commit = f"say(str(os.system({COMMIT!r}) == 0))"
        result = self.finish(script(EDIT, "write('forbidden', '')", commit), "--worktree")
        self.assert_answer(result, "False")

    def test_the_hook_runs_in_a_follow_up_after_discard(self):
        self.json("discard", pid := self.change(EDIT))
        result = self.json("result", self.change(MUST_COMMIT, words=("--follow-up", pid)))
        self.assertEqual(self.notes("hook"), [result["worktree"]["path"]])


if __name__ == "__main__":
    main()
