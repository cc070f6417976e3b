"""Pipeline, data, tensor, context and expert parallelism, applied from outside to a model written for one device."""
