"""The Open Inference Protocol v2 over gRPC. Importing its modules needs the `grpc` extra."""
