PYTHON ?= python3
PREFIX ?= $(HOME)/.local

.PHONY: test install uninstall lint test-real test-git test-windows test-pythons demo bench stress

test:
	$(PYTHON) test_ai_cli.py

install uninstall:
	@$(PYTHON) ai_cli.py $@ --prefix "$(PREFIX)"

# The rest need more than Python and git. .ci/task installs it, outside the checkout.
lint test-real test-git test-windows test-pythons demo bench stress:
	@.ci/task $@ $(ARGS)
