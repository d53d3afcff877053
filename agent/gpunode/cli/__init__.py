"""The `gpunode` command. Its modules parse arguments, call the other packages and print.

`main` lists the commands. A module whose name ends in `_view` formats output for people.
"""
