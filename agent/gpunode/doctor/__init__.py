"""Checks each stage from the PCI bus to the Node, and changes nothing.

`doctor` lists the checks, `runner` runs them and `report` orders their results. The checks are in
`bus`, `limits`, `usage`, `agent`, `kubelet`, `node` and `daemonsets`, except that those of drivers
and container runtimes are in `vendors` and `runtime`. `fleet` compares the reports of many hosts.
"""
