PYTHON ?= python3
PREFIX ?= $(HOME)/.local
COMMANDS = ai-cli ai-cli-mcp mcp-cli

.PHONY: test install uninstall lint test-real test-git test-windows test-pythons demo bench stress

test:
	$(PYTHON) test_ai_cli.py

# The launcher imports the module, so it starts from cached bytecode. It names the interpreter
# itself rather than a shim or a virtual environment, which are slower and may go away.
define LAUNCHER
import os, py_compile, sys
library, launcher = map(os.path.abspath, sys.argv[1:])
py_compile.compile(os.path.join(library, "ai_cli.py"), doraise=True)
python = os.path.realpath(sys.executable)
line = f"#!/bin/sh\n'''exec' '{python}' -IS \"$$0\" \"$$@\" #'''" if " " in python else f"#!{python} -IS"
with open(launcher, "w", encoding="utf-8") as file:
    file.write(f"{line}\nimport gc, sys\nsys.path.append({library!a})\n")
    file.write("gc.disable()  # importing makes no garbage\nimport ai_cli\ngc.enable()\n")
    file.write("sys.exit(ai_cli.main())\n")
os.chmod(launcher, 0o755)
endef
export LAUNCHER

install:
	@$(PYTHON) ai_cli.py --version >/dev/null
	mkdir -p "$(PREFIX)/bin" "$(PREFIX)/lib/ai-cli"
	cp ai_cli.py "$(PREFIX)/lib/ai-cli/ai_cli.py"
	@for name in $(COMMANDS); do \
	    rm -f "$(PREFIX)/bin/$$name" && \
	    $(PYTHON) -I -c "$$LAUNCHER" "$(PREFIX)/lib/ai-cli" "$(PREFIX)/bin/$$name" || exit; \
	done
	@echo "Installed $(COMMANDS) in $(PREFIX)/bin"

uninstall:
	rm -rf "$(PREFIX)/lib/ai-cli"
	for name in $(COMMANDS); do rm -f "$(PREFIX)/bin/$$name"; done

# The rest need more than Python and git. .ci/task installs it, outside the checkout.
lint test-real test-git test-windows test-pythons demo bench stress:
	@.ci/task $@ $(ARGS)
