"""The NVML worker: the only code that calls the driver, run as a child process."""
