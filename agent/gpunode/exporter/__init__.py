"""Serves Prometheus metrics and the health probes over HTTP.

`server` listens, `allow_list` decides which clients are answered, `tls` loads the certificate, and
`http` handles one request. `exposition` builds the response to a scrape from `gpu_series`,
`agent_series` and each vendor's own series, and `text` formats it. `catalogue` defines the metrics.
"""
