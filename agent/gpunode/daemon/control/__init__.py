"""The control sockets, through which commands query and instruct the running agent."""
