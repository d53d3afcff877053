"""What a migration and the doctor know about the vendors' own Kubernetes operators.

`daemonsets` recognises their DaemonSets. `nvidia` describes gpu-operator, and `amd` describes AMD's
GPU operator. These modules import nothing from the vendors' folders, because rollouts use them
inside Ansible, without gpunode's libraries.
"""
