---
__gpunode_mig_choice: "{{ ['gpunode_mig_file'] + ([gpunode_mig_layout] if gpunode_mig_layout else []) }}"
__gpunode_mig_files:
  gpunode_mig_file: "{{ gpunode_mig_file | expanduser | realpath }}"
