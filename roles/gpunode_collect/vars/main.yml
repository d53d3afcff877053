---
__gpunode_collect_directory: "{{ [lookup('ansible.builtin.env', 'PWD'), gpunode_collect_directory | expanduser] | path_join }}"
__gpunode_collect_bundle: "{{ __gpunode_collect_directory }}/{{ inventory_hostname | replace('/', '_') }}.tar.gz"
__gpunode_collect_unreachable: {error: it could not be reached}
__gpunode_collect_sources: >-
  {{ dict(ansible_play_hosts_all | zip(
       ansible_play_hosts_all | map('extract', hostvars)
       | map(attribute='__gpunode_collect_source', default=__gpunode_collect_unreachable))) }}
__gpunode_collect_summary: "{{ __gpunode_collect_tables.stdout | from_json }}"
