"""The device-plugin wire format. `make proto` generates the modules from the .proto file."""
