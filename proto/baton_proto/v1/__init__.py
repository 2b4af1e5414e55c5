"""Version 1 of the gRPC services. `make stubs` generates the modules from the .proto files."""
