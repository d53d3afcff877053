PYTHON ?= python3
SUITE ?= bookworm
PLAYBOOK ?= site
VENV ?= .venv
DEV = $(VENV)/dev/bin
IN_PARALLEL = --numprocesses 2 --dist loadfile
# Molecule and ansible-lint look for the programs that they call on PATH.
WITH_DEV = PATH="$(abspath $(DEV)):$$PATH" PYTHONPATH="$(CURDIR)/tests"
# ansible-core prints this at every start, about a key type that nothing here uses.
export PYTHONWARNINGS = ignore:DSA is deprecated

.PHONY: help demo gpu-check test test-slow lint pytest deb collection bundle deploy lab lab-full lock proto docs bench bench-lab soak clean

help: ## This list
	@sed -n 's/^\([a-z-]*\):.*## \(.*\)/\1\t\2/p' Makefile | expand -t 13

demo: $(VENV)/runtime/ready ## The agent on a simulated host: no root, GPU or cluster
	@PYTHONPATH=agent $(VENV)/runtime/bin/python -m gpunode demo

gpu-check: dist/gpunode.pyz ## Check gpunode against this host's real GPUs; changes nothing. ARGS=--json
	@PYTHONPATH=agent $(PYTHON) -B -S packaging/payload/identify.py $<
	@$(PYTHON) -I $< gpu-check $(ARGS)

# It has no prerequisites, since a GPU host may have no network or dpkg tools to build it again.
dist/gpunode.pyz:
	$(MAKE) deb >&2

test: lint ## The linters and the quick tests
	$(WITH_DEV) pytest $(IN_PARALLEL) -m 'not slow' $(ARGS)

test-slow: $(VENV)/dev/ready ## The other tests that need no VM, with a real API server, containerd, apt and Prometheus
	$(WITH_DEV) pytest $(IN_PARALLEL) -m slow $(ARGS)

lint: $(VENV)/dev/ready
	$(DEV)/ruff check
	$(DEV)/ruff format --check
	$(DEV)/mypy
	PYTHONPATH=agent $(DEV)/lint-imports --no-logo
	$(WITH_DEV) ansible-lint </dev/null

pytest: $(VENV)/test/ready ## The agent's tests alone, as in: make pytest PYTHON=python3.10 VENV=.venv/3.10 ARGS=tests/unit
	$(VENV)/test/bin/pytest $(IN_PARALLEL) -m 'not tooling' $(ARGS)

deb: $(VENV)/runtime/ready ## dist/gpunode_<version>_all.deb, and gpunode.pyz for the roles
	packaging/build-deb.sh $(VENV)/runtime/bin/python

collection: deb $(VENV)/deploy/ready ## The roles, playbooks and .deb as one Ansible collection
	$(VENV)/deploy/bin/ansible-galaxy collection build --force --output-path dist

bundle: collection ## One archive for hosts with no network; APT_SOURCE='deb ...' and ARCH=... for other hosts
	$(PYTHON) packaging/offline/pack.py --source "$(APT_SOURCE)" --architecture "$(ARCH)"

ifneq ($(filter deploy,$(MAKECMDGOALS)),)
ifeq ($(INVENTORY),)
$(error Name your hosts: make deploy INVENTORY=inventory.yml (see inventory.example.yml))
endif
endif
deploy: deb $(VENV)/deploy/ready ## Set up INVENTORY=...; PLAYBOOK=check or another; ARGS=... for Ansible
	$(VENV)/deploy/bin/ansible-playbook --inventory "$(INVENTORY)" playbooks/$(PLAYBOOK).yml $(ARGS)

lab: deb $(VENV)/dev/ready ## Run the playbooks and the lab's tests in a VM with a real kubelet; SUITE=bookworm or trixie
	export $(WITH_DEV) SUITE=$(SUITE) MOLECULE_GLOB='tests/molecule/*/molecule.yml'; \
	trap 'python -m lab down; cat build/lab-failures.txt' EXIT; trap 'exit 130' INT TERM HUP; \
	: >build/lab-failures.txt && python -m lab image && molecule test --all

lab-full: ## The lab on every suite, with the slow tests
	LAB_TESTS='slow or not slow' $(MAKE) lab SUITE=bookworm
	LAB_TESTS='slow or not slow' $(MAKE) lab SUITE=trixie

lock: $(VENV)/dev/ready ## Rewrite requirements/*.txt; ARGS=--upgrade for newer releases
	$(WITH_DEV) requirements/lock.sh $(ARGS)

proto: $(VENV)/dev/ready ## Generate the gRPC modules from the .proto files
	$(WITH_DEV) python -m grpc_tools.protoc --proto_path=agent --python_out=agent \
		--pyi_out=agent --grpclib_python_out=agent agent/gpunode/*/api/*.proto

docs: $(VENV)/runtime/ready ## Generate the reference pages, the dashboard and the PrometheusRule
	PYTHONPATH=agent $(VENV)/runtime/bin/python tools/generate.py

bench: deb $(VENV)/dev/ready ## The figures of docs/internals/performance.md; PEER=... for ratios, ONLY=plugin for one
	for name in $(or $(ONLY),plugin registration scale limit placement health scrapes fleet hook); do \
		PYTHONPATH=agent:tests $(DEV)/python bench/$$name.py || exit; done

bench-lab: deb $(VENV)/dev/ready ## Those that need the VM: site.yml, and pods over restarts; ROUNDS=20, ONLY=reboots for one
	$(WITH_DEV) SUITE=$(SUITE) PYTHONPATH=agent:tests python bench/in_lab.py

soak: $(VENV)/test/ready ## Twenty minutes of disruptions, a simulated year, and the parsers at length; SOAK_SEED=...
	SOAK_SECONDS=1200 $(VENV)/test/bin/pytest -s tests/integration/test_soak.py
	SOAK_YEARS=1 $(VENV)/test/bin/pytest -s tests/unit/resources/test_node_model.py -k year
	PARSER_ROUNDS=20000 $(VENV)/test/bin/pytest tests/unit/test_parsers.py

clean: ## Delete what was built, but for the lab's cached images
	rm -rf build dist .venv

$(VENV)/%/ready: requirements/%.txt
	@echo "Setting up $(@D) from $<"
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 10) or sys.exit("gpunode needs Python 3.10 or newer")'
	@$(PYTHON) -m venv --clear $(@D)
	@$(@D)/bin/pip install --quiet --require-hashes --no-deps --requirement $<
	@touch $@
