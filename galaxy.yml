---
namespace: gpunode
name: gpunode
version: 0.2.0
description: Makes bare-metal Kubernetes hosts into GPU nodes, with no GPU pods of their own
readme: README.md
authors: [gpunode maintainers]
license: [Apache-2.0]
tags: [infrastructure, linux, gpu, kubernetes, nvidia, amd]
# dist/ is not ignored, because it has the .deb and the payload, which the roles then find inside the collection.
build_ignore:
  - .*
  - Makefile
  - agent
  - ansible.cfg
  - bench
  - build
  - dist/*.tar.gz
  - dist/*.whl
  - gpunode-fleet
  - inventory.yml
  - packaging
  - playbooks/roles
  - pyproject.toml
  - requirements
  - tests
  - tools
