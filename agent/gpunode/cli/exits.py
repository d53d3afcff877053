"""The exit codes that every command shares."""

OK = 0
WARNING = 1
FAULT = 2
COULD_NOT_CHECK = 3
WRONG_USAGE = 64
INTERRUPTED = 130
