---
# With 0 retries, Ansible would ignore `until`.
__gpunode_verify_retries: "{{ [gpunode_verify_timeout | int // 5, 1] | max }}"
__gpunode_verify_is_too_early: >-
  {{ gpunode_driver_reboot_required | default(false)
     or ansible_check_mode and __gpunode_verify_agent.rc | default(0) != 0 }}
__gpunode_verify_kubectl:
  - "{{ gpunode_common_kubectl_program }}"
  - --kubeconfig={{ gpunode_common_kubeconfig_file }}
  - --request-timeout=30s

__gpunode_verify_labels:
  app.kubernetes.io/managed-by: gpunode
__gpunode_verify_runtime_class:
  apiVersion: node.k8s.io/v1
  kind: RuntimeClass
  metadata:
    name: "{{ gpunode_verify_runtime_class }}"
    labels: "{{ __gpunode_verify_labels }}"
  handler: "{{ gpunode_verify_runtime_class }}"

__gpunode_verify_pod_kubectl: "{{ __gpunode_verify_kubectl + ['--namespace', gpunode_verify_pod_namespace] }}"
__gpunode_verify_pod_status: "{{ (__gpunode_verify_pod_query.stdout or '{}') | from_json }}"
__gpunode_verify_pod:
  apiVersion: v1
  kind: Pod
  metadata:
    generateName: gpunode-verify-
    labels: "{{ __gpunode_verify_labels }}"
  spec: >-
    {{ __gpunode_verify_pod_spec
       | combine({'runtimeClassName': gpunode_verify_runtime_class} if gpunode_verify_runtime_class else {})
       | combine(gpunode_verify_pod_spec, recursive=true) }}
__gpunode_verify_vendor_pod: "{{ gpunode_verify_pod_by_vendor.get(__gpunode_verify_resource.get('vendor'), {}) }}"
__gpunode_verify_pod_spec:
  restartPolicy: Never
  automountServiceAccountToken: false
  tolerations: [{operator: Exists}]
  # The pod does not set nodeName, which would skip the scheduler.
  affinity:
    nodeAffinity:
      requiredDuringSchedulingIgnoredDuringExecution:
        nodeSelectorTerms:
          - matchFields:
              - key: metadata.name
                operator: In
                values: ["{{ gpunode_verify_status.node.name or inventory_hostname }}"]
  containers:
    - name: verify
      image: "{{ __gpunode_verify_vendor_pod.image | default(gpunode_verify_pod_image) }}"
      command: "{{ __gpunode_verify_vendor_pod.command | default(gpunode_verify_pod_command) }}"
      terminationMessagePolicy: FallbackToLogsOnError
      resources:
        limits: "{{ {__gpunode_verify_resource.name: 1} }}"
