---
__gpunode_preflight_supported: [Debian 12, Debian 13, Ubuntu 22.04, Ubuntu 24.04]
__gpunode_preflight_system: >-
  {{ ansible_facts.distribution }}
  {{ ansible_facts.distribution_major_version
     if ansible_facts.distribution == 'Debian' else ansible_facts.distribution_version }}
