---
- name: Ask the host for its Node's name
  ansible.builtin.include_role:
    name: gpunode_common
    tasks_from: command
  vars:
    __gpunode_common_title: Find the Node
    __gpunode_common_arguments: [node, name, --config, gpunode_agent_config]
    __gpunode_common_files:
      gpunode_agent_config: "{{ {'node': (gpunode_agent_config | default({})).get('node')} | to_nice_yaml | b64encode }}"
  when: not gpunode_fleet_node_name

- name: Keep the name, and this run's process
  ansible.builtin.set_fact:
    __gpunode_fleet_node: "{{ gpunode_fleet_node_name or __gpunode_common_report.name }}"
    # A lookup runs in a child of that process. macOS has no /proc, and a container often no ps.
    __gpunode_fleet_pid: >-
      {{ lookup('ansible.builtin.pipe', 'grep PPid /proc/$PPID/status 2>/dev/null || ps -o ppid= -p $PPID')
         | regex_search('[0-9]+') }}

- name: Keep other runs off it
  ansible.builtin.import_tasks: step.yml
  vars:
    __gpunode_fleet_step: "{{ ['claim'] + (['--break-lock'] if gpunode_fleet_break_lock | bool else []) }}"

# A run that goes on from an earlier one must be measured against what that one found.
- name: Ask the agent how things stand, and stood before the job
  ansible.builtin.shell:
    cmd: |
      file=/run/gpunode/before-{{ __gpunode_fleet_job }}.json deadline=$(($(date +%s) + 60))
      until now=$(gpunode status --json); [ -n "$now" ]; do
        # An agent that is only busy must not pass for one that is stopped or not installed.
        case $(systemctl show --property=MainPID gpunode.service) in
          MainPID=[1-9]*) ;;
          *) break ;;
        esac
        if [ "$(date +%s)" -ge $deadline ]; then
          echo "The agent is running, but does not answer. Restart it or stop it, and run this again." >&2
          exit 1
        fi
        sleep 1
      done
      {% if not __gpunode_fleet_report.is_resumed and not ansible_check_mode %}
      [ ! -d /run/gpunode ] || printf %s "$now" >$file
      {% endif %}
      first=$({{ 'cat $file' if __gpunode_fleet_report.is_resumed else 'true' }})
      printf '[%s, %s]' "${now:-null}" "${first:-null}"
  register: __gpunode_fleet_status
  changed_when: false
  check_mode: false

# Both are empty where it is not installed yet, or is what the job is to mend.
- name: Keep that
  ansible.builtin.set_fact:
    __gpunode_fleet_is_claimed: true
    __gpunode_fleet_before: "{{ __gpunode_fleet_both[0] or {} }}"
    __gpunode_fleet_baseline: "{{ __gpunode_fleet_both[1] or __gpunode_fleet_both[0] or {} }}"
  vars:
    __gpunode_fleet_both: "{{ __gpunode_fleet_status.stdout | from_json }}"
