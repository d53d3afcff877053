"""The control sockets, through which commands query and instruct the running agent.

`server` and `client` are the two ends. `views` and `health_views` build the JSON of the responses.
Other versions of the command read that JSON, so its keys must not change.
"""
