"""Models: messages, the provider protocol, the registry and the model-call step."""
