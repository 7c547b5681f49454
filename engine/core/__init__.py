"""Array aliases, errors, base schema, threading and JIT utilities shared by the engine."""
